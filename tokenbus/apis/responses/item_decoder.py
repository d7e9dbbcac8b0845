"""Decodes the input items of the Responses API into API-independent items."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from tokenbus.apis.content_parts import ContentSpec, parse_content
from tokenbus.apis.decoding import require_field
from tokenbus.apis.opaque_text import decode_opaque
from tokenbus.apis.responses.compaction_content import decode_compaction_content
from tokenbus.apis.responses.mcp_calls import make_mcp_result_item
from tokenbus.apis.responses.tool_encoder import format_tool_definitions
from tokenbus.apis.responses.tools import TOOL_SEARCH_NAME, ResponsesTool, parse_tools
from tokenbus.apis.tool_specs import serialize_arguments
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.stored.items import (
    AdditionalTools,
    ApprovalRequest,
    ApprovalResponse,
    Item,
    ItemReference,
    Message,
    Reasoning,
    ToolCallItem,
    ToolResultItem,
    ToolType,
    extract_text,
)


class OtherObject(msgspec.Struct):
    """An object where the supported item types have none. It lets an unsupported item be rejected by its type."""


class InputItem(msgspec.Struct):
    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: ContentSpec = None
    summary: ContentSpec = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: ContentSpec | OtherObject = None
    error: Any = None
    tools: list[ResponsesTool] | OtherObject | None = None
    server_label: str | None = None
    approval_request_id: str | None = None
    approve: bool | None = None
    reason: str | None = None


def parse_items(input_field: str | list[InputItem] | None, param: str = "input") -> list[Item]:
    if isinstance(input_field, str):
        return [Message("user", input_field)]
    items: list[Item] = []
    referenced_ids: set[str | None] = set()
    for index, spec in enumerate(input_field or ()):
        for item in _parse_item(spec, f"{param}[{index}]"):
            if isinstance(item, ItemReference):
                if item.id in referenced_ids:
                    continue  # Repeated references would let a small body expand to unbounded memory.
                referenced_ids.add(item.id)
            items.append(item)
    return items


def _parse_item(item: InputItem, param_path: str) -> list[Item]:
    def get_field(name: str) -> Any:
        value = getattr(item, name)
        if isinstance(value, OtherObject):
            param = f"{param_path}.{name}"
            raise make_bad_request_error(f"Invalid `{param}`: Expected `array`, got `object`", param, "invalid_value")
        return value

    def get_required_field(name: str) -> Any:
        return require_field(get_field(name), f"{param_path}.{name}")

    def make_call_item(tool_type: ToolType, arguments: str | dict[str, Any] | None) -> ToolCallItem:
        is_tool_search = tool_type == "tool_search"
        return ToolCallItem(
            call_id=get_required_field("call_id"),
            name=TOOL_SEARCH_NAME if is_tool_search else get_required_field("name"),
            arguments=serialize_arguments(arguments),
            tool_type=tool_type,
            namespace=None if is_tool_search else item.namespace,
            id=item.id,
        )

    def make_result_item(tool_type: ToolType) -> ToolResultItem:
        call_id = get_required_field("call_id")
        content = parse_content(get_required_field("output"), f"{param_path}.output")
        return ToolResultItem(call_id=call_id, content=content, tool_type=tool_type, id=item.id)

    match item.type or _infer_item_type(item):
        case "message":
            content = item.content if get_required_field("role") == "assistant" else get_required_field("content")
            return [Message(get_required_field("role"), parse_content(content, f"{param_path}.content"), id=item.id)]
        case "reasoning":
            content = item.content or item.summary
            text = decode_opaque(item.encrypted_content) or parse_content(content, f"{param_path}.content")
            if not isinstance(text, str):
                raise make_bad_request_error(
                    "A reasoning item takes text only.", f"{param_path}.content", "unsupported_content"
                )
            return [Reasoning(text, id=item.id)]
        case "function_call":
            return [make_call_item("function", item.arguments)]
        case "custom_tool_call":
            return [make_call_item("custom", {"input": get_required_field("input")})]
        case "tool_search_call":
            return [make_call_item("tool_search", item.arguments)]
        case "function_call_output":
            return [make_result_item("function")]
        case "custom_tool_call_output":
            return [make_result_item("custom")]
        case "tool_search_output":
            tools = tuple(
                replace(tool, deferred=True) for tool in parse_tools(get_field("tools"), f"{param_path}.tools")
            )
            result = ToolResultItem(
                call_id=get_required_field("call_id"),
                content=format_tool_definitions(tools),
                tool_type="tool_search",
                tools=tools,
                id=item.id,
            )
            return [result]
        case "additional_tools":
            return [AdditionalTools(parse_tools(get_field("tools"), f"{param_path}.tools"), id=item.id)]
        case "item_reference":
            return [ItemReference(id=get_required_field("id"))]
        case "compaction":
            if (compaction := decode_compaction_content(item.encrypted_content, item.id)) is None:
                raise make_bad_request_error(
                    "This compaction item was not made by tokenbus.", f"{param_path}.encrypted_content"
                )
            return [compaction]
        case "mcp_call":
            call = ToolCallItem(
                call_id=item.approval_request_id or get_required_field("id"),
                name=get_required_field("name"),
                arguments=serialize_arguments(item.arguments),
                tool_type="mcp",
                namespace=get_required_field("server_label"),
                required_approval=bool(item.approval_request_id),
                id=item.id,
            )
            output = extract_text(parse_content(get_field("output"), f"{param_path}.output"))
            return [call, make_mcp_result_item(call, output, item.error)]
        case "mcp_approval_request":
            approval_request = ApprovalRequest(
                server=get_required_field("server_label"),
                name=get_required_field("name"),
                arguments=serialize_arguments(item.arguments),
                id=get_required_field("id"),
            )
            return [approval_request]
        case "mcp_approval_response":
            approval_response = ApprovalResponse(
                request_id=get_required_field("approval_request_id"),
                approved=get_required_field("approve"),
                reason=item.reason,
                id=item.id,
            )
            return [approval_response]
        case "mcp_list_tools" | "compaction_trigger":
            return []  # Not history: each request lists the MCP tools again, and the trigger is a command.
        case item_type:
            raise make_bad_request_error(
                f"The item type {quote_text(item_type)} is not supported.",
                f"{param_path}.type",
                "unsupported_parameter",
            )


def _infer_item_type(item: InputItem) -> str:
    """Return the type of an `item` that has no `type` field, based on which other fields it has."""
    if item.role is None and item.call_id:
        return "function_call" if item.output is None else "function_call_output"
    if item.role is None and item.summary is not None:
        return "reasoning"
    return "item_reference" if item.id and item.role is None and item.content is None else "message"
