"""Summarizes a conversation with the served model."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from tokenbus.schemas.errors import ApiError
from tokenbus.schemas.events import GenerationResult
from tokenbus.schemas.request import ChatInput, SamplingParams, ToolChoice
from tokenbus.schemas.stored.items import (
    Attachment,
    Compaction,
    Item,
    Message,
    ToolResultItem,
    extract_text,
    is_system_message,
)
from tokenbus.service.step_runner import StepRunner

# Returns the stored history of its argument, followed by the argument's own items.
type HistoryProvider = Callable[[ChatInput], Awaitable[list[Item]]]

DEFAULT_THRESHOLD_FRACTION = 0.8  # Of the context length.
_MIN_SUMMARY_TOKENS = 64
_MAX_SUMMARY_TOKENS = 4096
_SUMMARY_BUDGET_DIVISOR = 8  # Between those limits, a summary gets an eighth of the token budget.
_CHARACTERS_PER_TOKEN = 4
_CLIP_DIVISORS = (2, 4, 8, 16)  # Each text is clipped to half of the prompt's limit, then to a quarter, and so on.
_ELLIPSIS = "\n[...]\n"
_SUMMARY_INSTRUCTION = (
    "Write a summary of this conversation, from which you can go on when all else is forgotten. Keep what the user"
    " wants, the decisions, the exact names and facts that matter, what is done, and what remains. Write only the"
    " summary."
)


class Compactor:
    def __init__(self, steps: StepRunner, context_length: int, load_history: HistoryProvider) -> None:
        self._steps = steps
        self._context_length = context_length
        self._load_history = load_history

    async def summarize(
        self, chat_input: ChatInput, token_budget: int, *, keep_last_question: bool
    ) -> tuple[Compaction, GenerationResult]:
        """Return a summary that uses a fraction of `token_budget`, and the model call that wrote it.

        With `keep_last_question`, the unanswered user messages are appended to the summary verbatim, and the
        attachments of the last question are kept.
        """
        # The tools stay in the prompt, so that the engine's prefix cache still matches.
        summary_input = replace(
            chat_input,
            items=[*chat_input.items, Message("user", _SUMMARY_INSTRUCTION)],
            tool_choice=ToolChoice("none"),
            output_schema=None,
            reasoning_effort=None,
            enable_thinking=False,
            truncation="for_output",
        )
        max_tokens = max(_MIN_SUMMARY_TOKENS, min(_MAX_SUMMARY_TOKENS, token_budget // _SUMMARY_BUDGET_DIVISOR))
        summary_input = await self._clip_long_texts(summary_input, self._context_length - max_tokens)
        params = self._steps.params
        sampling = SamplingParams(max_tokens=max_tokens, temperature=params.sampling.temperature)
        result = await self._steps.call_model(summary_input, replace(params, sampling=sampling, stop=[]))
        summary = (result.get_text("text") or result.get_text("reasoning")).strip()
        if not summary:
            raise ApiError(502, "empty_summary", "The model wrote no summary, so the conversation was not compacted.")
        if not keep_last_question:
            return Compaction(summary), result
        items = await self._load_history(chat_input)
        if question := _get_unanswered_text(items):
            summary += f"\n\nThe user's latest message:\n{question}"
        return Compaction(summary, attachments=get_question_attachments(items)), result

    async def _clip_long_texts(self, chat_input: ChatInput, max_prompt_tokens: int) -> ChatInput:
        """Shorten texts until the prompt fits. Truncation alone would drop every turn before one very long text."""
        if await self._steps.count_prompt_tokens(chat_input) <= max_prompt_tokens:
            return chat_input
        *items, instruction = await self._load_history(chat_input)
        for divisor in _CLIP_DIVISORS:
            max_length = max_prompt_tokens * _CHARACTERS_PER_TOKEN // divisor
            chat_input = replace(
                chat_input,
                items=[*(_clip_item(item, max_length) for item in items), instruction],
                previous_response_id=None,
                conversation_id=None,
                sampled_tokens=[],
            )
            if await self._steps.count_prompt_tokens(chat_input) <= max_prompt_tokens:
                break
        return chat_input


def _clip_item(item: Item, max_length: int) -> Item:
    """Remove the middle of each text in `item` that is longer than `max_length` characters."""

    def clip_text(text: str) -> str:
        if len(text) <= max_length:
            return text
        return text[: max_length // 2] + _ELLIPSIS + text[len(text) - max_length // 2 :]

    if not isinstance(item, Message | ToolResultItem) or is_system_message(item):
        return item
    if isinstance(item.content, str):
        return replace(item, content=clip_text(item.content))
    return replace(item, content=[clip_text(part) if isinstance(part, str) else part for part in item.content])


def get_question_attachments(items: list[Item]) -> list[Attachment]:
    """Return the attachments of the last consecutive user messages in `items`, which tool calls may follow."""
    question: list[Message] = []  # Newest first.
    for item in reversed(items):
        if isinstance(item, Message) and item.role == "user":
            question.append(item)
        elif question and not is_system_message(item):
            break
        elif isinstance(item, Compaction):
            return item.attachments
    contents = [message.content for message in reversed(question) if isinstance(message.content, list)]
    return [part for content in contents for part in content if isinstance(part, Attachment)]


def _get_unanswered_text(items: list[Item]) -> str:
    """Join the user messages that follow the last assistant output in `items`."""
    texts = []
    for item in reversed(items):
        if not isinstance(item, Message) or item.role == "assistant":
            break
        if item.role == "user":
            texts.append(extract_text(item.content))
    return "\n\n".join(reversed(texts))
