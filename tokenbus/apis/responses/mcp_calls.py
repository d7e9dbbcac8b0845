"""Converts an MCP call's result to an item for the model, and to `mcp_call` fields for the client."""

from tokenbus.schemas.agent import HTTP_ERROR_PATTERN
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import ToolCallItem, ToolResultItem, extract_text

_ERROR_PREFIX = "Error: "


def make_mcp_result_item(call: ToolCallItem, output: str | None, error: object) -> ToolResultItem:
    if isinstance(error, dict):
        error = error.get("message") or error.get("content")
    text = f"{_ERROR_PREFIX}{error}" if error else output or ""
    return ToolResultItem(call.call_id, text, "mcp", has_failed=bool(error), id=call.id)


def extract_mcp_error(result: ToolResultItem) -> str:
    """Return the `error` from which `make_mcp_result_item` made the failed `result`."""
    return extract_text(result.content).removeprefix(_ERROR_PREFIX)


def encode_mcp_result(result: ToolResultItem) -> JsonObject:
    if not result.has_failed:
        return {"status": "completed", "output": extract_text(result.content), "error": None}
    message = extract_mcp_error(result)
    error: JsonObject = {"type": "mcp_tool_execution_error", "content": message}
    if match := HTTP_ERROR_PATTERN.match(message):
        error = {"type": "http_error", "code": int(match[1]), "message": message}
    return {"status": "failed", "output": None, "error": error}
