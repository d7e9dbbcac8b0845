"""A shard's journal, which is the authoritative record of the lines that have a result."""

import asyncio
from collections import Counter

from tokenbus.schemas.stored.batches import LineResult, ShardEntry
from tokenbus.storage.journal import Journal
from tokenbus.storage.kv_store import RevisionConflictError


class ShardJournal:
    """Summarizes the entries of `journal` that it has read or appended."""

    def __init__(self, journal: Journal[ShardEntry]) -> None:
        self.results: dict[int, LineResult] = {}  # By line number.
        self.starts_without_progress = 0  # Runs of the shard that started since the last result.
        self.isolated_attempt_counts: Counter[int] = Counter()  # By line number.
        self._journal = journal
        self._append_lock = asyncio.Lock()

    async def load_new_entries(self) -> None:
        async for entry in self._journal.read_new_entries():
            self._apply_entry(entry)

    async def append_entry(self, entry: ShardEntry) -> None:
        """Append `entry`. If two workers run the same shard, both continue, and each line's first result is used."""
        async with self._append_lock:
            while True:
                try:
                    await self._journal.append(entry)
                except RevisionConflictError:
                    await self.load_new_entries()
                else:
                    self._apply_entry(entry)
                    return

    def _apply_entry(self, entry: ShardEntry) -> None:
        for result in entry.results:
            self.results.setdefault(result.number, result)
        if entry.isolated_line_number is not None:
            self.isolated_attempt_counts[entry.isolated_line_number] += 1
        elif entry.results:
            self.starts_without_progress = 0
        else:  # An empty entry marks the start of a run.
            self.starts_without_progress += 1
