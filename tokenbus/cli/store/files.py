"""Lists, measures and syncs the files of the embedded broker's store."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_STORE_DIRECTORY_NAME = "jetstream"
STREAM_INDEX_NAME = "index.db"  # Since nats-server 2.10, it replaces the index file of each block.


def list_block_files(data_directory: Path) -> list[Path]:
    paths = (data_directory / _STORE_DIRECTORY_NAME).glob("*/streams/*/msgs/*.blk")
    return sorted(path for path in paths if path.stem.isdecimal())


def is_written_by_newer_broker(data_directory: Path) -> bool:
    """Return whether nats-server 2.10 or later has used the store."""
    return any(path.with_name(STREAM_INDEX_NAME).exists() for path in list_block_files(data_directory))


def sync_path(path: Path | str) -> None:
    """Call fsync on the file or directory at `path`."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def measure_store_bytes(data_directory: Path) -> int:
    return sum(status.st_size for _, status in _scan_directory(str(data_directory / _STORE_DIRECTORY_NAME)))


class StoreSyncer:
    """Syncs the store for nats-server 2.9, which itself does so only every two minutes."""

    def __init__(self, data_directory: Path) -> None:
        self._data_directory = data_directory
        self._synced_versions: dict[str, tuple[int, int]] = {}  # Modification time and size, by path.

    def sync_changed_files(self) -> None:
        """Sync each file and directory that has changed since the last call."""
        if not self._synced_versions:
            sync_path(self._data_directory)
        store_entries = _scan_directory(str(self._data_directory / _STORE_DIRECTORY_NAME))
        versions = {path: (status.st_mtime_ns, status.st_size) for path, status in store_entries}
        for path, version in versions.items():
            if self._synced_versions.get(path) != version:
                with contextlib.suppress(FileNotFoundError):
                    sync_path(path)
        self._synced_versions = versions


def _scan_directory(directory: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yield the path and status of everything below `directory`, and then its own. Skip what the broker removes."""
    with contextlib.suppress(FileNotFoundError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _scan_directory(entry.path)
            else:
                with contextlib.suppress(FileNotFoundError):
                    yield entry.path, entry.stat()
        yield directory, os.stat(directory)
