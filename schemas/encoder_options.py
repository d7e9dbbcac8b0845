"""Encoder options. Their class selects the encoder of a request's response, and their fields configure it."""

from typing import Literal

import msgspec


class _EncoderOptions(msgspec.Struct, array_like=True, frozen=True):
    pass


class ChatOptions(_EncoderOptions, frozen=True, tag="chat"):
    include_usage: bool


class CompletionOptions(_EncoderOptions, frozen=True, tag="completion"):
    include_usage: bool


class GenerateOptions(_EncoderOptions, frozen=True, tag="generate"):
    as_list: bool  # The request had a list of prompts, so the body is a list even for one.


class ResponsesOptions(_EncoderOptions, frozen=True, tag="responses"):
    echoed_settings: bytes  # The small request fields that a response repeats, as the members of a JSON object.
    reasoning_as_summary: bool
    include_encrypted_reasoning: bool
    is_codex_turn: bool = False  # See `apis/responses/codex_overflow.py`.


class MessagesOptions(_EncoderOptions, frozen=True, tag="messages"):
    # "opaque" puts the reasoning only in the thinking block's signature, and "shown" also in its text.
    thinking: Literal["off", "shown", "opaque"]
    context_length: int | None = None  # The model's. Preprocess sets it.


class EmbeddingOptions(_EncoderOptions, frozen=True, tag="embedding"):
    as_base64: bool


class StepOptions(_EncoderOptions, frozen=True, tag="step"):
    """A model call inside an agent loop. Its output is neutral events, which the loop encodes for the client."""


class TokenizationOptions(_EncoderOptions, frozen=True, tag="tokenization"):
    """Preprocess returns the prompt's token count, token ids or text. No engine is called."""

    output_format: Literal["responses_token_count", "messages_token_count", "tokens", "text"]


class TokenCountOptions(_EncoderOptions, frozen=True, tag="token_count"):
    """An internal request: preprocess returns the prompt's usage and no body. The prompt may exceed the context."""


class ValidationOptions(_EncoderOptions, frozen=True, tag="validation"):
    """An internal request: preprocess runs every check that precedes generation, and returns no body."""


type EncoderOptions = (
    ChatOptions
    | CompletionOptions
    | GenerateOptions
    | ResponsesOptions
    | MessagesOptions
    | EmbeddingOptions
    | StepOptions
    | TokenizationOptions
    | TokenCountOptions
    | ValidationOptions
)
