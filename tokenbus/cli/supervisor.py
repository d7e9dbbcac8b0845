"""Restarts child processes that exit or freeze, and ensures that none outlives the supervisor."""

import contextlib
import logging
import signal
import subprocess
import time
from dataclasses import dataclass, field
from typing import ClassVar

from tokenbus.cli.progress import ProgressWatchdog

log = logging.getLogger(__name__)

STABLE_AFTER_S = 10  # Running for this long resets the restart backoff.
INITIAL_RESTART_DELAY_S = 0.05
_MAX_BACKOFF_EXPONENT = 10
MAX_RESTART_DELAY_S = 5
MIN_EXIT_TIMEOUT_S = 1  # The time to exit that a child gets after the shutdown deadline.
_RESTART_EXIT_TIMEOUT_S = 3

# The reaper reads one line of child PIDs after each change, and kills the last set when its stdin closes. The pipe
# closes however the supervisor exits, including on SIGKILL.
_REAPER_COMMAND = [
    "/bin/sh",
    "-c",
    'while read -r line; do pids=$line; done; [ -z "$pids" ] || kill -9 $pids 2>/dev/null',
]


@dataclass
class ChildProcess:
    restart_signal: ClassVar[int] = signal.SIGKILL

    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    inherited_fds: tuple[int, ...] = ()
    stdin: int = subprocess.DEVNULL
    stderr: int | None = None
    watchdog: ProgressWatchdog | None = None
    process: subprocess.Popen[bytes] | None = field(default=None, init=False)
    start_time: float = field(default=0, init=False)  # The last start, or the next one while `process` is None.
    consecutive_crash_count: int = field(default=0, init=False)

    def start(self) -> None:
        self.start_time = time.monotonic()
        # A new session keeps Ctrl-C from reaching the child, so that the supervisor can stop the children in order.
        self.process = subprocess.Popen(
            self.command,
            bufsize=0,
            env=self.environment,
            stdin=self.stdin,
            stderr=self.stderr,
            pass_fds=self.inherited_fds,
            start_new_session=True,
        )

    def get_restart_reason(self) -> str | None:
        """Return why the running process must be restarted, or None."""
        if self.process and self.watchdog and self.watchdog.is_process_stalled(self.process.pid):
            return "it makes no progress"
        return None


class Supervisor:
    def __init__(self) -> None:
        self._reaper = ChildProcess("reaper", _REAPER_COMMAND, stdin=subprocess.PIPE)
        self._reaper.start()
        self._stages: list[list[ChildProcess]] = []

    @property
    def _children(self) -> list[ChildProcess]:
        return [child for stage in self._stages for child in stage]

    def start_stage(self, *children: ChildProcess) -> None:
        """Start `children`, which stop together, and before those of earlier stages."""
        self._stages.append(list(children))
        for child in children:
            try:
                child.start()
            except OSError as error:
                raise SystemExit(f"tokenbus: {child.name} could not start: {error}") from None
            self._send_pids_to_reaper()

    def poll_children(self) -> list[tuple[ChildProcess, int]]:
        """Restart exited children after a backoff. Return (child, exit status) for each exit since the last call."""
        exited_children = []
        for child in (self._reaper, *self._children):
            if child.process and child.process.poll() is None and (reason := child.get_restart_reason()):
                log.error("stopping %s, because %s", child.name, reason)
                _stop_processes([child.process], child.restart_signal, _RESTART_EXIT_TIMEOUT_S)
            now = time.monotonic()
            if child.process and (exit_status := child.process.poll()) is not None:
                exited_children.append((child, exit_status))
                if now - child.start_time < STABLE_AFTER_S:
                    child.consecutive_crash_count += 1
                else:
                    child.consecutive_crash_count = 0
                child.process = None
                delay_s = INITIAL_RESTART_DELAY_S * 2 ** min(child.consecutive_crash_count, _MAX_BACKOFF_EXPONENT)
                child.start_time = now + min(delay_s, MAX_RESTART_DELAY_S)
                self._send_pids_to_reaper()
            elif child.process is None and now >= child.start_time:
                try:
                    child.start()
                except OSError as error:
                    log.error("%s could not start: %s", child.name, error)
                    child.start_time = now + MAX_RESTART_DELAY_S
                self._send_pids_to_reaper()
        return exited_children

    def stop_children(self, stop_signal: int, timeout_s: float) -> None:
        """Send `stop_signal` to each stage in turn, and kill what still runs `timeout_s` seconds after this call.

        Stages stop in reverse start order, so that the ingress drains while the workers and the broker still run.
        """
        deadline = time.monotonic() + timeout_s
        while self._stages:
            processes = [child.process for child in self._stages[-1] if child.process]
            _stop_processes(processes, stop_signal, max(deadline - time.monotonic(), MIN_EXIT_TIMEOUT_S))
            self._stages.pop()
            self._send_pids_to_reaper()
        if self._reaper.process:
            self._reaper.process.communicate()

    def _send_pids_to_reaper(self) -> None:
        pids = " ".join(str(child.process.pid) for child in self._children if child.process)
        if self._reaper.process and self._reaper.process.stdin:
            with contextlib.suppress(BrokenPipeError):  # The reaper has exited. Its replacement gets the PIDs.
                self._reaper.process.stdin.write(f"{pids}\n".encode())


def _stop_processes(processes: list[subprocess.Popen[bytes]], stop_signal: int, timeout_s: float) -> None:
    """Send `stop_signal` to `processes`, and kill those that still run after `timeout_s` seconds."""
    deadline = time.monotonic() + timeout_s
    for process in processes:
        process.send_signal(stop_signal)
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(deadline - time.monotonic())
        process.kill()
        process.wait()
