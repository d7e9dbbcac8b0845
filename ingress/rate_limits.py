"""Per-tenant rate and concurrency limits. Heartbeats share the counts, so limits hold across ingress processes."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.membership import Heartbeat
from tokenbus.schemas.settings import Settings, parse_scoped_values


class _TokenBucket(NamedTuple):
    remaining_requests: float
    updated_at: float


class RateLimiter:
    def __init__(
        self, settings: Settings, members: Mapping[str, Heartbeat], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`members` is a live view of the other processes."""
        self._members = members
        self._clock = clock
        self._running_counts: Counter[str] = Counter()
        self._started_counts: Counter[str] = Counter()  # Cumulative, by tenant.
        self._remote_started_counts: dict[str, dict[str, int]] = {}  # By ingress name, then tenant.
        self._buckets: dict[str, _TokenBucket] = {}
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        self._rate_limits = _parse_limits(settings.rate_limit)
        self._concurrency_limits = _parse_limits(settings.concurrency_limit)

    def acquire_slot(self, tenant: str) -> None:
        """Count one inference request of `tenant`, or raise a 429. Call `release_slot` when the request ends."""
        if limit := _get_limit(self._concurrency_limits, tenant):
            remote_count = sum(member.running_request_counts.get(tenant, 0) for member in self._members.values())
            if self._running_counts[tenant] + remote_count >= limit:
                raise ApiError(429, "rate_limit_exceeded", f"This key may run {limit} requests at a time.")
        if requests_per_minute := _get_limit(self._rate_limits, tenant):
            remaining_requests = self._update_bucket(tenant, spent_requests=0)
            if remaining_requests < 1:
                wait_s = math.ceil((1 - remaining_requests) * 60 / requests_per_minute)
                message = f"This key may make {requests_per_minute} requests a minute. Please try again in {wait_s}s."
                raise ApiError(429, "rate_limit_exceeded", message, retry_after_s=wait_s)
            self._update_bucket(tenant, spent_requests=1)
            self._started_counts[tenant] += 1
        self._running_counts[tenant] += 1

    def release_slot(self, tenant: str) -> None:
        self._running_counts[tenant] -= 1

    def fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        # Unary plus drops the tenants whose count is 0.
        heartbeat.running_request_counts = dict(+self._running_counts) if self._concurrency_limits else {}
        heartbeat.started_request_counts = dict(self._started_counts)

    def charge_remote_requests(self) -> None:
        """Deduct the requests that other ingress processes have started since their previous heartbeats."""
        started_counts = {
            name: member.started_request_counts for name, member in self._members.items() if member.role == "ingress"
        }
        for name in started_counts.keys() & self._remote_started_counts.keys():
            for tenant, count in started_counts[name].items():
                self._update_bucket(tenant, spent_requests=count - self._remote_started_counts[name].get(tenant, 0))
        self._remote_started_counts = started_counts

    def _update_bucket(self, tenant: str, *, spent_requests: int) -> float:
        """Refill the tenant's bucket, deduct `spent_requests`, and return the remainder."""
        requests_per_minute = _get_limit(self._rate_limits, tenant)
        now = self._clock()
        bucket = self._buckets.get(tenant) or _TokenBucket(requests_per_minute, now)
        refill = (now - bucket.updated_at) * requests_per_minute / 60
        remaining_requests = min(requests_per_minute, bucket.remaining_requests + refill) - spent_requests
        self._buckets[tenant] = _TokenBucket(remaining_requests, now)
        return remaining_requests


def _parse_limits(values: list[str]) -> dict[str, int]:
    return {tenant: int(limit) for tenant, limit in parse_scoped_values(values).items()}


def _get_limit(limits: dict[str, int], tenant: str) -> int:
    """Return the tenant's own limit, else the limit for all tenants, else 0 for unlimited."""
    return limits.get(tenant, limits.get("", 0))
