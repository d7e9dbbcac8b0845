"""Serializes tool calls in a family's format: for templates that cannot render calls, and to detect the family."""

import json
from collections.abc import Sequence
from hashlib import sha256

from tokenbus.formats.families import ModelFamily, TaggedArguments, UnquotedKeyArguments

_HASHED_CALL_ID_LENGTH = 9


def make_prompt_call_id(family: ModelFamily, client_id: str, tool_name: str, call_index: int) -> str:
    """Return the id that the prompt uses for the call `client_id`, whose index in the conversation is `call_index`."""
    if family.id_style == "counted":
        return f"{family.before_name}{tool_name}{family.id_separator}{call_index}"
    if family.id_style == "nine_characters":
        return sha256(f"{call_index} {client_id}".encode()).hexdigest()[:_HASHED_CALL_ID_LENGTH]
    return client_id


def serialize_arguments(family: ModelFamily, arguments: dict[str, object]) -> str:
    """Return `arguments` in the argument style of `family`."""
    style = family.arguments
    if isinstance(style, TaggedArguments):
        return "".join(_serialize_tagged_argument(style, key, value) for key, value in arguments.items())
    if isinstance(style, UnquotedKeyArguments):
        return _serialize_unquoted_key_value(style.quote, arguments)
    return json.dumps(arguments, ensure_ascii=False)


def serialize_calls(family: ModelFamily, calls: Sequence[tuple[str, str, str]]) -> str:
    """Return a section with `calls`, each a (tool name, id as the model writes it, serialized arguments) tuple."""
    call_texts = [
        family.call_open + family.format_call_prefix(name, call_id) + arguments + family.call_suffix
        for name, call_id, arguments in calls
    ]
    return "".join(family.section_open) + family.call_separator.join(call_texts) + "".join(family.section_close)


def _serialize_tagged_argument(style: TaggedArguments, key: str, value: object) -> str:
    key_close = "".join(style.key_close)
    if not isinstance(value, str):
        key_close = style.json_key_close or key_close
        value = json.dumps(value, ensure_ascii=False)
    padded_value = f"{style.padding}{value}{style.padding}"
    return f"{style.key_open}{key}{key_close}{padded_value}{style.value_close}{style.argument_suffix}"


def _serialize_unquoted_key_value(quote: str, value: object) -> str:
    if isinstance(value, dict):
        members = (f"{key}:{_serialize_unquoted_key_value(quote, member)}" for key, member in value.items())
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_serialize_unquoted_key_value(quote, element) for element in value) + "]"
    if isinstance(value, str):
        return quote + value + quote
    return json.dumps(value)
