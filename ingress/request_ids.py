"""Adds a request id to every HTTP response, under the header names that OpenAI's and Anthropic's SDKs read."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenbus.schemas.ids import generate_id


class RequestIdMiddleware:
    """A route sets `scope["request_id"]` if its request already has an id, which log records then share."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        def send_with_id(message: Message) -> Awaitable[None]:  # Not a coroutine, because it runs for every token.
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *make_request_id_headers(scope.get("request_id"))]
            return send(message)

        await self._app(scope, receive, send_with_id)


def make_request_id_headers(request_id: str | None = None) -> list[tuple[bytes, bytes]]:
    """Return the headers for `request_id`, or for a new id."""
    value = (request_id or generate_id("req_")).encode()
    return [(b"x-request-id", value), (b"request-id", value)]
