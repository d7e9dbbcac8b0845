"""Reads a conversation or a chain one turn at a time, in either direction. Both classes implement TurnSource."""

import itertools
from collections.abc import Iterable

from tokenbus.schemas.stored.items import Item, assign_item_ids
from tokenbus.schemas.stored.responses import StoredTurn
from tokenbus.storage.conversations import ConversationSnapshot, ConversationStore
from tokenbus.storage.history import HistoryLoader


class ConversationTurns:
    def __init__(self, store: ConversationStore, snapshot: ConversationSnapshot, *, is_descending: bool) -> None:
        self.is_descending = is_descending
        self._store = store
        self._snapshot = snapshot

    async def load_items(self, turn_index: int) -> list[Item] | None:
        if turn_index >= self._snapshot.turn_count:
            return None
        turn = await self._store.load_turn(self._snapshot, self._convert_index(turn_index))
        return [*turn.input, *turn.output] if turn else []

    async def find_turn_indexes(self, item_id: str) -> Iterable[int]:
        return sorted(map(self._convert_index, await self._store.find_turn_indexes(self._snapshot, item_id)))

    def _convert_index(self, index: int) -> int:
        """Convert between the stored order and the reading order."""
        return self._snapshot.turn_count - 1 - index if self.is_descending else index


class InputTurns:
    """The input of a response, preceded by its ancestors and the conversation turns that the oldest of them saw."""

    def __init__(self, history: HistoryLoader, tenant: str, response: StoredTurn, *, is_descending: bool) -> None:
        self.is_descending = is_descending
        self._history = history
        self._response = response
        self._keys = history.iterate_ancestor_keys(tenant, response)
        self._ancestor_keys: list[tuple[str, int | None]] = []  # With their cache versions, newest first.

    async def load_items(self, turn_index: int) -> list[Item] | None:
        while not self.is_descending or len(self._ancestor_keys) < turn_index:
            if (versioned_key := await anext(self._keys, None)) is None:
                break
            self._ancestor_keys.append(versioned_key)
        if turn_index > len(self._ancestor_keys):
            return None
        depth = turn_index if self.is_descending else len(self._ancestor_keys) - turn_index
        if depth == 0:
            return assign_item_ids(self._response.input, self._response.id)
        turn = await self._history.cache.load_turn(*self._ancestor_keys[depth - 1])
        return [*assign_item_ids(turn.input, turn.id), *turn.output] if turn else []

    async def find_turn_indexes(self, item_id: str) -> Iterable[int]:
        return itertools.count()
