"""A worker's active attempts. One whose lease is not renewed is released, so a cancellation cannot be lost."""

from collections.abc import Callable
from typing import Protocol

from cachetools import LRUCache

from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import Attempt, LeaseRenewal
from tokenbus.schemas.errors import make_unavailable_error

LEASE_RENEWAL_INTERVAL_S = 0.5
MAX_MISSED_RENEWALS = 4
_MAX_TRACKED_COORDINATORS = 1000


class LeasedWork(Protocol):
    attempt: Attempt


class LeaseTable[WorkT: LeasedWork]:
    def __init__(self, node: Node, on_release: Callable[[WorkT], object] = lambda _: None) -> None:
        """`on_release` is called with each work item whose lease has ended."""
        self.active_work: dict[str, WorkT] = {}  # By attempt id.
        self._node = node
        self._on_release = on_release
        self._latest_renewals = LRUCache[str, LeaseRenewal](_MAX_TRACKED_COORDINATORS)  # By coordinator name.
        self._missed_renewal_counts: dict[str, int] = {}  # By coordinator name.
        node.connection.schedule_periodic(LEASE_RENEWAL_INTERVAL_S, self._count_missed_renewals)

    @property
    def has_pending_work(self) -> bool:
        """Whether a live coordinator's latest renewal lists an attempt, which may not have arrived here yet."""
        return any(
            coordinator in self._latest_renewals and self._latest_renewals[coordinator].active_serials
            for coordinator in self._missed_renewal_counts
        )

    def add_work(self, work: WorkT) -> None:
        self.active_work[work.attempt.attempt_id] = work
        self._missed_renewal_counts[work.attempt.coordinator] = 0

    def renew_leases(self, renewal: LeaseRenewal) -> None:
        """Record `renewal`, and release the work whose lease it ends."""
        self._latest_renewals[renewal.key] = renewal
        self._missed_renewal_counts[renewal.key] = 0
        for work in [work for work in self.active_work.values() if not self.is_lease_valid(work.attempt)]:
            self._release_work(work)

    def is_lease_valid(self, attempt: Attempt) -> bool:
        """Return False if the latest LeaseRenewal was sent after `attempt` started, and does not list its serial.

        Check this before starting work: the coordinator may have aborted `attempt` while it was in transit.
        """
        renewal = self._latest_renewals.get(attempt.coordinator)
        return renewal is None or attempt.serial > renewal.latest_serial or attempt.serial in renewal.active_serials

    def _count_missed_renewals(self) -> None:
        for coordinator in list(self._missed_renewal_counts):
            self._missed_renewal_counts[coordinator] += 1
            if self._missed_renewal_counts[coordinator] > MAX_MISSED_RENEWALS:
                self._expire_leases(coordinator)

    def _expire_leases(self, coordinator: str) -> None:
        del self._missed_renewal_counts[coordinator]
        for work in [work for work in self.active_work.values() if work.attempt.coordinator == coordinator]:
            self._release_work(work)
            # A coordinator that was only paused would otherwise wait for this attempt indefinitely.
            error = make_unavailable_error(f"The request's lease expired after {MAX_MISSED_RENEWALS} missed renewals.")
            self._node.send_error(work.attempt, error.info)

    def _release_work(self, work: WorkT) -> None:
        del self.active_work[work.attempt.attempt_id]
        self._on_release(work)
