"""The inference routes. They are plain ASGI, because FastAPI's layers would cost more CPU than their own work."""

import asyncio
import logging
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenbus.apis.call_size import measure_copies
from tokenbus.apis.registry import API_ROUTES
from tokenbus.coordinator.memory_budget import MemoryBudget
from tokenbus.coordinator.output_stream import OutputStream, forward_output
from tokenbus.coordinator.request_state import RunOptions
from tokenbus.ingress.http_responses import STREAM_HEADERS, make_error_response, make_event_stream_response
from tokenbus.ingress.request_body import BodyReservation
from tokenbus.schemas.errors import INTERNAL_ERROR, ApiError
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.request import DecodedCall, InferenceCall, ResponsesCall
from tokenbus.service.background import BackgroundService
from tokenbus.service.mcp_call_guard import identify_request
from tokenbus.service.requests import RequestService

log = logging.getLogger(__name__)

_STREAM_HEADERS = [(name.encode(), value.encode()) for name, value in STREAM_HEADERS.items()]
_JSON_HEADER = (b"content-type", b"application/json")
_TRACEPARENT_LENGTH = 55
_UNTRACED = RunOptions()


class InferenceHandler:
    """The ASGI application of the paths in API_ROUTES."""

    def __init__(self, service: RequestService, background: BackgroundService, budget: MemoryBudget) -> None:
        self._background = background
        self._budget = budget
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with BodyReservation(self._budget) as reservation:
                body = await reservation.read(scope, receive)
                call, copy_bytes = await reservation.decode(body, partial(_decode_call, scope))
                scope["request_id"] = call.params.id
                reservation.grow(copy_bytes)
                options = _get_run_options(scope)
                if isinstance(call, ResponsesCall):
                    call = await self._service.pin_history(call)
                if isinstance(call, ResponsesCall) and call.is_background:
                    response = await self._submit_background_response(call, body, options)
                else:
                    del body  # Free it while the request runs.
                    await _send_output(self._service.start_api_call(call, options), receive, send)
                    return
        except ClientDisconnect:
            return
        except ApiError as error:
            response = make_error_response(error.info, scope)
        except Exception:
            request_id = scope.setdefault("request_id", generate_id("req_"))
            log.exception("a request to %s failed", scope["path"], extra={"request_id": request_id})
            response = make_error_response(INTERNAL_ERROR, scope)
        await response(scope, receive, send)

    async def _submit_background_response(self, call: ResponsesCall, body: bytes, options: RunOptions) -> Response:
        response = await self._service.submit_background_response(call, body, options)
        if call.params.stream:
            events = self._background.stream_events(call.params.tenant, response, starting_after=-1)
            return make_event_stream_response(events)
        return Response(response.render_body(call.echo), media_type="application/json")


def _decode_call(scope: Scope, body: bytes) -> tuple[DecodedCall, int]:
    """Return the call in `body`, and the bytes that its child requests will add."""
    call = identify_request(API_ROUTES[scope["path"]].decode(body, scope["tenant"]), body, scope["headers"])
    return call, measure_copies(call) if isinstance(call, InferenceCall) else 0


def _get_run_options(scope: Scope) -> RunOptions:
    for name, value in scope["headers"]:
        if name == b"traceparent":
            return RunOptions(traceparent=value[:_TRACEPARENT_LENGTH].decode("latin-1"))
    return _UNTRACED


async def _send_output(stream: OutputStream, receive: Receive, send: Send) -> None:
    # `receive` returns on a disconnect, and also once the response is complete.
    disconnect = asyncio.ensure_future(receive())
    disconnect.add_done_callback(lambda _: stream.cancel())
    has_sent_headers = False

    async def write_body(data: bytes, is_last: bool) -> None:
        nonlocal has_sent_headers
        # The headers wait for the first output, so that an earlier error gets its own HTTP status.
        if not has_sent_headers:
            has_sent_headers = True
            headers = (
                _STREAM_HEADERS if stream.params.stream else [_JSON_HEADER, (b"content-length", b"%d" % len(data))]
            )
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not is_last})

    await forward_output(stream, write_body, encode_errors=True)
