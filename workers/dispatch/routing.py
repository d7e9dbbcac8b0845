"""Routes a prompt to the engine with the longest cached prefix, unless that engine is much busier than another.

An engine's prefix cache is estimated from the prompts that this dispatch worker has sent to it. Coordinators keep a
conversation on one dispatch worker, so workers need not share their estimates.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol
from zlib import crc32

from cachetools import LRUCache

from tokenbus.schemas.bus_messages import PACKED_ID_BYTES

BLOCK_TOKENS = 128
MAX_TRACKED_BLOCKS = 200_000
# The load tolerance is how many more requests than the least loaded engine the best cache match may have and still be
# selected. It is BASE_LOAD_TOLERANCE, plus one per _TOKENS_PER_TOLERATED_REQUEST cached tokens that the other engine
# would recompute. Both terms shrink as a prefix becomes popular, because caching it twice is then worth the cost.
BASE_LOAD_TOLERANCE = 3
_TOKENS_PER_TOLERATED_REQUEST = 4096
# Regardless of popularity, the tolerance also includes one request and this fraction of the lowest load.
_RELATIVE_LOAD_TOLERANCE = 0.25
_POPULARITY_HALF_LIFE_S = 5
_MAX_POPULARITY_ENTRIES = 10_000


class Candidate(Protocol):
    @property
    def url(self) -> str: ...
    @property
    def load(self) -> int: ...


class CacheAwareRouter:
    def __init__(self) -> None:
        # Block hashes by engine URL, in two generations. Eviction drops the previous one when the current one is full.
        self._current_blocks: dict[str, set[int]] = {}
        self._previous_blocks: dict[str, set[int]] = {}
        self._popularity = LRUCache[int, tuple[float, float]](_MAX_POPULARITY_ENTRIES)  # Block: score, update time.
        self._last_selection_times: dict[str, float] = {}

    def select_engine[CandidateT: Candidate](
        self, prompt: bytes, engines: Sequence[CandidateT], now: float
    ) -> CandidateT:
        """Return the best of `engines` for the packed token ids in `prompt`, and record the prompt as cached there."""
        blocks = _hash_blocks(prompt)
        cached_counts = {engine.url: self._count_cached_blocks(engine.url, blocks) for engine in engines}
        least_loaded = min(
            engines,
            key=lambda engine: (engine.load, -cached_counts[engine.url], self._last_selection_times.get(engine.url, 0)),
        )
        best_match = max(engines, key=lambda engine: (cached_counts[engine.url], -engine.load))
        selected_engine = least_loaded
        if saved_tokens := (cached_counts[best_match.url] - cached_counts[least_loaded.url]) * BLOCK_TOKENS:
            popularity = self._increment_popularity(blocks[cached_counts[best_match.url] - 1], now)
            cache_tolerance = (BASE_LOAD_TOLERANCE + saved_tokens / _TOKENS_PER_TOLERATED_REQUEST) / popularity**2
            load_tolerance = 1 + least_loaded.load * _RELATIVE_LOAD_TOLERANCE + cache_tolerance
            if best_match.load - least_loaded.load <= load_tolerance:
                selected_engine = best_match
        self._last_selection_times[selected_engine.url] = now
        self._record_blocks(selected_engine.url, blocks)
        return selected_engine

    def retain_engines(self, urls: Sequence[str]) -> None:
        """Drop the state of every engine not in `urls`: a crashed or removed engine returns with an empty cache."""
        for url in self._last_selection_times.keys() - urls:
            for table in (self._current_blocks, self._previous_blocks, self._last_selection_times):
                table.pop(url, None)

    def _count_cached_blocks(self, url: str, blocks: list[int]) -> int:
        """Return the length of the cached prefix of `blocks`. Hashes are cumulative, so binary search finds it."""
        current_blocks = self._current_blocks.get(url, ())
        previous_blocks = self._previous_blocks.get(url, ())
        return bisect_left(blocks, True, key=lambda block: block not in current_blocks and block not in previous_blocks)

    def _increment_popularity(self, block: int, now: float) -> float:
        """Add one use to the exponentially decaying use count of `block`, and return the new count."""
        score, update_time = self._popularity.get(block, (0, now))
        score = score * 0.5 ** ((now - update_time) / _POPULARITY_HALF_LIFE_S) + 1
        self._popularity[block] = (score, now)
        return float(score)

    def _record_blocks(self, url: str, blocks: list[int]) -> None:
        if sum(map(len, self._current_blocks.values())) > MAX_TRACKED_BLOCKS / 2:
            self._previous_blocks = self._current_blocks
            self._current_blocks = {}
        self._current_blocks.setdefault(url, set()).update(blocks)


def _hash_blocks(prompt: bytes) -> list[int]:
    """Return the cumulative CRC-32 of `prompt` at the end of each full block."""
    block_bytes = BLOCK_TOKENS * PACKED_ID_BYTES
    view = memoryview(prompt)
    checksum = 0
    end_offsets = range(block_bytes, len(prompt) + 1, block_bytes)
    return [checksum := crc32(view[end - block_bytes : end], checksum) for end in end_offsets]
