"""Detects a frozen child process of `up`, without mistaking one that waits for a CPU for it."""

import asyncio
import contextlib
import os
import time
from typing import NamedTuple

import psutil

PROGRESS_FD_VARIABLE = "_TOKENBUS_PROGRESS_FD"
REPORT_INTERVAL_S = 1
BLOCKED_TIMEOUT_S = 20  # Time without progress in which the process was neither running nor waiting for a CPU.
BUSY_TIMEOUT_S = 120  # CPU time and disk waits without progress.
_MAX_SAMPLE_INTERVAL_S = 1  # A longer interval means that the supervisor itself was paused.
_PIPE_CAPACITY_BYTES = 2**16


class ProcessSample(NamedTuple):
    time_s: float
    cpu_time_s: float
    status: str


class StallDetector:
    """Accumulates the time in which a process could have made progress."""

    def __init__(self) -> None:
        self._last_sample: ProcessSample | None = None
        self._blocked_s = 0.0
        self._busy_s = 0.0

    @property
    def is_stalled(self) -> bool:
        return self._blocked_s >= BLOCKED_TIMEOUT_S or self._busy_s >= BUSY_TIMEOUT_S

    def add_sample(self, sample: ProcessSample) -> None:
        """Account for the interval up to `sample`, in which the process reported no progress."""
        previous = self._last_sample or sample
        self._last_sample = sample
        elapsed_s = min(sample.time_s - previous.time_s, _MAX_SAMPLE_INTERVAL_S)
        if sample.status == psutil.STATUS_DISK_SLEEP:
            self._busy_s += elapsed_s
        elif sample.cpu_time_s > previous.cpu_time_s:
            self._busy_s += sample.cpu_time_s - previous.cpu_time_s
        elif sample.status != psutil.STATUS_RUNNING:
            self._blocked_s += elapsed_s


class ProgressWatchdog:
    """Receives the progress reports of one child process through a pipe."""

    def __init__(self) -> None:
        self._read_fd, self.report_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        os.set_blocking(self.report_fd, False)
        self._pid = 0
        self._detector = StallDetector()

    def is_process_stalled(self, pid: int) -> bool:
        """Sample the process `pid`. Call this several times per BLOCKED_TIMEOUT_S."""
        has_progress = pid != self._pid
        self._pid = pid
        with contextlib.suppress(BlockingIOError):
            has_progress |= bool(os.read(self._read_fd, _PIPE_CAPACITY_BYTES))
        if has_progress:
            self._detector = StallDetector()
            return False
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            cpu_times = process.cpu_times()
            cpu_time_s = cpu_times.user + cpu_times.system
            self._detector.add_sample(ProcessSample(time.monotonic(), cpu_time_s, process.status()))
        return self._detector.is_stalled


def get_progress_fd() -> int | None:
    """Return the pipe for this process's progress reports, or None if it is not a child of `up`."""
    value = os.environ.get(PROGRESS_FD_VARIABLE)
    return int(value) if value else None


def report_progress(report_fd: int) -> None:
    with contextlib.suppress(OSError):
        os.write(report_fd, b".")


async def report_progress_forever(report_fd: int) -> None:
    """Report that the event loop runs."""
    while True:
        report_progress(report_fd)
        await asyncio.sleep(REPORT_INTERVAL_S)
