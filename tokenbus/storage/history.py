"""Loads the stored turns and items that a request refers to, and caches them.

A turn is one response's input and output items. A chain is the responses that `previous_response_id` links.
"""

import asyncio
import time
from collections.abc import AsyncIterator

from cachetools import LRUCache

from tokenbus.bus import subjects
from tokenbus.bus.connection import Connection
from tokenbus.schemas.agent import MCP_LIST_TOOLS_ID_PREFIX
from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.ids import get_response_id, is_response_id
from tokenbus.schemas.request import ChatInput, RequestParams
from tokenbus.schemas.stored.items import Item, ItemReference, assign_item_ids
from tokenbus.schemas.stored.responses import StoredTurn
from tokenbus.schemas.stored.tokens import SampledTokens
from tokenbus.storage.conversations import ConversationSnapshot, ConversationStore
from tokenbus.storage.keys import make_chain_version_key, make_response_key
from tokenbus.storage.kv_store import KeyValueStore
from tokenbus.storage.retention import RetentionPolicy
from tokenbus.storage.turn_cache import TurnCache

MAX_CACHE_BYTES = 64 * 2**20
_MAX_TRACKED_CHAINS = 10_000


class HistoryLoader:
    def __init__(self, connection: Connection) -> None:
        self._bucket = KeyValueStore(connection, subjects.RESPONSES_BUCKET, ttl_s=None)
        self.cache = TurnCache(self._bucket, MAX_CACHE_BYTES)
        self._last_versions = LRUCache[str, int | None](_MAX_TRACKED_CHAINS)  # By version key.
        self._conversations = ConversationStore(self._bucket, connection.start_task)
        for clear_cache in (self.cache.clear, self._last_versions.clear, self._conversations.clear_cache):
            connection.epoch_changed.connect(clear_cache)

    async def load_history(
        self, params: RequestParams, chat_input: ChatInput, retention_s: float
    ) -> tuple[list[Item], list[SampledTokens]]:
        """Return the items and sampled tokens of the stored turns that `chat_input` continues, followed by its own."""
        items = chat_input.items
        sampled_tokens = chat_input.sampled_tokens
        if turns := await self._load_previous_turns(params, chat_input, retention_s):
            items = [item for turn in turns for item in (*turn.input, *turn.output)] + items
            sampled_tokens = [tokens for turn in turns for tokens in turn.sampled_tokens] + sampled_tokens
        items = await self.resolve_references(params.tenant, items, retention_s=retention_s, now=params.created)
        return items, sampled_tokens

    async def resolve_references(self, tenant: str, items: list[Item], retention_s: float, now: float) -> list[Item]:
        """Return `items` with each ItemReference replaced by the stored items that have its id."""
        referenced_ids = [item.id or "" for item in items if isinstance(item, ItemReference)]
        if not referenced_ids:
            return items
        stored_items_by_id: dict[str | None, list[Item]] = {}
        response_ids = set(map(get_response_id, referenced_ids))  # An item's id contains the id of its response.
        for response_id in filter(is_response_id, response_ids):
            _, turn = await self._load_turn_and_version(tenant, response_id)
            if turn is None or turn.created + retention_s < now:
                continue
            for item in (*assign_item_ids(turn.input, turn.id), *turn.output):
                if get_response_id(item.id or "") == response_id:  # Skip copies of other responses' items.
                    stored_items_by_id.setdefault(item.id, []).append(item)
        for item_id in referenced_ids:
            # An MCP tool listing is not stored, because each request lists the server's tools again.
            if item_id not in stored_items_by_id and not item_id.startswith(f"{MCP_LIST_TOOLS_ID_PREFIX}_"):
                raise _make_item_not_found_error(item_id)
        resolved_items: list[Item] = []
        for item in items:
            if isinstance(item, ItemReference):
                resolved_items += stored_items_by_id.get(item.id, ())
            else:
                resolved_items.append(item)
        return resolved_items

    async def iterate_ancestor_keys(self, tenant: str, response: StoredTurn) -> AsyncIterator[tuple[str, int | None]]:
        """Yield the key and cache version of each turn that precedes `response` in its chain, newest first."""
        if response.parent_id is None:
            return
        version = await self._bucket.get_revision(make_chain_version_key(tenant, response.id))
        turn = response
        while turn.parent_id:
            key = make_response_key(tenant, turn.parent_id)
            turn = _require_finished(await self.cache.load_turn(key, version), turn.parent_id, response.parent_id)
            yield key, version
        if turn.conversation_id:
            snapshot = await self._conversations.get(tenant, turn.conversation_id)
            for index in reversed(range(await self._count_seen_turns(snapshot, turn))):
                yield snapshot.make_turn_key(index), None

    async def _load_chain(self, params: RequestParams, last_id: str, retention_s: float) -> list[StoredTurn]:
        """Return the turns up to and including the response `last_id`, oldest first.

        If `params.store` is true, restart the TTL of the turns that would expire before the new response.
        """
        if not is_response_id(last_id):
            raise _make_response_not_found_error(last_id, missing_id=last_id)
        tenant = params.tenant
        version, turn = await self._load_turn_and_version(tenant, last_id)
        # Only the last response must be within its retention period: it keeps its ancestors readable.
        if turn and turn.created + retention_s < params.created:
            turn = None
        turn = _require_finished(turn, last_id, last_id)
        renew_before = time.time() - RetentionPolicy(retention_s).renewal_age_s if params.store else 0
        if turn.created < renew_before:
            await self.cache.load_turn(make_response_key(tenant, last_id), version, renew_before)
        if version is None and turn.parent_id and params.store:
            version = await self.cache.create_version(make_chain_version_key(tenant, last_id))
        turns = [turn]  # Newest first.
        while turn.parent_id:
            parent = await self.cache.load_turn(make_response_key(tenant, turn.parent_id), version, renew_before)
            turn = _require_finished(parent, turn.parent_id, last_id)
            turns.append(turn)
        turns.reverse()
        if not turn.conversation_id:
            return turns
        snapshot = await self._conversations.get(tenant, turn.conversation_id)
        return await self._conversations.load_turns(snapshot, await self._count_seen_turns(snapshot, turn)) + turns

    async def _count_seen_turns(self, snapshot: ConversationSnapshot, response: StoredTurn) -> int:
        """Return how many of the conversation's first turns were in the prompt of `response`."""
        if response.conversation_turn_count is not None:
            return response.conversation_turn_count
        # A record of an earlier release has no count. Its prompt had at most the turns that precede its own.
        own_index = await self._conversations.find_turn_index(snapshot, response.id)
        if own_index is not None:
            return own_index
        # A failed or cancelled response has no turn, so only its timestamp remains.
        for index in range(snapshot.turn_count):
            turn = await self._conversations.load_turn(snapshot, index)
            if turn and turn.created > response.created:
                return index
        return snapshot.turn_count

    async def _load_previous_turns(
        self, params: RequestParams, chat_input: ChatInput, retention_s: float
    ) -> list[StoredTurn]:
        if chat_input.conversation_id is not None:
            snapshot = await self._conversations.get(params.tenant, chat_input.conversation_id)
            return await self._conversations.load_turns(snapshot, chat_input.conversation_turn_count)
        if chat_input.previous_response_id is None:
            return []
        return await self._load_chain(params, chat_input.previous_response_id, retention_s)

    async def _load_turn_and_version(self, tenant: str, response_id: str) -> tuple[int | None, StoredTurn | None]:
        """Return the current cache version of the response's chain, and the response's turn."""
        key = make_response_key(tenant, response_id)
        version_key = make_chain_version_key(tenant, response_id)
        # Both reads run concurrently, so the turn is cached under the last version that this process has seen.
        last_version = self._last_versions.get(version_key)
        version, turn = await asyncio.gather(
            self._bucket.get_revision(version_key), self.cache.load_turn(key, last_version)
        )
        self._last_versions[version_key] = version
        if last_version and version != last_version:
            turn = await self.cache.load_turn(key, version)
        return version, turn


def _require_finished(turn: StoredTurn | None, response_id: str, last_id: str) -> StoredTurn:
    """Return `turn`, which was loaded for `response_id` in the chain that ends with `last_id`, or raise a 400."""
    if turn is None:
        raise _make_response_not_found_error(last_id, missing_id=response_id)
    if turn.is_pending:
        message = f"The response {quote_text(response_id)} has not finished yet."
        raise make_bad_request_error(message, "previous_response_id")
    return turn


def _make_item_not_found_error(item_id: str) -> ApiError:
    message = f"The item {quote_text(item_id)} was not found. Only stored responses' items can be referred to."
    return make_bad_request_error(message, "input", "item_not_found")


def _make_response_not_found_error(last_id: str, missing_id: str) -> ApiError:
    if missing_id == last_id:
        reason = "was not found: it was never stored, was deleted or has expired"
    else:
        reason = f"continues {quote_text(missing_id)}, which was deleted or has expired"
    message = f"The response {quote_text(last_id)} {reason}."
    return make_bad_request_error(message, "previous_response_id", "response_not_found")
