"""Estimates the CPU time and memory that a prompt takes to prepare, before either is spent."""

from tokenbus.schemas.request import INPUT_GRAMMAR_KEYWORD, RawPrompt
from tokenbus.schemas.stored.items import ToolCallItem
from tokenbus.workers.preprocess.prompt_builder import ResolvedInput

# Work is measured in characters of plain text that take as long to render and tokenize.
_CHARACTERS_PER_ITEM = 1000  # Also per tool and per content part.
_JSON_WEIGHT = 4  # Per byte that is parsed and rendered.
_GRAMMAR_WEIGHT = 32  # Per byte of a schema from which a grammar is built.
_INPUT_GRAMMAR_CHARACTERS = 2_000_000  # Checking a custom tool's grammar may wait for a child process.
_TRUNCATION_WEIGHT = 4  # Truncation builds the prompt several times.
# Decoding, escaping, rendering and tokenizing each copy the text.
MEMORY_BYTES_PER_CHARACTER = 8


def estimate_size(prompt_input: ResolvedInput | RawPrompt) -> int:
    """Return the weighted size, in characters, of `prompt_input` and its inline attachments."""
    if isinstance(prompt_input, RawPrompt):
        return len(prompt_input.prompt)
    chat_input = prompt_input.chat_input
    items = prompt_input.items
    size = len(chat_input.prefill) + len(chat_input.template_options) * _JSON_WEIGHT
    size += len(chat_input.output_schema or b"") * _GRAMMAR_WEIGHT
    size += (len(items) + len(chat_input.tools)) * _CHARACTERS_PER_ITEM
    if chat_input.tools:
        schema_weight = _GRAMMAR_WEIGHT if chat_input.is_constrained else _JSON_WEIGHT
        size += sum(len(tool.description) + len(tool.parameters) * schema_weight for tool in chat_input.tools)
    for item in items:
        if isinstance(item, ToolCallItem):
            size += len(item.name) + len(item.arguments) * _JSON_WEIGHT
        elif isinstance(item.content, str):
            size += len(item.content)
        else:
            size += len(item.content) * _CHARACTERS_PER_ITEM
            size += sum(len(part if isinstance(part, str) else part.data or "") for part in item.content)
    return size


def estimate_work(prompt_input: ResolvedInput | RawPrompt, size: int) -> int:
    """Return the CPU cost, in characters, of building the prompt of `prompt_input`, whose size is `size`."""
    if isinstance(prompt_input, ResolvedInput) and any(
        tool.tool_type == "custom" and INPUT_GRAMMAR_KEYWORD.encode() in tool.parameters
        for tool in prompt_input.chat_input.tools
    ):
        size += _INPUT_GRAMMAR_CHARACTERS
    may_truncate = isinstance(prompt_input, ResolvedInput) and prompt_input.chat_input.truncation
    return size * _TRUNCATION_WEIGHT if may_truncate else size
