"""Sends MCP requests to tools workers. A request is never retried, because a tool call may have side effects."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from msgspec.structs import replace

from tokenbus.bus.node import Node
from tokenbus.schemas.agent import McpServer
from tokenbus.schemas.bus_messages import McpRequest, McpResult, McpSessionEnd
from tokenbus.schemas.errors import make_bad_request_error, make_unavailable_error, quote_text
from tokenbus.schemas.settings import Settings

INTERRUPTED_CALL_MESSAGE = "The call was interrupted. Whether it took effect is unknown, so it was not repeated."
_RESULT_TIMEOUT_MARGIN_S = 5  # Added to --mcp-timeout, which the tools worker enforces.
_WORKER_WAIT_TIMEOUT_S = 10
_WORKER_POLL_INTERVAL_S = 0.1


def select_server_name(urls_by_name: dict[str, str], server: McpServer, tenant: str) -> str:
    """Return the [TENANT:]LABEL of the --mcp-server that `server` selects by URL or label. The tenant's own wins."""
    for scope in (tenant, ""):
        for name, url in urls_by_name.items():
            server_tenant, _, label = name.rpartition(":")
            is_match = url.rstrip("/") == server.url.rstrip("/") if server.url else label == server.label
            if is_match and server_tenant == scope:
                return name
    message = (
        f"The hosted tool 'mcp' cannot reach {quote_text(server.url or server.label)}, which the operator has not"
        " configured for this API key. Use function tools, which your client runs."
    )
    raise make_bad_request_error(message, "tools", "unsupported_tool")


class McpWorkerClient:
    def __init__(self, node: Node, settings: Settings) -> None:
        self._node = node
        self._urls_by_name = settings.mcp_servers
        self._active_request_count = 0
        self._timeout_s = settings.mcp_timeout
        self._request_counter = itertools.count()
        self._round_robin_counter = itertools.count()
        self._pending: dict[str, tuple[str, asyncio.Future[McpResult]]] = {}  # (worker name, result) by message key.
        node.membership.member_lost.connect(self._handle_member_loss)

    @property
    def is_idle(self) -> bool:
        return not self._active_request_count

    def resolve_server(self, server: McpServer, tenant: str) -> McpServer:
        """Return `server` with its `configured_name`, which it may already have."""
        if server.configured_name:
            return server
        return replace(server, configured_name=select_server_name(self._urls_by_name, server, tenant))

    async def wait_for_worker(self, session_worker: str | None) -> str:
        """Return `session_worker` if it is live. Otherwise return the next tools worker, waiting for one to start."""
        membership = self._node.membership
        for _ in range(round(_WORKER_WAIT_TIMEOUT_S / _WORKER_POLL_INTERVAL_S)):
            if membership.is_draining and self._node.connection.role == "jobs":
                raise make_unavailable_error("This worker is shutting down.")
            if session_worker and session_worker in membership.members:
                return session_worker
            members = membership.members.values()
            if names := sorted(member.name for member in members if member.role == "tools" and not member.is_draining):
                return names[next(self._round_robin_counter) % len(names)]
            await asyncio.sleep(_WORKER_POLL_INTERVAL_S)
        raise make_unavailable_error("No tools worker is live.")

    @contextlib.contextmanager
    def delay_shutdown(self) -> Iterator[None]:
        """Make `is_idle` false, so that a draining process waits until a call's result is recorded."""
        self._active_request_count += 1
        try:
            yield
        finally:
            self._active_request_count -= 1

    def close_session(self, worker: str, session_id: str) -> None:
        self._node.send_message(worker, McpSessionEnd(session_id))

    async def send_request(
        self,
        worker: str,
        server: McpServer,
        *,
        session_id: str,
        tool_name: str | None,
        arguments: str,
        traceparent: str | None,
    ) -> McpResult:
        """Call `tool_name` on `server`, or list the server's tools if `tool_name` is None."""
        assert server.configured_name
        request = McpRequest(
            key=f"{self._node.name}.{next(self._request_counter)}",
            coordinator=self._node.name,
            session_id=session_id,
            server_name=server.configured_name,
            headers=server.headers,
            tool_name=tool_name,
            arguments=arguments,
            timeout_s=self._timeout_s,
            traceparent=traceparent,
        )
        result: asyncio.Future[McpResult] = asyncio.get_running_loop().create_future()
        self._pending[request.key] = (worker, result)
        try:
            self._node.send_message(worker, request)
            return await asyncio.wait_for(result, self._timeout_s + _RESULT_TIMEOUT_MARGIN_S)
        except TimeoutError:
            return McpResult(request.key, error=INTERRUPTED_CALL_MESSAGE)
        finally:
            del self._pending[request.key]

    def handle_result(self, result: McpResult) -> None:
        _, future = self._pending.get(result.key, (None, None))
        if future and not future.done():
            future.set_result(result)

    def _handle_member_loss(self, member: str) -> None:
        for key, (worker, _) in self._pending.items():
            if worker == member:
                self.handle_result(McpResult(key, error=INTERRUPTED_CALL_MESSAGE))
