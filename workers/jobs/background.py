"""Runs one background response, resuming from the events that earlier workers wrote to its journal."""

import asyncio
import itertools

from msgspec.structs import replace

from tokenbus.apis.responses.decoder import decode_request
from tokenbus.apis.responses.encoder import replace_body_status
from tokenbus.coordinator.output_stream import forward_output
from tokenbus.coordinator.recovery import can_start_engine_call, is_resumable
from tokenbus.coordinator.request_state import RunOptions
from tokenbus.coordinator.router import WorkerRouter
from tokenbus.schemas.errors import ApiError, ErrorInfo
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.jobs import BackgroundJob
from tokenbus.schemas.stored.journals import EventsEntry
from tokenbus.schemas.stored.responses import ECHO_PLACEHOLDER, StoredResponse
from tokenbus.service.background import BackgroundService
from tokenbus.service.requests import RequestService
from tokenbus.service.response_stream import ResponseStream
from tokenbus.service.settled_request import apply_settled_request, recover_settled_request
from tokenbus.storage.job_queue import JobQueue
from tokenbus.storage.kv_store import RevisionConflictError
from tokenbus.storage.responses import ResponseStore

# The minimum times between journal entries, each of which is written, synced and later erased.
_STREAMED_WRITE_INTERVAL_S = 0.03
_POLLED_WRITE_INTERVAL_S = 0.1
_CANCELLATION_POLL_INTERVAL_S = 0.5
_RETRY_DELAY_S = 0.5
_MAX_RUNS_WITHOUT_PROGRESS = 5  # Consecutive runs that an engine or worker fault ended before any token.
# Consecutive jobs workers that started the job and wrote no event. The job may be what crashes them.
_MAX_STARTS_WITHOUT_PROGRESS = 10
_NOT_RESUMABLE = ErrorInfo(
    503,
    "service_unavailable",
    "A response with a grammar, a seed or penalties cannot resume after a fault. Send the request again.",
)
_TOO_MANY_STARTS = ErrorInfo(
    500, "internal_error", f"The response was started {_MAX_STARTS_WITHOUT_PROGRESS} times without progress."
)
_REQUEST_EXPIRED = ErrorInfo(503, "service_unavailable", "The request expired in the queue. Send it again.")


