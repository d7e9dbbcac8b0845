"""The control flow of a response with MCP servers or compaction: it alternates model calls and MCP calls."""

import msgspec
from msgspec.structs import replace

from tokenbus.apis.responses.encoder import encode_usage
from tokenbus.apis.responses.item_encoder import encode_items
from tokenbus.schemas.agent import AgentOptions
from tokenbus.schemas.bus_messages import FinalResponse
from tokenbus.schemas.errors import make_context_length_error
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.request import ChatInput, ToolChoice
from tokenbus.schemas.stored.items import AdditionalTools, ToolCallItem, assign_item_ids, is_system_message
from tokenbus.schemas.stored.journals import FinishReason
from tokenbus.schemas.stored.tokens import SampledTokens, TokenizedText
from tokenbus.service.agent_output import AgentOutput
from tokenbus.service.compaction import DEFAULT_THRESHOLD_FRACTION, Compactor, HistoryProvider
from tokenbus.service.mcp_caller import McpCaller
from tokenbus.service.mcp_tools import McpToolRunner
from tokenbus.service.step_runner import StepRunner


class AgentLoop:
    def __init__(
        self,
        chat_input: ChatInput,
        options: AgentOptions,
        *,
        steps: StepRunner,
        mcp_caller: McpCaller,
        output: AgentOutput,
        context_length: int,
        load_history: HistoryProvider,
    ) -> None:
        self._chat_input = chat_input
        self._options = options
        self._steps = steps
        self._params = steps.params
        self._output = output
        self._context_length = context_length
        self._load_history = load_history
        self._mcp_caller = mcp_caller
        self._mcp_tools = McpToolRunner(mcp_caller, output, options)
        self._compactor = Compactor(steps, context_length, load_history)
        self._sampled_tokens: list[SampledTokens] = []
        self._model_calls: list[tuple[TokenizedText, TokenizedText]] = []

    async def run(self) -> FinalResponse:
        await self._mcp_caller.reject_retry()
        try:
            response = await self._produce_response()
        finally:
            self._mcp_caller.close_sessions()
        await self._mcp_caller.mark_answered()
        return response

    async def _produce_response(self) -> FinalResponse:
        output = self._output
        is_compaction_only = self._options.compaction_mode in ("trigger", "endpoint")
        # Everything that can reject the request runs before the first event, so that a rejection is an HTTP error.
        await self._add_mcp_tools_and_validate()
        decided_calls = []
        if not is_compaction_only:
            decided_calls = await self._mcp_tools.find_decided_calls(self._chat_input, self._load_history)
        output.encoder.start_stream(self._steps.usage)
        self._mcp_tools.write_listings()
        await output.flush_events()
        finish_reason: FinishReason = "stop"
        if is_compaction_only:
            await self._compact(self._context_length, keep_last_question=False)
        else:
            await self._mcp_tools.run_calls(decided_calls)
            finish_reason = await self._run_turns()
        if self._options.compaction_mode == "endpoint":
            body = await self._encode_compaction_body()
        else:
            result = GenerationResult(output.parts, finish_reason, self._steps.usage, model_calls=self._model_calls)
            body = output.encoder.encode_body(result)
            output.encoder.end_stream(result, body)
        return FinalResponse(output.items, body, self._sampled_tokens)

    async def _add_mcp_tools_and_validate(self) -> None:
        if self._options.servers:
            # Validate the input before any server is contacted. `tool_choice` may name tools that are not listed yet.
            await self._steps.count_prompt_tokens(replace(self._chat_input, tool_choice=ToolChoice()))
            self._chat_input = await self._mcp_tools.add_server_tools(self._chat_input)
        prompt_length = await self._steps.count_prompt_tokens(self._chat_input)
        can_shorten = self._options.compaction_mode != "never" or self._chat_input.truncation
        if prompt_length >= self._context_length and not can_shorten:
            raise make_context_length_error(prompt_length, self._context_length)

    async def _run_turns(self) -> FinishReason:
        """Call the model and then its MCP tools, until it answers or needs the client."""
        tool_choice = self._chat_input.tool_choice
        remaining_tokens = self._params.sampling.max_tokens
        while True:
            await self._compact_if_over_threshold()
            params = replace(self._params, sampling=replace(self._params.sampling, max_tokens=remaining_tokens))
            chat_input = replace(self._get_current_input(), tool_choice=self._apply_call_limit(tool_choice))
            result = await self._steps.call_model(chat_input, params, self._output)
            if result.sampled_tokens:
                self._sampled_tokens.append(result.sampled_tokens)
            self._model_calls += result.model_calls
            await self._output.flush_events()
            calls = [part for part in result.parts if part.kind == "call"]
            mcp_calls = [_convert_to_mcp_call(part) for part in calls if part.tool_type == "mcp"]
            if not mcp_calls or result.finish_reason == "length":
                return result.finish_reason
            # A call past the limit means that the engine ignores `tool_choice`, so the loop might never end.
            was_over_limit = self._mcp_tools.is_call_limit_reached
            needs_approval = await self._mcp_tools.run_or_request_approval(mcp_calls)
            has_client_calls = len(mcp_calls) < len(calls)
            if needs_approval or has_client_calls or was_over_limit:
                return "stop"
            if remaining_tokens is not None:
                remaining_tokens -= result.usage.output_tokens
                if remaining_tokens < 1:
                    return "length"
            tool_choice = replace(tool_choice, mode="auto")  # Only the first call is forced. `names` still applies.

    def _apply_call_limit(self, tool_choice: ToolChoice) -> ToolChoice:
        """Exclude the MCP tools from `tool_choice` once `max_tool_calls` is reached."""
        if not self._mcp_tools.is_call_limit_reached or tool_choice.mode == "none":
            return tool_choice
        client_tools = [tool.name for tool in self._chat_input.tools if tool.tool_type != "mcp"]
        names = tuple(name for name in client_tools if tool_choice.names is None or name in tool_choice.names)
        return replace(tool_choice, names=names) if names else ToolChoice("none")

    def _get_current_input(self) -> ChatInput:
        """Return the request's input, followed by the loop's output so far."""
        return replace(
            self._chat_input,
            items=self._chat_input.items + self._output.items,
            sampled_tokens=self._chat_input.sampled_tokens + self._sampled_tokens,
        )

    async def _compact_if_over_threshold(self) -> None:
        if self._options.compaction_mode != "threshold":
            return
        threshold = self._options.compaction_threshold or int(self._context_length * DEFAULT_THRESHOLD_FRACTION)
        threshold = min(threshold, self._context_length - 1)
        if await self._steps.count_prompt_tokens(self._get_current_input()) > threshold:
            await self._compact(threshold, keep_last_question=True)

    async def _compact(self, token_budget: int, *, keep_last_question: bool) -> None:
        compaction, result = await self._compactor.summarize(
            self._get_current_input(), token_budget, keep_last_question=keep_last_question
        )
        self._model_calls += result.model_calls
        self._output.add_item(replace(compaction, id=self._output.make_next_item_id("cmp")))
        await self._output.flush_events()

    async def _encode_compaction_body(self) -> bytes:
        """Return the body of /v1/responses/compact: the items that a summary does not replace, and the summary."""
        items = await self._load_history(self._chat_input)
        retained_items = [item for item in items if is_system_message(item) or isinstance(item, AdditionalTools)]
        output = encode_items(assign_item_ids(retained_items, self._params.id))
        return msgspec.json.encode(
            {
                "id": self._params.id,
                "object": "response.compaction",
                "created_at": int(self._params.created),
                "output": [*output, *(part.prebuilt_item for part in self._output.parts)],
                "usage": encode_usage(self._steps.usage),
            }
        )


def _convert_to_mcp_call(part: OutputPart) -> ToolCallItem:
    return ToolCallItem(
        call_id=part.call_id, name=part.name, arguments=part.text, tool_type="mcp", namespace=part.namespace
    )
