"""Stores the conversations of the Conversations API as append-only logs of turns.

- Conversation: the metadata. The conversation exists for as long as this record does.
- ConversationTail: the number of turns.
- StoredTurn: one per index. Only one writer can create it, and the index of a turn never changes.
- Item locator: the indexes of the turns that may contain an item id.
"""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from http import HTTPStatus
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import msgspec
from msgspec.structs import replace

from tokenbus.schemas.errors import ApiError, make_not_found_error
from tokenbus.schemas.ids import generate_ordered_id, is_ordered_id
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.responses import Conversation, ConversationTail, StoredTurn
from tokenbus.storage.keys import ConversationKeys
from tokenbus.storage.kv_store import ABSENT_REVISION, KeyValueStore, RevisionConflictError, ignore_full_storage
from tokenbus.storage.retention import MAX_CONCURRENT_DELETES, RetentionPolicy
from tokenbus.storage.turn_cache import TurnCache, invalidate_cached_turns

log = logging.getLogger(__name__)

MAX_CACHE_BYTES = 32 * 2**20
# A delete erases this many turns before it returns, and the others afterward.
MAX_INLINE_ERASED_TURNS = 32
_MAX_CONCURRENT_CALLS = 16

_encode = msgspec.msgpack.encode

type TaskStarter = Callable[[Coroutine[Any, Any, None]], object]


class ConversationSnapshot(NamedTuple):
    """A conversation as of one read. Turns that are appended later have higher indexes."""

    keys: ConversationKeys
    record: Conversation
    tail: ConversationTail | None  # None until the first append.

    @property
    def turn_count(self) -> int:
        return max(len(self.record.turn_keys), self.tail.turn_count if self.tail else 0)

    @property
    def last_used_at(self) -> float:
        return max(self.record.last_used_at, self.tail.last_used_at if self.tail else 0)

    def make_turn_key(self, index: int) -> str:
        listed_keys = self.record.turn_keys
        if index < len(listed_keys):
            return self.keys.make_listed_turn_key(listed_keys[index])
        return self.keys.make_turn_key(index)


