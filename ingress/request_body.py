"""Reads and decodes a request's body, and enforces its size limit, idle timeout and memory budget."""

import asyncio
import io
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope

from tokenbus.apis.json_size import measure_json
from tokenbus.coordinator.memory_budget import Reservation
from tokenbus.schemas.errors import ApiError

MAX_BODY_BYTES = 64 * 2**20
UPLOAD_IDLE_TIMEOUT_S = 60

_MAX_UNMEASURED_BYTES = 32 * 1024
_MAX_INLINE_BYTES = 2**20
_MAX_INLINE_VALUES = 16 * 1024
_WIDE_CHARACTER_BYTES = 4
_YIELD_AFTER_DECODE_S = 0.003
# Each additional thread would take a share of the GIL from the event loop.
_DECODER_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="decoder")


async def read_body_chunks(scope: Scope, receive: Receive, max_bytes: int) -> AsyncGenerator[bytes]:
    for name, value in scope["headers"]:
        if name == b"content-length" and int(value) > max_bytes:
            raise make_too_large_error(max_bytes)
        if name == b"content-encoding" and value.lower() != b"identity":
            raise ApiError(415, "unsupported_encoding", "Compressed request bodies are not supported.")
    received_bytes = 0
    message = await receive()
    while message["type"] == "http.request":
        chunk = message.get("body", b"")
        received_bytes += len(chunk)
        if received_bytes > max_bytes:
            raise make_too_large_error(max_bytes)
        yield chunk
        if not message.get("more_body"):
            return
        try:
            async with asyncio.timeout(UPLOAD_IDLE_TIMEOUT_S):  # A stalled upload must release its reservation.
                message = await receive()
        except TimeoutError:
            raise ApiError(408, "request_timeout", "Timed out waiting for the rest of the request body.") from None
    raise ClientDisconnect


class BodyReservation(Reservation):
    """Reserves a request's memory before it is used: first the bytes of its body, and then their decoded size."""

    async def read(self, scope: Scope, receive: Receive, max_bytes: int = MAX_BODY_BYTES) -> bytes:
        buffer = io.BytesIO()  # Grows incrementally. One large join at the end would block the event loop.
        async for chunk in read_body_chunks(scope, receive, min(max_bytes, self._budget.max_reservation_bytes)):
            self.grow(len(chunk))
            buffer.write(chunk)
        return buffer.getvalue()

    async def decode[T](self, body: bytes, decode_body: Callable[[bytes], T]) -> T:
        """Reserve the decoded size of the JSON `body`, and return `decode_body(body)`. It may run in a thread."""
        if len(body) <= _MAX_UNMEASURED_BYTES:
            return decode_body(body)
        is_long = len(body) > _MAX_INLINE_BYTES
        size = await _run_in_decoder_thread(measure_json, body) if is_long else measure_json(body)
        self.grow(size.object_bytes)
        if is_long and size.has_wide_characters:
            self.grow(len(body) * (_WIDE_CHARACTER_BYTES - 1))
        if not is_long and size.value_count <= _MAX_INLINE_VALUES:
            return decode_body(body)
        decoded_body = await _run_in_decoder_thread(decode_body, body)
        # Let running streams send their output before the event loop blocks to encode this request for the bus.
        await asyncio.sleep(_YIELD_AFTER_DECODE_S)
        return decoded_body


async def read_json_body[T](request: Request, decode_body: Callable[[bytes], T]) -> T:
    """Decode the body of a FastAPI `request`, or `{}` if it is empty. It stays reserved until the route returns."""
    reservation: BodyReservation = request.scope["reservation"]
    return await reservation.decode(await reservation.read(request.scope, request.receive) or b"{}", decode_body)


async def _run_in_decoder_thread[T](function: Callable[[bytes], T], body: bytes) -> T:
    try:
        return await asyncio.get_running_loop().run_in_executor(_DECODER_THREAD, function, body)
    except ApiError as error:
        # The traceback is in a reference cycle with the future, and would keep `body` until a garbage collection.
        error_info = error.info
        error.__traceback__ = None
        error.__context__ = None
    raise ApiError.from_info(error_info)


def make_too_large_error(max_bytes: int) -> ApiError:
    return ApiError(413, "request_too_large", f"The request body is larger than {max_bytes / 2**20:.4g} MiB.")
