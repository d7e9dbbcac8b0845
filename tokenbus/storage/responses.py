"""Stores the responses of the Responses API."""

import asyncio
import time
from collections.abc import Callable
from datetime import timedelta
from hashlib import sha256

import msgspec
from cachetools import LRUCache

from tokenbus.bus import subjects
from tokenbus.bus.connection import Connection
from tokenbus.schemas.errors import make_not_found_error
from tokenbus.schemas.ids import is_response_id
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.storage.keys import make_chain_version_key, make_echoed_fields_key, make_response_key
from tokenbus.storage.kv_store import KeyValueStore, RevisionedRecord, make_key
from tokenbus.storage.retention import DEFAULT_RETENTION_S, MAX_CONCURRENT_DELETES, RetentionPolicy
from tokenbus.storage.turn_cache import invalidate_cached_turns

MAX_EVENTS_TTL_S = timedelta(days=2).total_seconds()
_MAX_TRACKED_ECHOES = 10_000


class ResponseStore:
    def __init__(self, connection: Connection, retention_s: float | None) -> None:
        ttl_s = None
        events_ttl_s = None
        if connection.role == "ingress":  # Only an ingress creates the buckets and sets their TTL.
            ttl_s = RetentionPolicy(retention_s or DEFAULT_RETENTION_S).ttl_s
            events_ttl_s = min(ttl_s, MAX_EVENTS_TTL_S)
        # A start without --retention must not delete what was stored under a longer retention period.
        self.bucket = KeyValueStore(
            connection, subjects.RESPONSES_BUCKET, ttl_s=ttl_s, may_shorten_ttl=retention_s is not None
        )
        self.events_bucket = KeyValueStore(connection, subjects.EVENTS_BUCKET, events_ttl_s)
        self._echo_write_times = LRUCache[str, float](_MAX_TRACKED_ECHOES)
        self._delete_slots = asyncio.Semaphore(MAX_CONCURRENT_DELETES)
        connection.epoch_changed.connect(self._echo_write_times.clear)

    @property
    def policy(self) -> RetentionPolicy:
        return RetentionPolicy.from_ttl(self.bucket.ttl_s)

    @property
    def retention_s(self) -> float:
        return self.policy.retention_s

    async def ensure_buckets(self) -> None:
        await self.bucket.ensure_bucket()
        await self.events_bucket.ensure_bucket()

    async def put(self, tenant: str, response: StoredResponse, echo: bytes) -> None:
        """Store `response`. `echo` holds its `instructions`, `tools` and `text`, and is stored once per digest."""
        response.echo_digest = sha256(echo).hexdigest()
        now = time.time()
        key = make_echoed_fields_key(tenant, response.echo_digest)
        if self._echo_write_times.get(key, 0) < now - self.policy.echo_rewrite_age_s:
            await self.bucket.put(key, echo)
            self._echo_write_times[key] = now
        await self.replace(tenant, response, revision=None)

    async def replace(self, tenant: str, response: StoredResponse, revision: int | None) -> None:
        """Overwrite the response. Raise RevisionConflictError if `revision` is neither None nor current."""
        await self.bucket.put(make_response_key(tenant, response.id), msgspec.msgpack.encode(response), revision)

    async def find(self, tenant: str, response_id: str) -> RevisionedRecord[StoredResponse] | None:
        return await self.update(tenant, response_id, lambda _: None)

    async def update(
        self, tenant: str, response_id: str, modify: Callable[[StoredResponse], StoredResponse | None]
    ) -> RevisionedRecord[StoredResponse] | None:
        """Atomically replace the response with the result of `modify`, unless that is None.

        Return the stored response, or None if it does not exist or has expired.
        """

        async def modify_if_retained(response: StoredResponse | None) -> StoredResponse | None:
            return modify(response) if response and self._is_retained(response) else None

        if not is_response_id(response_id):
            return None
        stored = await self.bucket.update_record(
            make_response_key(tenant, response_id), StoredResponse, modify_if_retained
        )
        return stored if stored and self._is_retained(stored.record) else None

    def _is_retained(self, response: StoredResponse) -> bool:
        return response.created + self.retention_s >= time.time()

    async def get_revision(self, tenant: str, response_id: str) -> int | None:
        return await self.bucket.get_revision(make_response_key(tenant, response_id))

    async def load_echo(self, tenant: str, response: StoredResponse) -> bytes:
        if entry := await self.bucket.get(make_echoed_fields_key(tenant, response.echo_digest)):
            return entry.data
        raise make_not_found_error("response_not_found", response.id)

    async def delete(self, tenant: str, response_id: str) -> bool:
        """Delete the response, and return whether it existed and was within its retention period.

        An expired response that its descendants have renewed is deleted too.
        """
        if not is_response_id(response_id):
            return False
        key = make_response_key(tenant, response_id)
        async with self._delete_slots:
            if await self.bucket.get_revision(key) is None:
                return False
            response = await self.bucket.load_record(key, StoredResponse)  # None after an interrupted delete.
            async with invalidate_cached_turns(self.bucket, make_chain_version_key(tenant, response_id)):
                await self.erase(tenant, response_id, is_background=response is None or response.status is not None)
        return response is not None and self._is_retained(response)

    async def erase(self, tenant: str, response_id: str, *, is_background: bool) -> None:
        """Erase the response, and the request and journals of a background response, from the disk."""
        await self.bucket.delete(make_response_key(tenant, response_id))
        if is_background:
            await self.events_bucket.delete_descendants(make_key(tenant, response_id))
