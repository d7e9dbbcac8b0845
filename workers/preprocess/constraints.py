"""Converts `tool_choice` and the output format to the structured output and logit bias that an engine enforces."""

from typing import NamedTuple

import msgspec

from tokenbus.formats.argument_grammar import ANY_OBJECT
from tokenbus.formats.grammar import TurnGrammar
from tokenbus.formats.json_schema import Schema
from tokenbus.formats.schema_budget import SchemaBudget, SchemaError
from tokenbus.formats.schema_validator import check_strict_schema
from tokenbus.schemas.bus_messages import StartState, StructuredOutput
from tokenbus.schemas.errors import ApiError, ErrorInfo, make_bad_request_error, quote_text
from tokenbus.schemas.request import ChatInput, ToolChoice
from tokenbus.workers.preprocess.parsed_tools import ParsedTools, parse_output_schema
from tokenbus.workers.preprocess.schema_cache import SchemaCache

_BANNED_TOKEN_BIAS = -100.0


class Constraints(NamedTuple):
    """What the engine enforces, and the schemas that postprocess validates the finished output against."""

    structured_output: StructuredOutput | None = None
    strict_tool_schemas: dict[str, bytes] = {}
    strict_output_schema: bytes | None = None


class _ConstraintInputs(NamedTuple):
    tenant: str  # Only part of the cache key, so that timing reveals nothing about another tenant's schemas.
    parsed_tools: ParsedTools | None
    tool_choice: ToolChoice
    output_schema: bytes | None
    is_output_strict: bool
    is_constrained: bool
    start_state: StartState


class ConstraintBuilder:
    """Builds one model's constraints. Results and errors are cached, because choices and turns repeat their schemas."""

    def __init__(self, grammar: TurnGrammar) -> None:
        self._grammar = grammar
        self._results = SchemaCache(self._build_result, _get_entry_size)

    def get_constraints(
        self, chat_input: ChatInput, *, tenant: str, parsed_tools: ParsedTools | None, start_state: StartState
    ) -> Constraints:
        is_constrained = chat_input.is_constrained
        if not is_constrained and not (parsed_tools and parsed_tools.strict_schemas):
            return Constraints()
        if is_constrained and start_state == "continuation":
            raise make_bad_request_error(
                "A last assistant message cannot be continued under a forced tool or an output format."
            )
        inputs = _ConstraintInputs(
            tenant=tenant,
            parsed_tools=parsed_tools if chat_input.tool_choice.mode != "none" else None,
            tool_choice=chat_input.tool_choice,
            output_schema=chat_input.output_schema,
            is_output_strict=chat_input.is_output_strict and chat_input.output_schema is not None,
            is_constrained=is_constrained,
            start_state=start_state,
        )
        result = self._results.get_value(inputs)
        if isinstance(result, ErrorInfo):
            raise ApiError.from_info(result)
        return result

    def _build_result(self, inputs: _ConstraintInputs) -> Constraints | ErrorInfo:
        try:
            output_schema = None if inputs.output_schema is None else parse_output_schema(inputs.output_schema)
            strict_schemas = inputs.parsed_tools.strict_schemas if inputs.parsed_tools else {}
            _check_strict_schemas(strict_schemas, output_schema if inputs.is_output_strict else None)
            return Constraints(
                structured_output=self._build_structural_tag(inputs, output_schema) if inputs.is_constrained else None,
                strict_tool_schemas={name: msgspec.json.encode(schema) for name, schema in strict_schemas.items()},
                strict_output_schema=msgspec.json.encode(output_schema) if inputs.is_output_strict else None,
            )
        except ApiError as error:
            return error.info

    def _build_structural_tag(self, inputs: _ConstraintInputs, output_schema: Schema | None) -> StructuredOutput:
        """Return a structural tag, even for a plain JSON answer.

        If xgrammar rejects a bare JSON schema, vLLM falls back to its guidance backend. The first choice of a backend
        is permanent, and guidance cannot read these tags. For the same reason, a tag never causes that fallback.
        """
        tool_choice = inputs.tool_choice
        is_call_required = tool_choice.mode == "required"
        tool_schemas = {}
        if parsed_tools := inputs.parsed_tools:
            allowed_names = set(parsed_tools.parameter_schemas if tool_choice.names is None else tool_choice.names)
            # With `auto`, only the schemas of strict tools are enforced.
            tool_schemas = {
                name: schema if is_call_required or name in parsed_tools.strict_schemas else ANY_OBJECT
                for name, schema in parsed_tools.parameter_schemas.items()
                if name in allowed_names
            }
        try:
            root_node = self._grammar.build_turn(
                inputs.start_state,
                tools=tool_schemas,
                must_call=is_call_required,
                parallel=tool_choice.parallel,
                answer=output_schema,
            )
        except SchemaError as error:
            param_path = "tools" if tool_schemas else None
            raise make_bad_request_error(f"A schema cannot be enforced: {error}.", param_path) from None
        structural_tag = {"type": "structural_tag", "format": root_node}
        return StructuredOutput("structural_tag", msgspec.json.encode(structural_tag).decode())


def _get_entry_size(inputs: _ConstraintInputs, result: Constraints | ErrorInfo) -> int:
    size = len(inputs.output_schema or b"") + (inputs.parsed_tools.byte_count if inputs.parsed_tools else 0)
    if isinstance(result, Constraints) and result.structured_output:
        size += len(result.structured_output.source)
    return size


def _check_strict_schemas(tool_schemas: dict[str, Schema], output_schema: Schema | None) -> None:
    """Raise a 400 that names the schema and the keyword, unless postprocess can check every keyword."""
    budget = SchemaBudget()

    def check_schema(schema: Schema, label: str, param_path: str | None) -> None:
        try:
            check_strict_schema(schema, budget)
        except SchemaError as error:
            raise make_bad_request_error(f"{label} cannot be enforced: {error}.", param_path, "invalid_value") from None

    for name, schema in tool_schemas.items():
        check_schema(schema, f"The schema of the tool {quote_text(name)}", "tools")
    if output_schema is not None:
        check_schema(output_schema, "The output format's schema", None)


def get_banned_token_bias(chat_input: ChatInput, grammar: TurnGrammar) -> dict[int, float]:
    """Return the logit bias that bans the tokens that start a tool call, if `tool_choice` is `none`.

    The tools stay in the prompt, which preserves the engine's prefix cache.
    """
    family = grammar.family
    if not (family and chat_input.tools and chat_input.tool_choice.mode == "none"):
        return {}
    markers = grammar.markers
    sentinels = (markers.encode_sentinels(family.trigger), markers.encode_sentinels(family.optional_trigger))
    return {
        markers.token_ids_by_sentinel[sentinel]: _BANNED_TOKEN_BIAS
        for sentinel in sentinels
        if sentinel in markers.token_ids_by_sentinel
    }
