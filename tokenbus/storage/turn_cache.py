"""Caches decoded turns, and invalidates the caches of all processes without a write.

Each chain and conversation has a version key, whose revision tags its cached turns. A delete erases that key, so it
works on a full store. While the key is absent, nothing is served from a cache.
"""

import contextlib
from collections.abc import AsyncIterator
from operator import attrgetter
from typing import NamedTuple

import msgspec
from cachetools import LRUCache

from tokenbus.schemas.stored.responses import StoredTurn
from tokenbus.storage.kv_store import KeyValueStore, ignore_full_storage

_decode_turn = msgspec.msgpack.Decoder(StoredTurn).decode


class _CachedTurn(NamedTuple):
    turn: StoredTurn
    size_bytes: int
    written_at: float
    version: int


class TurnCache:
    def __init__(self, bucket: KeyValueStore, max_bytes: int) -> None:
        self._bucket = bucket
        self._turns = LRUCache[str, _CachedTurn](max_bytes, getsizeof=attrgetter("size_bytes"))

    def clear(self) -> None:
        self._turns.clear()

    async def create_version(self, version_key: str) -> int | None:
        """Write `version_key` and return its revision, or return None if the store is full."""
        with ignore_full_storage():
            return await self._bucket.put(version_key, b"")
        return None

    def get_turn(self, key: str, version: int | None, renew_before: float = 0) -> StoredTurn | None:
        """Return the turn at `key` if it was cached at `version` and written at or after `renew_before`."""
        cached = self._turns.get(key)
        return cached.turn if cached and cached.version == version and cached.written_at >= renew_before else None

    async def load_turn(self, key: str, version: int | None, renew_before: float = 0) -> StoredTurn | None:
        """Return the turn at `key`. `version` is a revision of its version key that was read before this call."""
        if turn := self.get_turn(key, version, renew_before):
            return turn
        entry = await self._bucket.get(key, renew_before)
        if entry is None:
            self._turns.pop(key, None)
            return None
        turn = _decode_turn(entry.data)
        if version and len(entry.data) <= self._turns.maxsize and not turn.is_pending:
            self._turns[key] = _CachedTurn(
                turn=turn, size_bytes=len(entry.data), written_at=entry.written_at, version=version
            )
        return turn


@contextlib.asynccontextmanager
async def invalidate_cached_turns(bucket: KeyValueStore, version_key: str) -> AsyncIterator[None]:
    """Enclose a change to a turn that `version_key` covers."""
    await bucket.delete(version_key)  # Before the change, in case this process crashes during it.
    try:
        yield
    finally:
        await bucket.delete(version_key)  # Another process may have cached the turn in between.
