"""The nats-server that `tokenbus up` starts when --nats is not set."""

import fcntl
import logging
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from tokenbus.cli.broker_monitor import BrokerMonitor
from tokenbus.cli.progress import ProgressWatchdog
from tokenbus.cli.store.files import is_written_by_newer_broker, list_block_files, measure_store_bytes
from tokenbus.cli.store.space import (
    READ_ONLY_LIMIT_BYTES,
    SpaceReserve,
    compute_storage_limit,
    get_limit_change_reason,
    is_limit_reached_by_purged_data,
)
from tokenbus.cli.supervisor import ChildProcess
from tokenbus.schemas.settings import Settings

log = logging.getLogger(__name__)

_NOT_FOUND_MESSAGE = """tokenbus: nats-server was not found on PATH. Install it with one of
  apt-get install nats-server
  brew install nats-server
or from https://github.com/nats-io/nats-server/releases, or use a running broker with --nats URL."""
_PASSWORD_BYTES = 24
_URL_FILE_NAME = "broker.url"
# The configuration file refers to this variable, so that a restart on a full disk need not write the file.
_LIMIT_VARIABLE = "JETSTREAM_MAX_FILE_STORE"
NEW_STORE_VERSION = (2, 10)  # It added `sync_interval` and changed the store's format.
_MIN_RESTART_INTERVAL_S = 2


class EmbeddedBroker(ChildProcess):
    """Locks the data directory. Before each start, it repairs the store and sets the storage limit."""

    restart_signal = signal.SIGTERM  # nats-server 2.9 records deletions with a delay, and at a clean exit.

    def __init__(self, settings: Settings, port: int) -> None:
        # Debian puts it in /usr/sbin, which is not on users' PATH.
        executable = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
        if executable is None:
            raise SystemExit(_NOT_FOUND_MESSAGE)
        is_old_version = read_broker_version(executable) < NEW_STORE_VERSION
        self._data_directory = data_directory = _get_data_directory(settings)
        if is_old_version and is_written_by_newer_broker(data_directory):
            raise SystemExit(
                f"tokenbus: {data_directory} was written by nats-server 2.10 or later, and {executable} is older and"
                " would lose data. Put a newer nats-server first on PATH."
            )
        password = secrets.token_hex(_PASSWORD_BYTES)
        self.port = port
        self.url = f"nats://tokenbus:{password}@127.0.0.1:{port}"
        config_path = data_directory / "broker.conf"
        log_path = data_directory / "broker.log"
        try:
            data_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Two brokers would corrupt a shared directory. The broker inherits the lock and holds it until it exits.
            self._lock_fd = os.open(data_directory / "lock", os.O_CREAT | os.O_RDWR, 0o600)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._reserve = SpaceReserve(data_directory)
            self._reserve.release_file()
            _write_private_file(config_path, _make_config(password, sync_always=not is_old_version))
            _write_private_file(data_directory / _URL_FILE_NAME, self.url)
            _write_private_file(log_path, "")
        except BlockingIOError:
            raise SystemExit(
                f"tokenbus: {data_directory} is in use by another tokenbus. Give this one its own --data-dir."
            ) from None
        except OSError as error:
            raise SystemExit(f"tokenbus: the data directory cannot be used: {error}") from None
        watchdog = ProgressWatchdog()
        self._monitor = BrokerMonitor(data_directory, self.url, log_path=log_path, progress_fd=watchdog.report_fd)
        self._monitor.start_threads(sync_store=is_old_version)
        self._limit_bytes = 0
        command = [executable, "--addr", "127.0.0.1", "--port", str(port), "--jetstream"]
        command += ["--store_dir", str(data_directory), "--config", str(config_path)]
        super().__init__(
            name=f"nats-server (see {log_path})",
            command=command,
            # One core is enough for the traffic of one ingress. With more cores, Go wakes a second thread per message.
            environment={"GOMAXPROCS": "1", **os.environ},
            inherited_fds=(self._lock_fd,),
            stderr=self._monitor.log_fd,
            watchdog=watchdog,
        )

    def start(self) -> None:
        self._reserve.release_file()
        self._repair_store()
        self._monitor.store_failure = None
        self._monitor.counted_bytes = 0
        self._monitor.store_bytes = measure_store_bytes(self._data_directory)
        self._limit_bytes = compute_storage_limit(self._reserve.measure_usage(self._monitor.store_bytes))
        if self._limit_bytes == READ_ONLY_LIMIT_BYTES:
            log.error(
                "the disk of %s is full: writes fail until it has free space. Reads and deletes work",
                self._data_directory,
            )
        else:
            self._reserve.allocate_file()
        self.environment[_LIMIT_VARIABLE] = str(self._limit_bytes)
        super().start()

    def close(self) -> None:
        """Release the data directory. The broker must have exited."""
        self._monitor.stop_threads()
        os.close(self._lock_fd)

    def get_restart_reason(self) -> str | None:
        if time.monotonic() - self.start_time < _MIN_RESTART_INTERVAL_S:
            return None
        if failure := self._monitor.store_failure:
            return f"its store failed: {failure}"
        if is_limit_reached_by_purged_data(
            self._limit_bytes, live_bytes=self._monitor.live_bytes, counted_bytes=self._monitor.counted_bytes
        ):
            return "it counts deleted data towards its storage limit"
        try:
            usage = self._reserve.measure_usage(self._monitor.store_bytes)
        except OSError as error:
            return f"its data directory cannot be used: {error}"
        return get_limit_change_reason(self._limit_bytes, usage) or super().get_restart_reason()

    def _repair_store(self) -> None:
        """Raise OSError if the store cannot be verified, because the broker could then destroy data."""
        if not list_block_files(self._data_directory):
            return
        result = subprocess.run(
            [sys.executable, "-P", "-m", "tokenbus.cli.store.repair", self._data_directory],
            capture_output=True,
            text=True,
            pass_fds=(self._lock_fd,),
        )
        for description in result.stdout.splitlines():
            log.error("%s", description)
        if result.returncode:
            raise OSError(f"the store in {self._data_directory} cannot be verified: {result.stderr.strip()}")


def read_running_broker_url(settings: Settings) -> str:
    try:
        return (_get_data_directory(settings) / _URL_FILE_NAME).read_text()
    except OSError as error:
        raise SystemExit(f"tokenbus: cannot read the broker URL ({error}). Pass --data-dir or --nats.") from None


def read_broker_version(executable: str) -> tuple[int, ...]:
    """Return the major and minor version of the nats-server at `executable`."""
    try:
        output = subprocess.run([executable, "--version"], capture_output=True, text=True).stdout
    except OSError as error:
        raise SystemExit(f"tokenbus: {executable} cannot be run: {error}") from None
    if not (match := re.search(r"(\d+)\.(\d+)", output)):
        raise SystemExit(f"tokenbus: `{executable} --version` printed no version: {output!r}")
    return tuple(map(int, match.groups()))


def _make_config(password: str, *, sync_always: bool) -> str:
    jetstream_options = f"max_file_store: ${_LIMIT_VARIABLE}"
    if sync_always:
        jetstream_options += ", sync_interval: always"
    return f'authorization {{ user: tokenbus, password: "{password}" }}\njetstream {{ {jetstream_options} }}\n'


def _get_data_directory(settings: Settings) -> Path:
    return Path(settings.data_dir).expanduser().absolute()


def _write_private_file(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)
