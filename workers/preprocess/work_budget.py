"""Limits the memory of the prompts that a worker prepares at the same time."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from typing import NamedTuple


class _Waiter(NamedTuple):
    tenant: str
    size: int
    admitted: asyncio.Future[None]


class WorkBudget:
    """Admits work up to `total_bytes`, and up to `tenant_bytes` per tenant. One tenant's work starts in order."""

    def __init__(self, total_bytes: int, tenant_bytes: int) -> None:
        self._free_bytes = total_bytes
        self._tenant_bytes = tenant_bytes
        self._used_bytes_by_tenant = Counter[str]()
        self._waiters: list[_Waiter] = []

    @contextlib.asynccontextmanager
    async def reserve(self, tenant: str, size: int) -> AsyncIterator[None]:
        """Wait until `size` bytes are free, and hold them. Work above `tenant_bytes` takes the tenant's whole share."""
        waiter = _Waiter(tenant, min(size, self._tenant_bytes), asyncio.get_running_loop().create_future())
        self._waiters.append(waiter)
        self._admit_waiters()
        try:
            await waiter.admitted
            yield
        finally:
            if not waiter.admitted.cancelled():
                self._free_bytes += waiter.size
                self._used_bytes_by_tenant -= Counter({tenant: waiter.size})
            self._admit_waiters()

    def _admit_waiters(self) -> None:
        blocked_tenants = set()
        remaining_waiters = []
        for waiter in self._waiters:
            if waiter.admitted.cancelled():
                continue
            available_bytes = min(self._free_bytes, self._tenant_bytes - self._used_bytes_by_tenant[waiter.tenant])
            if waiter.tenant in blocked_tenants or waiter.size > available_bytes:
                blocked_tenants.add(waiter.tenant)
                remaining_waiters.append(waiter)
            else:
                self._free_bytes -= waiter.size
                self._used_bytes_by_tenant[waiter.tenant] += waiter.size
                waiter.admitted.set_result(None)
        self._waiters = remaining_waiters
