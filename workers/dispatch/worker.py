"""The dispatch role: selects an engine for each prompt and runs the gRPC call. It handles only token ids."""

import asyncio
import time
from dataclasses import dataclass, field
from http import HTTPStatus

from msgspec.structs import replace
from prometheus_client import Gauge

from tokenbus.bus.leases import LeaseTable
from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import (
    PACKED_ID_BYTES,
    Attempt,
    AttemptCheck,
    AttemptFailed,
    AttemptProgress,
    BusMessage,
    EmbedRequest,
    EmbedResult,
    GenerateRequest,
    LeaseRenewal,
    ReattachRequest,
    StreamHeader,
)
from tokenbus.schemas.errors import ENGINE_LOST, WORKER_LOST, ApiError, ErrorInfo, make_unavailable_error
from tokenbus.schemas.membership import EngineLoad, Heartbeat
from tokenbus.schemas.settings import Settings
from tokenbus.workers.dispatch import progress
from tokenbus.workers.dispatch.engine import EngineEndpoint
from tokenbus.workers.dispatch.engine_errors import UNREACHABLE_ERROR
from tokenbus.workers.dispatch.image_budget import ImageBudget
from tokenbus.workers.dispatch.pool import EnginePool
from tokenbus.workers.dispatch.routing import CacheAwareRouter
from tokenbus.workers.dispatch.token_forwarder import FlushTimer, TokenForwarder
from tokenbus.workers.errors import to_error_info

DEFAULT_CAPACITY = 64  # Concurrent requests per engine, if neither --engine-capacity nor the engine gives a value.
_ENGINE_DOWN_ERROR = make_unavailable_error("The engine has stopped answering.").info
_ENGINE_REPLACED_ERROR = make_unavailable_error("The engine was replaced by one with another model.").info
_CALL_ENDED_ERROR = make_unavailable_error("A worker was lost, and the request's engine call has ended.").info
_LOAD_REPORT_DELAY_S = 0.02

ENGINE_REQUESTS = Gauge(
    "tokenbus_engine_requests", "Requests that a healthy engine runs or queues", ["engine", "model"]
)


@dataclass(slots=True)
class ActiveRequest:
    """Kept until its lease ends, also after the engine call: a new postprocess worker may need the output."""

    attempt: Attempt
    engine: EngineEndpoint
    forwarder: TokenForwarder | None  # None for an embedding.
    prompt_tokens: int
    is_unobserved: bool  # See progress.can_add_unobserved_request.
    call_start_time: float | None = None  # None while it waits for the engine's verification or probe.
    task: asyncio.Task[None] = field(init=False)


