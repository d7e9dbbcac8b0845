"""Runs one line of a batch until it has a result."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.json import encode
from msgspec.structs import replace

from tokenbus.apis.batches.line_decoder import decode_line_body
from tokenbus.apis.errors import encode_anthropic_error, encode_openai_error
from tokenbus.bus.membership import Membership
from tokenbus.coordinator.output_stream import read_body
from tokenbus.coordinator.request_state import RunOptions
from tokenbus.coordinator.router import WorkerRouter
from tokenbus.schemas.errors import ApiError, ErrorInfo, make_unavailable_error
from tokenbus.schemas.request import ResponsesCall
from tokenbus.schemas.stored.batches import Batch, BatchLine, LineResult
from tokenbus.service.requests import RequestService
from tokenbus.storage.batches import BatchStore
from tokenbus.workers.errors import to_error_info
from tokenbus.workers.jobs.retry_policy import LineRetryState
from tokenbus.workers.jobs.scheduler import BatchScheduler

_RETRY_DELAY_S = 0.5

type StartCallback = Callable[[LineRetryState], Awaitable[None]]


class LineRunner:
    def __init__(
        self,
        service: RequestService,
        scheduler: BatchScheduler,
        *,
        store: BatchStore,
        router: WorkerRouter,
        membership: Membership,
        tenant: str,
        batch: Batch,
    ) -> None:
        self._service = service
        self._store = store
        self._router = router
        self._membership = membership
        self._scheduler = scheduler
        self._tenant = tenant
        self._batch = batch
        self.batch_id = batch.id
        self._pending_models: dict[int, str] = {}  # By line number, for the lines that have no result yet.

    @property
    def has_no_ready_model(self) -> bool:
        """Whether no unfinished line has a model that is ready."""
        return not any(map(self._router.is_ready, self._pending_models.values()))

    def get_waiting_reason(self) -> str | None:
        """Return why the model of an unfinished line is not ready, or None if all are."""
        for name in set(self._pending_models.values()):
            try:
                self._router.get_model(self._resolve_model_name(name))
            except ApiError as error:
                return error.info.message
        return None

    async def run(self, line: BatchLine, *, rank: int, failure_count: int, on_start: StartCallback) -> LineResult:
        """Run `line` with retries, and return its response or error.

        `rank` orders the batch's lines in the scheduler, and `failure_count` counts failures on earlier workers.
        `on_start` is awaited at the start of each attempt, once it has a slot.
        """
        retry_state = LineRetryState(failure_count)
        try:
            while not retry_state.is_exhausted:
                try:
                    return await self._run_attempt(line, rank=rank, retry_state=retry_state, on_start=on_start)
                except Exception as error:
                    error_info = to_error_info(error, f"{self._batch.id} line {line.number}")
                is_transient = retry_state.record_error(error_info)
                if not is_transient:
                    break
                await asyncio.sleep(_RETRY_DELAY_S)
        finally:
            self._pending_models.pop(line.number, None)
        return self._make_error_result(line, retry_state.error_info)

    async def _run_attempt(
        self, line: BatchLine, *, rank: int, retry_state: LineRetryState, on_start: StartCallback
    ) -> LineResult:
        call = decode_line_body(self._batch.endpoint, line.body, self._tenant)
        call = replace(call, params=replace(call.params, stream=False))
        if isinstance(call, ResponsesCall):
            call = replace(call, is_background=False)
        self._pending_models[line.number] = call.params.model
        model = self._resolve_model_name(call.params.model)
        is_isolated = retry_state.is_isolated
        slot = self._scheduler.acquire_slot(model, batch_id=self._batch.id, rank=rank, is_isolated=is_isolated)
        async with slot as engine_url:
            # Otherwise, a crash that has not been detected yet would be attributed to this line.
            if is_isolated and not self._membership.are_all_heartbeats_recent():
                raise make_unavailable_error("A worker has missed its heartbeats.")
            await on_start(retry_state)
            journal = self._store.open_step_journal(self._tenant, self._batch.id, line.number)
            if isinstance(call, ResponsesCall):
                call = await self._service.pin_history(call)
            stream = self._service.start_api_call(call, RunOptions(engine_url=engine_url), journal)
            body = await read_body(stream)
            return LineResult(number=line.number, status=200, body=body, usage=stream.usage)

    def _make_error_result(self, line: BatchLine, error_info: ErrorInfo) -> LineResult:
        if self._batch.is_anthropic:
            body = encode(encode_anthropic_error(error_info))
        else:
            body = encode({"error": encode_openai_error(error_info)})
        return LineResult(line.number, error_info.status, body)

    def _resolve_model_name(self, name: str) -> str:
        """Return the served name for `name`. Raise a 503, not a 404, for a model that only the ingress has seen."""
        router = self._router
        try:
            return router.resolve_model_name(name)
        except ApiError:
            unseen_models = set(self._batch.known_models) - router.first_seen_times.keys()
            if any(name in (model, model.rpartition("/")[2]) for model in unseen_models):
                raise make_unavailable_error(router.get_unavailable_reason()) from None
            raise
