"""Runs child processes, logs their output, and kills their descendants when the test ends."""

import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from tests.support.waiting import DEFAULT_TIMEOUT_S, wait_until

TOKENBUS_EXECUTABLE = Path(sys.executable).with_name("tokenbus")


def build_environment(overrides: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return `os.environ` without the developer's TOKENBUS_* variables, updated with `overrides`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOKENBUS_")}
    return inherited | dict(overrides or {})


def run_tokenbus(*arguments: object, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run `tokenbus` with `arguments` until it exits. The result's `stdout` includes stderr."""
    return subprocess.run(
        [TOKENBUS_EXECUTABLE, *map(str, arguments)],
        env=build_environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=DEFAULT_TIMEOUT_S,
    )


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_processes(*processes: psutil.Process) -> None:
    """Send SIGKILL to `processes`, and wait until they have exited."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until(lambda: not any(map(is_alive, processes)), "killed processes to end")


class Process:
    """Runs `command` in `directory`, in a new session."""

    started_processes: list[Process] = []  # The processes whose logs are attached to a failed test.

    def __init__(self, command: Sequence[object], directory: Path, env: Mapping[str, str] | None = None) -> None:
        self.command = [str(argument) for argument in command]
        self.directory = directory
        self._env = build_environment(env)
        self._log_path = directory / "output.log"
        self._known_descendants: set[psutil.Process] = set()

    def start(self) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._log_path.open("ab") as log:
            self.child = psutil.Popen(
                self.command,
                cwd=self.directory,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        if self not in self.started_processes:
            self.started_processes.append(self)

    @property
    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str) -> str:
        """Return the first match of the regular expression `pattern` in the process's output, once there is one."""
        return wait_until(lambda: re.search(pattern, self.log), f"output that matches {pattern!r}")[0]

    def list_processes(self) -> list[psutil.Process]:
        """Return the process, then its live descendants, including orphans recorded by an earlier call."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._known_descendants.update(self.child.children(recursive=True))
        return [process for process in (self.child, *self._known_descendants) if is_alive(process)]

    def kill(self) -> None:
        """Send SIGKILL to the process and all its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self.child.suspend()  # Prevents it from spawning more children.
        kill_processes(*self.list_processes())
        self.child.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.kill()
