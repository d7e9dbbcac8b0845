"""Queues, cancels and commits background responses, whose events a jobs worker writes to a journal."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from msgspec.structs import replace

from tokenbus.apis.responses.encoder import QUEUED_EVENT_COUNT, ResponsesEncoder
from tokenbus.apis.responses.interruption import PartialOutput
from tokenbus.bus.connection import Connection
from tokenbus.schemas.encoder_options import ResponsesOptions
from tokenbus.schemas.errors import ApiError, make_bad_request_error
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.jobs import BackgroundJob
from tokenbus.schemas.stored.journals import EventsEntry, SettledRequest, StepEntry
from tokenbus.schemas.stored.responses import JobStatus, StoredResponse
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service.background_stream import BackgroundStream
from tokenbus.service.conversation_turns import append_to_conversation
from tokenbus.service.event_journal import EventJournal
from tokenbus.service.response_stream import make_stored_response
from tokenbus.storage.journal import Journal
from tokenbus.storage.keys import make_background_step_journal_prefix, make_event_journal_prefix, make_request_body_key
from tokenbus.storage.kv_store import RevisionConflictError, make_key
from tokenbus.storage.stores import Stores


class BackgroundService:
    def __init__(self, connection: Connection, stores: Stores) -> None:
        self._connection = connection
        self._stores = stores
        self._store = stores.responses
        self._shutdown = asyncio.Event()

    def open_event_journal(self, tenant: str, response_id: str) -> EventJournal:
        prefix = make_event_journal_prefix(tenant, response_id)
        return EventJournal(Journal(self._store.events_bucket, prefix, EventsEntry))

    def open_step_journal(self, tenant: str, response_id: str) -> Journal[StepEntry]:
        return Journal(self._store.events_bucket, make_background_step_journal_prefix(tenant, response_id), StepEntry)

    async def load_request_body(self, tenant: str, response_id: str) -> bytes | None:
        entry = await self._store.events_bucket.get(make_request_body_key(tenant, response_id))
        return entry.data if entry else None

    async def has_events(self, tenant: str, response_id: str) -> bool:
        # The journal is deleted after the record has its events, so it is read first.
        if await anext(self.open_event_journal(tenant, response_id).read_new_entries(), None):
            return True
        current = await self._store.find(tenant, response_id)
        return bool(current and current.record.event_frames)

    async def submit(self, call: ResponsesCall, request_body: bytes, settled_request: SettledRequest) -> StoredResponse:
        """Return the queued response once its job is durable."""
        params = call.params
        assert isinstance(params.encoder_options, ResponsesOptions)
        encoder = ResponsesEncoder(params, params.encoder_options)
        response = make_stored_response(call, encoder.write_queued_events(), status="queued")
        first_entry = EventsEntry(
            data=encoder.drain_buffer(), sequence_number=encoder.sequence_number, settled_request=settled_request
        )
        await asyncio.gather(
            self._store.events_bucket.put(make_request_body_key(params.tenant, params.id), request_body),
            self.open_event_journal(params.tenant, params.id).append_entry(first_entry),
            self._store.put(params.tenant, response, call.echo),
        )
        await self._stores.job_queue.enqueue_job(BackgroundJob(tenant=params.tenant, id=params.id))
        return response

    async def cancel(self, tenant: str, response_id: str) -> None:
        """End the response with its journaled output, unless the journal already has a final entry."""
        current = await self._store.find(tenant, response_id)
        if current is None:
            return
        if current.record.status is None:
            raise make_bad_request_error("Only a response that was created with `background: true` can be cancelled.")
        if current.record.is_pending:
            await self.commit(tenant, response_id, await self._append_cancellation(tenant, current.record))
            # The jobs worker deletes the journals, whose final entry makes its own writes fail until then.
            await self._erase_request_body(tenant, response_id)

    async def commit(self, tenant: str, response_id: str, journal: EventJournal) -> None:
        """Apply the final entry of `journal` to the conversation, and then to the stored response.

        It is idempotent, and the job stays queued until it has succeeded, so a crash only delays it.
        """
        current = await self._store.find(tenant, response_id)
        if current is None or not current.record.is_pending:
            return
        final_entry = journal.final_entry
        assert final_entry and final_entry.response
        try:
            await append_to_conversation(self._stores, tenant, final_entry.response)
        except ApiError as error:
            if error.info.is_retryable or error.info.is_outage:
                raise
            if error.info.code != "conversation_not_found":  # The conversation may have been deleted in the meantime.
                final_entry = journal.make_failure_entry(current.record, error.info)
        assert final_entry.response
        status: JobStatus = "cancelled" if final_entry.response.status == "cancelled" else "done"
        response = replace(
            final_entry.response,
            status=status,
            echo_digest=current.record.echo_digest,
            event_frames=journal.compress_events(final_entry),
        )
        await self._store.update(tenant, response_id, lambda stored: response if stored.is_pending else None)

    async def delete_job_state(self, tenant: str, response_id: str, response: StoredResponse | None) -> None:
        """Delete the request and the journals of the ended `response`, which is None if it was deleted."""
        await self._erase_request_body(tenant, response_id)
        if response is None or response.event_frames:  # Otherwise only the journal has the events.
            await self._store.events_bucket.delete_descendants(make_key(tenant, response_id))

    def stream_events(self, tenant: str, response: StoredResponse, starting_after: int) -> AsyncIterator[bytes]:
        """Yield the events of `response` whose sequence number exceeds `starting_after`, until it has ended."""
        return BackgroundStream(
            self._connection,
            self._store,
            tenant=tenant,
            response=response,
            starting_after=starting_after,
            shutdown=self._shutdown,
        ).read_events()

    def abort_streams(self) -> None:
        """End this process's streams with an error event. Their responses continue."""
        self._shutdown.set()

    async def _erase_request_body(self, tenant: str, response_id: str) -> None:
        """The body can contain the credentials of MCP servers."""
        await self._store.events_bucket.delete(make_request_body_key(tenant, response_id))

    async def _append_cancellation(self, tenant: str, pending_response: StoredResponse) -> EventJournal:
        """Return the journal once it has a final entry, which is either a cancellation or the jobs worker's."""
        journal = self.open_event_journal(tenant, pending_response.id)
        step_journal = self.open_step_journal(tenant, pending_response.id)
        output = PartialOutput()
        step_usage = Usage()  # An agent loop journals the usage of its steps, and no tokens.
        reasoning_token_count = 0
        while not journal.final_entry:
            async for step in step_journal.read_new_entries():
                if step.model_call:
                    step_usage += step.model_call.usage
            async for entry in journal.read_new_entries():
                if entry.sequence_number == QUEUED_EVENT_COUNT:
                    output = PartialOutput()  # The job has started from the beginning.
                    reasoning_token_count = 0
                output.add_events(entry.data)
                if output.is_in_reasoning:
                    reasoning_token_count += len(entry.token_ids)
            if journal.final_entry:
                break
            usage = step_usage + replace(
                journal.resume_state.prompt_usage or Usage(),
                output_tokens=len(journal.resume_state.token_ids),
                reasoning_tokens=reasoning_token_count,
            )
            with contextlib.suppress(RevisionConflictError):
                await journal.append_entry(journal.make_cancellation_entry(pending_response, output, usage))
        return journal
