"""Encodes API-independent items as items of the Responses API."""

from tokenbus.apis.responses.compaction_content import encode_compaction_content
from tokenbus.apis.responses.mcp_calls import encode_mcp_result
from tokenbus.apis.responses.tool_encoder import encode_tools, extract_custom_tool_input, parse_arguments_object
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import (
    AdditionalTools,
    ApprovalRequest,
    ApprovalResponse,
    Attachment,
    Compaction,
    Content,
    Item,
    Message,
    Reasoning,
    Role,
    ToolCallItem,
    ToolResultItem,
)


def encode_items(items: list[Item]) -> list[JsonObject]:
    """Encode `items` with their ids and statuses. An MCP call and its result become one `mcp_call` item."""
    mcp_results_by_id = {
        item.id: encode_mcp_result(item)
        for item in items
        if isinstance(item, ToolResultItem) and item.tool_type == "mcp"
    }
    encoded_items: list[JsonObject] = []
    for item in items:
        if isinstance(item, ToolResultItem) and item.tool_type == "mcp":
            continue
        encoded_item = {"id": item.id, "status": "completed", **encode_item(item)}
        if isinstance(item, ToolCallItem) and item.tool_type == "mcp":
            encoded_item |= mcp_results_by_id.get(item.id, {})
        encoded_items.append(encoded_item)
    return encoded_items


def encode_item(item: Item) -> JsonObject:
    match item:
        case Message():
            return {"type": "message", "role": item.role, "content": _encode_content(item.content, item.role)}
        case Reasoning():
            return {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": item.content}]}
        case ToolCallItem():
            return _encode_tool_call(item)
        case ToolResultItem(tool_type="tool_search"):
            tools = encode_tools(item.tools)
            return {"type": "tool_search_output", "call_id": item.call_id, "execution": "client", "tools": tools}
        case ToolResultItem():
            output = item.content if isinstance(item.content, str) else _encode_content(item.content, "user")
            item_type = "custom_tool_call_output" if item.tool_type == "custom" else "function_call_output"
            return {"type": item_type, "call_id": item.call_id, "output": output}
        case AdditionalTools():
            return {"type": "additional_tools", "role": "developer", "tools": encode_tools(item.tools)}
        case Compaction():
            return {"type": "compaction", "encrypted_content": encode_compaction_content(item)}
        case ApprovalRequest():
            return {
                "type": "mcp_approval_request",
                "server_label": item.server,
                "name": item.name,
                "arguments": item.arguments,
            }
        case ApprovalResponse():
            approval_fields = {"approval_request_id": item.request_id, "approve": item.approved, "reason": item.reason}
            return {"type": "mcp_approval_response", **approval_fields}
    return {"type": "item_reference"}


def _encode_tool_call(call: ToolCallItem) -> JsonObject:
    if call.tool_type == "mcp":
        return {
            "type": "mcp_call",
            "server_label": call.namespace,
            "name": call.name,
            "arguments": call.arguments,
            "approval_request_id": call.call_id if call.required_approval else None,
        }
    if call.tool_type == "tool_search":
        arguments = parse_arguments_object(call.arguments or "{}")
        return {"type": "tool_search_call", "call_id": call.call_id, "execution": "client", "arguments": arguments}
    common_fields: JsonObject = {"call_id": call.call_id, "name": call.name}
    if call.namespace:
        common_fields["namespace"] = call.namespace
    if call.tool_type == "custom":
        return {"type": "custom_tool_call", **common_fields, "input": extract_custom_tool_input(call.arguments)}
    return {"type": "function_call", **common_fields, "arguments": call.arguments}


def _encode_content(content: Content, role: Role) -> list[JsonObject]:
    parts = [content] if isinstance(content, str) else content
    return [_encode_content_part(part, role) for part in parts]


def _encode_content_part(part: str | Attachment, role: Role) -> JsonObject:
    if isinstance(part, str) and role == "assistant":
        return {"type": "output_text", "text": part, "annotations": [], "logprobs": []}
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.kind == "refusal":
        return {"type": "refusal", "refusal": part.data}
    if part.kind == "image":
        return {"type": "input_image", "detail": "auto", "image_url": part.data, "file_id": part.file_id}
    return {"type": "input_file", "filename": part.name, "file_data": part.data, "file_id": part.file_id}
