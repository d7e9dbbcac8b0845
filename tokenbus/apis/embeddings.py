"""Decodes requests and encodes responses of OpenAI's Embeddings API."""

import struct
from typing import Literal

import msgspec

from tokenbus.apis.common_fields import make_inference_call, make_non_generation_params
from tokenbus.apis.completions.prompts import Prompts, parse_prompts
from tokenbus.apis.decoding import BodyDecoder, Ignored, Unsupported
from tokenbus.schemas.encoder_options import EmbeddingOptions
from tokenbus.schemas.request import DecodedCall, RequestParams
from tokenbus.schemas.stored.tokens import Usage


class EmbeddingBody(msgspec.Struct, kw_only=True):
    model: str
    input: Prompts
    encoding_format: Literal["float", "base64"] | None = None
    add_special_tokens: bool | None = None

    dimensions: Unsupported = None
    truncate_prompt_tokens: Unsupported = None

    user: Ignored = None


class _EmbeddingList(msgspec.Struct):
    data: list[msgspec.Raw]


_body_decoder = BodyDecoder(EmbeddingBody)


def decode_request(raw_body: bytes, tenant: str) -> DecodedCall:
    body = _body_decoder.decode(raw_body)
    options = EmbeddingOptions(as_base64=body.encoding_format == "base64")
    params = make_non_generation_params(id_prefix="embd-", tenant=tenant, model=body.model, encoder_options=options)
    return make_inference_call(params, parse_prompts(body.input, "input", body.add_special_tokens))


def encode_body(params: RequestParams, vector: list[float], usage: Usage) -> bytes:
    as_base64 = isinstance(params.encoder_options, EmbeddingOptions) and params.encoder_options.as_base64
    embedding = struct.pack(f"<{len(vector)}f", *vector) if as_base64 else vector  # msgspec encodes bytes as base64.
    entry = {"object": "embedding", "index": params.choice_index, "embedding": embedding}
    return _encode_embedding_list(params, [entry], usage)


def merge_bodies(params: RequestParams, bodies: list[bytes], usage: Usage) -> bytes:
    entries: list[object] = [msgspec.json.decode(body, type=_EmbeddingList).data[0] for body in bodies]
    return _encode_embedding_list(params, entries, usage)


def _encode_embedding_list(params: RequestParams, data: list[object], usage: Usage) -> bytes:
    token_counts = {"prompt_tokens": usage.input_tokens, "total_tokens": usage.input_tokens}
    return msgspec.json.encode({"object": "list", "model": params.model, "data": data, "usage": token_counts})
