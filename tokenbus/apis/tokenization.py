"""The routes that only tokenize or detokenize a prompt: token counts, /tokenize and /detokenize."""

from typing import Annotated

import msgspec

from tokenbus.apis.anthropic import decoder as anthropic_decoder
from tokenbus.apis.chat import decoder as chat_decoder
from tokenbus.apis.common_fields import TokenId, make_inference_call, make_non_generation_params
from tokenbus.apis.decoding import MAX_LIST_LENGTH, BodyDecoder, Unsupported, make_unsupported_error, require_field
from tokenbus.apis.responses import decoder as responses_decoder
from tokenbus.apis.responses.body import ResponsesBody
from tokenbus.apis.responses.mcp_servers import parse_mcp_servers
from tokenbus.schemas.encoder_options import TokenizationOptions
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.request import ChatInput, DecodedCall, RawPrompt


class TokenizeBody(chat_decoder.ChatBody, kw_only=True):
    """Either `prompt`, or `messages` with any other field of Chat Completions."""

    model: str = ""
    messages: Annotated[list[chat_decoder.ChatMessage], MAX_LIST_LENGTH] = []
    prompt: str | None = None
    add_special_tokens: bool | None = None

    return_token_strs: Unsupported = None


class DetokenizeBody(msgspec.Struct):
    tokens: list[TokenId]
    model: str | None = None


class InputTokensBody(ResponsesBody, kw_only=True):
    model: str = ""

    personality: Unsupported = None


_tokenize_decoder = BodyDecoder(TokenizeBody)
_detokenize_decoder = BodyDecoder(DetokenizeBody)
_input_tokens_decoder = BodyDecoder(InputTokensBody)


def decode_tokenize(raw_body: bytes, tenant: str) -> DecodedCall:
    body = _tokenize_decoder.decode(raw_body)
    if body.messages and body.prompt is not None:
        raise make_bad_request_error("Give `prompt` or `messages`, not both.", "prompt")
    prompt: ChatInput | RawPrompt
    if body.messages:
        prompt = chat_decoder.parse_chat_input(body)
    else:
        prompt = RawPrompt(require_field(body.prompt, "prompt"), body.add_special_tokens is not False)
    return _make_tokenization_call(prompt, TokenizationOptions("tokens"), tenant=tenant, model=body.model)


def decode_detokenize(raw_body: bytes, tenant: str) -> DecodedCall:
    body = _detokenize_decoder.decode(raw_body)
    return _make_tokenization_call(
        RawPrompt(body.tokens, param="tokens"), TokenizationOptions("text"), tenant=tenant, model=body.model
    )


def decode_input_tokens(raw_body: bytes, tenant: str) -> DecodedCall:
    """Decode a request to OpenAI's /v1/responses/input_tokens."""
    body = _input_tokens_decoder.decode(raw_body)
    if parse_mcp_servers(body.tools):
        raise make_unsupported_error("tools", "mcp")
    chat_input = responses_decoder.parse_chat_input(body)
    return _make_tokenization_call(
        chat_input, TokenizationOptions("responses_token_count"), tenant=tenant, model=body.model
    )


def decode_count_tokens(raw_body: bytes, tenant: str) -> DecodedCall:
    """Decode a request to Anthropic's /v1/messages/count_tokens."""
    body = anthropic_decoder.body_decoder.decode(raw_body)
    chat_input = anthropic_decoder.parse_chat_input(body)
    return _make_tokenization_call(
        chat_input, TokenizationOptions("messages_token_count"), tenant=tenant, model=body.model
    )


def _make_tokenization_call(
    prompt: ChatInput | RawPrompt, options: TokenizationOptions, *, tenant: str, model: str | None
) -> DecodedCall:
    params = make_non_generation_params(id_prefix="req_", tenant=tenant, model=model, encoder_options=options)
    return make_inference_call(params, [prompt])


def encode_count(options: TokenizationOptions, token_count: int) -> bytes:
    header = {"object": "response.input_tokens"} if options.output_format == "responses_token_count" else {}
    return msgspec.json.encode({**header, "input_tokens": token_count})


def encode_tokens(token_ids: list[int], context_length: int) -> bytes:
    return msgspec.json.encode({"count": len(token_ids), "max_model_len": context_length, "tokens": token_ids})


def encode_text(text: str) -> bytes:
    return msgspec.json.encode({"prompt": text})
