"""Decodes the tools of the Responses API. The model sees every tool type as a function."""

from typing import Literal

import msgspec

from tokenbus.apis.decoding import require_field
from tokenbus.apis.tool_specs import (
    FunctionSpec,
    parse_function,
    read_raw_schema,
    validate_allowed_callers,
    validate_tool_type,
    validate_tools,
)
from tokenbus.schemas.agent import ApprovalRules, ToolFilter
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD
from tokenbus.schemas.stored.items import Tool, qualify_tool_name

TOOL_SEARCH_NAME = "tool_search"
_TOOL_TYPES = ("function", "namespace", "custom", "tool_search", "mcp")
_CUSTOM_TOOL_INSTRUCTION = "Put the raw text in `input`."
_DEFAULT_TOOL_SEARCH_SCHEMA = b'{"type":"object","properties":{"query":{"type":"string"}},"required":["query"]}'


class InputFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class ResponsesTool(FunctionSpec):
    type: str | None = None
    function: FunctionSpec | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None
    tools: list[ResponsesTool] | None = None
    format: InputFormat | None = None
    execution: str | None = None
    server_label: str | None = None
    server_url: str | None = None
    server_description: str | None = None
    connector_id: str | None = None
    tunnel_id: str | None = None
    authorization: str | None = None
    headers: dict[str, str] | None = None
    allowed_tools: list[str] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalRules | None = None


def parse_tools(specs: list[ResponsesTool] | None, param: str = "tools") -> tuple[Tool, ...]:
    """Return the tools in `specs`, with namespaces flattened. MCP servers are skipped: see `parse_mcp_servers`."""
    tools: list[Tool] = []
    for index, spec in enumerate(specs or ()):
        tools += _parse_tool(spec, f"{param}[{index}]", namespace=None)
    return validate_tools(tools)


def _parse_tool(spec: ResponsesTool, param_path: str, namespace: ResponsesTool | None) -> list[Tool]:
    validate_tool_type(spec.type, ("function", "custom") if namespace else _TOOL_TYPES, param_path)
    validate_allowed_callers(spec.allowed_callers, param_path)
    if spec.type == "mcp":
        return []
    if spec.type == "namespace" and spec.tools:
        require_field(spec.name, f"{param_path}.name")
        tools: list[Tool] = []
        for index, member in enumerate(spec.tools):
            tools += _parse_tool(member, f"{param_path}.tools[{index}]", namespace=spec)
        return tools
    if spec.type == "tool_search":
        return [_parse_tool_search(spec, param_path)]
    tool = parse_function(spec.function or spec, param_path)
    if spec.type == "custom":
        description = _build_custom_description(tool.description, spec.format)
        parameters = _build_custom_schema(spec.format)
        tool = Tool(name=tool.name, description=description, parameters=parameters, tool_type="custom")
    if namespace:
        description = tool.description
        # The prompt has the namespace's description only once, in its first tool.
        if namespace.description and namespace.tools and spec is namespace.tools[0]:
            description = f"{namespace.description}\n\n{description}"
        name = qualify_tool_name(namespace.name, tool.name)
        tool = msgspec.structs.replace(tool, name=name, description=description, namespace=namespace.name)
    return [msgspec.structs.replace(tool, deferred=True) if spec.defer_loading else tool]


def _parse_tool_search(spec: ResponsesTool, param_path: str) -> Tool:
    if spec.execution != "client":
        message = 'The hosted tool search is not supported. Give it `execution: "client"`.'
        raise make_bad_request_error(message, param_path, "unsupported_tool")
    schema = read_raw_schema((spec.function or spec).parameters, f"{param_path}.parameters")
    return Tool(
        name=TOOL_SEARCH_NAME,
        description=spec.description or "Searches for more tools.",
        parameters=schema.removeprefix(b"null") or _DEFAULT_TOOL_SEARCH_SCHEMA,
        tool_type="tool_search",
    )


def _build_custom_schema(input_format: InputFormat | None) -> bytes:
    """Return the parameter schema of a custom tool, with the grammar of `input_format` if it has one."""
    input_schema: dict[str, object] = {"type": "string"}
    if input_format and input_format.type == "grammar":
        input_schema[INPUT_GRAMMAR_KEYWORD] = input_format
    return msgspec.json.encode(
        {"type": "object", "properties": {"input": input_schema}, "required": ["input"], "additionalProperties": False}
    )


def _build_custom_description(description: str, input_format: InputFormat | None) -> str:
    """Extend a custom tool's `description` with how to pass the input, and the grammar of `input_format`."""
    if _CUSTOM_TOOL_INSTRUCTION not in description:
        description = f"{description}\n\n{_CUSTOM_TOOL_INSTRUCTION}".lstrip()
    if input_format and input_format.definition:
        description += f" It must follow this {input_format.syntax} grammar:\n{input_format.definition}"
    return description
