"""Paginates the items of a conversation or a chain, and loads only the turns that a page needs."""

import itertools
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, Protocol

import msgspec

from tokenbus.apis.responses.item_encoder import encode_items
from tokenbus.ingress.pagination import make_list_object
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import Item

MAX_PAGE_BYTES = 16 * 2**20  # A page that reaches this size ends before `limit`.
_MAX_EXTENSION_BYTES = 64 * 2**20


class TurnSource(Protocol):
    """A sequence of turns. A turn's index counts from the newest turn if `is_descending`, else from the oldest."""

    @property
    def is_descending(self) -> bool: ...

    async def load_items(self, turn_index: int) -> list[Item] | None:
        """Return the turn's items, oldest first, or None if `turn_index` is past the end."""

    async def find_turn_indexes(self, item_id: str) -> Iterable[int]:
        """Return the ascending indexes of the turns that may contain `item_id`."""


class _Position(NamedTuple):
    turn_index: int
    item_index: int


class ItemPaginator:
    def __init__(self, source: TurnSource) -> None:
        self._source = source
        self._loaded_turn_index: int | None = None
        self._loaded_entries: list[JsonObject] | None = None
        self._item_indexes_by_id: dict[object, int] = {}  # The first occurrences in the loaded turn.

    async def find_item(self, item_id: str) -> JsonObject | None:
        position = await self._find_first_position(item_id)
        return self._loaded_entries[position.item_index] if position and self._loaded_entries else None

    async def load_page(self, *, limit: int, after: str | None) -> dict[str, object]:
        """Return the list object of the items that follow the first one whose id is `after`."""
        start = _Position(0, 0)
        if after is not None:
            if (cursor := await self._find_first_position(after)) is None:
                raise make_bad_request_error(f"No list item has the id {quote_text(after)}.", "after")
            start = _Position(cursor.turn_index, cursor.item_index + 1)
        page: list[JsonObject] = []
        page_ids: set[object] = {after}
        page_bytes = 0
        is_complete = False
        async for position, entry in self._iterate_entries(start):
            if is_complete:
                return make_list_object(page, has_more=True)
            if page_bytes > MAX_PAGE_BYTES + _MAX_EXTENSION_BYTES:
                message = f"The page is too large, because too many items repeat the id {quote_text(str(entry['id']))}."
                raise make_bad_request_error(message)
            page.append(entry)
            page_bytes += len(msgspec.json.encode(entry))
            # Client-supplied ids may repeat. Extend a page that ends on a duplicate, whose cursor would point backward.
            if (len(page) >= limit or page_bytes >= MAX_PAGE_BYTES) and entry["id"] not in page_ids:
                is_complete = await self._find_first_position(str(entry["id"])) == position
            page_ids.add(entry["id"])
        return make_list_object(page, has_more=False)

    async def _iterate_entries(self, start: _Position) -> AsyncIterator[tuple[_Position, JsonObject]]:
        for turn_index in itertools.count(start.turn_index):
            entries = await self._load_entries(turn_index)
            if entries is None:
                return
            for item_index in range(start.item_index if turn_index == start.turn_index else 0, len(entries)):
                yield _Position(turn_index, item_index), entries[item_index]

    async def _find_first_position(self, item_id: str) -> _Position | None:
        for turn_index in await self._source.find_turn_indexes(item_id):
            if await self._load_entries(turn_index) is None:
                break
            if item_id in self._item_indexes_by_id:
                return _Position(turn_index, self._item_indexes_by_id[item_id])
        return None

    async def _load_entries(self, turn_index: int) -> list[JsonObject] | None:
        """Return the turn's encoded items in page order. Only the last loaded turn stays in memory."""
        if turn_index != self._loaded_turn_index:
            items = await self._source.load_items(turn_index)
            entries = encode_items(items or [])
            if self._source.is_descending:
                entries.reverse()
            self._loaded_turn_index = turn_index
            self._loaded_entries = None if items is None else entries
            self._item_indexes_by_id = {entry["id"]: index for index, entry in reversed(list(enumerate(entries)))}
        return self._loaded_entries
