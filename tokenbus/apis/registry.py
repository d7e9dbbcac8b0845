"""Maps each inference route to its request decoder, and each type of encoder options to its encoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from tokenbus.apis import embeddings, tokenization
from tokenbus.apis.anthropic import decoder as anthropic_decoder
from tokenbus.apis.anthropic.encoder import MessagesEncoder
from tokenbus.apis.chat import decoder as chat_decoder
from tokenbus.apis.chat.encoder import ChatEncoder
from tokenbus.apis.completions import openai as openai_completions
from tokenbus.apis.completions import sglang
from tokenbus.apis.encoder import Encoder
from tokenbus.apis.responses import decoder as responses_decoder
from tokenbus.apis.responses.body import ResponsesBody
from tokenbus.apis.responses.encoder import ResponsesEncoder
from tokenbus.apis.step_events import StepEncoder
from tokenbus.schemas import encoder_options
from tokenbus.schemas.errors import ErrorInfo
from tokenbus.schemas.request import DecodedCall, RequestParams
from tokenbus.schemas.stored.tokens import Usage


class ApiRoute(NamedTuple):
    summary: str
    body_type: type[msgspec.Struct]
    decode: Callable[[bytes, str], DecodedCall]  # Takes the request body and the tenant.


API_ROUTES = {
    "/v1/responses": ApiRoute("Create a response", ResponsesBody, responses_decoder.decode_request),
    "/v1/responses/input_tokens": ApiRoute(
        "Count input tokens", tokenization.InputTokensBody, tokenization.decode_input_tokens
    ),
    "/v1/responses/compact": ApiRoute(
        "Compact a conversation", ResponsesBody, responses_decoder.decode_compact_request
    ),
    "/v1/chat/completions": ApiRoute("Create a chat completion", chat_decoder.ChatBody, chat_decoder.decode_request),
    "/v1/messages": ApiRoute("Create a message", anthropic_decoder.MessagesBody, anthropic_decoder.decode_request),
    "/v1/messages/count_tokens": ApiRoute(
        "Count tokens", anthropic_decoder.MessagesBody, tokenization.decode_count_tokens
    ),
    "/v1/completions": ApiRoute(
        "Complete a raw prompt", openai_completions.CompletionBody, openai_completions.decode_request
    ),
    "/v1/embeddings": ApiRoute("Create embeddings", embeddings.EmbeddingBody, embeddings.decode_request),
    "/generate": ApiRoute("Complete a raw prompt, as SGLang does", sglang.GenerateBody, sglang.decode_request),
    "/tokenize": ApiRoute("Tokenize a prompt or a chat", tokenization.TokenizeBody, tokenization.decode_tokenize),
    "/detokenize": ApiRoute("Turn token ids into text", tokenization.DetokenizeBody, tokenization.decode_detokenize),
}

_ENCODERS: dict[type[encoder_options.EncoderOptions], type[Encoder[Any]]] = {
    encoder_options.ResponsesOptions: ResponsesEncoder,
    encoder_options.StepOptions: StepEncoder,
    encoder_options.ChatOptions: ChatEncoder,
    encoder_options.MessagesOptions: MessagesEncoder,
    encoder_options.CompletionOptions: openai_completions.CompletionEncoder,
    encoder_options.GenerateOptions: sglang.GenerateEncoder,
}


def create_encoder(params: RequestParams) -> Encoder[Any]:
    return _ENCODERS[type(params.encoder_options)](params, params.encoder_options)


def merge_bodies(params: RequestParams, bodies: list[bytes], usage: Usage) -> bytes:
    """Combine the response `bodies` of an API call's child requests into one, with the total `usage`."""
    if isinstance(params.encoder_options, encoder_options.EmbeddingOptions):
        return embeddings.merge_bodies(params, bodies, usage)
    return create_encoder(params).merge_bodies(bodies, usage)


class EncodedError(NamedTuple):
    events: bytes  # For a streaming response.
    sequence_number: int  # Of the next event after `events`.
    body: bytes  # The failed response's body.


def encode_error(params: RequestParams, error_info: ErrorInfo, sequence_number: int) -> EncodedError:
    """Encode `error_info` in the API format of `params`, numbering the events from `sequence_number`."""
    encoder = create_encoder(params)
    encoder.sequence_number = sequence_number
    body = encoder.write_error(error_info)
    return EncodedError(encoder.drain_buffer(), encoder.sequence_number, body)
