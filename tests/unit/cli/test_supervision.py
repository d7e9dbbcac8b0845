"""Stall detection, the shutdown deadline and the storage limit."""

import signal
import sys

import psutil
import pytest

from tests.support.waiting import wait_until
from tokenbus.cli import progress, supervisor
from tokenbus.cli.progress import ProcessSample, ProgressWatchdog, StallDetector, report_progress
from tokenbus.cli.store.space import READ_ONLY_LIMIT_BYTES, DiskUsage, compute_storage_limit, get_limit_change_reason
from tokenbus.cli.supervisor import ChildProcess, Supervisor

MIB = 2**20
RESERVE_BYTES = 16 * MIB
SLEEP_COMMAND = [sys.executable, "-S", "-c", "import time; time.sleep(100)"]


@pytest.mark.parametrize(
    ("status", "cpu_fraction", "duration_s", "expected_stalled"),
    [
        (psutil.STATUS_STOPPED, 0, 25, True),
        (psutil.STATUS_SLEEPING, 0, 25, True),
        (psutil.STATUS_SLEEPING, 0, 10, False),
        (psutil.STATUS_RUNNING, 1, 130, True),
        (psutil.STATUS_RUNNING, 1, 60, False),
        (psutil.STATUS_RUNNING, 0, 600, False),
        (psutil.STATUS_SLEEPING, 0.05, 600, False),
        (psutil.STATUS_DISK_SLEEP, 0, 60, False),
    ],
)
def test_stall_detector_excludes_time_spent_waiting_for_cpu(status, cpu_fraction, duration_s, expected_stalled):
    detector = StallDetector()
    for time_s in range(duration_s):
        detector.add_sample(ProcessSample(time_s, time_s * cpu_fraction, status))
    assert detector.is_stalled == expected_stalled


def test_stall_detector_ignores_pause_of_supervisor():
    detector = StallDetector()
    for time_s in (0, 3600):
        detector.add_sample(ProcessSample(time_s, 0, psutil.STATUS_SLEEPING))
    assert not detector.is_stalled


def test_supervisor_restarts_child_only_after_reports_stop(monkeypatch):
    monkeypatch.setattr(progress, "BLOCKED_TIMEOUT_S", 1e-6)
    child = ChildProcess("worker", SLEEP_COMMAND, watchdog=ProgressWatchdog())
    child_supervisor = Supervisor()
    child_supervisor.start_stage(child)
    try:
        child.process.send_signal(signal.SIGSTOP)
        for _ in range(20):
            report_progress(child.watchdog.report_fd)
            assert child_supervisor.poll_children() == []
        assert wait_until(child_supervisor.poll_children, "the child to be killed") == [(child, -signal.SIGKILL)]
        wait_until(lambda: child_supervisor.poll_children() or child.process, "the child to be restarted")
    finally:
        child_supervisor.stop_children(signal.SIGKILL, timeout_s=0)


def test_all_stages_share_one_shutdown_deadline(monkeypatch):
    timeouts_s = []
    stop_processes = supervisor._stop_processes

    def record_timeout(processes, stop_signal, timeout_s):
        timeouts_s.append(timeout_s)
        stop_processes(processes, stop_signal, timeout_s)

    monkeypatch.setattr(supervisor, "_stop_processes", record_timeout)
    monkeypatch.setattr(supervisor, "MIN_EXIT_TIMEOUT_S", 0)
    child_supervisor = Supervisor()
    for _ in range(3):
        child_supervisor.start_stage(ChildProcess("worker", SLEEP_COMMAND))
    child_supervisor.stop_children(signal.SIGCONT, timeout_s=0.1)  # SIGCONT ends no process.
    assert timeouts_s[1:] == [0, 0]


def test_storage_limit_is_independent_of_stored_size():
    usages = [DiskUsage(size * MIB, (200 - size) * MIB, RESERVE_BYTES) for size in (0, 100, 160)]
    assert {compute_storage_limit(usage) for usage in usages} == {160 * MIB}


@pytest.mark.parametrize(
    ("limit_bytes", "store_mib", "available_mib", "expected_reason"),
    [
        (160 * MIB, 160, 40, None),
        (160 * MIB, 10, 5000, None),
        (160 * MIB, 10, -16, "its disk is full"),
        (160 * MIB, 150, 5000, "its disk has free space again"),
        (READ_ONLY_LIMIT_BYTES, 10, 6, None),
        (READ_ONLY_LIMIT_BYTES, 10, 100, "its disk has free space again"),
    ],
)
def test_broker_restarts_only_when_limit_is_wrong(limit_bytes, store_mib, available_mib, expected_reason):
    usage = DiskUsage(store_mib * MIB, available_mib * MIB, RESERVE_BYTES)
    assert get_limit_change_reason(limit_bytes, usage) == expected_reason
    assert get_limit_change_reason(compute_storage_limit(usage), usage) is None
