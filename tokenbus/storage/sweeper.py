"""Erases expired and unreferenced records from the responses bucket, and renews those of live conversations."""

import asyncio
import logging
import time
from typing import Literal

import msgspec
from cachetools import LRUCache

from tokenbus.bus.node import Node
from tokenbus.schemas.errors import ApiError
from tokenbus.storage import keys
from tokenbus.storage.conversations import ConversationStore
from tokenbus.storage.kv_store import StoredMessage, ignore_full_storage
from tokenbus.storage.responses import ResponseStore
from tokenbus.storage.retention import RetentionPolicy, select_unreachable_responses
from tokenbus.storage.stores import Stores

log = logging.getLogger(__name__)

_MAX_FIRST_SWEEP_DELAY_S = 60  # Short, so that frequent restarts do not prevent every sweep.
_MAX_CACHED_CONVERSATIONS = 50_000

type _ConversationStatus = Literal["live", "gone"]


class _ResponseLinks(msgspec.Struct):
    """The fields of StoredResponse that a sweep needs."""

    created: float
    parent_id: str | None = msgspec.field(name="parent")
    echo_digest: str = msgspec.field(default="", name="echo")
    status: str | None = None


_decode_links = msgspec.msgpack.Decoder(_ResponseLinks).decode


class Sweeper:
    """Sweeps periodically in one ingress. Concurrent sweeps are safe, and only duplicate the work."""

    def __init__(self, node: Node, stores: Stores) -> None:
        self._node = node
        self._responses = stores.responses
        self._conversations = stores.conversations
        self._sweep_task: asyncio.Task[None] | None = None
        node.connection.epoch_changed.connect(self._cancel_sweep)

    async def run(self) -> None:
        await asyncio.sleep(min(_MAX_FIRST_SWEEP_DELAY_S, self._responses.policy.sweep_interval_s))
        while True:
            start_time = time.monotonic()
            if self._is_leader():
                self._sweep_task = self._node.connection.start_task(self._sweep_bucket())
                await asyncio.wait([self._sweep_task])
            await asyncio.sleep(start_time + self._responses.policy.sweep_interval_s - time.monotonic())

    def _is_leader(self) -> bool:
        members = self._node.membership.members.values()
        return all(member.name > self._node.connection.name for member in members if member.role == "ingress")

    def _cancel_sweep(self) -> None:
        """A broker that is shutting down reports existing messages as missing, so the marks may be incomplete."""
        if self._sweep_task:
            self._sweep_task.cancel()

    async def _sweep_bucket(self) -> None:
        bucket = self._responses.bucket
        try:
            # Another ingress may have extended the retention period.
            policy = RetentionPolicy.from_ttl(max(bucket.ttl_s, await bucket.fetch_ttl_s()))
            await Sweep(self._responses, self._conversations, policy=policy, now=time.time()).run()
        except ApiError as error:
            log.warning("the sweep of expired responses failed, and will be retried: %s", error.info.message)
        except Exception:
            log.exception("the sweep of expired responses failed, and will be retried")


class Sweep:
    """One pass over the bucket. It reads a few messages at a time, so that it never delays a request by much."""

    def __init__(
        self, responses: ResponseStore, conversations: ConversationStore, *, policy: RetentionPolicy, now: float
    ) -> None:
        self._responses = responses
        self._conversations = conversations
        self._bucket = responses.bucket
        self._grace_start = now - policy.grace_s
        self._expired_before = self._grace_start - policy.retention_s
        self._renew_before = now - policy.renewal_age_s
        self._expired_parent_keys: dict[str, str | None] = {}
        self._expired_background_keys: set[str] = set()
        self._retained_parent_hashes: set[int] = set()
        self._referenced_echo_keys: set[str] = set()
        self._newest_echoes: dict[str, StoredMessage] = {}
        self._conversation_statuses = LRUCache[tuple[str, str], _ConversationStatus](_MAX_CACHED_CONVERSATIONS)

    async def run(self) -> None:
        async for message in self._bucket.scan_messages():
            tenant, segment, record_id = keys.parse_record_key(message.key)
            if segment == keys.CONVERSATION_SEGMENT:
                await self._visit_conversation_message(message, tenant, record_id)
            elif segment == keys.RESPONSE_SEGMENT:
                await self._visit_response(message, tenant)
            elif segment == keys.ECHOED_FIELDS_SEGMENT:
                await self._visit_echo(message)
        for key in select_unreachable_responses(self._expired_parent_keys, self._retained_parent_hashes):
            tenant, _, response_id = keys.parse_record_key(key)
            await self._responses.erase(tenant, response_id, is_background=key in self._expired_background_keys)
        for key, message in self._newest_echoes.items():
            assert message.header
            if key not in self._referenced_echo_keys and message.header.written_at < self._grace_start:
                await self._bucket.erase_message(message)  # Not by key: a writer may have rewritten it since the scan.

    async def _visit_response(self, message: StoredMessage, tenant: str) -> None:
        if message.header is None:
            return
        data = message.header.data
        if message.header.chunk_count > 1:
            if (entry := await self._bucket.get(message.key)) is None:
                return
            data = entry.data
        links = _decode_links(data)
        parent_key = keys.make_response_key(tenant, links.parent_id) if links.parent_id else None
        if links.created < self._expired_before:
            self._expired_parent_keys[message.key] = parent_key
            if links.status:
                self._expired_background_keys.add(message.key)
            return
        self._referenced_echo_keys.add(keys.make_echoed_fields_key(tenant, links.echo_digest))
        if parent_key:
            self._retained_parent_hashes.add(hash(parent_key))

    async def _visit_echo(self, message: StoredMessage) -> None:
        if message.header is None:
            return
        message.header.data = b""
        if previous_message := self._newest_echoes.get(message.key):
            await self._bucket.erase_message(previous_message, newest_header=message.header)
        self._newest_echoes[message.key] = message

    async def _visit_conversation_message(self, message: StoredMessage, tenant: str, conversation_id: str) -> None:
        status = self._conversation_statuses.get((tenant, conversation_id))
        if status is None:
            status = await self._load_conversation_status(tenant, conversation_id)
            self._conversation_statuses[tenant, conversation_id] = status
        if status == "gone":
            await self._bucket.erase_message(message)
        elif message.header and message.header.written_at < self._renew_before:
            with ignore_full_storage():
                await self._bucket.get(message.key, self._renew_before)

    async def _load_conversation_status(self, tenant: str, conversation_id: str) -> _ConversationStatus:
        """A record that exists but cannot be read keeps its conversation."""
        snapshot = await self._conversations.find(tenant, conversation_id)
        conversation_keys = keys.ConversationKeys(tenant, conversation_id)
        if snapshot is None:
            is_live = await self._bucket.has_revisions(conversation_keys.record_key)
        elif snapshot.last_used_at >= self._expired_before:
            is_live = True
        else:
            is_live = snapshot.tail is None and await self._bucket.has_revisions(conversation_keys.tail_key)
        return "live" if is_live else "gone"
