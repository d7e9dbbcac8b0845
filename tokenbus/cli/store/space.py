"""Chooses the embedded broker's storage limit, and reserves disk space for deletes.

A broker at its limit rejects writes and still deletes. A broker whose disk is full can deadlock or disable a stream,
so the limit must be reached first.
"""

import contextlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple

# Below the size of any store, so that every write is rejected. The broker does not start streams with a limit of 0.
READ_ONLY_LIMIT_BYTES = 64
_MAX_RESERVE_BYTES = 16 * 2**20  # Twice the largest block, which a delete or a repair may rewrite.
_MAX_RESERVE_FRACTION = 0.1  # Of the file system.
# The limit counts only live records, so a margin is left for deleted records and index files.
_MAX_MARGIN_BYTES = 2**30
_MAX_MARGIN_FRACTION = 0.2
_NEARLY_FULL_FRACTION = 0.9
_MIN_GROWTH_FACTOR = 1.1
_MIN_PURGED_FRACTION = 0.01  # Of the limit.


class DiskUsage(NamedTuple):
    store_bytes: int
    available_bytes: int  # Free space beyond the reserve. It is negative if the reserve does not fit.
    reserve_bytes: int


def compute_storage_limit(usage: DiskUsage) -> int:
    """Return the limit for a broker that starts now. It does not depend on how much of the space the store uses."""
    if usage.available_bytes < usage.reserve_bytes / 2:
        return READ_ONLY_LIMIT_BYTES
    capacity_bytes = usage.store_bytes + usage.available_bytes
    return capacity_bytes - min(int(capacity_bytes * _MAX_MARGIN_FRACTION), _MAX_MARGIN_BYTES)


def get_limit_change_reason(limit_bytes: int, usage: DiskUsage) -> str | None:
    """Return why a broker that runs with `limit_bytes` needs a restart with a new limit, or None."""
    # This threshold is below that of compute_storage_limit, so that small changes do not cause repeated restarts.
    if limit_bytes != READ_ONLY_LIMIT_BYTES and usage.available_bytes < usage.reserve_bytes / 4:
        return "its disk is full"
    is_nearly_full = usage.store_bytes >= limit_bytes * _NEARLY_FULL_FRACTION
    if is_nearly_full and compute_storage_limit(usage) > limit_bytes * _MIN_GROWTH_FACTOR:
        return "its disk has free space again"
    return None


def is_limit_reached_by_purged_data(limit_bytes: int, *, live_bytes: int, counted_bytes: int) -> bool:
    """Return whether a restart would free space: until then, nats-server 2.9.10 counts messages purged by subject."""
    return counted_bytes > limit_bytes and live_bytes < limit_bytes * (1 - _MIN_PURGED_FRACTION)


class SpaceReserve:
    """A file that occupies disk space, which is released when the disk is full."""

    def __init__(self, data_directory: Path) -> None:
        self._path = data_directory / "reserve"
        total_bytes = shutil.disk_usage(data_directory).total
        self._size = min(_MAX_RESERVE_BYTES, int(total_bytes * _MAX_RESERVE_FRACTION))

    def measure_usage(self, store_bytes: int) -> DiskUsage:
        free_bytes = shutil.disk_usage(self._path.parent).free
        with contextlib.suppress(FileNotFoundError):
            free_bytes += self._path.stat().st_size
        return DiskUsage(store_bytes, free_bytes - self._size, self._size)

    def allocate_file(self) -> None:
        with self._path.open("wb") as file:
            if hasattr(os, "posix_fallocate"):
                with contextlib.suppress(OSError):  # Not every file system supports it.
                    os.posix_fallocate(file.fileno(), 0, self._size)
                    return
            file.write(os.urandom(self._size))  # Random, because a file system may compress zeros.

    def release_file(self) -> None:
        self._path.unlink(missing_ok=True)
