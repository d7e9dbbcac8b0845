"""The MCP tools of one response: their listings, approvals and calls."""

from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbus.apis.responses.item_encoder import encode_item
from tokenbus.apis.responses.mcp_calls import encode_mcp_result, make_mcp_result_item
from tokenbus.apis.tool_specs import ANY_SERVER_TOOL, validate_tools
from tokenbus.schemas.agent import MCP_LIST_TOOLS_ID_PREFIX, AgentOptions, McpServer, McpTool
from tokenbus.schemas.bus_messages import McpResult
from tokenbus.schemas.errors import ApiError, make_bad_request_error, quote_text
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.request import ChatInput
from tokenbus.schemas.stored.items import (
    ApprovalRequest,
    ApprovalResponse,
    Item,
    Message,
    Tool,
    ToolCallItem,
    ToolResultItem,
    qualify_tool_name,
)
from tokenbus.service.agent_output import AgentOutput
from tokenbus.service.compaction import HistoryProvider
from tokenbus.service.mcp_caller import McpCaller

_CALL_LIMIT_MESSAGE = "The limit on tool calls has been reached. Answer with what you have."


class DecidedCall(NamedTuple):
    call: ToolCallItem
    approval: ApprovalResponse | None = None  # None if the call needs no approval.


class _ServerTool(NamedTuple):
    server: McpServer
    tool: McpTool


