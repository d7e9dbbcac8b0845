"""An LRU cache for values derived from clients' schemas, limited by the size of those schemas."""

from collections.abc import Callable, Hashable
from threading import Lock

from cachetools import LRUCache

MAX_CACHE_BYTES = 4 * 2**20  # Of JSON text. Decoded, it can take 30 times as much.
_MIN_ENTRY_BYTES = 16 * 2**10  # Limits the number of entries.


class SchemaCache[K: Hashable, V]:
    """Thread-safe. `get_size` returns the bytes of JSON that an entry keeps alive. A larger entry is not cached."""

    def __init__(self, build_value: Callable[[K], V], get_size: Callable[[K, V], int]) -> None:
        self._build_value = build_value
        self._get_size = get_size
        self._entries = LRUCache[K, tuple[V, int]](MAX_CACHE_BYTES, getsizeof=lambda entry: entry[1])
        self._lock = Lock()

    def get_value(self, key: K) -> V:
        with self._lock:
            if entry := self._entries.get(key):
                return entry[0]
        value = self._build_value(key)
        size = max(self._get_size(key, value), _MIN_ENTRY_BYTES)
        if size <= MAX_CACHE_BYTES:
            with self._lock:
                self._entries[key] = (value, size)
        return value
