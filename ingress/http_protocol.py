"""Extends uvicorn's HTTP protocol with limits on request heads, pipelining and unsent responses."""

import asyncio
from typing import Any, override

from uvicorn._types import ASGI3Application
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation
from tokenbus.ingress.http_responses import make_error_response
from tokenbus.ingress.request_ids import make_request_id_headers
from tokenbus.ingress.write_monitor import WriteMonitor
from tokenbus.schemas.errors import ApiError, ErrorInfo

# A head is the request line and the headers. The same limits apply to trailers.
MAX_HEAD_BYTES = 64 * 1024
MAX_KEEP_ALIVE_HEAD_BYTES = 16 * 1024  # An idle connection retains its last head.
MAX_HEADER_COUNT = 128
HEAD_TIMEOUT_S = 30
# For the incomplete heads of all connections. It is apart from the memory budget, because a head needs no API key.
HEAD_BUDGET_BYTES = 32 * 2**20
MAX_PIPELINED_REQUESTS = 32
MAX_PIPELINED_BYTES = 256 * 1024

_HEAD_TOO_LARGE = ErrorInfo(
    431,
    "request_too_large",
    f"The request line and headers exceed {MAX_HEAD_BYTES // 1024} KiB or {MAX_HEADER_COUNT} headers.",
)
_HEAD_TIMED_OUT = ErrorInfo(408, "request_timeout", "Timed out waiting for the rest of the request headers.")
_INVALID_HTTP = ErrorInfo(400, "invalid_request", "The request is not valid HTTP/1.1.")


class LimitedHttpProtocol(HttpToolsProtocol):
    def __init__(self, *, budget: MemoryBudget, head_budget: MemoryBudget, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._budget = budget
        self._head_reservation = Reservation(head_budget)
        self._head_bytes = 0  # Received since the parser last produced a complete head or a part of a body.
        self._head_wait_s = 0.0
        self._running_cycle: RequestResponseCycle | None = None  # `self.cycle` is the last one that was parsed.
        self._parser_error = _INVALID_HTTP

    @override
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._write_monitor = WriteMonitor(transport, self._budget)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        # uvicorn notifies only `self.cycle`.
        if self._running_cycle is not None:
            self.cycle = self._running_cycle
        super().connection_lost(exc)
        self._release_reservations()

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self.parser is None:
            return
        self._head_bytes += len(data)
        super().data_received(data)
        if self.pipeline:
            self._limit_pipeline()
        elif self.cycle is not None and self.cycle.response_complete and self.cycle.more_body:
            # The rest of a rejected body is discarded without back pressure. Let other connections run between reads.
            self.flow.pause_reading()
            self.loop.call_soon(self._resume_reading)
        if self.parser is not None and (self._head_bytes or self._head_reservation.size):
            self._limit_incomplete_head()

    @override
    def on_headers_complete(self) -> None:
        # `_head_bytes` may include a part of the body, so it is only an upper bound.
        head_bytes = self._measure_head() if self._head_bytes > MAX_KEEP_ALIVE_HEAD_BYTES else self._head_bytes
        if head_bytes > MAX_HEAD_BYTES or len(self.headers) > MAX_HEADER_COUNT:
            self._parser_error = _HEAD_TOO_LARGE
            raise ValueError("the head is too large")  # uvicorn then calls `send_400_response`.
        if self._is_responding and (len(self.pipeline) >= MAX_PIPELINED_REQUESTS or self.parser.should_upgrade()):
            raise ValueError("the request cannot be pipelined")
        self._head_bytes = 0
        self._head_wait_s = 0
        super().on_headers_complete()
        if head_bytes > MAX_KEEP_ALIVE_HEAD_BYTES and self.cycle is not None:
            self.cycle.keep_alive = False

    @override
    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    @override
    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()

    @override
    def _start_asgi_task(self, cycle: RequestResponseCycle, app: ASGI3Application) -> None:
        self._running_cycle = cycle
        super()._start_asgi_task(cycle, app)

    @override
    def handle_websocket_upgrade(self) -> None:
        self._release_reservations()  # `connection_lost` goes to the WebSocket protocol from now on.
        super().handle_websocket_upgrade()

    @override
    def send_400_response(self, msg: str) -> None:
        self._reject_request(self._parser_error)

    @override
    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_monitor.charge_buffer()

    @override
    def resume_writing(self) -> None:
        super().resume_writing()
        self._write_monitor.release_buffer()

    def advance_timers(self, elapsed_s: float) -> None:
        self._write_monitor.advance_timer(elapsed_s)
        # uvicorn's keep-alive timer starts only after a response, and any received byte cancels it.
        if self._is_responding or self.timeout_keep_alive_task is not None or self.transport.is_closing():
            return
        self._head_wait_s += elapsed_s
        if self._head_wait_s < HEAD_TIMEOUT_S:
            return
        if self._head_bytes:
            self._reject_request(_HEAD_TIMED_OUT)
        else:
            self.transport.close()

    @property
    def _is_responding(self) -> bool:
        return self._running_cycle is not None and not self._running_cycle.response_complete

    def _resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.flow.resume_reading()

    def _measure_head(self) -> int:
        return len(self.url) + sum(len(name) + len(value) for name, value in self.headers)

    def _limit_incomplete_head(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES or len(self.headers or ()) > MAX_HEADER_COUNT:
            self._reject_request(_HEAD_TOO_LARGE)
            return
        try:
            self._head_reservation.resize(self._head_bytes)
        except ApiError as error:
            self._reject_request(error.info)

    def _limit_pipeline(self) -> None:
        if sum(len(cycle.body) for cycle, _ in self.pipeline) > MAX_PIPELINED_BYTES:
            self._close_after_response()
        else:
            self.flow.resume_reading()  # uvicorn has paused it, and would not detect a disconnect.

    def _close_after_response(self) -> None:
        """Drop the pipelined requests and all further input. A client resends unanswered requests (RFC 9112, 9.3.2)."""
        assert self._running_cycle is not None
        self.parser = None  # type: ignore[assignment]
        self.pipeline.clear()
        self.cycle = self._running_cycle
        self.cycle.keep_alive = False
        self.flow.resume_reading()

    def _reject_request(self, error_info: ErrorInfo) -> None:
        """Send `error_info` for the request that is being parsed, unless that would corrupt another response."""
        cycle = self._running_cycle
        if cycle is not None and not cycle.response_complete and not cycle.more_body:
            self._close_after_response()
            return
        self.parser = None  # type: ignore[assignment]
        if cycle is not None and not cycle.response_complete:
            cycle.disconnected = True
        if cycle is None or cycle.response_complete or not cycle.response_started:
            self.transport.write(self._encode_error(error_info))
        self.transport.close()

    def _encode_error(self, error_info: ErrorInfo) -> bytes:
        path = self.url.decode("latin-1") if self.scope else ""
        response = make_error_response(error_info, {"path": path, "headers": self.headers or []})
        headers = [*response.raw_headers, *make_request_id_headers(), (b"connection", b"close")]
        header_lines = [b"%s: %s\r\n" % header for header in headers]
        return b"".join([STATUS_LINE[error_info.status], *header_lines, b"\r\n", response.body])

    def _release_reservations(self) -> None:
        self._head_reservation.set_size(0)
        self._write_monitor.release_buffer()
