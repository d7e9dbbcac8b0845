"""Groups prompt items into chat turns and escapes all client text."""

from dataclasses import dataclass, field
from itertools import groupby

from tokenbus.formats.families import ModelFamily
from tokenbus.formats.serializer import make_prompt_call_id
from tokenbus.schemas.errors import make_bad_request_error, quote_text
from tokenbus.schemas.stored.items import (
    Message,
    PromptItem,
    Reasoning,
    ToolCallItem,
    ToolResultItem,
    extract_text,
    qualify_tool_name,
)
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper

SYSTEM_ROLES = ("system", "developer")


@dataclass(slots=True)
class PromptToolCall:
    index: int  # Among all tool calls of the prompt.
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class ChatTurn:
    role: str
    text: str = ""
    name: str | None = None
    reasoning: str = ""
    tool_calls: list[PromptToolCall] = field(default_factory=list)
    answered_call: PromptToolCall | None = None  # Set if `role` is "tool".


def join_paragraphs(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first and second else first or second


def group_turns(items: list[PromptItem], family: ModelFamily | None, escaper: ControlTokenEscaper) -> list[ChatTurn]:
    """Return one turn per message or tool result. Adjacent assistant reasoning, text and calls share a turn."""
    turns: list[ChatTurn] = []
    calls_by_id: dict[str, PromptToolCall] = {}
    call_count = 0
    for previous_item, item in zip([None, *items], items, strict=False):
        if isinstance(item, ToolResultItem):
            if item.call_id not in calls_by_id:
                raise make_bad_request_error(
                    f"A tool result has the call id {quote_text(item.call_id)}, but no earlier tool call has that id."
                )
            text = escaper.escape_text(extract_text(item.content))
            turns.append(ChatTurn("tool", text, answered_call=calls_by_id[item.call_id]))
            continue
        role = item.role if isinstance(item, Message) else "assistant"
        is_separate_message = (
            isinstance(item, Message) and isinstance(previous_item, Message) and not turns[-1].tool_calls
        )
        if role != "assistant" or not turns or turns[-1].role != role or is_separate_message:
            turns.append(ChatTurn(role))
        turn = turns[-1]
        if isinstance(item, ToolCallItem):
            call = _build_prompt_call(item, index=call_count, family=family, escaper=escaper)
            calls_by_id[item.call_id] = call
            turn.tool_calls.append(call)
            call_count += 1
        elif isinstance(item, Reasoning):
            turn.reasoning = join_paragraphs(turn.reasoning, escaper.escape_text(extract_text(item.content)))
        else:
            turn.text = join_paragraphs(turn.text, escaper.escape_text(extract_text(item.content)))
            turn.name = escaper.escape_text(item.name) if item.name else None
    return _sort_tool_results(turns) if call_count > 1 else turns


def _build_prompt_call(
    item: ToolCallItem, *, index: int, family: ModelFamily | None, escaper: ControlTokenEscaper
) -> PromptToolCall:
    name = escaper.escape_text(qualify_tool_name(item.namespace, item.name))
    call_id = escaper.escape_text(item.call_id)
    if family:
        call_id = make_prompt_call_id(family, client_id=call_id, tool_name=name, call_index=index)
    arguments = escaper.escape_text(item.arguments.strip() or "{}")
    return PromptToolCall(index=index, id=call_id, name=name, arguments=arguments)


def _sort_tool_results(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Sort adjacent tool results into call order. Most templates omit call ids, so only the order relates them."""
    sorted_turns: list[ChatTurn] = []
    for _, same_role_turns in groupby(turns, lambda turn: turn.role):
        sorted_turns += sorted(same_role_turns, key=lambda turn: turn.answered_call.index if turn.answered_call else 0)
    return sorted_turns