class McpToolRunner:
    def __init__(self, caller: McpCaller, output: AgentOutput, options: AgentOptions) -> None:
        self._caller = caller
        self._output = output
        self._servers = options.servers
        self._remaining_calls = options.max_tool_calls
        self._tools: dict[str, _ServerTool] = {}  # By qualified name.

    @property
    def is_call_limit_reached(self) -> bool:
        return bool(self._tools) and self._remaining_calls < 1

    async def add_server_tools(self, chat_input: ChatInput) -> ChatInput:
        """List each server's tools, and return `chat_input` with them in its tools and its tool choice."""
        for server in self._servers:
            for tool in await self._list_tools(server):
                self._tools[qualify_tool_name(server.label, tool.name)] = _ServerTool(server, tool)
        functions = [_convert_to_function(name, server, tool) for name, (server, tool) in self._tools.items()]
        tool_choice = chat_input.tool_choice
        if (names := tool_choice.names) is not None:
            explicit_names = [name for name in names if not name.endswith(ANY_SERVER_TOOL)]
            wildcard_names = [
                tool.name for tool in functions if qualify_tool_name(tool.namespace, ANY_SERVER_TOOL) in names
            ]
            tool_choice = replace(tool_choice, names=(*explicit_names, *wildcard_names))
        return replace(chat_input, tools=validate_tools([*chat_input.tools, *functions]), tool_choice=tool_choice)

    def write_listings(self) -> None:
        """Write one `mcp_list_tools` item per server."""
        output = self._output
        for server in self._servers:
            item_id = output.make_next_item_id(MCP_LIST_TOOLS_ID_PREFIX)
            item = {"id": item_id, "type": "mcp_list_tools", "server_label": server.label}
            tools = [_encode_listed_tool(entry.tool) for entry in self._tools.values() if entry.server is server]
            part = output.start_item({**item, "tools": []}, "response.mcp_list_tools.in_progress")
            output.finish_item(part, {**item, "tools": tools}, "response.mcp_list_tools.completed")

    async def find_decided_calls(self, chat_input: ChatInput, load_history: HistoryProvider) -> list[DecidedCall]:
        """Return the calls that have not run and that were approved or denied since the model's last output."""
        if not any(isinstance(item, ApprovalResponse) for item in chat_input.items):
            return []
        items = await load_history(chat_input)
        last_output_index = max((index for index, item in enumerate(items) if _is_model_output(item)), default=-1)
        new_items = items[last_output_index + 1 :]
        approvals = {item.request_id: item for item in new_items if isinstance(item, ApprovalResponse)}
        requests = {item.id: item for item in items if isinstance(item, ApprovalRequest)}
        executed_call_ids = {item.call_id for item in items if isinstance(item, ToolCallItem)}
        decided_calls = []
        for request_id, approval in approvals.items():
            request = requests.get(request_id)
            if request is None or qualify_tool_name(request.server, request.name) not in self._tools:
                message = f"No approval request for one of the tools has the id {quote_text(request_id)}."
                raise make_bad_request_error(message, "input")
            if request_id not in executed_call_ids:
                call = ToolCallItem(
                    call_id=request_id,
                    name=request.name,
                    arguments=request.arguments,
                    tool_type="mcp",
                    namespace=request.server,
                    required_approval=True,
                )
                decided_calls.append(DecidedCall(call, approval))
        return decided_calls

    async def run_or_request_approval(self, calls: list[ToolCallItem]) -> bool:
        """Run the `calls` that need no approval, and request it for the others. Return whether any was requested."""
        pending_calls = [call for call in calls if self._needs_approval(call)]
        await self.run_calls([DecidedCall(call) for call in calls if call not in pending_calls])
        for call in pending_calls:
            request = ApprovalRequest(
                server=call.namespace or "",
                name=call.name,
                arguments=call.arguments,
                id=self._output.make_next_item_id("mcpr"),
            )
            self._output.add_item(request)
        return bool(pending_calls)

    async def run_calls(self, decided_calls: list[DecidedCall]) -> None:
        calls: list[Item] = []
        results: list[Item] = []
        for call, approval in decided_calls:
            if approval and not approval.approved:
                call = replace(call, id=f"{call.call_id}_denied")
                denial = f"The user did not allow this call. {approval.reason or ''}".strip()
                results.append(make_mcp_result_item(call, None, denial))
            else:
                call = replace(call, id=self._output.make_next_item_id("mcp"))
                results.append(await self._run_call(call))
            calls.append(call)
        # The model wrote the calls in one turn, so all of them precede the results in later prompts.
        self._output.items += calls + results

    async def _list_tools(self, server: McpServer) -> list[McpTool]:
        result = await self._caller.send_request(server, call=None)
        if result.output is None:
            message = f"The tools of the MCP server {quote_text(server.label)} could not be listed. {result.error}"
            raise ApiError(424, "mcp_list_tools_failed", message, param="tools")
        return list(filter(server.allowed_tools.matches, msgspec.json.decode(result.output, type=list[McpTool])))

    def _get_server_tool(self, call: ToolCallItem) -> _ServerTool:
        return self._tools[qualify_tool_name(call.namespace, call.name)]

    def _needs_approval(self, call: ToolCallItem) -> bool:
        server, tool = self._get_server_tool(call)
        return server.needs_approval(tool)

    async def _run_call(self, call: ToolCallItem) -> ToolResultItem:
        output = self._output
        item: JsonObject = {"id": call.id, **encode_item(call)}
        part = output.start_item(item | {"arguments": "", "status": "in_progress"}, "response.mcp_call.in_progress")
        output.encoder.write_item_event(part, "response.mcp_call_arguments.delta", delta=call.arguments)
        output.encoder.write_item_event(part, "response.mcp_call_arguments.done", arguments=call.arguments)
        await output.flush_events()
        if self.is_call_limit_reached:
            result = McpResult("", error=_CALL_LIMIT_MESSAGE)
        else:
            self._remaining_calls -= 1
            result = await self._caller.send_request(self._get_server_tool(call).server, call)
        result_item = make_mcp_result_item(call, result.output, result.error)
        item |= encode_mcp_result(result_item)
        output.finish_item(part, item, f"response.mcp_call.{item['status']}")
        await output.flush_events()
        return result_item


def _convert_to_function(qualified_name: str, server: McpServer, tool: McpTool) -> Tool:
    return Tool(
        name=qualified_name,
        description="\n\n".join(filter(None, (server.description, tool.description))),
        parameters=bytes(tool.input_schema),
        tool_type="mcp",
        namespace=server.label,
    )


def _encode_listed_tool(tool: McpTool) -> JsonObject:
    return {
        "name": tool.name,
        "description": tool.description,
        "input_schema": tool.input_schema,
        "annotations": {"read_only": tool.read_only},
    }


def _is_model_output(item: Item) -> bool:
    return isinstance(item, ToolCallItem) or (isinstance(item, Message) and item.role == "assistant")
