"""An append-only list in a KV bucket. If two writers append at the same index, only one succeeds."""

from collections.abc import AsyncIterator

import msgspec

from tokenbus.storage.kv_store import ABSENT_REVISION, KeyValueStore


class Journal[EntryT]:
    def __init__(self, bucket: KeyValueStore, prefix: str, entry_type: type[EntryT]) -> None:
        self.length = 0  # The number of entries that this instance has read or appended.
        self._bucket = bucket
        self._prefix = prefix
        self._entry_type = entry_type

    @property
    def _next_key(self) -> str:
        return f"{self._prefix}.{self.length}"

    async def read_new_entries(self) -> AsyncIterator[EntryT]:
        while (entry := await self._bucket.load_record(self._next_key, self._entry_type)) is not None:
            self.length += 1
            yield entry

    async def append(self, entry: EntryT) -> None:
        """Append `entry`. Raise RevisionConflictError if another writer has appended since the last read."""
        await self._bucket.put(self._next_key, msgspec.msgpack.encode(entry), revision=ABSENT_REVISION)
        self.length += 1
