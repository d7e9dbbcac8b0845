"""One request's output buffer and retry state."""

import asyncio
import logging
import random
import time
from http import HTTPStatus
from typing import NamedTuple, Protocol

from tokenbus.apis.registry import create_encoder, encode_error
from tokenbus.bus.telemetry import Span
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.coordinator.metrics import RECOVERIES, get_model_metrics
from tokenbus.coordinator.recovery import RESUBMIT_TIMEOUT_S, can_start_engine_call, get_max_retry_delay, should_retry
from tokenbus.schemas.bus_messages import Attempt, FinalResponse, OutputChunk, ResumeState
from tokenbus.schemas.errors import CLIENT_DISCONNECTED, ApiError, ErrorInfo, make_unavailable_error
from tokenbus.schemas.request import ChatInput, InferenceRequest
from tokenbus.schemas.stored.tokens import Usage

log = logging.getLogger(__name__)

KEEP_ALIVE_INTERVAL_S = 15

_SLOW_READER = ErrorInfo(429, "slow_reader", "The stream was cancelled because the client fell too far behind.")


class RunOptions(NamedTuple):
    """How to run a request, as opposed to what the client asked for."""

    traceparent: str | None = None  # The caller's span.
    engine_url: str | None = None  # Pins a batch line to an engine. Its job, not the coordinator, then retries it.
    step_id: int = 0  # Makes the attempt ids of requests with the same id unique.
    resume_state: ResumeState | None = None  # Output of an earlier run to continue from. The request updates it.


class AttemptSubmitter(Protocol):
    """What a request needs from its coordinator."""

    def submit_attempt(self, state: RequestState) -> bool:
        """Send the request to workers. Raise ApiError if none are ready. Return False if it must wait its turn."""

    def can_reattach(self, state: RequestState) -> bool:
        """Return whether the dispatcher of `state.detached_attempt` is live."""

    def release_attempt(self, attempt_id: str, *, is_running: bool) -> None:
        """Drop further messages for `attempt_id`. If `is_running`, tell its workers to abort it."""

    def remove_request(self, state: RequestState) -> None: ...


