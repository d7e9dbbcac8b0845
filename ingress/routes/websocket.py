"""The Responses API over a WebSocket. Responses run one at a time, and the last can be continued even if unstored."""

import asyncio
import contextlib
import logging
from functools import partial

import msgspec
from msgspec.structs import replace
from starlette.websockets import WebSocket, WebSocketDisconnect

from tokenbus.apis.decoding import BodyDecoder, Unsupported, make_unsupported_error
from tokenbus.apis.errors import encode_openai_error
from tokenbus.apis.responses.body import ResponsesBody
from tokenbus.apis.responses.decoder import parse_body
from tokenbus.apis.sse import DONE_DATA, parse_events
from tokenbus.coordinator.memory_budget import MemoryBudget, Reservation
from tokenbus.coordinator.output_stream import forward_output
from tokenbus.coordinator.request_state import RunOptions
from tokenbus.ingress.auth import Authenticator
from tokenbus.ingress.rate_limits import RateLimiter
from tokenbus.ingress.request_body import MAX_BODY_BYTES, BodyReservation, make_too_large_error
from tokenbus.schemas.errors import INTERNAL_ERROR, ApiError, ErrorInfo
from tokenbus.schemas.request import ChatInput, ResponsesCall
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.service.requests import RequestService

log = logging.getLogger(__name__)

_MAX_QUEUED_FRAMES = 4
_POLICY_VIOLATION = 1008  # A WebSocket close code.

type _QueuedFrame = bytes | ErrorInfo  # An error replaces a frame that did not fit in the memory budget.


class CreateFrame(ResponsesBody, kw_only=True):
    generate: bool | None = None  # False records the input for the next frame to continue from, without generating.

    stream_id: Unsupported = None


class _FrameType(msgspec.Struct):
    type: str


_FRAME_TYPE_DECODER = BodyDecoder(_FrameType)
_CREATE_FRAME_DECODER = BodyDecoder(CreateFrame)


