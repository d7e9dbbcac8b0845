"""Fails a request whose finished output violates a strict schema or a custom tool's grammar."""

import msgspec

from tokenbus.formats.schema_validator import find_violation
from tokenbus.schemas.bus_messages import ParserConfig
from tokenbus.schemas.errors import ApiError, quote_text
from tokenbus.schemas.events import OutputPart
from tokenbus.schemas.stored.items import qualify_tool_name


def validate_call(call: OutputPart, parser_config: ParserConfig) -> None:
    """Raise an ApiError if the arguments of the finished `call` violate its tool's strict schema."""
    tool_name = qualify_tool_name(call.namespace, call.name)
    if schema_json := parser_config.strict_tool_schemas.get(tool_name):
        _validate_json(call.text, schema_json, f"call of {quote_text(tool_name)}")


def validate_answer(parts: list[OutputPart], parser_config: ParserConfig) -> None:
    """Raise an ApiError if the finished output `parts` has neither a call nor a text that matches the strict schema."""
    schema_json = parser_config.strict_output_schema
    if schema_json and all(part.kind != "call" for part in parts):
        _validate_json("".join(part.text for part in parts if part.kind == "text"), schema_json, "answer")


def _validate_json(json_text: str, schema_json: bytes, label: str) -> None:
    if violation := find_violation(msgspec.json.decode(schema_json), json_text):
        # Not a 502: the engine is healthy, and the coordinator would replay the same tokens.
        raise ApiError(422, "invalid_model_output", f"The model's {label} does not match its schema: {violation}.")
