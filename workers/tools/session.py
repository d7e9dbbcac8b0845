"""One response's session with one MCP server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from ssl import SSLContext
from typing import Any

import httpx2
import msgspec
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED

from tokenbus.schemas.agent import HTTP_ERROR_TEMPLATE
from tokenbus.schemas.bus_messages import McpRequest, McpResult
from tokenbus.workers.tools.results import MAX_RESULT_BYTES, convert_call_result, list_tools

# Ends a session whose McpSessionEnd was lost. A later request opens a new one.
_IDLE_TIMEOUT_S = 3600
_CLOSE_TIMEOUT_S = 5
# Clients may not set these: they could select another virtual host or session at the server's address.
_RESERVED_HEADERS = ("host", "content-length", "transfer-encoding", "connection", "mcp-session-id")

type ResultHandler = Callable[[McpResult], None]


class McpSession:
    """Runs its requests in order, all in the task of `run`, because the SDK's client belongs to one task."""

    def __init__(self, url: str, coordinator: str, ssl_context: SSLContext) -> None:
        self.coordinator = coordinator
        self._url = url
        self._ssl_context = ssl_context
        self._queue = asyncio.Queue[tuple[McpRequest, ResultHandler] | None]()  # None ends the session.
        self._on_result: ResultHandler | None = None  # Of the running request, until it has a result.
        self._request: McpRequest | None = None
        self._http_status: int = HTTPStatus.OK  # Of the last POST.

    def submit_request(self, request: McpRequest, on_result: ResultHandler) -> None:
        self._queue.put_nowait((request, on_result))

    def close(self) -> None:
        """End the session once its requests have their results."""
        self._queue.put_nowait(None)

    async def run(self) -> None:
        """Serve requests until `close`. After a connection has failed, the next request opens a new one."""
        while request := await self._take_request():
            try:
                await self._serve_connection(request)
            except Exception as error:
                self._report_error(error)

    async def _take_request(self) -> McpRequest | None:
        """Return the next request, or None from the end of the session on."""
        entry = None
        with contextlib.suppress(TimeoutError):
            entry = await asyncio.wait_for(self._queue.get(), _IDLE_TIMEOUT_S)
        if entry is None:
            self.close()
            return None
        self._request, self._on_result = entry
        self._http_status = HTTPStatus.OK
        return self._request

    async def _serve_connection(self, first_request: McpRequest) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + first_request.timeout_s
        async with asyncio.timeout_at(deadline) as connection_timeout, self._connect(first_request) as client:
            connection_timeout.reschedule(None)
            is_usable = await self._execute_request(client, first_request, deadline)
            while is_usable and (request := await self._take_request()):
                is_usable = await self._execute_request(client, request, now() + request.timeout_s)
            connection_timeout.reschedule(now() + _CLOSE_TIMEOUT_S)

    async def _execute_request(self, client: Client, request: McpRequest, deadline: float) -> bool:
        """Report the result of `request`, and return whether the connection can serve another."""
        try:
            async with asyncio.timeout_at(deadline):
                self._report_result(await _send_request(client, request))
        except Exception as error:
            self._report_error(error)
            is_closed = isinstance(error, MCPError) and error.code == CONNECTION_CLOSED
            return not is_closed and self._http_status != HTTPStatus.NOT_FOUND  # 404: the session has expired.
        return True

    def _report_result(self, result: McpResult) -> None:
        if on_result := self._on_result:
            self._on_result = None
            on_result(result)

    def _report_error(self, error: BaseException) -> None:
        assert self._request
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError | httpx2.TimeoutException):
            message = f"The server did not answer within {self._request.timeout_s:g} seconds."
        else:
            # A transport error's message can contain the server's URL, including its credentials.
            cause = error if isinstance(error, MCPError | ValueError) else type(error).__name__
            message = f"The server failed: {cause}"
            if self._http_status >= HTTPStatus.BAD_REQUEST:
                message = HTTP_ERROR_TEMPLATE.format(status=self._http_status, cause=cause)
        self._report_result(McpResult(self._request.key, error=message))

    @contextlib.asynccontextmanager
    async def _connect(self, request: McpRequest) -> AsyncIterator[Client]:
        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                self._http_status = response.status_code

        async with httpx2.AsyncClient(
            headers={name: value for name, value in request.headers.items() if name.lower() not in _RESERVED_HEADERS},
            timeout=None,  # Each request has a deadline. An HTTP timeout would end the whole session.
            verify=self._ssl_context,
            follow_redirects=False,
            event_hooks={"response": [record_status]},
        ) as http_client:
            transport = streamable_http_client(self._url, http_client=http_client, max_sse_event_size=MAX_RESULT_BYTES)
            # Validation lists the tools after a call, and its failure would report a call that took effect as failed.
            async with Client(transport, validate_tool_results=False) as client:
                yield client


async def _send_request(client: Client, request: McpRequest) -> McpResult:
    if request.tool_name is None:
        return McpResult(request.key, output=msgspec.json.encode(await list_tools(client)).decode())
    try:
        arguments = msgspec.json.decode(request.arguments or "{}", type=dict[str, Any])
    except msgspec.DecodeError, RecursionError:
        return McpResult(request.key, error="The arguments are not a JSON object.")
    return convert_call_result(request.key, await client.call_tool(request.tool_name, arguments))
