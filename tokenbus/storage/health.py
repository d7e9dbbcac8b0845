"""Checks for the readiness probe that JetStream stores a message and reads it back."""

import asyncio
import time

from nats.js.errors import NotFoundError

from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.schemas.errors import ApiError, make_unavailable_error
from tokenbus.storage.jetstream import ensure_replica_count, make_storage_full_error, stream_failed

STREAM_NAME = "tokenbus_health"
RESULT_TTL_S = 0.5  # Readiness needs no API key, so its requests must not cause a write each.
STREAM_FAILURE_TTL_S = 5
_SUBJECT = "tokenbus.health"
_MAX_MESSAGE_COUNT = 100  # More than the number of ingresses that probe at the same time.
_TRY_COUNT = 2  # One timeout can be caused by load.


class StorageProbe:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._failure_reason: str | None = None
        self._expiry_time = 0.0
        self._is_stream_verified = False
        stream_failed.connect(self._record_stream_failure)

    async def check_writable(self) -> None:
        """Raise a 503 that gives the reason if the store is full or failing."""
        async with self._lock:
            if time.monotonic() >= self._expiry_time:
                self._failure_reason = await self._find_failure_reason()
                self._expiry_time = time.monotonic() + RESULT_TTL_S
        if self._failure_reason:
            raise make_unavailable_error(self._failure_reason)

    def _record_stream_failure(self, error: ApiError) -> None:
        self._failure_reason = str(error)
        self._expiry_time = time.monotonic() + STREAM_FAILURE_TTL_S

    async def _find_failure_reason(self) -> str | None:
        reason = None
        for _ in range(_TRY_COUNT):
            try:
                await self._write_and_read()
            except BROKER_ERRORS as error:
                if storage_error := make_storage_full_error(error):
                    return str(storage_error)
                self._is_stream_verified = False
                reason = f"JetStream cannot store and read a message: {str(error) or type(error).__name__}."
            else:
                return None
        return reason

    async def _write_and_read(self) -> None:
        jetstream = self._connection.jetstream
        if not self._is_stream_verified:
            await self._ensure_stream()
            self._is_stream_verified = True
        acknowledgement = await jetstream.publish(_SUBJECT, b"probe")
        await jetstream.get_msg(STREAM_NAME, acknowledgement.seq)

    async def _ensure_stream(self) -> None:
        jetstream = self._connection.jetstream
        try:
            await ensure_replica_count(self._connection, (await jetstream.stream_info(STREAM_NAME)).config)
        except NotFoundError:
            await jetstream.add_stream(
                name=STREAM_NAME,
                subjects=[_SUBJECT],
                max_msgs=_MAX_MESSAGE_COUNT,
                num_replicas=self._connection.replicas,
            )
