"""Extends uvicorn's WebSocket protocol with limits on incomplete messages, frame rates and unsent output."""

import asyncio
from typing import Any, cast, override

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode, Frame
from websockets.http11 import Response
from websockets.server import ServerProtocol

from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation
from tokenbus.ingress.request_body import UPLOAD_IDLE_TIMEOUT_S
from tokenbus.ingress.request_ids import make_request_id_headers
from tokenbus.ingress.write_monitor import WriteMonitor
from tokenbus.schemas.errors import ApiError

# Parsing a frame takes about the same CPU time however small it is.
SMALL_FRAME_BYTES = 512
MAX_SMALL_FRAMES_PER_S = 2000
_PARSE_STEP_BYTES = 16 * 1024  # Limits are checked after each step.


class _RequestIdProtocol(ServerProtocol):
    @override
    def send_response(self, response: Response) -> None:
        for name, value in make_request_id_headers():
            response.headers[name.decode()] = value.decode()
        super().send_response(response)


class LimitedWebSocketProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *, budget: MemoryBudget, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self.conn = _RequestIdProtocol(max_size=self.config.ws_max_size, logger=self.logger)
        self._budget = budget
        self._message_reservation = Reservation(budget)  # For the incomplete message.
        self._message_idle_s = 0.0
        self._small_frame_count = 0.0  # A leaky bucket.

    @override
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._write_monitor = WriteMonitor(cast(asyncio.Transport, transport), self._budget)

    @override
    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._discard_message()
        self._write_monitor.release_buffer()

    @override
    def data_received(self, data: bytes) -> None:
        previous_bytes = self._message_reservation.size
        for start in range(0, len(data), _PARSE_STEP_BYTES):
            super().data_received(data[start : start + _PARSE_STEP_BYTES])
            if self._small_frame_count > MAX_SMALL_FRAMES_PER_S:
                self._fail_connection(CloseCode.POLICY_VIOLATION, "Too many small frames.")
            if self.transport.is_closing():
                return
        message_bytes = len(self.conn.reader.buffer) + (self.conn.current_size or 0)
        if message_bytes != previous_bytes:
            self._message_idle_s = 0
        try:
            self._message_reservation.resize(message_bytes)
        except ApiError as error:
            close_code = CloseCode.TRY_AGAIN_LATER if error.info.is_retryable else CloseCode.MESSAGE_TOO_BIG
            self._fail_connection(close_code, error.info.message)

    @override
    def handle_events(self) -> None:
        frames = [event for event in self.conn.events if isinstance(event, Frame)]
        super().handle_events()
        for frame in frames:
            if len(frame.data) < SMALL_FRAME_BYTES:
                self._small_frame_count += 1
            frame.data = b""  # The parser references its last frame until the next one is complete.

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
        self._small_frame_count = max(0, self._small_frame_count - elapsed_s * MAX_SMALL_FRAMES_PER_S)
        if self._message_reservation.size:
            self._message_idle_s += elapsed_s
            if self._message_idle_s >= UPLOAD_IDLE_TIMEOUT_S:
                self._fail_connection(CloseCode.POLICY_VIOLATION, "Timed out waiting for the rest of the message.")

    def _fail_connection(self, close_code: CloseCode, reason: str) -> None:
        self._discard_message()
        if self.transport.is_closing():
            return
        self.conn.fail(close_code, reason)
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_sent = True
        self.transport.close()

    def _discard_message(self) -> None:
        """Free the buffers now. The protocol is in a reference cycle, so it can outlive its connection."""
        self.conn.reader.discard()
        self.frames = []
        self._message_reservation.set_size(0)
