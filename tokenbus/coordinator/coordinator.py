"""Submits requests to workers, renews their leases, and delivers the workers' messages to them."""

import asyncio
import logging
import time
from collections.abc import Callable

from msgspec.structs import replace

from tokenbus.bus.leases import LEASE_RENEWAL_INTERVAL_S
from tokenbus.bus.node import Node
from tokenbus.coordinator.mcp_client import McpWorkerClient
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.coordinator.metrics import IN_FLIGHT
from tokenbus.coordinator.output_stream import OutputStream
from tokenbus.coordinator.parent_request import ParentRequest, create_child_requests
from tokenbus.coordinator.quarantine import REQUEST_QUARANTINED, Quarantine, SuspectTracker
from tokenbus.coordinator.recovery import is_resumable
from tokenbus.coordinator.request_state import RequestState, RunOptions
from tokenbus.coordinator.router import WorkerRouter, compute_affinity_hash
from tokenbus.schemas.bus_messages import (
    Attempt,
    AttemptCheck,
    AttemptFailed,
    AttemptProgress,
    BusMessage,
    Component,
    LeaseRenewal,
    McpResult,
    OutputChunk,
    PreprocessRequest,
    ReattachRequest,
)
from tokenbus.schemas.errors import WORKER_LOST, ApiError, ErrorInfo, make_unavailable_error
from tokenbus.schemas.membership import Heartbeat, ModelInfo
from tokenbus.schemas.request import InferenceCall, InferenceRequest, RequestParams
from tokenbus.schemas.settings import Settings

log = logging.getLogger(__name__)

_MEBIBYTE = 2**20
# A LeaseRenewal lists every live attempt, so a burst of cancellations shares one.
_RENEWAL_DELAY_S = 0.01
# A worker times out at least 1.5 s after its crash, so a younger attempt was sent to one that was already dead.
_MIN_SUSPECT_AGE_S = 1.25


