"""Runs an agent loop as a task, and exposes its output as a stream."""

import asyncio
import logging
from collections.abc import Coroutine

from tokenbus.apis.registry import encode_error
from tokenbus.apis.sse import KEEP_ALIVE_COMMENT
from tokenbus.coordinator.parent_request import discard_task_exception
from tokenbus.coordinator.request_state import KEEP_ALIVE_INTERVAL_S
from tokenbus.schemas.bus_messages import FinalResponse
from tokenbus.schemas.errors import CLIENT_DISCONNECTED, INTERNAL_ERROR, ApiError, ErrorInfo
from tokenbus.schemas.stored.tokens import Usage
from tokenbus.service.agent_output import AgentOutput, EncodedEvents
from tokenbus.service.mcp_caller import McpCaller
from tokenbus.service.step_runner import StepRunner

log = logging.getLogger(__name__)


class AgentStream:
    """Implements ResponseSource."""

    def __init__(
        self,
        agent_loop: Coroutine[None, None, FinalResponse],
        *,
        steps: StepRunner,
        mcp_caller: McpCaller,
        output: AgentOutput,
    ) -> None:
        self.params = steps.params
        self.resume_state = output.resume_state
        self.is_done = False
        self.final_response: FinalResponse | None = None
        self._steps = steps
        self._mcp_caller = mcp_caller
        self._output = output
        self._task = asyncio.create_task(agent_loop)
        self._task.add_done_callback(discard_task_exception)

    @property
    def usage(self) -> Usage:
        return self._steps.usage

    async def read(self) -> bytes:
        if events := await self._wait_for_events():
            self.resume_state.sequence_number = events.sequence_number
            return events.data
        if not self._task.done():
            return KEEP_ALIVE_COMMENT
        response = self._get_task_result()
        if self.params.include_final_response:
            self.final_response = response
        self.is_done = True
        encoder = self._output.encoder
        self.resume_state.sequence_number = encoder.sequence_number
        return encoder.drain_buffer() if self.params.stream else response.body

    async def encode_failure(self, error_info: ErrorInfo) -> bytes:
        return encode_error(self.params, error_info, self.resume_state.sequence_number).events

    def cancel(self) -> None:
        self._task.cancel()

    async def _wait_for_events(self) -> EncodedEvents | None:
        """Return None if the loop has ended, or if a keep-alive is due."""
        event_queue = self._output.event_queue
        getter = asyncio.create_task(event_queue.get())
        timeout_s = KEEP_ALIVE_INTERVAL_S if self.params.stream else None
        try:
            await asyncio.wait([getter, self._task], timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        finally:
            getter.cancel()
        if getter.done():
            return getter.result()
        return None if event_queue.empty() else event_queue.get_nowait()

    def _get_task_result(self) -> FinalResponse:
        if self._task.cancelled():
            raise ApiError.from_info(CLIENT_DISCONNECTED)
        try:
            return self._task.result()
        except ApiError as error:
            if self._mcp_caller.is_safe_to_retry or not error.info.is_retryable:
                raise
            # SDKs resend a request after a retryable error, which would repeat its MCP calls.
            message = f"{error.info.message} MCP tools had been called by then."
            raise ApiError(500, "failed_after_tool_call", message) from None
        except Exception:
            log.exception("the agent loop failed", extra={"request_id": self.params.id})
            raise ApiError.from_info(INTERNAL_ERROR) from None
