"""Response builders and the tenant dependency that the routes share."""

from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Annotated

from fastapi import Depends, Request
from msgspec.json import encode
from prometheus_client import Counter
from starlette.responses import Response, StreamingResponse
from starlette.types import Scope

from tokenbus.apis.errors import encode_anthropic_error, encode_openai_error
from tokenbus.schemas.errors import ErrorInfo

HTTP_ERRORS = Counter("tokenbus_http_errors", "Requests that got an HTTP error", ["code"])
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


async def _get_tenant(request: Request) -> str:
    """Return the tenant that AdmissionMiddleware has authenticated."""
    return str(request.scope["tenant"])


type Tenant = Annotated[str, Depends(_get_tenant)]


def make_event_stream_response(events: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(events, headers=STREAM_HEADERS)


def make_json_response(content: object, status: int = 200) -> Response:
    return Response(encode(content), status, media_type="application/json")


def is_anthropic_request(scope: Scope) -> bool:
    """Return True if the response must use Anthropic's format. OpenAI's API also has /v1/models and /v1/files."""
    if scope["path"].startswith(("/v1/models", "/v1/files")):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return bool(scope["path"].startswith("/v1/messages"))


def make_error_response(error_info: ErrorInfo, scope: Scope) -> Response:
    if is_anthropic_request(scope):
        body = encode_anthropic_error(error_info)
    else:
        body = {"error": encode_openai_error(error_info)}
    HTTP_ERRORS.labels(error_info.code).inc()
    response = make_json_response(body, error_info.status)
    response.headers["x-tokenbus-error-code"] = error_info.code
    should_retry = error_info.is_retryable or error_info.status == HTTPStatus.REQUEST_TIMEOUT
    response.headers["x-should-retry"] = "true" if should_retry else "false"
    if error_info.is_retryable:
        response.headers["retry-after"] = str(error_info.retry_after_s)
    return response