class WebSocketSession:
    def __init__(
        self,
        socket: WebSocket,
        *,
        service: RequestService,
        budget: MemoryBudget,
        authenticator: Authenticator,
        rate_limiter: RateLimiter,
    ) -> None:
        self._socket = socket
        self._service = service
        self._budget = budget
        self._authenticator = authenticator
        self._rate_limiter = rate_limiter
        # The last response if it was not stored. Its input has all items since its nearest stored ancestor.
        self._cached_response: StoredResponse | None = None
        self._cached_input_bytes = 0
        self._cache_reservation = Reservation(budget)
        self._queue_reservation = Reservation(budget)

    async def serve(self) -> None:
        await self._socket.accept()
        frames: asyncio.Queue[_QueuedFrame] = asyncio.Queue(_MAX_QUEUED_FRAMES)
        processing_task = asyncio.create_task(self._process_frames(frames))
        try:
            # Keep receiving while a response runs, to detect a disconnect.
            while await self._receive_frame(frames):
                pass
        except asyncio.QueueFull:
            await self._socket.close(_POLICY_VIOLATION, "Too many requests are waiting on this connection.")
        finally:
            processing_task.cancel()
            await asyncio.wait([processing_task])
            self._queue_reservation.set_size(0)
            self._set_cached_response(None)

    async def _receive_frame(self, frames: asyncio.Queue[_QueuedFrame]) -> bool:
        """Add the next frame to `frames`. Return False if the socket has closed."""
        message = await self._socket.receive()
        if message["type"] != "websocket.receive":
            return False
        frame = message.get("bytes") or (message.get("text") or "").encode()
        try:
            self._queue_reservation.grow(len(frame))
        except ApiError as error:
            frames.put_nowait(error.info)
        else:
            frames.put_nowait(frame)
        return True

    async def _process_frames(self, frames: asyncio.Queue[_QueuedFrame]) -> None:
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                try:
                    await self._admit_frame(await frames.get())
                except ApiError as error:
                    await self._send_error(error.info)
                except WebSocketDisconnect:
                    raise
                except Exception:
                    log.exception("a request over a WebSocket failed")
                    await self._send_error(INTERNAL_ERROR)

    async def _admit_frame(self, frame: _QueuedFrame) -> None:
        if isinstance(frame, ErrorInfo):
            raise ApiError.from_info(frame)
        with BodyReservation(self._budget) as reservation:
            self._queue_reservation.set_size(self._queue_reservation.size - len(frame))
            reservation.set_size(len(frame))
            tenant = self._authenticator.authenticate(self._socket.scope)  # The key may have been revoked meanwhile.
            self._rate_limiter.acquire_slot(tenant)
            try:
                await self._run_frame(frame, tenant, reservation)
            finally:
                self._rate_limiter.release_slot(tenant)

    async def _run_frame(self, frame: bytes, tenant: str, reservation: BodyReservation) -> None:
        call, should_generate = await reservation.decode(frame, partial(_decode_frame, tenant))
        input_bytes = len(frame)
        decoded_bytes = reservation.size
        if (previous := self._cached_response) and call.chat_input.previous_response_id == previous.id:
            input_bytes += self._cached_input_bytes
            decoded_bytes += self._cache_reservation.size
            self._set_cached_response(None)  # If this turn fails, its parent cannot be continued again.
            reservation.resize(decoded_bytes)
            call = replace(call, chat_input=_prepend_response(previous, call.chat_input))
        if input_bytes > MAX_BODY_BYTES:
            raise make_too_large_error(MAX_BODY_BYTES)

        async def store_response(response: StoredResponse) -> None:
            await self._service.store_response(call, response)
            should_cache = not (call.params.store or response.has_failed or response.conversation_id)
            self._set_cached_response(response if should_cache else None, input_bytes, decoded_bytes)

        call = await self._service.pin_history(call)
        if not should_generate:
            await self._send_events(await self._service.create_empty_response(call, store_response))
        else:
            stream = self._service.start_response(call, RunOptions(), on_finish=store_response)
            await forward_output(stream, lambda events, _: self._send_events(events), encode_errors=True)

    async def _send_events(self, events: bytes) -> None:
        for event in parse_events(events):
            if event.data != DONE_DATA:
                await self._send_frame(event.data)

    async def _send_error(self, error_info: ErrorInfo) -> None:
        if error_info.code == "response_not_found":
            error_info = replace(error_info, code="previous_response_not_found")
        error = encode_openai_error(error_info)
        frame = {**error, "type": "error", "sequence_number": 0, "status": error_info.status, "error": error}
        await self._send_frame(msgspec.json.encode(frame))

    async def _send_frame(self, frame: bytes) -> None:
        try:
            await self._socket.send_text(frame.decode())
        except RuntimeError:  # Starlette raises it once the socket has closed.
            raise WebSocketDisconnect from None

    def _set_cached_response(
        self, response: StoredResponse | None, input_bytes: int = 0, decoded_bytes: int = 0
    ) -> None:
        self._cached_response = response
        self._cached_input_bytes = input_bytes
        self._cache_reservation.set_size(decoded_bytes if response else 0)


def _decode_frame(tenant: str, frame: bytes) -> tuple[ResponsesCall, bool]:
    """Return the call in `frame`, and whether it generates output."""
    if (frame_type := _FRAME_TYPE_DECODER.decode(frame).type) != "response.create":
        raise make_unsupported_error("type", frame_type)
    body = _CREATE_FRAME_DECODER.decode(frame)
    if body.background:
        raise make_unsupported_error("background")
    call = parse_body(replace(body, stream=True), tenant)
    return replace(call, params=replace(call.params, include_final_response=True)), body.generate is not False


def _prepend_response(previous: StoredResponse, chat_input: ChatInput) -> ChatInput:
    """Inline the unstored response `previous` into `chat_input`, which continues it."""
    return replace(
        chat_input,
        items=[*previous.input, *previous.output, *chat_input.items],
        previous_response_id=previous.parent_id,
        sampled_tokens=previous.sampled_tokens,
    )