class DispatchWorker:
    def __init__(self, node: Node, settings: Settings) -> None:
        if not settings.backend and not settings.config:
            raise SystemExit("tokenbus: dispatch needs at least one --backend grpc://HOST:PORT")
        self._node = node
        self._configured_capacity = settings.engine_capacity
        self._flush_timer = FlushTimer()
        self._router = CacheAwareRouter()
        self._image_budget = ImageBudget()
        self._leases = LeaseTable[ActiveRequest](node, lambda active_request: active_request.task.cancel())
        self._pool = EnginePool(node.connection, settings, self._handle_engine_change)
        self._is_load_report_scheduled = False
        self._dispatcher_count = 1
        node.connection.schedule_periodic(progress.CHECK_INTERVAL_S, self._check_progress)
        node.settings_changed.connect(self._pool.apply_settings)
        node.joined.connect(self._pool.refresh_forever)
        node.membership.heartbeat_sending.connect(self._fill_heartbeat)
        node.membership.heartbeat_received.connect(self._update_remote_loads)
        node.telemetry.scrape_starting.connect(self._update_metrics)

    @property
    def is_idle(self) -> bool:
        """Pending work counts too: coordinators hold leases for prompts that are still in preprocess."""
        return not self._leases.active_work and not self._leases.has_pending_work

    def handle_message(self, message: BusMessage) -> None:
        if isinstance(message, GenerateRequest) and message.finish_reason:
            # An earlier attempt generated all the output, so no engine is needed.
            header = StreamHeader(message.attempt, message.postprocess_params, prompt_tokens=0, cached_tokens=0)
            TokenForwarder(self._node, self._flush_timer, message).flush(message.finish_reason, header)
        elif isinstance(message, AttemptCheck) and message.key not in self._leases.active_work:
            failure = AttemptFailed(message.key, WORKER_LOST, message.crashed_component)
            self._node.send_message(message.attempt.coordinator, failure)
        elif isinstance(message, ReattachRequest):
            self._reattach_request(message)
        elif isinstance(message, LeaseRenewal):
            self._leases.renew_leases(message)
        elif isinstance(message, GenerateRequest | EmbedRequest) and self._leases.is_lease_valid(message.attempt):
            if engine := self._select_engine(message):
                self._start_request(engine, message)
            else:
                self._node.send_error(message.attempt, _ENGINE_DOWN_ERROR)

    def _select_engine(self, request: GenerateRequest | EmbedRequest) -> EngineEndpoint | None:
        attempt = request.attempt
        engines = [
            engine for engine in self._pool.engines.values() if engine.model and engine.model.id == attempt.model_id
        ]
        has_multiple_engines = len(engines) > 1
        engines = [engine for engine in engines if attempt.engine_url in (None, engine.url)]
        if not engines:
            return None
        if not has_multiple_engines:
            return engines[0]
        self._schedule_load_report()
        now = time.monotonic()
        engines = [engine for engine in engines if engine.progress.state != "suspect"] or engines
        engines = [engine for engine in engines if engine.circuit_open_until <= now] or engines
        return self._router.select_engine(request.prompt, engines, now)

    def _start_request(self, engine: EngineEndpoint, request: GenerateRequest | EmbedRequest) -> None:
        attempt = request.attempt
        forwarder = None
        is_unobserved = False
        if isinstance(request, GenerateRequest):
            if not request.stream and self._needs_streaming(engine, request):
                request = replace(request, stream=True)
            is_unobserved = not request.stream and _has_long_output(request)
            forwarder = TokenForwarder(self._node, self._flush_timer, request)
        active_request = ActiveRequest(
            attempt,
            engine,
            forwarder,
            prompt_tokens=len(request.prompt) // PACKED_ID_BYTES,
            is_unobserved=is_unobserved,
        )
        _add_engine_load(active_request, 1)
        active_request.task = self._node.connection.start_task(self._run_request(active_request, request))
        active_request.task.add_done_callback(lambda _: _add_engine_load(active_request, -1))
        self._leases.add_work(active_request)
        self._report_acceptance(attempt)

    def _needs_streaming(self, engine: EngineEndpoint, request: GenerateRequest) -> bool:
        """Return whether the tokens of the non-streaming `request` are needed as evidence of progress."""
        if request.attempt.is_suspect or request.attempt.sends_checkpoints:
            return True
        if engine.progress.has_frequent_completions or not _has_long_output(request):
            return False
        return not progress.can_add_unobserved_request(
            unobserved_count=engine.unobserved_count,
            running_count=engine.running_count,
            slot_count=(engine.capacity or self._configured_capacity or 0) // self._dispatcher_count,
        )

    def _report_acceptance(self, attempt: Attempt) -> None:
        if attempt.is_suspect:
            self._node.send_message(attempt.coordinator, AttemptProgress(attempt.attempt_id, has_token=False))

    def _reattach_request(self, message: ReattachRequest) -> None:
        active_request = self._leases.active_work.get(message.previous_attempt_id)
        if active_request is None or active_request.forwarder is None:
            self._node.send_error(message.attempt, _CALL_ENDED_ERROR)
            return
        del self._leases.active_work[message.previous_attempt_id]
        active_request.attempt = message.attempt
        self._leases.add_work(active_request)
        has_replayed_output = active_request.forwarder.redirect_output(message)
        if not has_replayed_output:
            self._report_acceptance(message.attempt)

    async def _run_request(self, active_request: ActiveRequest, request: GenerateRequest | EmbedRequest) -> None:
        span = self._node.telemetry.start_span("dispatch", request.attempt.traceparent, request.key)
        engine = active_request.engine
        try:
            # An engine that had already failed, unnoticed by this worker, must not count against a suspect.
            if request.attempt.is_suspect and not await engine.send_probe():
                raise ApiError.from_info(_ENGINE_DOWN_ERROR)
            while engine.model and not engine.is_verified:
                await engine.wait_for_health_check()
            if engine.model is None or engine.model.id != request.attempt.model_id:
                raise ApiError.from_info(_ENGINE_REPLACED_ERROR if engine.model else _ENGINE_DOWN_ERROR)
            if isinstance(request, GenerateRequest) and request.images:
                with self._image_budget.reserve(request.images):
                    await self._call_engine(active_request, request)
            else:
                await self._call_engine(active_request, request)
        except Exception as error:
            error_info = to_error_info(error, request.key)
            self._fail_request(active_request, error_info)
            span.end(error_info.code)
        finally:
            span.end()

    async def _call_engine(self, active_request: ActiveRequest, request: GenerateRequest | EmbedRequest) -> None:
        """Raise ApiError, with ENGINE_LOST if the engine crashed during the call."""
        engine = active_request.engine
        connection_id = engine.connection_id
        start_time = active_request.call_start_time = time.monotonic()
        try:
            if isinstance(request, GenerateRequest):
                assert active_request.forwarder
                await engine.client.generate(request, active_request.forwarder)
            else:
                embedding, prompt_tokens = await engine.client.embed(request)
                header = StreamHeader(request.attempt, request.postprocess_params, prompt_tokens, cached_tokens=0)
                self._node.send_message(request.attempt.postprocessor, EmbedResult(request.key, header, embedding))
        except ApiError as error:
            error_info = error.info
            if error_info.status != HTTPStatus.TOO_MANY_REQUESTS:  # A busy engine is not a faulty one.
                engine.record_result(start_time, has_failed=error_info.is_retryable)
            may_have_crashed = error_info == UNREACHABLE_ERROR or error_info.status == HTTPStatus.BAD_GATEWAY
            if may_have_crashed and await engine.has_crashed_since(connection_id):
                raise ApiError.from_info(ENGINE_LOST) from None
            raise
        engine.record_result(start_time, has_failed=False)
        engine.progress.record_completion()

    def _fail_request(self, active_request: ActiveRequest, error_info: ErrorInfo) -> None:
        attempt = active_request.attempt
        self._leases.active_work.pop(attempt.attempt_id, None)
        failure = AttemptFailed(attempt.attempt_id, error_info, "engine" if error_info == ENGINE_LOST else None)
        self._node.send_message(attempt.coordinator, failure)

    def _check_progress(self) -> None:
        longest_prompts: dict[EngineEndpoint, int] = {}
        for request in self._leases.active_work.values():
            if not request.task.done():
                longest_prompts[request.engine] = max(longest_prompts.get(request.engine, 1), request.prompt_tokens)
        # A removed engine is no longer in the pool, but still runs requests.
        for engine in {*self._pool.engines.values(), *longest_prompts}:
            if engine.model or engine.progress.state == "stalled":
                engine.check_progress(
                    longest_prompt_tokens=longest_prompts.get(engine, 0),
                    has_alternative=engine.progress.state != "ok" and self._has_alternative(engine),
                )

    def _has_alternative(self, engine: EngineEndpoint) -> bool:
        """Return whether another engine that shows no fault serves the model of `engine`."""
        local_engines = self._pool.engines
        model_names = {
            other.model.name
            for other in local_engines.values()
            if other is not engine and other.model and other.progress.state == "ok"
        }
        for member in self._node.membership.members.values():
            model_names.update(load.model for url, load in member.engines.items() if url not in local_engines)
        return engine.model is not None and engine.model.name in model_names

    def _schedule_load_report(self) -> None:
        """Send an early heartbeat, so that dispatch workers do not all select the same engine during a burst."""
        if not self._is_load_report_scheduled and self._node.membership.count_members("dispatch"):
            self._is_load_report_scheduled = True
            asyncio.get_running_loop().call_later(_LOAD_REPORT_DELAY_S, self._node.membership.request_heartbeat)

    def _fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        self._is_load_report_scheduled = False
        heartbeat.engines = {
            url: EngineLoad(
                model=engine.model.name,
                capacity=self._configured_capacity or engine.capacity or DEFAULT_CAPACITY,
                interactive_count=engine.running_count - engine.batch_line_count,
                batch_count=engine.batch_line_count,
                message_count=engine.client.received_message_count,
            )
            for url, engine in self._pool.engines.items()
            if engine.model
        }

    def _update_remote_loads(self) -> None:
        members = self._node.membership.members.values()
        self._dispatcher_count = 1 + self._node.membership.count_members("dispatch")
        for url, engine in self._pool.engines.items():
            engine.update_remote_loads(
                {member.name: member.engines[url] for member in members if url in member.engines}
            )

    async def _update_metrics(self) -> None:
        ENGINE_REQUESTS.clear()
        for url, engine in self._pool.engines.items():
            if engine.model:
                ENGINE_REQUESTS.labels(url, engine.model.name).set(engine.running_count)

    def _handle_engine_change(self, changed_engine: EngineEndpoint | None) -> None:
        engines = self._pool.engines.values()
        models = {engine.model.id: engine.model for engine in engines if engine.model}
        unavailable_reasons = [engine.unavailable_reason for engine in engines if engine.unavailable_reason]
        unavailable_reasons += [
            f"The host name in {backend} does not resolve." for backend in self._pool.unresolved_backends
        ]
        self._node.membership.announce_models(list(models.values()), unavailable_reasons)
        self._router.retain_engines([engine.url for engine in engines if not engine.is_unresponsive])
        if changed_engine:
            for active_request in list(self._leases.active_work.values()):
                error_info = _get_abort_error(active_request) if active_request.engine is changed_engine else None
                if error_info and active_request.task.cancel():
                    self._fail_request(active_request, error_info)


def _has_long_output(request: GenerateRequest) -> bool:
    return (request.sampling.max_tokens or 0) > progress.MAX_SHORT_OUTPUT_TOKENS


def _add_engine_load(request: ActiveRequest, delta: int) -> None:
    request.engine.running_count += delta
    if request.attempt.engine_url is not None:  # Only batch lines are pinned to an engine.
        request.engine.batch_line_count += delta
    if request.is_unobserved:
        request.engine.unobserved_count += delta


def _get_abort_error(request: ActiveRequest) -> ErrorInfo | None:
    """Return the error with which `request` ends after its engine's state has changed, or None if it continues."""
    engine = request.engine
    if request.call_start_time is None:
        return _ENGINE_DOWN_ERROR if engine.is_unresponsive else None
    if engine.is_unresponsive:
        return ENGINE_LOST
    is_replaced = engine.model is not None and engine.model.id != request.attempt.model_id
    # A call that started since the old model was last confirmed may have reached the new one.
    return _ENGINE_REPLACED_ERROR if is_replaced and request.call_start_time >= engine.verification_time else None