class ConversationStore:
    def __init__(self, bucket: KeyValueStore, start_task: TaskStarter) -> None:
        self._bucket = bucket
        self._start_task = start_task
        self._cache = TurnCache(bucket, MAX_CACHE_BYTES)
        # Without these, each of N concurrent appends would conflict with up to N others.
        self._append_locks = WeakValueDictionary[str, asyncio.Lock]()
        self._delete_slots = asyncio.Semaphore(MAX_CONCURRENT_DELETES)

    def clear_cache(self) -> None:
        self._cache.clear()

    async def create(self, tenant: str, metadata: dict[str, str]) -> Conversation:
        now = time.time()
        conversation = Conversation(
            version=2, id=generate_ordered_id("conv_"), created=int(now), last_used_at=now, metadata=metadata
        )
        await self._bucket.put(ConversationKeys(tenant, conversation.id).record_key, _encode(conversation))
        return conversation

    async def get(self, tenant: str, conversation_id: str) -> ConversationSnapshot:
        """Raise a 404 if the conversation does not exist or has expired."""
        snapshot = await self.find(tenant, conversation_id)
        retention_s = RetentionPolicy.from_ttl(self._bucket.ttl_s).retention_s
        if snapshot is None or snapshot.last_used_at + retention_s <= time.time():
            raise make_not_found_error("conversation_not_found", conversation_id)
        return snapshot

    async def find(self, tenant: str, conversation_id: str) -> ConversationSnapshot | None:
        """Return the conversation, even if it has expired."""
        if not is_ordered_id(conversation_id):  # A client's text must never become part of a subject.
            return None
        keys = ConversationKeys(tenant, conversation_id)
        record, tail = await asyncio.gather(
            self._bucket.load_record(keys.record_key, Conversation),
            self._bucket.load_record(keys.tail_key, ConversationTail),
        )
        return ConversationSnapshot(keys, record, tail) if record else None

    async def pin_turns(self, call: ResponsesCall) -> ResponsesCall:
        """Return `call` limited to the current turns of its conversation, which all its steps and retries then see."""
        conversation_id = call.chat_input.conversation_id
        if conversation_id is None:
            return call
        snapshot = await self.get(call.params.tenant, conversation_id)
        return replace(call, chat_input=replace(call.chat_input, conversation_turn_count=snapshot.turn_count))

    async def set_metadata(self, tenant: str, conversation_id: str, metadata: dict[str, str]) -> Conversation:
        async def replace_metadata(stored: Conversation | None) -> Conversation:
            if stored is None:
                raise make_not_found_error("conversation_not_found", conversation_id)
            return replace(stored, metadata=metadata, last_used_at=time.time())

        key = (await self.get(tenant, conversation_id)).keys.record_key
        updated = await self._bucket.update_record(key, Conversation, replace_metadata)
        assert updated
        await self._bucket.erase_old_revisions(key)
        return updated.record

    async def load_turn(self, snapshot: ConversationSnapshot, index: int) -> StoredTurn | None:
        """Return the turn at `index`, or None if all of its items were deleted."""
        turn = await self._bucket.load_record(snapshot.make_turn_key(index), StoredTurn)
        if turn is None:
            await self._require_existence(snapshot)
        return turn

    async def load_turns(self, snapshot: ConversationSnapshot, turn_count: int | None = None) -> list[StoredTurn]:
        """Return the first `turn_count` turns, or all of them, through the cache."""
        turn_keys = [
            snapshot.make_turn_key(index) for index in range(snapshot.turn_count if turn_count is None else turn_count)
        ]
        if not turn_keys:
            return []
        version_key = snapshot.keys.version_key
        version = await self._bucket.get_revision(version_key) or await self._cache.create_version(version_key)
        turns = {key: self._cache.get_turn(key, version) for key in turn_keys}
        uncached_keys = [key for key, turn in turns.items() if turn is None]
        for batch in itertools.batched(uncached_keys, _MAX_CONCURRENT_CALLS, strict=False):
            loaded_turns = await asyncio.gather(*(self._cache.load_turn(key, version) for key in batch))
            turns.update(zip(batch, loaded_turns, strict=True))
        if not all(turns.values()):
            await self._require_existence(snapshot)
        return [turn for turn in turns.values() if turn]

    async def find_turn_indexes(self, snapshot: ConversationSnapshot, item_id: str) -> list[int]:
        """Return the ascending indexes of the turns that may contain `item_id`. No other turn does."""
        with ignore_full_storage():
            await self._upgrade_record(snapshot)
            indexes = await self._bucket.load_record(snapshot.keys.make_locator_key(item_id), list[int])
            return [index for index in indexes or () if index < snapshot.turn_count]
        return list(range(snapshot.turn_count))

    async def find_turn_index(self, snapshot: ConversationSnapshot, turn_id: str) -> int | None:
        for index in await self.find_turn_indexes(snapshot, turn_id):
            if await self._has_turn(snapshot, index, turn_id):
                return index
        return None

    async def append_turn(self, tenant: str, conversation_id: str, turn: StoredTurn) -> None:
        """Append `turn` to the conversation, unless it already has a turn with that id."""
        async with self._append_locks.setdefault(conversation_id, asyncio.Lock()):
            snapshot = await self._upgrade_record(await self.get(tenant, conversation_id))
            if await self.find_turn_index(snapshot, turn.id) is not None:
                return
            index = snapshot.turn_count
            while not await self._create_turn(snapshot, index, turn):
                index += 1
            await self._advance_tail(snapshot, index + 1)

    async def delete_item(self, tenant: str, conversation_id: str, item_id: str) -> Conversation:
        """Erase the item from the first turn that contains it, or raise a 404."""
        async with self._delete_slots:
            snapshot = await self.get(tenant, conversation_id)
            for index in await self.find_turn_indexes(snapshot, item_id):
                if await self._remove_item(snapshot, index, item_id):
                    with ignore_full_storage():
                        await self._advance_tail(snapshot, snapshot.turn_count)
                    return snapshot.record
        raise make_not_found_error("item_not_found", item_id)

    async def delete(self, tenant: str, conversation_id: str) -> None:
        """Erase the conversation and its turns. The sweeper erases its other records, which hold no client text."""
        async with self._delete_slots:
            snapshot = await self.get(tenant, conversation_id)
            await self._bucket.delete(snapshot.keys.record_key)
            indexes = range(snapshot.turn_count + 1)  # An interrupted append leaves a turn after the counted ones.
            await self._erase_turns(snapshot, indexes[:MAX_INLINE_ERASED_TURNS])
        if remaining_indexes := indexes[MAX_INLINE_ERASED_TURNS:]:
            self._start_task(self._erase_turns(snapshot, remaining_indexes))

    async def _erase_turns(self, snapshot: ConversationSnapshot, indexes: Iterable[int]) -> None:
        try:
            for index in indexes:
                await self._bucket.delete(snapshot.make_turn_key(index))
        except ApiError as error:  # The conversation is deleted regardless.
            log.warning("the next sweep will erase the turns of %s: %s", snapshot.record.id, error.info.message)

    async def _require_existence(self, snapshot: ConversationSnapshot) -> None:
        """Raise a 404 if the conversation was deleted after `snapshot` was read."""
        if await self._bucket.get_revision(snapshot.keys.record_key) is None:
            raise make_not_found_error("conversation_not_found", snapshot.record.id)

    async def _has_turn(self, snapshot: ConversationSnapshot, index: int, turn_id: str) -> bool:
        turn = await self.load_turn(snapshot, index)
        return turn is not None and turn.id == turn_id

    async def _create_turn(self, snapshot: ConversationSnapshot, index: int, turn: StoredTurn) -> bool:
        """Store `turn` at `index`. Return False if a different turn is there."""
        await self._add_locators(snapshot, index, turn)  # First, so that a visible turn always has its locators.
        try:
            await self._bucket.put(snapshot.make_turn_key(index), _encode(turn), ABSENT_REVISION)
        except RevisionConflictError:
            return await self._has_turn(snapshot, index, turn.id)
        return True

    async def _add_locators(self, snapshot: ConversationSnapshot, index: int, turn: StoredTurn) -> None:
        async def add_index(indexes: list[int] | None) -> list[int]:
            return sorted({*(indexes or ()), index})

        async def update_locator(key: str) -> None:
            updated = await self._bucket.update_record(key, list[int], add_index)
            if updated and len(updated.record) > 1:
                await self._bucket.erase_old_revisions(key)

        ids = [turn.id, *(item.id for item in (*turn.input, *turn.output) if item.id)]
        locator_keys = set(map(snapshot.keys.make_locator_key, ids))
        for batch in itertools.batched(locator_keys, _MAX_CONCURRENT_CALLS, strict=False):
            await asyncio.gather(*map(update_locator, batch))

    async def _upgrade_record(self, snapshot: ConversationSnapshot) -> ConversationSnapshot:
        """Write the locators of a version 1 conversation, and return its current snapshot."""

        async def upgrade_record(stored: Conversation | None) -> Conversation | None:
            if stored is None or stored.version == 2:
                return None
            current = snapshot._replace(record=stored)
            for index in range(len(stored.turn_keys)):
                if turn := await self.load_turn(current, index):
                    await self._add_locators(current, index, turn)
            return replace(stored, version=2)

        if snapshot.record.version == 2:
            return snapshot
        updated = await self._bucket.update_record(snapshot.keys.record_key, Conversation, upgrade_record)
        if updated is None:
            raise make_not_found_error("conversation_not_found", snapshot.record.id)
        tail = await self._bucket.load_record(snapshot.keys.tail_key, ConversationTail)
        return ConversationSnapshot(snapshot.keys, updated.record, tail)

    async def _advance_tail(self, snapshot: ConversationSnapshot, turn_count: int) -> None:
        """Raise the stored count to at least `turn_count`, and restart the retention period."""

        async def merge_tail(stored: ConversationTail | None) -> ConversationTail:
            stored = stored or ConversationTail(turn_count=0, last_used_at=0)
            return ConversationTail(
                turn_count=max(stored.turn_count, turn_count), last_used_at=max(stored.last_used_at, time.time())
            )

        await self._bucket.update_record(snapshot.keys.tail_key, ConversationTail, merge_tail)

    async def _remove_item(self, snapshot: ConversationSnapshot, index: int, item_id: str) -> bool:
        """Return whether the turn at `index` contained the item."""
        key = snapshot.make_turn_key(index)
        while entry := await self._bucket.get(key):
            turn = msgspec.msgpack.decode(entry.data, type=StoredTurn)
            if all(item.id != item_id for item in (*turn.input, *turn.output)):
                break
            with contextlib.suppress(RevisionConflictError):
                async with invalidate_cached_turns(self._bucket, snapshot.keys.version_key):
                    await self._replace_turn(key, _copy_without_item(turn, item_id), entry.revision)
                return True
        return False

    async def _replace_turn(self, key: str, turn: StoredTurn, revision: int) -> None:
        try:
            await self._bucket.put(key, _encode(turn), revision)
        except ApiError as error:
            if error.info.status != HTTPStatus.INSUFFICIENT_STORAGE or turn.input or turn.output:
                raise
            await self._bucket.delete(key)
        else:
            await self._bucket.erase_old_revisions(key)


def _copy_without_item(turn: StoredTurn, item_id: str) -> StoredTurn:
    """The copy also lacks the sampled tokens, which may include the item's."""
    return replace(
        turn,
        input=[item for item in turn.input if item.id != item_id],
        output=[item for item in turn.output if item.id != item_id],
        sampled_tokens=[],
    )
