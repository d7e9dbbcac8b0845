"""Decides how many batch lines a jobs worker runs on each engine, and in which order. No I/O.

A slot is the capacity for one concurrent request on an engine.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from tokenbus.schemas.membership import EngineLoad, Heartbeat

RESERVED_CAPACITY_DIVISOR = 8  # An engine's capacity divided by this stays free for interactive requests.
SLOT_ROTATION_INTERVAL_S = 5


def count_spare_slots(loads: Sequence[EngineLoad]) -> int:
    """Return an engine's slots for batch lines, given its `loads` from all dispatchers. Negative if overloaded."""
    capacity = loads[0].capacity
    reserved_slots = max(1, capacity // RESERVED_CAPACITY_DIVISOR)
    return max(1, capacity - reserved_slots) - sum(load.interactive_count for load in loads)


def compute_worker_share(spare_slots: int, *, worker_index: int, worker_count: int, now: float) -> int:
    """Return the part of `spare_slots` that belongs to worker `worker_index` of `worker_count`.

    With fewer slots than workers, the slots rotate with the wall-clock time `now`, so that no worker starves.
    """
    base_share, remainder = divmod(max(spare_slots, 0), worker_count)
    rotation = 0 if base_share else int(now / SLOT_ROTATION_INTERVAL_S)
    has_extra_slot = (worker_index + rotation) % worker_count < remainder
    return base_share + 1 if has_extra_slot else base_share


def can_run_isolated(worker_name: str, claim: tuple[str, float], peers: Iterable[Heartbeat]) -> bool:
    """Return whether none of `peers` runs a line on the engine of `claim`, or has claimed that engine earlier."""
    engine_url, claim_time = claim
    for peer in peers:
        if peer.running_line_counts.get(engine_url):
            return False
        if peer.isolation_claim:
            peer_engine_url, peer_claim_time = peer.isolation_claim
            if peer_engine_url == engine_url and (peer_claim_time, peer.name) < (claim_time, worker_name):
                return False
    return True


class SlotFuture(Protocol):
    """The part of a future that SlotQueue uses. Its result is the URL of an engine."""

    def cancelled(self) -> bool: ...

    def set_result(self, engine_url: str, /) -> None: ...


class _Waiter(NamedTuple):
    rank: int
    arrival_index: int  # Unique, so that a comparison never reaches the later fields.
    is_isolated: bool
    future: SlotFuture


class SlotQueue:
    """Grants slots round-robin among batches, and by ascending rank within a batch.

    An isolated line starts only when no other line runs, and no other line starts until it ends.
    """

    def __init__(self) -> None:
        self.slot_limits: dict[str, dict[str, int]] = {}  # By model, then engine URL.
        self.running_counts: Counter[str] = Counter()  # By engine URL.
        self._waiters: dict[str, dict[str, list[_Waiter]]] = {}  # Heaps by model, then batch id in round-robin order.
        self._arrival_indexes = itertools.count()
        self._is_isolated_line_running = False

    def has_waiters(self, model: str) -> bool:
        return bool(self._waiters.get(model))

    def add_waiter(self, future: SlotFuture, *, model: str, batch_id: str, rank: int, is_isolated: bool) -> None:
        waiter = _Waiter(rank=rank, arrival_index=next(self._arrival_indexes), is_isolated=is_isolated, future=future)
        heapq.heappush(self._waiters.setdefault(model, {}).setdefault(batch_id, []), waiter)

    def release_slot(self, engine_url: str) -> None:
        self.running_counts[engine_url] -= 1
        self._is_isolated_line_running = False

    def grant_slots(self) -> None:
        """Complete the future of each waiter that can start, with the engine that has the most free slots."""
        for model, waiters_by_batch in self._waiters.items():
            limits = self.slot_limits.get(model)
            while waiters_by_batch and limits and not self._is_isolated_line_running:
                batch_id = next(iter(waiters_by_batch))
                waiter = waiters_by_batch[batch_id][0]
                if not waiter.future.cancelled():
                    if waiter.is_isolated and self.running_counts.total():
                        return  # Grant nothing more, so that the running lines drain.
                    engine_url = max(limits, key=lambda url: limits[url] - self.running_counts[url])
                    if self.running_counts[engine_url] >= limits[engine_url]:
                        break
                    self.running_counts[engine_url] += 1
                    self._is_isolated_line_running = waiter.is_isolated
                    waiter.future.set_result(engine_url)
                waiters = waiters_by_batch.pop(batch_id)
                heapq.heappop(waiters)
                if waiters:
                    waiters_by_batch[batch_id] = waiters  # Reinserting moves the batch to the end of the order.
