"""Converts turns to messages in a structure that the chat template neither rejects nor partly omits."""

import contextlib
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from tokenbus.apis.decoding import check_depth
from tokenbus.formats.families import JsonArguments, JsonEnvelope, ModelFamily
from tokenbus.formats.serializer import serialize_arguments, serialize_calls
from tokenbus.schemas.errors import ApiError
from tokenbus.workers.preprocess.escaping import ControlTokenEscaper
from tokenbus.workers.preprocess.template import Variables
from tokenbus.workers.preprocess.turns import SYSTEM_ROLES, ChatTurn, PromptToolCall, join_paragraphs

TOOL_RESULT_OPEN_TAG = "<tool_response>"
TOOL_RESULT_CLOSE_TAG = "</tool_response>"


@dataclass(frozen=True)
class TemplateCapabilities:
    """The message structures that a chat template accepts. The defaults describe a template with few restrictions."""

    requires_content_parts: bool = False
    supports_developer_role: bool = False
    system_position: Literal["anywhere", "first", "nowhere"] = "anywhere"
    required_user_position: Literal["none", "anywhere", "first"] = "none"
    requires_alternating_roles: bool = False
    # If the template does not render tool calls: the format in which they are serialized into message text.
    text_call_family: ModelFamily | None = None
    accepts_string_arguments: bool = True
    requires_null_content: bool = False  # In a message with tool calls and no text.
    supports_parallel_calls: bool = True
    # Where the text of an assistant message with tool calls goes: in that message, in a separate assistant message
    # before it, or at the start of the tool result after it.
    call_text_position: Literal["inline", "own_turn", "in_result"] = "inline"
    supports_user_after_result: bool = True
    # The message key for reasoning. "part" means a content part of type `thinking`.
    reasoning_key: Literal["reasoning_content", "reasoning", "thinking", "part"] = "reasoning_content"


def adapt_messages(
    turns: list[ChatTurn], capabilities: TemplateCapabilities, escaper: ControlTokenEscaper
) -> list[Variables]:
    """Return the `messages` variable for a template with `capabilities`. May mutate `turns`."""
    if capabilities.text_call_family:
        turns = _convert_calls_to_text(turns, capabilities.text_call_family, escaper)
    if not capabilities.supports_parallel_calls:
        turns = split_parallel_calls(turns)
    if capabilities.call_text_position != "inline":
        turns = _separate_text_from_calls(turns, use_own_turn=capabilities.call_text_position == "own_turn")
    turns = _normalize_roles(turns, capabilities)
    turns = _ensure_user_turn(turns, capabilities.required_user_position)
    return [_build_message(turn, capabilities, escaper) for turn in turns]


def _convert_calls_to_text(turns: list[ChatTurn], family: ModelFamily, escaper: ControlTokenEscaper) -> list[ChatTurn]:
    """Serialize tool calls into assistant text in the format of `family`, and tool results into user turns."""

    def get_call_fields(call: PromptToolCall) -> tuple[str, str, str]:
        call_id = str(call.index) if family.id_style == "counted" else call.id
        if isinstance(family.arguments, JsonArguments | JsonEnvelope):
            return call.name, call_id, call.arguments
        return call.name, call_id, serialize_arguments(family, _parse_arguments(call.arguments, escaper))

    new_turns: list[ChatTurn] = []
    for previous_turn, turn in zip([None, *turns], turns, strict=False):
        if turn.tool_calls:
            text = serialize_calls(family, [get_call_fields(call) for call in turn.tool_calls])
            new_turns.append(replace(turn, text=f"{turn.text}\n{text}" if turn.text else text, tool_calls=[]))
        elif turn.answered_call:
            text = f"{TOOL_RESULT_OPEN_TAG}\n{turn.text}\n{TOOL_RESULT_CLOSE_TAG}"
            if previous_turn and previous_turn.answered_call:
                new_turns[-1].text += f"\n{text}"
            else:
                new_turns.append(ChatTurn("user", text))
        else:
            new_turns.append(turn)
    return new_turns


def split_parallel_calls(turns: list[ChatTurn]) -> list[ChatTurn]:
    """Return `turns` with one assistant turn per tool call, each followed by its results."""
    results_by_call_index: dict[int, list[ChatTurn]] = {}
    for turn in turns:
        if turn.answered_call:
            results_by_call_index.setdefault(turn.answered_call.index, []).append(turn)
    new_turns: list[ChatTurn] = []
    for turn in turns:
        for index, call in enumerate(turn.tool_calls):
            base_turn = turn if index == 0 else ChatTurn("assistant")  # The first keeps the text and reasoning.
            new_turns.append(replace(base_turn, tool_calls=[call]))
            new_turns += results_by_call_index.get(call.index, ())
        if not turn.tool_calls and not turn.answered_call:
            new_turns.append(turn)
    return new_turns


