"""Caches the keys and values of recent prefixes, in blocks of BLOCK_TOKENS tokens."""

import hashlib
from array import array

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from tokenbus.engine.decoder import KVCache

BLOCK_TOKENS = 16
MAX_BYTES = 2**30


class PrefixCache:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._blocks: LRUCache[bytes, NDArray[np.float32]] = LRUCache(max_bytes, getsizeof=lambda block: block.nbytes)

    def restore_prefix(self, token_ids: list[int], kv_cache: KVCache) -> None:
        """Fill the empty `kv_cache` with the longest cached prefix of `token_ids`."""
        kv_cache.reserve(len(token_ids) + 1)
        block_hashes = _compute_block_hashes(token_ids)
        for block_hash in block_hashes:
            if block_hash not in self._blocks:
                break
            kv_cache.buffer[:, :, kv_cache.length : kv_cache.length + BLOCK_TOKENS] = self._blocks[block_hash]
            kv_cache.length += BLOCK_TOKENS
        self._mark_recently_used(block_hashes)

    def save_blocks(self, token_ids: list[int], kv_cache: KVCache, previous_length: int) -> None:
        """Store the blocks that `kv_cache` has completed since its length was `previous_length`."""
        completed_indexes = range(previous_length // BLOCK_TOKENS, kv_cache.length // BLOCK_TOKENS)
        if not completed_indexes:
            return
        block_hashes = _compute_block_hashes(token_ids[: kv_cache.length])
        for index in completed_indexes:
            block = kv_cache.buffer[:, :, index * BLOCK_TOKENS : (index + 1) * BLOCK_TOKENS]
            # A sequence that is larger than the cache must not evict its own first blocks.
            if (index + 1) * block.nbytes <= self._blocks.maxsize:
                self._blocks[block_hashes[index]] = block.copy()
        self._mark_recently_used(block_hashes)

    def _mark_recently_used(self, block_hashes: list[bytes]) -> None:
        # In reverse, so that a prefix is evicted from its end: a block is usable only with all blocks before it.
        for block_hash in reversed(block_hashes):
            self._blocks.get(block_hash)


def _compute_block_hashes(token_ids: list[int]) -> list[bytes]:
    """Return, for each complete block of `token_ids`, a hash of its tokens and all earlier tokens."""
    running_hash = hashlib.sha256()
    block_hashes = []
    for end in range(BLOCK_TOKENS, len(token_ids) + 1, BLOCK_TOKENS):
        running_hash.update(array("I", token_ids[end - BLOCK_TOKENS : end]))
        block_hashes.append(running_hash.digest())
    return block_hashes
