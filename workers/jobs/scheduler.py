"""Limits batch lines to the engines' spare capacity.

Heartbeats are too infrequent to track other workers' lines as they start and end. So each worker stays within its own
share of an engine, and uses heartbeats to learn which workers share it and how many interactive requests it runs.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from tokenbus.bus.membership import HEARTBEAT_INTERVAL_S
from tokenbus.bus.node import Node
from tokenbus.schemas.membership import EngineLoad, Heartbeat
from tokenbus.workers.jobs.scheduling_policy import SlotQueue, can_run_isolated, compute_worker_share, count_spare_slots

# After listing a model in its heartbeat's `requested_models`, a worker waits this long for its peers' heartbeats.
_ANNOUNCEMENT_DELAY_S = 0.1
_FIRST_UPDATE_DELAY_S = _ANNOUNCEMENT_DELAY_S * 1.1  # With a margin, because a timer can fire early.
_MODEL_IDLE_TIMEOUT_S = 1


class BatchScheduler:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._queue = SlotQueue()
        self._model_request_times: dict[str, float] = {}  # For the models that this worker's heartbeat requests.
        self._model_last_use_times: dict[str, float] = {}
        self._peer_requests: set[tuple[str, str]] = set()  # The (worker name, model) pairs of other jobs workers.
        self._isolation_claim: tuple[str, float] | None = None  # See Heartbeat.isolation_claim.
        self._is_claim_pending = False
        self._peer_claims: set[tuple[str, float]] = set()
        node.membership.heartbeat_received.connect(self._update_slot_limits)
        node.membership.heartbeat_sending.connect(self._fill_heartbeat)

    @contextlib.asynccontextmanager
    async def acquire_slot(self, model: str, *, batch_id: str, rank: int, is_isolated: bool) -> AsyncIterator[str]:
        """Wait for a slot on an engine of `model`, yield the engine's URL, and release the slot on exit.

        If `is_isolated`, no other line runs on this worker, or on that engine from any worker.
        """
        loop = asyncio.get_running_loop()
        slot_future: asyncio.Future[str] = loop.create_future()
        self._queue.add_waiter(slot_future, model=model, batch_id=batch_id, rank=rank, is_isolated=is_isolated)
        if model not in self._model_request_times:
            self._model_request_times[model] = time.monotonic()
            self._node.membership.request_heartbeat()
            loop.call_later(_FIRST_UPDATE_DELAY_S, self._update_slot_limits)
        try:
            self._queue.grant_slots()
            engine_url = await slot_future
            async with self._claim_engine(engine_url) if is_isolated else contextlib.nullcontext():
                yield engine_url
        finally:
            if slot_future.done() and not slot_future.cancelled():
                self._queue.release_slot(slot_future.result())
            self._model_last_use_times[model] = time.monotonic()
            self._queue.grant_slots()

    @contextlib.asynccontextmanager
    async def _claim_engine(self, engine_url: str) -> AsyncIterator[None]:
        """Stop the other workers from starting lines on `engine_url`, and wait until their running ones have ended."""
        membership = self._node.membership
        claim = self._isolation_claim = (engine_url, time.time())
        self._is_claim_pending = True
        membership.request_heartbeat()
        try:
            while self._is_claim_pending:
                await asyncio.sleep(HEARTBEAT_INTERVAL_S)
                self._is_claim_pending = not can_run_isolated(self._node.name, claim, membership.members.values())
            membership.request_heartbeat()
            yield
        finally:
            self._isolation_claim = None
            self._is_claim_pending = False
            membership.request_heartbeat()

    def _fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        running_counts = self._queue.running_counts
        for model, request_time in list(self._model_request_times.items()):
            idle_s = time.monotonic() - self._model_last_use_times.get(model, request_time)
            if idle_s > _MODEL_IDLE_TIMEOUT_S and not self._queue.has_waiters(model) and not running_counts.total():
                del self._model_request_times[model]
        heartbeat.requested_models = sorted(self._model_request_times)
        heartbeat.isolation_claim = self._isolation_claim
        # A line whose claim is pending has this worker's only slot in use, but does not run yet.
        heartbeat.running_line_counts = {} if self._is_claim_pending else dict(+running_counts)

    def _update_slot_limits(self) -> None:
        members = self._node.membership.members.values()
        peer_requests = {(member.name, model) for member in members for model in member.requested_models}
        peer_claims = {member.isolation_claim for member in members if member.isolation_claim}
        if peer_requests - self._peer_requests or peer_claims - self._peer_claims:
            self._node.membership.request_heartbeat()  # The peer waits only briefly for it.
        self._peer_requests = peer_requests
        self._peer_claims = peer_claims
        claimed_urls = {engine_url for engine_url, _ in peer_claims}
        loads_by_engine: dict[str, list[EngineLoad]] = {}
        for member in members:
            for engine_url, load in member.engines.items():
                loads_by_engine.setdefault(engine_url, []).append(load)
        slot_limits: dict[str, dict[str, int]] = {}
        for engine_url, loads in loads_by_engine.items():
            model = loads[0].model
            request_time = self._model_request_times.get(model)
            if request_time is None or time.monotonic() - request_time < _ANNOUNCEMENT_DELAY_S:
                continue
            spare_slots = count_spare_slots(loads)
            peer_line_count = sum(member.running_line_counts.get(engine_url, 0) for member in members)
            slot_limit = min(self._compute_share(model, spare_slots), spare_slots - peer_line_count)
            slot_limits.setdefault(model, {})[engine_url] = 0 if engine_url in claimed_urls else slot_limit
        self._queue.slot_limits = slot_limits
        self._queue.grant_slots()

    def _compute_share(self, model: str, spare_slots: int) -> int:
        peer_names = [name for name, requested_model in self._peer_requests if requested_model == model]
        worker_names = sorted([self._node.name, *peer_names])
        worker_index = worker_names.index(self._node.name)
        return compute_worker_share(
            spare_slots, worker_index=worker_index, worker_count=len(worker_names), now=time.time()
        )
