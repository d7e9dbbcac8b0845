"""Streams a background response: from its journal while it runs, and from its stored record once it has ended."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from compression import zstd

from msgspec.structs import replace

from tokenbus.apis.responses.encoder import QUEUED_EVENT_COUNT
from tokenbus.apis.responses.interruption import InterruptionEncoder
from tokenbus.apis.sse import KEEP_ALIVE_COMMENT, parse_events
from tokenbus.bus import subjects
from tokenbus.bus.connection import BROKER_ERRORS, Connection
from tokenbus.coordinator.request_state import KEEP_ALIVE_INTERVAL_S
from tokenbus.schemas.errors import INTERNAL_ERROR, ApiError, ErrorInfo, make_unavailable_error
from tokenbus.schemas.stored.journals import EventsEntry
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER, StoredResponse
from tokenbus.storage.journal import Journal
from tokenbus.storage.keys import make_event_journal_prefix
from tokenbus.storage.responses import ResponseStore

log = logging.getLogger(__name__)

OUTAGE_TIMEOUT_S = 45  # How long a stream retries after a broker call has failed.
_POLL_INTERVAL_S = 0.5
_FINAL_POLL_INTERVAL_S = 0.005  # Between the last journal entry and the status update that follows it.
_SHUTTING_DOWN = make_unavailable_error("The server is shutting down.").info
_FAILED = ErrorInfo(500, "internal_error", "The background response failed.")


class BackgroundStream:
    def __init__(
        self,
        connection: Connection,
        store: ResponseStore,
        *,
        tenant: str,
        response: StoredResponse,
        starting_after: int,
        shutdown: asyncio.Event,
    ) -> None:
        self._connection = connection
        self._store = store
        self._tenant = tenant
        self._response = response
        self._starting_after = starting_after
        self._shutdown = shutdown
        self._journal_prefix = make_event_journal_prefix(tenant, response.id)
        self._journal = Journal(store.events_bucket, self._journal_prefix, EventsEntry)
        self._sequence_number = 0  # Of the first event after the non-final entries that were read.
        self._final_entry: EventsEntry | None = None
        self._echo: bytes | None = None

    async def read_events(self) -> AsyncIterator[bytes]:
        """Yield the events after `starting_after`. The last is a terminal event, or an `error` of this stream."""
        try:
            async with contextlib.aclosing(self._read_with_retry()) as chunks:
                async for data in chunks:
                    yield data.replace(ECHO_PLACEHOLDER, self._echo or b"")
            return
        except ApiError as error:
            error_info = error.info
        except Exception:
            log.exception("a background stream failed", extra={"request_id": self._response.id})
            error_info = INTERNAL_ERROR
        last_number = max(self._sequence_number - 1, self._starting_after)
        advice = f"The response is not affected. Retrieve it with `stream=true&starting_after={last_number}`."
        encoder = InterruptionEncoder(self._response.body, max(last_number + 1, 1))
        encoder.write_stream_error(replace(error_info, message=f"{error_info.message} {advice}"))
        yield encoder.drain_buffer()

    async def _read_with_retry(self) -> AsyncGenerator[bytes]:
        outage_deadline = None
        last_output_time = time.monotonic()
        async with self._watch_journal() as was_written:
            while True:
                if self._shutdown.is_set():
                    raise ApiError.from_info(_SHUTTING_DOWN)
                try:
                    if self._echo is None:
                        self._echo = await self._store.load_echo(self._tenant, self._response)
                    was_written.clear()
                    async for data in self._read_journal():
                        last_output_time = time.monotonic()
                        yield data
                    if not self._response.is_pending:
                        break
                    await self._wait_for_change(was_written)
                    outage_deadline = None
                except ApiError as error:
                    outage_deadline = outage_deadline or time.monotonic() + OUTAGE_TIMEOUT_S
                    if not error.info.is_outage or time.monotonic() >= outage_deadline:
                        raise
                    await asyncio.sleep(_POLL_INTERVAL_S)
                if time.monotonic() - last_output_time > KEEP_ALIVE_INTERVAL_S:
                    last_output_time = time.monotonic()
                    yield KEEP_ALIVE_COMMENT
        for data in self._get_final_events():
            yield data

    async def _read_journal(self) -> AsyncIterator[bytes]:
        """Yield the new events. The final entry is withheld until the response is stored with its final status."""
        if self._final_entry or self._response.event_frames:
            return
        async for entry in self._journal.read_new_entries():
            if entry.response:
                self._final_entry = entry
                return
            if entry.is_draft:
                continue
            self._sequence_number = entry.sequence_number
            if not entry.is_start_marker and entry.sequence_number > self._starting_after + 1:
                yield _skip_events(entry.data, self._starting_after)

    async def _wait_for_change(self, was_written: asyncio.Event) -> None:
        """Wait for a journal write. If there is none within the poll interval, read the response again."""
        try:
            timeout_s = _FINAL_POLL_INTERVAL_S if self._final_entry else _POLL_INTERVAL_S
            await asyncio.wait_for(was_written.wait(), timeout_s)
        except TimeoutError:
            current = await self._store.find(self._tenant, self._response.id)
            self._response = current.record if current else replace(self._response, status="cancelled")

    def _get_final_events(self) -> Iterator[bytes]:
        response = self._response
        if response.event_frames:
            for frame in response.event_frames:
                yield _skip_events(zstd.decompress(frame), max(self._starting_after, self._sequence_number - 1))
            return
        # The response was deleted, or was ended by a version that keeps the events only in the journal.
        if self._final_entry and response.status == "done":
            yield _skip_events(self._final_entry.data, self._starting_after)
            return
        encoder = InterruptionEncoder(response.body, max(self._sequence_number, QUEUED_EVENT_COUNT))
        if response.status == "cancelled":
            encoder.write_cancellation(output=[], usage=None)
        else:
            encoder.write_error(_FAILED)
        yield _skip_events(encoder.drain_buffer(), self._starting_after)

    @contextlib.asynccontextmanager
    async def _watch_journal(self) -> AsyncIterator[asyncio.Event]:
        """Set the event on each journal write. A KV write is a NATS message, so no consumer is needed."""
        was_written = asyncio.Event()

        async def handle_write(_: object) -> None:
            was_written.set()

        subject = f"$KV.{subjects.EVENTS_BUCKET}.{self._journal_prefix}.*"
        subscription = await self._connection.nats.subscribe(subject, cb=handle_write)
        try:
            yield was_written
        finally:
            with contextlib.suppress(*BROKER_ERRORS):
                await subscription.unsubscribe()


def _skip_events(data: bytes, starting_after: int) -> bytes:
    if starting_after < 0:
        return data
    return b"".join(
        event.encode()
        for event in parse_events(data)
        if event.sequence_number is None or event.sequence_number > starting_after
    )
