"""Shows the output schema to the model. A grammar alone conveys neither descriptions nor that the answer is JSON."""

import json

from tokenbus.formats.json_schema import Schema
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper
from tokenbus.workers.preprocess.parsed_tools import parse_output_schema
from tokenbus.workers.preprocess.turns import ChatTurn

SCHEMA_PREFIX = "Write your final answer as JSON that matches this schema:\n"
HARMONY_SCHEMA_PREFIX = "# Response Formats\n\n## response\n\n"
# JSON mode, and schemas that say no more than it.
_UNINFORMATIVE_SCHEMAS: tuple[Schema, ...] = ({}, {"type": "object"}, {"type": "object", "additionalProperties": True})


def format_missing_schema(schema_json: bytes, turns: list[ChatTurn], escaper: ControlTokenEscaper) -> str:
    """Return the output schema as escaped text, or "" if it is uninformative or a client's turn already has it."""
    schema = parse_output_schema(schema_json)
    if schema in _UNINFORMATIVE_SCHEMAS:
        return ""
    schema_text = json.dumps(schema, ensure_ascii=False)
    # Only a text that has the schema's first key is compared, which skips most of a long history.
    first_key = json.dumps(next(iter(schema)))
    texts = [turn.text for turn in turns if turn.role != "assistant" and first_key in turn.text]
    if texts:
        compact_text = _remove_whitespace(escaper.unescape_text("".join(texts)))
        spellings = (schema_text, json.dumps(schema), json.dumps(schema, sort_keys=True))
        if any(_remove_whitespace(spelling) in compact_text for spelling in spellings):
            return ""
    return escaper.escape_text(schema_text)


def _remove_whitespace(text: str) -> str:
    for character in " \t\r\n":
        text = text.replace(character, "")
    return text