class Coordinator:
    """Implements AttemptSubmitter."""

    def __init__(self, node: Node, settings: Settings, get_retention_s: Callable[[], float]) -> None:
        """`get_retention_s` returns the retention of stored responses, which preprocess needs to load history."""
        self.router = WorkerRouter(node.membership.members, settings.aliases)
        self.mcp_client = McpWorkerClient(node, settings)
        self.budget = MemoryBudget(
            per_stream_bytes=int(settings.stream_buffer_mb * _MEBIBYTE),
            total_bytes=int(settings.memory_budget_mb * _MEBIBYTE),
        )
        self._node = node
        self._get_retention_s = get_retention_s
        self._max_requests = settings.max_requests
        self._requests: set[RequestState] = set()  # Includes those that are between attempts.
        self._attempts: dict[str, tuple[Attempt, RequestState]] = {}
        self._latest_serial = 0
        self._is_renewal_scheduled = False
        self._lease_holders: set[str] = set()
        self._suspects = SuspectTracker(time.monotonic)
        self._quarantine = Quarantine(time.monotonic)
        self._timed_out_member: str | None = None  # The latest one.
        IN_FLIGHT.set_function(lambda: len(self._requests))
        node.membership.members_changed.connect(self.router.refresh_routes)
        # A worker that starts to drain needs to know which attempts are still on their way to it.
        node.membership.members_changed.connect(self._renew_leases)
        node.membership.heartbeat_sending.connect(self._exchange_quarantine_entries)
        node.membership.member_timed_out.connect(self._record_member_timeout)
        node.membership.member_lost.connect(self._handle_member_loss)
        node.connection.schedule_periodic(LEASE_RENEWAL_INTERVAL_S, self._run_timers)

    @property
    def is_idle(self) -> bool:
        return not self._requests and self.mcp_client.is_idle

    def check_capacity(self, request_count: int) -> None:
        """Raise a 429 if `request_count` more requests would exceed --max-requests, unless the coordinator is idle."""
        if self._requests and len(self._requests) + request_count > self._max_requests:
            raise ApiError(429, "overloaded", "The server's queue is full. Try again shortly.")

    def start_call(self, call: InferenceCall, options: RunOptions) -> OutputStream:
        requests = create_child_requests(call)
        self.check_capacity(len(requests))
        children: list[OutputStream] = [self.start_request(request, options) for request in requests]
        return children[0] if len(children) == 1 else ParentRequest(children, call.choice_count)

    def start_request(self, request: InferenceRequest, options: RunOptions) -> RequestState:
        """Submit the first attempt. The returned state's `params` have the served model name and its defaults."""
        if self._node.membership.is_draining and self._node.connection.role == "jobs":
            raise make_unavailable_error("This worker is shutting down.")
        params = request.params
        affinity_hash = compute_affinity_hash(request)
        served_name = self.router.resolve_model_name(params.model)
        model = self.router.get_ready_workers(served_name, affinity_hash, options.engine_url).model
        state = RequestState(
            InferenceRequest(apply_model_defaults(params, model), request.input),
            options,
            affinity_hash=affinity_hash,
            submitter=self,
            budget=self.budget,
            span=self._node.telemetry.start_span("request", options.traceparent, params.id),
        )
        self.submit_attempt(state)
        self._requests.add(state)
        return state

    def submit_attempt(self, state: RequestState) -> bool:
        if self._quarantine.contains_request(state.request):
            raise ApiError.from_info(REQUEST_QUARANTINED)
        routing_hash = state.affinity_hash + state.retry_count  # A retry prefers other workers.
        if state.detached_attempt:
            return self._reattach_engine_call(state, state.detached_attempt, routing_hash)
        resume_state = state.resume_state
        workers = self.router.get_ready_workers(
            state.params.model,
            routing_hash,
            state.options.engine_url,
            tokenizer_digest=resume_state.tokenizer_digest if resume_state.token_ids else None,
        )
        if not self._suspects.admit_attempt(state):
            return False
        resume_state.tokenizer_digest = workers.model.tokenizer_digest
        worker_names = workers.select_workers(routing_hash, state.params.choice_index)
        attempt = self._register_attempt(state, workers.model.id, worker_names)
        message = PreprocessRequest(
            key=attempt.attempt_id,
            attempt=attempt,
            request=state.request,
            resume_state=resume_state,
            retention_s=self._get_retention_s(),
        )
        self._node.send_message(attempt.preprocessor, message)
        return True

    def can_reattach(self, state: RequestState) -> bool:
        return state.detached_attempt is not None and state.detached_attempt.dispatcher in self._node.membership.members

    def _reattach_engine_call(self, state: RequestState, previous: Attempt, routing_hash: int) -> bool:
        """Start an attempt that continues the engine call of `previous` with another postprocessor."""
        postprocessor = self.router.select_postprocessor(previous.model_id, routing_hash)
        if not self._suspects.admit_attempt(state):
            return False
        state.detached_attempt = None
        worker_names = [previous.preprocessor, previous.dispatcher, postprocessor]
        attempt = self._register_attempt(state, previous.model_id, worker_names)
        message = ReattachRequest(
            key=attempt.attempt_id,
            attempt=attempt,
            previous_attempt_id=previous.attempt_id,
            token_count=len(state.resume_state.token_ids),
            sequence_number=state.resume_state.sequence_number,
            prompt_usage=state.resume_state.prompt_usage,
        )
        self._node.send_message(attempt.dispatcher, message)
        return True

    def _register_attempt(self, state: RequestState, model_id: str, worker_names: list[str]) -> Attempt:
        preprocessor, dispatcher, postprocessor = worker_names
        self._latest_serial += 1
        attempt = Attempt(
            attempt_id=state.attempt_id,
            serial=self._latest_serial,
            model_id=model_id,
            coordinator=self._node.name,
            preprocessor=preprocessor,
            dispatcher=dispatcher,
            postprocessor=postprocessor,
            engine_url=state.options.engine_url,
            traceparent=state.span.traceparent,
            is_suspect=self._suspects.is_suspect(state),
            sends_checkpoints=state.retry_count > 0 and not state.params.stream and is_resumable(state.request),
        )
        state.attempt_start_time = time.monotonic()
        self._attempts[attempt.attempt_id] = (attempt, state)
        self._lease_holders.update((dispatcher, postprocessor))
        return attempt

    def release_attempt(self, attempt_id: str, *, is_running: bool) -> None:
        entry = self._attempts.pop(attempt_id, None)
        if entry is None:
            return
        attempt, state = entry
        if attempt.is_suspect:
            self._suspects.end_attempt(state)
        if is_running and not self._is_renewal_scheduled:
            self._is_renewal_scheduled = True
            asyncio.get_running_loop().call_later(_RENEWAL_DELAY_S, self._renew_leases)

    def remove_request(self, state: RequestState) -> None:
        self._requests.discard(state)
        self._suspects.remove_request(state)

    def abort_all(self) -> None:
        for state in list(self._requests):
            state.cancel(make_unavailable_error("The server is shutting down.").info)

    def handle_message(self, message: BusMessage) -> None:
        if isinstance(message, McpResult):
            self.mcp_client.handle_result(message)
        elif entry := self._attempts.get(message.key):
            attempt, state = entry
            if isinstance(message, OutputChunk):
                if attempt.is_suspect and message.token_ids:
                    self._suspects.remove_suspect(state)
                state.handle_chunk(message)
            elif isinstance(message, AttemptFailed):
                self._fail_attempt(state, message.error, message.crashed_component)
            elif isinstance(message, AttemptProgress):
                self._suspects.record_progress(state, has_token=message.has_token)

    def _fail_attempt(
        self,
        state: RequestState,
        error_info: ErrorInfo,
        crashed_component: Component | None,
        detached_attempt: Attempt | None = None,
    ) -> None:
        # A batch line's job, not the coordinator, retries and isolates it.
        if crashed_component and not state.options.engine_url:
            token_count = len(state.resume_state.token_ids)
            if self._suspects.record_crash(
                state, crashed_component, token_count=token_count, has_new_tokens=state.has_new_tokens
            ):
                log.warning("quarantined after crashes of %s", crashed_component, extra={"request_id": state.params.id})
                self._quarantine.add_request(state.request)
                self._node.membership.request_heartbeat()
                error_info = REQUEST_QUARANTINED
        state.handle_failure(error_info, detached_attempt)

    def _exchange_quarantine_entries(self, heartbeat: Heartbeat) -> None:
        """Share this coordinator's entries and adopt the others', because a client's retry may reach any ingress."""
        heartbeat.quarantined_requests = dict(self._quarantine.local_entries)
        remote_entries: dict[bytes, str] = {}
        for member in self._node.membership.members.values():
            remote_entries |= member.quarantined_requests
        self._quarantine.refresh_entries(remote_entries)

    def _run_timers(self) -> None:
        for state in self._requests:
            state.advance_idle_timer(LEASE_RENEWAL_INTERVAL_S)
        self._renew_leases()

    def _renew_leases(self) -> None:
        """Send each worker the serials of its live attempts, and one empty list after its last attempt has ended."""
        self._is_renewal_scheduled = False
        serials_by_worker: dict[str, set[int]] = {worker: set() for worker in self._lease_holders}
        for attempt, _ in self._attempts.values():
            for worker in (attempt.dispatcher, attempt.postprocessor):
                serials_by_worker.setdefault(worker, set()).add(attempt.serial)
        for state in self._requests:
            if detached := state.detached_attempt:
                serials_by_worker.setdefault(detached.dispatcher, set()).add(detached.serial)
        for worker, serials in serials_by_worker.items():
            self._node.send_message(worker, LeaseRenewal(self._node.name, self._latest_serial, frozenset(serials)))
        self._lease_holders = {worker for worker, serials in serials_by_worker.items() if serials}

    def _record_member_timeout(self, member: str) -> None:
        self._timed_out_member = member

    def _handle_member_loss(self, member: str) -> None:
        # If every member is lost at once, this process's own connection is what failed.
        has_members = bool(self._node.membership.members)
        error_info = WORKER_LOST if has_members else make_unavailable_error("The broker connection was lost.").info
        has_crashed = has_members and member == self._timed_out_member
        self._timed_out_member = None
        latest_suspect_start_time = time.monotonic() - _MIN_SUSPECT_AGE_S
        for attempt, state in list(self._attempts.values()):
            is_suspect = has_crashed and state.attempt_start_time <= latest_suspect_start_time
            if member == attempt.dispatcher:
                # A dispatcher that has only reconnected to the broker still has the engine call.
                self._fail_attempt(state, error_info, "dispatch" if is_suspect else None, detached_attempt=attempt)
            elif member == attempt.postprocessor:
                self._fail_attempt(state, error_info, "postprocess" if is_suspect else None, detached_attempt=attempt)
            elif member == attempt.preprocessor and not state.chunk_count:
                check = AttemptCheck(attempt.attempt_id, attempt, "preprocess" if is_suspect else None)
                self._node.send_message(attempt.dispatcher, check)


def apply_model_defaults(params: RequestParams, model: ModelInfo) -> RequestParams:
    """Return `params` with the served name and the default sampling parameters of `model`."""
    return replace(params, model=model.name, sampling=params.sampling.apply_defaults(model.default_sampling))
