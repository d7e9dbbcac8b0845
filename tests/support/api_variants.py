"""Sends one prompt through Chat Completions or Responses, streaming or not, and normalizes the response."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import openai
from openai.types.responses import Response

CHAT_PATH = "/v1/chat/completions"
RESPONSES_PATH = "/v1/responses"
MESSAGES_PATH = "/v1/messages"
# Maps a Responses API status and `incomplete_details.reason` to a Chat Completions finish reason.
_FINISH_REASONS = {("completed", None): "stop", ("incomplete", "max_output_tokens"): "length"}


@dataclass
class NormalizedResponse:
    content: str
    reasoning: str
    finish_reason: str  # A Chat Completions value.
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    deltas: list[str] = field(default_factory=list)  # The content deltas of a stream.


@dataclass(frozen=True)
class ApiVariant:
    path: str
    stream: bool

    def __str__(self) -> str:
        api_name = "chat" if self.path == CHAT_PATH else "responses"
        return f"{api_name}-{'streaming' if self.stream else 'non-streaming'}"

    def build_body(
        self, model: str, text: str = "Hi", *, output_limit: int | None = None, **fields: Any
    ) -> dict[str, Any]:
        """Return a request body with the user message `text` and at most `output_limit` output tokens."""
        body: dict[str, Any] = {"model": model, "stream": self.stream}
        if self.path == CHAT_PATH:
            body["messages"] = [{"role": "user", "content": text}]
            if self.stream:
                body["stream_options"] = {"include_usage": True}
        else:
            body["input"] = text
        if output_limit is not None:
            body["max_completion_tokens" if self.path == CHAT_PATH else "max_output_tokens"] = output_limit
        return body | fields

    def send_prompt(self, client: openai.OpenAI, model: str, text: str = "Hi", **fields: Any) -> NormalizedResponse:
        """Send `text` and read the response to its end."""
        response = self.send_request(client, model, text, **fields)
        return self.normalize_response(list(response) if self.stream else response)

    def send_request(self, client: openai.OpenAI, model: str, text: str = "Hi", **fields: Any) -> Any:
        """Send `text` and return the SDK's response object or unread stream."""
        body = self.build_body(model, text, **fields)
        if self.path == CHAT_PATH:
            return client.chat.completions.create(model=model, messages=[], stream=self.stream, extra_body=body)
        return client.responses.create(model=model, stream=self.stream, extra_body=body)

    def normalize_response(self, response: Any) -> NormalizedResponse:
        """Convert `response`, which is the SDK's response object or the list of a stream's events."""
        if self.path == RESPONSES_PATH:
            return self._normalize_events(response) if self.stream else _normalize_responses_body(response)
        if not self.stream:
            (choice,) = response.choices
            return _normalize_chat_messages([choice.message], choice.finish_reason, response.usage)
        choices = [choice for chunk in response for choice in chunk.choices]
        (finish_reason,) = [choice.finish_reason for choice in choices if choice.finish_reason]
        normalized = _normalize_chat_messages([choice.delta for choice in choices], finish_reason, response[-1].usage)
        normalized.deltas = [delta for delta in map(self.get_content_delta, response) if delta]
        return normalized

    def get_content_delta(self, event: Any) -> str:
        """Return the content text that the stream event `event` adds."""
        if self.path == CHAT_PATH:
            return "".join(choice.delta.content or "" for choice in event.choices)
        return event.delta if event.type == "response.output_text.delta" else ""

    def _normalize_events(self, events: Sequence[Any]) -> NormalizedResponse:
        assert [event.sequence_number for event in events] == list(range(len(events)))
        normalized = _normalize_responses_body(events[-1].response)
        normalized.deltas = [delta for delta in map(self.get_content_delta, events) if delta]
        reasoning = "".join(event.delta for event in events if event.type == "response.reasoning_text.delta")
        assert ("".join(normalized.deltas), reasoning) == (normalized.content, normalized.reasoning)
        return normalized


API_VARIANTS = [ApiVariant(path, stream) for path in (CHAT_PATH, RESPONSES_PATH) for stream in (False, True)]
STREAMING_VARIANTS = [variant for variant in API_VARIANTS if variant.stream]
# For tests whose result does not depend on the API.
NON_STREAMING = ApiVariant(CHAT_PATH, stream=False)
STREAMING = ApiVariant(CHAT_PATH, stream=True)


def _normalize_chat_messages(messages: Sequence[Any], finish_reason: str, usage: Any) -> NormalizedResponse:
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return NormalizedResponse(
        content="".join(message.content or "" for message in messages),
        reasoning="".join(getattr(message, "reasoning_content", None) or "" for message in messages),
        finish_reason=finish_reason,
        prompt_tokens=usage.prompt_tokens,
        completion_tokens=usage.completion_tokens,
        cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0,
    )


def _normalize_responses_body(response: Response) -> NormalizedResponse:
    incomplete_reason = response.incomplete_details.reason if response.incomplete_details else None
    end_state = (response.status, incomplete_reason)
    assert end_state in _FINISH_REASONS, f"the response ended as {end_state}: {response.error}"
    usage = response.usage
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    return NormalizedResponse(
        content=response.output_text,
        reasoning="".join(part.text for item in response.output if item.type == "reasoning" for part in item.content),
        finish_reason=_FINISH_REASONS[end_state],
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        cached_tokens=usage.input_tokens_details.cached_tokens,
    )
