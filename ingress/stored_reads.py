"""Bounds the memory of GET requests for stored data, whose responses can be far larger than the requests."""

import asyncio
from collections import defaultdict

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation
from tokenbus.ingress.http_responses import make_error_response
from tokenbus.schemas.errors import ApiError

# A record's size is unknown until it is loaded, so the number of concurrent loads is limited instead.
MAX_LOADS_PER_TENANT = 4
LOAD_QUEUE_TIMEOUT_S = 30
_STORED_DATA_PATHS = ("/v1/responses", "/v1/conversations", "/v1/files", "/v1/batches", "/v1/messages/batches")


class StoredReadMiddleware:
    """Replaces a response that does not fit in `budget` with a 429. That is safe only for GET, which has no effect."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app = app
        self._budget = budget
        self._limit_bytes = budget.total_bytes // 2  # The rest covers request bodies, and the loads in progress.
        self._semaphores: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(MAX_LOADS_PER_TENANT)
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "GET" or not scope["path"].startswith(_STORED_DATA_PATHS):
            await self._app(scope, receive, send)
            return
        semaphore = self._semaphores[scope["tenant"]]
        try:
            async with asyncio.timeout(LOAD_QUEUE_TIMEOUT_S):
                await semaphore.acquire()
        except TimeoutError:
            error = ApiError(429, "overloaded", "Too many reads of this tenant are queued. Try again shortly.")
            await make_error_response(error.info, scope)(scope, receive, send)
            return
        await self._serve_read(scope, receive, send, semaphore)

    async def _serve_read(self, scope: Scope, receive: Receive, send: Send, semaphore: asyncio.Semaphore) -> None:
        """Release the acquired `semaphore` when the response starts."""
        has_started = False
        is_rejected = False

        async def send_if_admitted(message: Message) -> None:
            nonlocal has_started, is_rejected
            if message["type"] == "http.response.start":
                has_started = True
                semaphore.release()
                try:
                    # Capped, so that a record stays readable even if it is larger than the budget.
                    reservation.grow(min(_get_buffered_size(message), self._limit_bytes // 2))
                except ApiError as error:
                    is_rejected = True
                    await make_error_response(error.info, scope)(scope, receive, send)
            if not is_rejected:
                await send(message)

        # It ends when the body is in the connection's write buffer, which WriteMonitor charges.
        with Reservation(self._budget, self._limit_bytes) as reservation:
            try:
                await self._app(scope, receive, send_if_admitted)
            finally:
                if not has_started:
                    semaphore.release()


def _get_buffered_size(start_message: Message) -> int:
    """Return the size of a JSON response. Downloads and event streams are sent in chunks, and count as 0."""
    headers = Headers(raw=start_message["headers"])
    return int(headers.get("content-length", 0)) if headers.get("content-type") == "application/json" else 0
