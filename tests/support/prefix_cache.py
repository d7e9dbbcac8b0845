"""Simulates an engine's prefix cache. It evicts the least recently used prompt first, last block first."""

from collections import OrderedDict

BLOCK_TOKENS = 64


class PrefixCache:
    def __init__(self, capacity_tokens: int) -> None:
        self._max_blocks = capacity_tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def insert_prompt(self, prompt: list[int]) -> int:
        """Cache `prompt`, and return the number of its tokens that were not cached."""
        block_hashes = [0]
        for end in range(BLOCK_TOKENS, len(prompt) + 1, BLOCK_TOKENS):
            block_hashes.append(hash((block_hashes[-1], *prompt[end - BLOCK_TOKENS : end])))
        del block_hashes[0]
        hit_count = next(
            (index for index, block_hash in enumerate(block_hashes) if block_hash not in self._blocks),
            len(block_hashes),
        )
        for block_hash in reversed(block_hashes):
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        while len(self._blocks) > self._max_blocks:
            self._blocks.popitem(last=False)
        return len(prompt) - hit_count * BLOCK_TOKENS
