"""Renders gpt-oss prompts with OpenAI's Harmony library."""

import re
from itertools import takewhile
from secrets import randbits, token_hex
from typing import Any

import msgspec
from openai_harmony import (  # type: ignore[import-untyped]
    Author,
    Conversation,
    DeveloperContent,
    HarmonyEncodingName,
    Message,
    ReasoningEffort,
    RenderConversationConfig,
    Role,
    SystemContent,
    ToolDescription,
    load_harmony_encoding,
)

from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.workers.preprocess.message_adapter import split_parallel_calls
from tokenbus.workers.preprocess.template import Variables
from tokenbus.workers.preprocess.turns import SYSTEM_ROLES, ChatTurn

# Passed to the library instead of each message's text. The library would tokenize the text only for it to be decoded
# again, and on a long run of one character its tokenizer takes quadratic time or panics.
_PLACEHOLDER = token_hex(8)
# The library formats tools and names itself, so their long strings get these digits instead, which end any run. The
# digits are removed after rendering.
_RUN_SEPARATOR = str(randbits(64) + 2**64)
_MAX_RUN_LENGTH = 500
_STRING_SEGMENT = re.compile(f".{{{_MAX_RUN_LENGTH}}}\n?(?=.)", re.DOTALL)  # Never splits a CRLF.
# Nested empty containers, as in a `default`, form a run that has no string to separate.
_MAX_PUNCTUATION_LENGTH = 2000
_LONG_PUNCTUATION = re.compile(f"(?<![^0-9A-Za-z])[^0-9A-Za-z]{{{_MAX_PUNCTUATION_LENGTH}}}")


class HarmonyRenderer:
    def __init__(self) -> None:
        self._encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)

    def render_prompt(self, turns: list[ChatTurn], tools: list[Variables], effort: str) -> str:
        """Return text, not token ids, so that escaping and the reuse of sampled ids work as for other models."""
        system_content = SystemContent.new().with_reasoning_effort(ReasoningEffort(effort.capitalize()))
        messages = [Message.from_role_and_content(Role.SYSTEM, system_content)]
        system_turns = list(takewhile(lambda turn: turn.role in SYSTEM_ROLES, turns))
        instructions = "\n\n".join(turn.text for turn in system_turns)
        texts = [instructions] if instructions else []
        if system_turns or tools:
            developer_content = DeveloperContent(instructions=_PLACEHOLDER if instructions else None)
            if tools:
                developer_content.with_function_tools([_describe_tool(tool) for tool in tools])
            messages.append(Message.from_role_and_content(Role.DEVELOPER, developer_content))
        turns = split_parallel_calls(turns[len(system_turns) :])
        answer_indexes = [index for index, turn in enumerate(turns) if turn.role == "assistant" and not turn.tool_calls]
        for index, turn in enumerate(turns):
            # The model is trained without the reasoning that precedes an earlier final answer.
            include_reasoning = not answer_indexes or index > answer_indexes[-1]
            for message, text in _build_messages(turn, include_reasoning):
                messages.append(message)
                texts.append(text)
        segments = self._render_messages(messages).split(_PLACEHOLDER)
        return "".join([segment + text for segment, text in zip(segments, [*texts, ""], strict=False)])

    def _render_messages(self, messages: list[Message]) -> str:
        config = RenderConversationConfig(auto_drop_analysis=False)
        conversation = Conversation(messages=messages)
        try:
            token_ids = self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, config)
        except KeyboardInterrupt, SystemExit:
            raise
        except BaseException as error:  # A Rust panic is not an Exception, and its class cannot be imported.
            raise make_bad_request_error(f"The Harmony format cannot represent these tools or calls: {error}") from None
        return str(self._encoding.decode_utf8(token_ids)).replace(_RUN_SEPARATOR, "")


def _describe_tool(tool: Variables) -> ToolDescription:
    function = tool["function"]
    if len(msgspec.json.encode(function)) > _MAX_RUN_LENGTH:
        function = _separate_runs(function)
        if _LONG_PUNCTUATION.search(msgspec.json.encode(function).decode()):
            message = f"A tool's schema has over {_MAX_PUNCTUATION_LENGTH} consecutive punctuation characters."
            raise make_bad_request_error(message, "tools")
    return ToolDescription(**function)


def _separate_runs(value: Any) -> Any:
    """Return the decoded JSON `value` with _RUN_SEPARATOR after every _MAX_RUN_LENGTH characters of each string."""
    if isinstance(value, str) and len(value) > _MAX_RUN_LENGTH:
        return _STRING_SEGMENT.sub(lambda match: match[0] + _RUN_SEPARATOR, value)
    if isinstance(value, dict):
        return {_separate_runs(key): _separate_runs(member) for key, member in value.items()}
    return list(map(_separate_runs, value)) if isinstance(value, list) else value


def _build_messages(turn: ChatTurn, include_reasoning: bool) -> list[tuple[Message, str]]:
    """Return the Harmony messages of `turn`, each with the text that replaces its placeholder."""
    if turn.answered_call:
        author = Author.new(Role.TOOL, f"functions.{_separate_runs(turn.answered_call.name)}")
        message = Message.from_author_and_content(author, _PLACEHOLDER)
        return [(message.with_channel("commentary").with_recipient("assistant"), turn.text)]
    if turn.role != "assistant":
        role = Role.USER if turn.role == "user" else Role.DEVELOPER
        return [(Message.from_role_and_content(role, _PLACEHOLDER), turn.text)]
    messages = []
    if turn.reasoning and include_reasoning:
        messages.append((_make_assistant_message("analysis"), turn.reasoning))
    if turn.text or not turn.tool_calls:
        messages.append((_make_assistant_message("commentary" if turn.tool_calls else "final"), turn.text))
    for call in turn.tool_calls:
        message = _make_assistant_message("commentary").with_recipient(f"functions.{_separate_runs(call.name)}")
        messages.append((message.with_content_type("<|constrain|>json"), call.arguments))
    return messages


def _make_assistant_message(channel: str) -> Message:
    return Message.from_role_and_content(Role.ASSISTANT, _PLACEHOLDER).with_channel(channel)
