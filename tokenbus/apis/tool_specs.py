"""Decodes OpenAI's tools, tool choices and output formats, both flat (Responses) and nested (Chat Completions)."""

import re
from typing import Any, Literal

import msgspec
from msgspec import Raw

from tokenbus.apis.decoding import make_unsupported_error, require_field
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.request import ToolChoice
from tokenbus.schemas.stored.items import Tool, qualify_tool_name

ANY_SERVER_TOOL = "*"  # In a tool choice, matches every tool of an MCP server.
_TOOL_NAME_PATTERN = re.compile(r"[\w.:/-]{1,256}")
_ANY_OBJECT_SCHEMA = b'{"type":"object"}'
_HOSTED_TOOL_PATTERN = re.compile(
    "web_search|web_fetch|file_search|computer|code_interpreter|code_execution|image_generation|local_shell|shell"
    "|apply_patch|custom_tool|mcp|programmatic_tool_calling|video_read|clock"
)


class FunctionSpec(msgspec.Struct):
    name: str | None = None
    description: str | None = None
    # A JSON Schema. It stays unparsed here: workers parse it once for all requests that repeat it.
    parameters: Raw = msgspec.field(default_factory=Raw)
    strict: bool | None = None


class ToolSpec(FunctionSpec):
    type: str | None = None
    function: FunctionSpec | None = None


class FunctionName(msgspec.Struct):
    name: str | None = None


class ToolReference(FunctionName):
    type: str | None = None
    function: FunctionName | None = None
    namespace: str | None = None
    server_label: str | None = None


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None


class ToolChoiceSpec(ToolReference):
    mode: Literal["auto", "required"] | None = None
    tools: list[ToolReference] | None = None
    allowed_tools: AllowedTools | None = None


class SchemaSpec(msgspec.Struct):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class FormatSpec(SchemaSpec):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: SchemaSpec | None = None

    @property
    def is_strict(self) -> bool:
        return self.type == "json_schema" and bool((self.json_schema or self).strict)


type ToolChoiceField = Literal["auto", "none", "required"] | ToolChoiceSpec | None


def parse_tools(specs: list[ToolSpec] | None) -> tuple[Tool, ...]:
    return validate_tools([_parse_tool(spec, f"tools[{index}]") for index, spec in enumerate(specs or ())])


def validate_tools(tools: list[Tool]) -> tuple[Tool, ...]:
    """Return `tools` as a tuple. Raise a 400 if a name is invalid or duplicated."""
    seen_names = set()
    for tool in tools:
        if not _TOOL_NAME_PATTERN.fullmatch(tool.name):
            raise make_bad_request_error(
                f"The tool name {quote_text(tool.name)} may hold only letters, digits and _ . : / -", "tools"
            )
        if tool.name in seen_names:
            raise make_bad_request_error(f"Two tools are named {quote_text(tool.name)}.", "tools")
        seen_names.add(tool.name)
    return tuple(tools)


def validate_tool_type(tool_type: str | None, supported_types: tuple[str, ...], param_path: str) -> None:
    if tool_type is None or tool_type in supported_types:
        return
    if _HOSTED_TOOL_PATTERN.match(tool_type):
        message = (
            f"The hosted tool {quote_text(tool_type)} is not supported. Use function tools, which your client runs."
        )
        if tool_type.startswith("web_search"):
            message += ' In Codex, set web_search = "disabled" in config.toml.'
    else:
        message = f"The tool type {quote_text(tool_type)} is unknown. Supported types: {', '.join(supported_types)}."
    raise make_bad_request_error(message, f"{param_path}.type", "unsupported_tool")


def validate_allowed_callers(allowed_callers: list[str] | None, param_path: str) -> None:
    """Raise a 400 for a tool that only hosted code execution may call: here the model calls every tool directly."""
    if allowed_callers and "direct" not in allowed_callers:
        raise make_unsupported_error(f"{param_path}.allowed_callers", allowed_callers[0])


def _parse_tool(spec: ToolSpec, param_path: str) -> Tool:
    validate_tool_type(spec.type, ("function",), param_path)
    return parse_function(spec.function or spec, param_path)


def parse_function(spec: FunctionSpec, param_path: str) -> Tool:
    name = require_field(spec.name, f"{param_path}.name")
    return Tool(
        name=name,
        description=spec.description or "",
        parameters=read_raw_schema(spec.parameters, f"{param_path}.parameters"),
        strict=bool(spec.strict),
    )


def read_raw_schema(schema: Raw, param: str) -> bytes:
    """Return the JSON of `schema`, or `null` if it is absent. The decoder does not check the encoding of a Raw."""
    data = bytes(schema)
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError:
            raise make_bad_request_error(f"`{param}` is not valid UTF-8.", param, "invalid_json") from None
    return data or b"null"


def parse_tool_choice(spec: ToolChoiceField, parallel: bool | None) -> ToolChoice:
    if not isinstance(spec, ToolChoiceSpec):
        return ToolChoice(spec or "auto", None, parallel is not False)
    if spec.type == "allowed_tools":
        allowed_tools = spec.allowed_tools or spec
        names = tuple(_parse_tool_reference(tool, "tool_choice.tools") for tool in allowed_tools.tools or ())
        return ToolChoice(allowed_tools.mode or "auto", names, parallel is not False)
    return ToolChoice("required", (_parse_tool_reference(spec, "tool_choice"),), parallel=False)


def validate_tool_choice(tools: tuple[Tool, ...], choice: ToolChoice) -> ToolChoice:
    """Return `choice`, with an empty allowlist normalized to "none". Raise a 400 if `tools` cannot satisfy it."""
    if unknown_names := set(choice.names or ()) - {tool.name for tool in tools}:
        raise make_bad_request_error(
            f"`tool_choice` names {quote_text(min(unknown_names))}, which is not among the tools.", "tool_choice"
        )
    if choice.mode == "required" and (not tools or choice.names == ()):
        raise make_bad_request_error("`tool_choice` requires a call, but there is no tool to call.", "tool_choice")
    return ToolChoice("none") if choice.names == () else choice


def _parse_tool_reference(reference: ToolReference, param_path: str) -> str:
    """Return the qualified name of the tool that `reference` selects."""
    validate_tool_type(reference.type, ("function", "custom", "mcp", "tool_search"), param_path)
    if reference.type == "tool_search":
        return reference.type
    if reference.type == "mcp":
        server_label = require_field(reference.server_label, f"{param_path}.server_label")
        return qualify_tool_name(server_label, reference.name or ANY_SERVER_TOOL)
    name = require_field((reference.function or reference).name, f"{param_path}.name")
    return qualify_tool_name(reference.namespace, name)


def parse_output_schema(spec: FormatSpec | None, param_path: str) -> bytes | None:
    if spec is None or spec.type == "text":
        return None
    if spec.type == "json_object":
        return _ANY_OBJECT_SCHEMA
    return msgspec.json.encode(require_field((spec.json_schema or spec).schema, f"{param_path}.schema"))


def serialize_arguments(arguments: str | dict[str, Any] | None) -> str:
    """Return `arguments` as text. A dict gets a space after `:` and `,`, as chat templates and models write it."""
    if isinstance(arguments, dict):
        return msgspec.json.format(msgspec.json.encode(arguments), indent=0).decode()
    return arguments or ""
