"""Threads that sync the embedded broker's store, probe its streams and read its log."""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

import nats
import nats.errors

from tokenbus.cli.progress import report_progress
from tokenbus.cli.store.files import StoreSyncer, measure_store_bytes

SYNC_INTERVAL_S = 0.5
_PROBE_INTERVAL_S = 2
_PROBE_TIMEOUT_S = 5
# After one of these, JetStream or one of its streams stays disabled until a restart.
_STORE_FAILURE_PATTERN = re.compile(rb"\[ERR\] (.*(?:will be DISABLED|ritical write error|failed to store a msg).*)")


class BrokerMonitor:
    def __init__(self, data_directory: Path, url: str, log_path: Path, progress_fd: int) -> None:
        self.store_bytes = 0
        self.live_bytes = 0  # The size of all streams' messages.
        self.counted_bytes = 0  # The size that the broker compares with its limit.
        self.store_failure: str | None = None  # The broker's log message.
        # The log passes through a pipe, because a failure must also be seen when the disk is full.
        self._log_read_fd, self.log_fd = os.pipe()
        self._data_directory = data_directory
        self._url = url
        self._log_path = log_path
        self._progress_fd = progress_fd
        self._stopped = threading.Event()

    def start_threads(self, *, sync_store: bool) -> None:
        targets: list[Callable[[], None]] = [self._copy_log, self._run_probe_loop]
        if sync_store:
            targets.append(self._run_sync_loop)
        for target in targets:
            threading.Thread(target=target, daemon=True).start()

    def stop_threads(self) -> None:
        self._stopped.set()
        os.close(self.log_fd)

    def _copy_log(self) -> None:
        with open(self._log_read_fd, "rb") as pipe:
            for line in pipe:
                if match := _STORE_FAILURE_PATTERN.search(line):
                    self.store_failure = match[1].decode(errors="replace")
                with contextlib.suppress(OSError), self._log_path.open("ab") as log_file:
                    log_file.write(line)

    def _run_probe_loop(self) -> None:
        while not self._stopped.wait(_PROBE_INTERVAL_S):
            with contextlib.suppress(OSError):
                self.store_bytes = measure_store_bytes(self._data_directory)
            with contextlib.suppress(OSError, nats.errors.Error):
                asyncio.run(asyncio.wait_for(self._probe_streams(), _PROBE_TIMEOUT_S))
                report_progress(self._progress_fd)

    async def _probe_streams(self) -> None:
        """Read the state of every stream, which times out if one is deadlocked."""

        self.counted_bytes = 0

        async def ignore_error(error: Exception) -> None:
            pass

        # The broker listens only after it has loaded its store, which has no time limit.
        with contextlib.suppress(nats.errors.NoServersError):
            client = await nats.connect(
                self._url, allow_reconnect=False, max_reconnect_attempts=1, reconnect_time_wait=0, error_cb=ignore_error
            )
            async with client:
                jetstream = client.jetstream(timeout=_PROBE_TIMEOUT_S)
                counted_bytes = (await jetstream.account_info()).storage
                self.live_bytes = sum(stream.state.bytes for stream in await jetstream.streams_info())
                # The smaller of two reads, so that concurrent writes and deletes do not look like purged data.
                self.counted_bytes = min(counted_bytes, (await jetstream.account_info()).storage)

    def _run_sync_loop(self) -> None:
        syncer = StoreSyncer(self._data_directory)
        while not self._stopped.wait(SYNC_INTERVAL_S):
            try:
                syncer.sync_changed_files()
            except OSError as error:
                self.store_failure = f"fsync failed: {error}"
