"""The tools role: lists and calls the tools of the MCP servers that the operator has configured."""

import logging

import httpx2
from prometheus_client import Counter

from tokenbus.bus.node import Node
from tokenbus.schemas.bus_messages import BusMessage, McpRequest, McpResult, McpSessionEnd
from tokenbus.schemas.settings import Settings
from tokenbus.workers.tools.session import McpSession

TOOL_CALLS = Counter("tokenbus_tool_calls", "MCP listings and calls", ["outcome"])


class ToolsWorker:
    def __init__(self, node: Node, settings: Settings) -> None:
        if not settings.mcp_server:
            raise SystemExit("tokenbus: tools needs at least one --mcp-server LABEL=URL")
        self._node = node
        self._urls_by_name = settings.mcp_servers
        self._ssl_context = httpx2.create_ssl_context()
        self._sessions: dict[str, McpSession] = {}  # Those that accept requests, by session id.
        self._running_session_count = 0
        node.membership.member_lost.connect(self._close_coordinator_sessions)
        for logger_name in ("mcp", "httpx2", "client"):  # Their logs quote arguments and results.
            logging.getLogger(logger_name).setLevel(logging.CRITICAL)

    @property
    def is_idle(self) -> bool:
        return not self._running_session_count

    def handle_message(self, message: BusMessage) -> None:
        if isinstance(message, McpRequest):
            self._submit_request(message)
        elif isinstance(message, McpSessionEnd):
            self._close_session(message.key)

    def _submit_request(self, request: McpRequest) -> None:
        span = self._node.telemetry.start_span("tool", request.traceparent, request.key)

        def send_result(result: McpResult) -> None:
            TOOL_CALLS.labels("failed" if result.error else "ok").inc()
            span.end("tool_failed" if result.error else None)
            self._node.send_message(request.coordinator, result)

        url = self._urls_by_name.get(request.server_name)
        if url is None:
            send_result(McpResult(request.key, error=f"The tools worker has no --mcp-server {request.server_name}."))
            return
        if request.session_id not in self._sessions:
            session = McpSession(url, request.coordinator, self._ssl_context)
            self._sessions[request.session_id] = session
            self._running_session_count += 1
            self._node.connection.start_task(self._run_session(request.session_id, session))
        self._sessions[request.session_id].submit_request(request, send_result)

    async def _run_session(self, session_id: str, session: McpSession) -> None:
        try:
            await session.run()
        finally:
            self._running_session_count -= 1
            if self._sessions.get(session_id) is session:
                del self._sessions[session_id]

    def _close_session(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            session.close()

    def _close_coordinator_sessions(self, member: str) -> None:
        for session_id, session in list(self._sessions.items()):
            if session.coordinator == member:
                self._close_session(session_id)