class RequestState:
    """Implements OutputStream."""

    def __init__(
        self,
        request: InferenceRequest,
        options: RunOptions,
        *,
        affinity_hash: int,
        submitter: AttemptSubmitter,
        budget: MemoryBudget,
        span: Span,
    ) -> None:
        self.request = request
        self.params = request.params
        self.options = options
        self.affinity_hash = affinity_hash
        self.span = span
        self.retry_count = 0
        self.chunk_count = 0  # Received in the current attempt.
        self.has_new_tokens = False  # Received in the current attempt.
        self.attempt_start_time = 0.0
        self.detached_attempt: Attempt | None = None  # A failed attempt whose engine call the next one may continue.
        self.resume_state = options.resume_state or ResumeState()
        self.usage = Usage()
        self.final_response: FinalResponse | None = None
        self.is_done = False
        self._submitter = submitter
        self._budget = budget
        self._start_time = self._first_token_time = time.monotonic()
        self._unsent: list[bytes] = []
        self._unsent_bytes = 0
        self._result: OutputChunk | ErrorInfo | None = None  # The last chunk, or the final error.
        self._reader: asyncio.Future[None] | None = None
        self._idle_s = 0.0
        self._failure_count = 0  # Since the last token.

    @property
    def attempt_id(self) -> str:
        choice_suffix = f"-{self.params.choice_index}" if self.params.choice_index else ""
        return f"{self.params.id}{choice_suffix}.{self.options.step_id}.{self.retry_count}"

    async def read(self) -> bytes:
        while not self._unsent and self._result is None:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        result = self._result
        if isinstance(result, OutputChunk):
            self.is_done = True
            self.usage = result.usage or Usage()
            self.final_response = result.final_response
            self.resume_state.sequence_number = result.sequence_number
            return self._drain_unsent() + result.data
        if result and not self._unsent:
            raise ApiError.from_info(result)
        return self._drain_unsent()

    async def encode_failure(self, error_info: ErrorInfo) -> bytes:
        return encode_error(self.params, error_info, self.resume_state.sequence_number).events

    def cancel(self, error_info: ErrorInfo = CLIENT_DISCONNECTED) -> None:
        if not self.is_done:
            self._drain_unsent()
            self._finish(error_info, is_running=True)

    def handle_chunk(self, chunk: OutputChunk) -> None:
        if chunk.index != self.chunk_count:
            message = f"Output chunk lost on the bus: expected index {self.chunk_count}, got {chunk.index}."
            self.handle_failure(make_unavailable_error(message).info)
            return
        self.chunk_count += 1
        resume_state = self.resume_state
        if chunk.token_ids:
            resume_state.token_ids += chunk.token_ids
            resume_state.logprobs += chunk.logprobs
            self._failure_count = 0
            self.has_new_tokens = True
        if chunk.prompt_usage:
            if self.params.stream and not resume_state.prompt_usage:  # The first chunk follows the first token.
                self._first_token_time = time.monotonic()
                metrics = get_model_metrics(self.params.model)
                metrics.first_token_seconds.observe(self._first_token_time - self._start_time)
            resume_state.prompt_usage = chunk.prompt_usage
        if chunk.usage:
            self._finish(chunk, is_running=chunk.is_engine_running)
            return
        resume_state.sequence_number = chunk.sequence_number
        if self._budget.is_over_limit(self._unsent_bytes):
            self.cancel(_SLOW_READER)
        elif chunk.data:
            self._buffer_output(chunk.data)

    def handle_failure(self, error_info: ErrorInfo, detached_attempt: Attempt | None = None) -> None:
        """Retry or end the request. Pass the current attempt as `detached_attempt` if its engine call may be intact."""
        can_continue = detached_attempt is not None or can_start_engine_call(self.request, self.resume_state)
        request_input = self.request.input
        if isinstance(request_input, ChatInput) and (shorter_input := request_input.make_overflow_retry(error_info)):
            self.request = InferenceRequest(self.params, shorter_input)
        elif self.options.engine_url or not (
            can_continue and should_retry(error_info, failure_count=self._failure_count)
        ):
            self._finish(error_info, is_running=True)
            return
        self.detached_attempt = detached_attempt
        log.info("retrying after %s", error_info.code, extra={"request_id": self.params.id})
        RECOVERIES.labels(error_info.code).inc()
        self._submitter.release_attempt(self.attempt_id, is_running=True)
        self.retry_count += 1
        if self.request.input is request_input:  # A retry that truncates more is no failure, and needs no backoff.
            self._failure_count += 1
        self.chunk_count = 0
        self.has_new_tokens = False
        self._schedule_resubmit(error_info, deadline=time.monotonic() + RESUBMIT_TIMEOUT_S)

    def advance_idle_timer(self, elapsed_s: float) -> None:
        """Buffer a keep-alive event if a stream has had no output for KEEP_ALIVE_INTERVAL_S."""
        self._idle_s += elapsed_s
        if self._idle_s > KEEP_ALIVE_INTERVAL_S and self.params.stream and not self._unsent:
            self._buffer_output(create_encoder(self.params).keep_alive_event)

    def _schedule_resubmit(self, cause: ErrorInfo, deadline: float) -> None:
        delay_s = random.uniform(0.5, 1) * get_max_retry_delay(self._failure_count)
        asyncio.get_running_loop().call_later(delay_s, self._resubmit, cause, deadline)

    def _resubmit(self, cause: ErrorInfo, deadline: float) -> None:
        if self._result is not None:
            return
        if self.detached_attempt and not self._submitter.can_reattach(self):
            self.detached_attempt = None
        if self.detached_attempt is None and not can_start_engine_call(self.request, self.resume_state):
            self._finish(cause, is_running=False)
            return
        try:
            if not self._submitter.submit_attempt(self):
                self._schedule_resubmit(cause, deadline=time.monotonic() + RESUBMIT_TIMEOUT_S)
        except ApiError as error:
            if error.info.status == HTTPStatus.SERVICE_UNAVAILABLE and time.monotonic() < deadline:
                self._schedule_resubmit(cause, deadline)
            else:
                self._finish(error.info, is_running=False)

    def _buffer_output(self, data: bytes) -> None:
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        self._budget.add_bytes(len(data))
        self._idle_s = 0
        self._wake_reader()

    def _drain_unsent(self) -> bytes:
        data = b"".join(self._unsent)
        self._unsent.clear()
        self._budget.release_bytes(self._unsent_bytes)
        self._unsent_bytes = 0
        return data

    def _finish(self, result: OutputChunk | ErrorInfo, *, is_running: bool) -> None:
        self._submitter.release_attempt(self.attempt_id, is_running=is_running)
        self._submitter.remove_request(self)
        if self._result is None:
            self._record_result(result)
        if not isinstance(self._result, ErrorInfo):  # A cancellation replaces an unread last chunk, but not an error.
            self._result = result
        self._wake_reader()

    def _record_result(self, result: OutputChunk | ErrorInfo) -> None:
        metrics = get_model_metrics(self.params.model)
        log_fields = {"request_id": self.params.id}
        if isinstance(result, ErrorInfo):
            metrics.get_request_counter(result.code).inc()
            level = logging.WARNING if result.status >= 500 else logging.INFO
            log.log(level, "ended: %s", result.code, extra=log_fields)
            self.span.end(result.code)
            return
        usage = result.usage or Usage()
        metrics.record_success(usage)
        if self.params.stream and usage.output_tokens > 1:
            metrics.inter_token_seconds.observe((time.monotonic() - self._first_token_time) / (usage.output_tokens - 1))
        log.debug("ended: %d tokens in, %d out", usage.input_tokens, usage.output_tokens, extra=log_fields)
        self.span.end()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
