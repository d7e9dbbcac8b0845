"""Converts an argument value that a model wrote without quotes to JSON of a type that its schema allows."""

import ast
import warnings

import msgspec

from tokenbus.formats.json_schema import Schema, TypeResolver, get_type_name, list_branches, merge_properties

_MAX_PYTHON_LITERAL_LENGTH = 100_000


def get_parameter_types(parameters: Schema) -> dict[str, list[str]]:
    """Return the sorted JSON types of each property in the schema `parameters`. An empty list means any type."""
    properties = merge_properties(list_branches(parameters, root=parameters))
    type_resolver = TypeResolver(parameters)
    return {name: sorted(type_resolver.get_types(schema)) for name, schema in properties.items()}


def coerce_to_json(raw_value: str, allowed_types: list[str]) -> str:
    """Return `raw_value` as JSON text. An empty `allowed_types` means any type.

    The result is a string if `raw_value` does not parse, or if strings are allowed and its parsed type is not.
    """
    json_text = raw_value.strip()
    try:
        value = msgspec.json.decode(json_text)
    except msgspec.DecodeError, RecursionError:
        json_text = _convert_python_literal(json_text)
        value = msgspec.json.decode(json_text) if json_text else raw_value
    if isinstance(value, str):
        may_be_string = "string" in allowed_types or not allowed_types
        return msgspec.json.encode(raw_value if may_be_string else value).decode()
    if "string" in allowed_types and get_type_name(value) not in allowed_types:
        return msgspec.json.encode(raw_value).decode()
    return json_text


def _convert_python_literal(text: str) -> str:
    """Return the Python literal `text` as JSON, or "" if it is not one.

    Some chat templates render values in Python syntax, and their models generate the same.
    """
    may_be_container = text.startswith(("[", "{")) and len(text) < _MAX_PYTHON_LITERAL_LENGTH
    if not may_be_container and text not in ("True", "False", "None"):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):
            return msgspec.json.encode(ast.literal_eval(text)).decode()
    except ValueError, TypeError, SyntaxError, OverflowError, RecursionError, MemoryError:
        return ""
