"""Prevents a client from repeating an MCP call, by sending an approval again or by retrying a request."""

import contextlib
import time
from collections.abc import Iterable
from datetime import timedelta
from hashlib import sha256

from msgspec.structs import replace

from tokenbus.apis.responses.mcp_calls import extract_mcp_error
from tokenbus.bus.connection import Connection
from tokenbus.schemas.agent import RequestIdentity
from tokenbus.schemas.bus_messages import McpResult
from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.request import DecodedCall, RequestParams, ResponsesCall
from tokenbus.schemas.stored.items import ToolCallItem, ToolResultItem, extract_text
from tokenbus.schemas.stored.journals import McpCallMarker
from tokenbus.schemas.stored.responses import StoredResponse
from tokenbus.storage.kv_store import KeyValueStore, make_key
from tokenbus.storage.responses import ResponseStore

_APPROVALS_BUCKET = "tokenbus_mcp_approvals"
_REQUESTS_BUCKET = "tokenbus_mcp_requests"
_APPROVAL_TTL_S = timedelta(days=365).total_seconds()
_REQUEST_TTL_S = timedelta(hours=1).total_seconds()
# An SDK retries at once if it has lost a response. A later identical request is a new one, even on its second attempt.
_RETRY_WINDOW_S = 60
_USED_APPROVAL_MESSAGE = "This approval was already used by {}, so the call was not repeated. It may have taken effect."


def identify_request(call: DecodedCall, body: bytes, headers: Iterable[tuple[bytes, bytes]]) -> DecodedCall:
    """If `call` has MCP servers, add the identity by which its retries are recognized."""
    if not (isinstance(call, ResponsesCall) and call.agent_options and call.agent_options.servers):
        return call
    values_by_name = dict(headers)
    idempotency_key = values_by_name.get(b"idempotency-key", b"")
    digest = sha256(idempotency_key + b"\n")
    digest.update(body)
    identity = RequestIdentity(
        digest=digest.hexdigest(),
        has_idempotency_key=bool(idempotency_key),
        is_retry=values_by_name.get(b"x-stainless-retry-count", b"0") != b"0",
    )
    return replace(call, agent_options=replace(call.agent_options, identity=identity))


class McpCallGuard:
    """Its markers hold only response ids, and no arguments or results."""

    def __init__(self, connection: Connection, responses: ResponseStore) -> None:
        self._responses = responses
        self._approvals = KeyValueStore(connection, _APPROVALS_BUCKET, _APPROVAL_TTL_S)
        self._requests = KeyValueStore(connection, _REQUESTS_BUCKET, _REQUEST_TTL_S)

    async def claim_approval(self, params: RequestParams, call: ToolCallItem) -> McpResult | None:
        """Return None if the response `params.id` may run the approved `call`, or else the result to report."""

        async def mark_if_unused(marker: McpCallMarker | None) -> McpCallMarker | None:
            return None if marker else McpCallMarker(response_id=params.id)

        key = make_key(params.tenant, sha256(call.call_id.encode()).hexdigest())
        stored = await self._approvals.update_record(key, McpCallMarker, mark_if_unused)
        assert stored
        first_id = stored.record.response_id
        if first_id == params.id:
            return None
        first_response = await self._responses.find(params.tenant, first_id)
        result = _find_result(first_response.record, call) if first_response else None
        return result or McpResult("", error=_USED_APPROVAL_MESSAGE.format(first_id))

    async def reject_retry(self, params: RequestParams, identity: RequestIdentity) -> None:
        """Raise an error if an earlier attempt of the request has called a tool."""
        if earlier_id := await self._find_earlier_attempt(params, identity):
            raise _make_retry_error(earlier_id)

    async def claim_request(self, params: RequestParams, identity: RequestIdentity) -> None:
        """Record that the response `params.id` calls a tool. Raise an error if another attempt has done so."""

        async def mark_unless_retry(marker: McpCallMarker | None) -> McpCallMarker:
            if marker and is_other_attempt(marker, params.id, identity, now=time.time()):
                raise _make_retry_error(marker.response_id)
            return McpCallMarker(response_id=params.id)

        await self._requests.update_record(make_key(params.tenant, identity.digest), McpCallMarker, mark_unless_retry)

    async def mark_answered(self, params: RequestParams, identity: RequestIdentity) -> None:
        """Start the retry window. A storage error is ignored, because it must not fail a finished response."""
        marker = McpCallMarker(response_id=params.id, answered_at=time.time())

        async def replace_marker(_: McpCallMarker | None) -> McpCallMarker:
            return marker

        with contextlib.suppress(ApiError):
            await self._requests.update_record(make_key(params.tenant, identity.digest), McpCallMarker, replace_marker)

    async def find_queued_response(self, params: RequestParams, identity: RequestIdentity) -> StoredResponse | None:
        """Return the background response that an earlier attempt of the request has created."""
        earlier_id = await self._find_earlier_attempt(params, identity)
        current = await self._responses.find(params.tenant, earlier_id) if earlier_id else None
        return current.record if current else None

    async def _find_earlier_attempt(self, params: RequestParams, identity: RequestIdentity) -> str | None:
        if not (identity.is_retry or identity.has_idempotency_key):
            return None
        marker = await self._requests.load_record(make_key(params.tenant, identity.digest), McpCallMarker)
        return marker.response_id if marker and is_other_attempt(marker, params.id, identity, now=time.time()) else None


def is_other_attempt(marker: McpCallMarker, response_id: str, identity: RequestIdentity, *, now: float) -> bool:
    """Return whether `marker` belongs to another attempt of the request `identity`, and not just an equal request."""
    if marker.response_id == response_id:
        return False
    if identity.has_idempotency_key:
        return True
    return identity.is_retry and (marker.answered_at is None or now < marker.answered_at + _RETRY_WINDOW_S)


def _make_retry_error(earlier_id: str) -> ApiError:
    message = f"An earlier attempt of this request, {earlier_id}, has called MCP tools, so it was not run again."
    return ApiError(500, "failed_after_tool_call", message)


def _find_result(response: StoredResponse, call: ToolCallItem) -> McpResult | None:
    """Return the result of `call` in the output of `response`."""
    has_call = any(isinstance(item, ToolCallItem) and replace(item, id=call.id) == call for item in response.output)
    for item in response.output:
        if has_call and isinstance(item, ToolResultItem) and item.call_id == call.call_id:
            if item.has_failed:
                return McpResult("", error=extract_mcp_error(item))
            return McpResult("", output=extract_text(item.content))
    return None
