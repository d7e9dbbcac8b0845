"""Encodes tools and tool call arguments for Responses clients, and tool search results for the model."""

from itertools import groupby
from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.json import encode

from tokenbus.apis.responses.tools import ResponsesTool
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.stored.items import Tool, qualify_tool_name


def encode_echoed_tool(spec: ResponsesTool) -> JsonObject:
    """Encode `spec` for a response's `tools` field, omitting an MCP server's credentials."""
    if spec.type == "mcp":
        echoed_field_names = ("server_label", "server_url", "server_description", "allowed_tools", "require_approval")
        return {"type": "mcp", **{name: getattr(spec, name) for name in echoed_field_names}}
    if spec.type == "namespace" and spec.tools:
        tools = [encode_echoed_tool(member) for member in spec.tools]
        return {"type": "namespace", "name": spec.name, "description": spec.description or "", "tools": tools}
    function = spec.function or spec
    fields: JsonObject = {"description": function.description}
    if spec.defer_loading:
        fields["defer_loading"] = True
    if spec.type == "custom":
        return {"type": "custom", "name": function.name, **fields, "format": spec.format}
    fields["parameters"] = function.parameters if len(function.parameters) else None
    if spec.type == "tool_search":
        return {"type": "tool_search", "execution": "client", **fields}
    return {"type": "function", "name": function.name, **fields, "strict": bool(function.strict)}


def encode_tools(tools: tuple[Tool, ...]) -> list[JsonObject]:
    """Encode `tools`, grouped by namespace, in a format that a client can send in a later request."""
    encoded_tools: list[JsonObject] = []
    for namespace, group in groupby(tools, lambda tool: tool.namespace):
        name_prefix = qualify_tool_name(namespace, "")
        members = [_encode_tool(tool, tool.name.removeprefix(name_prefix)) for tool in group]
        if namespace:
            encoded_tools.append({"type": "namespace", "name": namespace, "description": "", "tools": members})
        else:
            encoded_tools += members
    return encoded_tools


def _encode_tool(tool: Tool, name: str) -> JsonObject:
    if tool.tool_type == "custom":
        return {"type": "custom", "name": name, "description": tool.description}
    encoded_tool = _encode_as_function(tool) | {"name": name, "strict": tool.strict, "defer_loading": tool.deferred}
    if tool.tool_type == "tool_search":
        encoded_tool |= {"type": "tool_search", "execution": "client"}
    return encoded_tool


def _encode_as_function(tool: Tool) -> JsonObject:
    schema = Raw(tool.parameters.translate(None, b"\r\n"))
    return {"type": "function", "name": tool.name, "description": tool.description, "parameters": schema}


def extract_custom_tool_input(arguments: str) -> str:
    """Return the `input` member of a custom tool call's JSON `arguments`, or `arguments` if there is none."""
    try:
        return msgspec.json.decode(arguments, type=dict[Literal["input"], str])["input"]
    except msgspec.DecodeError, KeyError:
        return arguments


def parse_arguments_object(arguments: str) -> object:
    """Return `arguments` decoded from JSON, or unchanged if they are not valid JSON."""
    try:
        return msgspec.json.decode(arguments)
    except msgspec.DecodeError, RecursionError:
        return arguments


def format_tool_definitions(tools: tuple[Tool, ...]) -> str:
    """Format `tools` as the text of a tool search result.

    Adding them to the tool list at the start of the prompt instead would invalidate the engine's prefix cache.
    """
    definitions = "\n".join(encode(_encode_as_function(tool)).decode(errors="replace") for tool in tools)
    return f"You can now call these functions:\n{definitions}" if tools else "No tools were found."
