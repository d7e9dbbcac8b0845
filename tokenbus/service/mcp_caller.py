"""Sends one response's MCP requests, each call at most once, in one session per server."""

from secrets import token_hex

from tokenbus.coordinator.mcp_client import McpWorkerClient
from tokenbus.schemas.agent import McpServer, RequestIdentity
from tokenbus.schemas.bus_messages import McpResult
from tokenbus.schemas.request import RequestParams
from tokenbus.schemas.stored.items import ToolCallItem
from tokenbus.service.mcp_call_guard import McpCallGuard
from tokenbus.service.step_journal import StepJournal


class McpCaller:
    def __init__(
        self,
        client: McpWorkerClient,
        guard: McpCallGuard,
        *,
        params: RequestParams,
        identity: RequestIdentity | None,
        journal: StepJournal | None,
        traceparent: str | None,
    ) -> None:
        """With a `journal`, each result is durable before it is returned."""
        self.is_safe_to_retry = True  # False once a tool has been called without a journal.
        self._client = client
        self._guard = guard
        self._params = params
        self._identity = identity
        self._journal = journal
        self._traceparent = traceparent
        self._session_prefix = token_hex(8)
        self._workers_by_session: dict[str, str] = {}
        self._has_claimed_request = False

    async def reject_retry(self) -> None:
        if self._identity:
            await self._guard.reject_retry(self._params, self._identity)

    async def mark_answered(self) -> None:
        if self._identity and self._has_claimed_request:
            await self._guard.mark_answered(self._params, self._identity)

    async def send_request(self, server: McpServer, call: ToolCallItem | None) -> McpResult:
        """Run `call`, or list the tools of `server` if `call` is None."""
        if self._journal and (recorded_result := await self._journal.replay_mcp_request()):
            return recorded_result
        session_id = f"{self._session_prefix}.{server.label}"
        worker = await self._client.wait_for_worker(self._workers_by_session.get(session_id))
        self._workers_by_session[session_id] = worker
        with self._client.delay_shutdown():
            # Listing has no side effects, so it may be repeated.
            result = await self._claim_call(call) if call else None
            if result is None:
                result = await self._client.send_request(
                    worker,
                    server,
                    session_id=session_id,
                    tool_name=call.name if call else None,
                    arguments=call.arguments if call else "",
                    traceparent=self._traceparent,
                )
            if self._journal:
                await self._journal.record_mcp_result(result)
        return result

    def close_sessions(self) -> None:
        for session_id, worker in self._workers_by_session.items():
            self._client.close_session(worker, session_id)

    async def _claim_call(self, call: ToolCallItem) -> McpResult | None:
        """Record durably that `call` is about to run. If it must not, return the result to report instead."""
        if call.required_approval and (earlier_result := await self._guard.claim_approval(self._params, call)):
            return earlier_result
        if self._identity and not self._has_claimed_request:
            await self._guard.claim_request(self._params, self._identity)
            self._has_claimed_request = True
        if self._journal:
            await self._journal.record_mcp_call_start()
        else:
            self.is_safe_to_retry = False
        return None
