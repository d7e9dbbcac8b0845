"""A request's tools, parsed and escaped once and shared by all requests with the same tools."""

import json
from collections import Counter
from functools import cached_property

import msgspec

from tokenbus.apis.decoding import check_depth
from tokenbus.formats.families import ModelFamily, TaggedArguments
from tokenbus.formats.json_schema import Schema
from tokenbus.formats.serializer import serialize_arguments, serialize_calls
from tokenbus.formats.type_coercion import get_parameter_types
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD
from tokenbus.schemas.stored.items import Tool, ToolType, qualify_tool_name
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper
from tokenbus.workers.preprocess.template import ToolDefinition

_EMPTY_OBJECT_SCHEMA: Schema = {"type": "object", "properties": {}}


class ParsedTools:
    def __init__(self, tools: tuple[Tool, ...], family: ModelFamily, escaper: ControlTokenEscaper) -> None:
        self._family = family
        self.byte_count = sum(len(tool.description) + len(tool.parameters) for tool in tools)
        self.parameter_schemas = {
            tool.name: parse_schema(tool.parameters, f"The parameters of {quote_text(tool.name)}", "tools")
            or _EMPTY_OBJECT_SCHEMA
            for tool in tools
        }
        # The schemas that finished calls are validated against.
        self.strict_schemas = {tool.name: self.parameter_schemas[tool.name] for tool in tools if tool.strict}
        for tool in tools:
            if tool.tool_type == "custom":
                self._separate_input_grammar(tool.name)
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": self.parameter_schemas[tool.name]}
            for tool in tools
            if not tool.deferred
        ]
        self.definitions = [
            ToolDefinition({"type": "function", "function": ToolDefinition(escaper.escape_json(function))})
            for function in functions
        ]
        self.identities = _build_tool_identities(tools)
        needs_types = isinstance(family.arguments, TaggedArguments)
        self.parameter_types = {
            name: get_parameter_types(schema) if needs_types else {} for name, schema in self.parameter_schemas.items()
        }

    def _separate_input_grammar(self, tool_name: str) -> None:
        """Keep a custom tool's grammar, if any, only in `strict_schemas`. The prompt has it in the description."""
        schema = self.parameter_schemas[tool_name]
        if INPUT_GRAMMAR_KEYWORD in schema.get("properties", {}).get("input", {}):
            self.strict_schemas[tool_name] = schema
            self.parameter_schemas[tool_name] = schema | {"properties": {"input": {"type": "string"}}}

    @cached_property
    def system_prompt(self) -> str:
        """Tool instructions for the system message, used if the template does not render `tools`."""
        family = self._family
        function_list = "\n".join(
            json.dumps(definition["function"], ensure_ascii=False) for definition in self.definitions
        )
        call_id = "0" if family.id_style == "counted" else "a1b2c3d4e"
        example_arguments = serialize_arguments(family, {"parameter": "value"})
        example = serialize_calls(family, [("function_name", call_id, example_arguments)])
        # Small models copy the end of the prompt, and reproduce uppercase placeholders literally.
        return (
            f"To call a function, write this:\n{example}\n\nYou can call these functions:\n{function_list}\n\n"
            f"Answer directly if no function fits. If one fits, start your reply with {family.trigger or 'the call'}."
        )


def _build_tool_identities(tools: tuple[Tool, ...]) -> dict[str, tuple[ToolType, str | None, str]]:
    """Map each name that the model may write to (tool type, namespace, name). Plain functions are omitted."""
    identities = {
        tool.name: (tool.tool_type, tool.namespace, tool.name.removeprefix(qualify_tool_name(tool.namespace, "")))
        for tool in tools
        if tool.namespace or tool.tool_type != "function"
    }
    # Models often omit the namespace, so an unqualified name is accepted if it is unambiguous.
    name_counts = Counter(tool.name for tool in tools)
    name_counts.update(name for _, namespace, name in identities.values() if namespace)
    unqualified_identities = {
        name: (tool_type, namespace, name)
        for tool_type, namespace, name in identities.values()
        if name_counts[name] == 1
    }
    return unqualified_identities | identities


def parse_output_schema(schema_json: bytes) -> Schema:
    return parse_schema(schema_json, "The output format's schema", None)


def parse_schema(schema_json: bytes, label: str, param_path: str | None) -> Schema:
    """Decode `schema_json`. If it is invalid, raise an error for `param_path` whose message starts with `label`."""
    try:
        schema = msgspec.json.decode(schema_json, type=Schema | None)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"{label} must be a JSON Schema object: {error}"
        raise make_bad_request_error(message, param_path, "invalid_value") from None
    check_depth(schema, param_path)
    return schema or {}