class BackgroundRunner:
    def __init__(
        self,
        job: BackgroundJob,
        *,
        service: RequestService,
        background: BackgroundService,
        store: ResponseStore,
        job_queue: JobQueue,
        router: WorkerRouter,
    ) -> None:
        self._service = service
        self._background = background
        self._store = store
        self._job_queue = job_queue
        self._router = router
        self._tenant = job.tenant
        self._response_id = job.id
        self._journal = background.open_event_journal(job.tenant, job.id)
        self._unjournaled_response: StoredResponse | None = None

    async def run(self) -> None:
        """Raise RevisionConflictError if another worker runs the same job, which then stays in the queue."""
        current = await self._store.update(self._tenant, self._response_id, _mark_in_progress)
        if current and current.record.is_pending:
            await self._journal.read_to_end()
            if not self._journal.final_entry:
                await self._run_until_interrupted(current.record, current.revision)
                await self._journal.read_to_end()
            if self._journal.final_entry:
                await self._background.commit(self._tenant, self._response_id, self._journal)
            current = await self._store.find(self._tenant, self._response_id)
        if current and current.record.is_pending:
            raise RevisionConflictError(self._response_id)
        await self._background.delete_job_state(self._tenant, self._response_id, current.record if current else None)

    async def _run_until_interrupted(self, pending_response: StoredResponse, revision: int) -> None:
        """Return once the journal has a final entry, or another process has written to it or to the response."""
        task = asyncio.create_task(self._produce_final_entry(pending_response))
        try:
            while True:
                await asyncio.wait([task], timeout=_CANCELLATION_POLL_INTERVAL_S)
                if task.done():
                    break
                if await self._store.get_revision(self._tenant, self._response_id) != revision:
                    return
        finally:
            task.cancel()
        if not isinstance(task.exception(), RevisionConflictError):
            task.result()

    async def _produce_final_entry(self, pending_response: StoredResponse) -> None:
        call = await self._load_call(pending_response)
        error_info = call if isinstance(call, ErrorInfo) else await self._generate(call)
        if error_info:
            await self._journal.append_entry(self._journal.make_failure_entry(pending_response, error_info))

    async def _load_call(self, pending_response: StoredResponse) -> ResponsesCall | ErrorInfo:
        """Return the request as the ingress settled it, or the reason why it can never run."""
        if self._journal.starts_without_progress >= _MAX_STARTS_WITHOUT_PROGRESS:
            return _TOO_MANY_STARTS
        request_body = await self._background.load_request_body(self._tenant, self._response_id)
        if request_body is None:
            return _REQUEST_EXPIRED
        try:
            call = decode_request(request_body, self._tenant)
        except ApiError as error:  # Another version accepted the request.
            return error.info
        call = apply_settled_request(call, self._journal.settled_request or recover_settled_request(pending_response))
        params = replace(call.params, id=self._response_id, created=pending_response.created)
        chat_input = replace(call.chat_input, conversation_turn_count=pending_response.conversation_turn_count)
        call = replace(call, chat_input=chat_input)
        return replace(call, params=params, echo=ECHO_PLACEHOLDER)  # The journal's readers insert the echoed fields.

    async def _generate(self, call: ResponsesCall) -> ErrorInfo | None:
        """Run `call`, with retries, until the journal has the finished response. Return the error if it fails."""
        # If no client streams an output that cannot resume, it stays a draft so that it can start again.
        is_draft = not (is_resumable(call.request) or call.params.stream or call.agent_options)
        write_interval_s = _STREAMED_WRITE_INTERVAL_S if call.params.stream else _POLLED_WRITE_INTERVAL_S
        call = replace(call, params=replace(call.params, stream=True))
        journal = self._journal
        # Wait before the start marker: an outage is not a start without progress.
        await self._wait_for_model(call.params.model)
        await journal.append_start_marker()
        runs_without_progress = 0
        step_ids = itertools.count(journal.length)
        while can_start_engine_call(call.request, journal.resume_state):
            token_count = len(journal.resume_state.token_ids)
            try:
                stream = self._start_response(call, next(step_ids))
                await self._write_output(stream, is_draft=is_draft, write_interval_s=write_interval_s)
                return None
            except ApiError as error:
                error_info = error.info
            if journal.has_draft:
                await journal.append_start_marker()
            if len(journal.resume_state.token_ids) > token_count:
                runs_without_progress = 0
            elif not error_info.is_outage:
                runs_without_progress += 1
            is_transient = error_info.is_retryable or error_info.is_outage
            if not is_transient or runs_without_progress >= _MAX_RUNS_WITHOUT_PROGRESS:
                return error_info
            await asyncio.sleep(_RETRY_DELAY_S)
            await self._wait_for_model(call.params.model)
        return _NOT_RESUMABLE

    def _start_response(self, call: ResponsesCall, step_id: int) -> ResponseStream:
        async def hold_response(response: StoredResponse) -> None:
            self._unjournaled_response = response

        self._unjournaled_response = None
        journaled = self._journal.resume_state
        resume_state = replace(journaled, token_ids=journaled.token_ids[:], logprobs=journaled.logprobs[:])
        return self._service.start_response(
            call,
            RunOptions(step_id=step_id, resume_state=resume_state),
            on_finish=hold_response,
            journal=self._background.open_step_journal(self._tenant, self._response_id),
        )

    async def _write_output(self, stream: ResponseStream, *, is_draft: bool, write_interval_s: float) -> None:
        unjournaled_events = bytearray()
        journaled = self._journal.resume_state

        async def write_entry(events: bytes, is_last: bool) -> None:
            unjournaled_events.extend(events)
            received = stream.resume_state
            if not is_last and received.sequence_number <= journaled.sequence_number:
                return
            has_new_tokenizer = received.tokenizer_digest != journaled.tokenizer_digest
            entry = EventsEntry(
                data=bytes(unjournaled_events),
                sequence_number=received.sequence_number,
                token_ids=received.token_ids[len(journaled.token_ids) :],
                logprobs=received.logprobs[len(journaled.logprobs) :],
                prompt_usage=received.prompt_usage,
                tokenizer_digest=received.tokenizer_digest if has_new_tokenizer else None,
                response=self._unjournaled_response,
                is_draft=is_draft,
            )
            unjournaled_events.clear()
            await self._journal.append_entry(entry)
            if not is_last:
                await asyncio.sleep(write_interval_s)

        await forward_output(stream, write_entry)

    async def _wait_for_model(self, model: str) -> None:
        while not self._router.is_ready(model):
            self._job_queue.requeue_if_full("background")
            await asyncio.sleep(_RETRY_DELAY_S)


def _mark_in_progress(response: StoredResponse) -> StoredResponse | None:
    if response.status != "queued":
        return None
    return replace(response, status="in_progress", body=replace_body_status(response.body, "in_progress"))