def _separate_text_from_calls(turns: list[ChatTurn], use_own_turn: bool) -> list[ChatTurn]:
    """Move the text of each turn with tool calls to a new turn before it if `use_own_turn`, else to the next turn."""
    new_turns: list[ChatTurn] = []
    for turn, next_turn in zip(turns, [*turns[1:], None], strict=True):
        if turn.tool_calls and turn.text:
            if use_own_turn or next_turn is None:
                new_turns.append(ChatTurn("assistant", turn.text))
            else:
                next_turn.text = join_paragraphs(turn.text, next_turn.text)
            turn.text = ""
        new_turns.append(turn)
    return new_turns


def _normalize_roles(turns: list[ChatTurn], capabilities: TemplateCapabilities) -> list[ChatTurn]:
    """Merge turns or change their roles until `capabilities` allows the sequence of roles.

    A system turn at an unsupported position is merged with an adjacent turn. Moving it to the start would invalidate
    the engine's prefix cache, and a separate user turn after a tool result makes templates drop earlier reasoning.
    """
    new_turns: list[ChatTurn] = []
    should_merge_next_user = False
    for turn in turns:
        previous_turn = new_turns[-1] if new_turns else None
        if turn.role == "developer" and not capabilities.supports_developer_role:
            turn.role = "system"
        is_unsupported_system = turn.role == "system" and (
            capabilities.system_position == "nowhere"
            or (capabilities.system_position == "first" and previous_turn is not None)
        )
        if previous_turn and (
            (is_unsupported_system and previous_turn.role != "assistant")
            or (turn.role == "user" and should_merge_next_user)
            or (turn.role == "user" and previous_turn.role == "tool" and not capabilities.supports_user_after_result)
            or (capabilities.requires_alternating_roles and _is_repeated_role(previous_turn, turn))
        ):
            previous_turn.text = join_paragraphs(previous_turn.text, turn.text)
            should_merge_next_user = should_merge_next_user and is_unsupported_system
        else:
            new_turns.append(replace(turn, role="user") if is_unsupported_system else turn)
            should_merge_next_user = is_unsupported_system
    return new_turns


def _is_repeated_role(previous_turn: ChatTurn, turn: ChatTurn) -> bool:
    """Return True if both turns have the same role and neither has a tool call or result."""
    return turn.role == previous_turn.role and turn.role != "tool" and not (turn.tool_calls or previous_turn.tool_calls)


def _ensure_user_turn(turns: list[ChatTurn], required_position: str) -> list[ChatTurn]:
    """Insert an empty user turn if `required_position` has none. If all turns are system turns, convert the last."""
    if required_position == "none" or not turns:
        return turns
    first_index = next((index for index, turn in enumerate(turns) if turn.role not in SYSTEM_ROLES), None)
    if first_index is None:
        turns[-1].role = "user"
    elif turns[first_index].role != "user" and (
        required_position == "first" or all(turn.role != "user" for turn in turns)
    ):
        turns.insert(first_index, ChatTurn("user"))
    return turns


def _build_message(turn: ChatTurn, capabilities: TemplateCapabilities, escaper: ControlTokenEscaper) -> Variables:
    message: Variables = {"role": turn.role, "content": turn.text}
    if capabilities.requires_content_parts:
        message["content"] = [{"type": "text", "text": turn.text}]
    if turn.name:
        message["name"] = turn.name
    if turn.reasoning and capabilities.reasoning_key == "part":
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.text}]
    elif turn.reasoning:
        message[capabilities.reasoning_key] = turn.reasoning
    if turn.tool_calls:
        message["tool_calls"] = [_build_tool_call(call, capabilities, escaper) for call in turn.tool_calls]
        if capabilities.requires_null_content and not turn.text:
            message["content"] = None
    if turn.answered_call:
        message |= {"tool_call_id": turn.answered_call.id, "name": turn.answered_call.name}
    return message


def _build_tool_call(
    call: PromptToolCall, capabilities: TemplateCapabilities, escaper: ControlTokenEscaper
) -> Variables:
    arguments = call.arguments if capabilities.accepts_string_arguments else _parse_arguments(call.arguments, escaper)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _parse_arguments(arguments: str, escaper: ControlTokenEscaper) -> dict[str, object]:
    """Decode `arguments`, or wrap them if they are not a JSON object: clients replay invalid model output too."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError, ApiError):
        parsed_arguments = msgspec.json.decode(arguments, type=dict[str, object])
        check_depth(parsed_arguments, "arguments")
        return escaper.escape_json(parsed_arguments)  # Decoding a JSON escape sequence can produce a control string.
    return {"arguments": arguments}
