"""Builds preprocess's outgoing message: a request for dispatch, or the response to a call that needs no engine."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from tokenbus.apis import tokenization
from tokenbus.schemas.bus_messages import (
    EmbedRequest,
    GenerateRequest,
    OutputChunk,
    PostprocessParams,
    PreprocessRequest,
)
from tokenbus.schemas.encoder_options import (
    EmbeddingOptions,
    MessagesOptions,
    TokenCountOptions,
    TokenizationOptions,
    ValidationOptions,
)
from tokenbus.schemas.errors import ApiError, make_bad_request_error, make_context_length_error
from tokenbus.schemas.events import EngineFinishReason
from tokenbus.schemas.membership import ModelInfo
from tokenbus.schemas.request import RawPrompt, RequestParams, SamplingParams
from tokenbus.schemas.stored.items import PromptItem
from tokenbus.schemas.stored.tokens import TokenizedText, Usage
from tokenbus.workers.preprocess.attachments import IMAGE_MARKER_PATTERN
from tokenbus.workers.preprocess.cost import estimate_size
from tokenbus.workers.preprocess.engine_limits import validate_sampling, validate_token_ids
from tokenbus.workers.preprocess.image_tokens import correct_estimate
from tokenbus.workers.preprocess.packing import pack_ids, unpack_ids
from tokenbus.workers.preprocess.prompt_builder import Prompt, PromptBuilder, ResolvedInput
from tokenbus.workers.preprocess.truncation import truncate_items

# The largest fraction of the context that truncation reserves for output.
_MAX_OUTPUT_FRACTION = 0.25
_MEBIBYTE = 2**20
MAX_COPIED_BYTES = 64 * _MEBIBYTE  # For all choices of a call, each of which sends its own copy to dispatch.
MAX_OVERSIZED_CHARACTERS = 2**25  # Up to this size, a prompt that exceeds the context is still counted or tokenized.

type NextMessage = GenerateRequest | EmbedRequest | OutputChunk


class PreparedPrompt(NamedTuple):
    """What all choices of one input share."""

    prompt: Prompt
    estimated_token_count: int  # With an estimate, instead of the placeholder, for each image.
    param: str | None = None  # The request field that an error about the prompt's length names.


def prepare_prompt(
    builder: PromptBuilder,
    params: RequestParams,
    prompt_input: ResolvedInput | RawPrompt,
    image_token_estimates: Sequence[int] = (),
) -> PreparedPrompt:
    options = params.encoder_options
    is_tokenize_only = isinstance(options, TokenizationOptions | TokenCountOptions)
    if builder.model.is_embedding and not (is_tokenize_only or isinstance(options, EmbeddingOptions)):
        raise make_bad_request_error(
            f"{builder.model.name!r} is an embedding model. Use /v1/embeddings.", "model", "engine_refused"
        )
    may_exceed_context = is_tokenize_only and estimate_size(prompt_input) <= MAX_OVERSIZED_CHARACTERS
    if isinstance(prompt_input, RawPrompt):
        prepared = _prepare_raw_prompt(
            builder, prompt_input, tenant=params.tenant, may_exceed_context=may_exceed_context
        )
        if not (prepared.prompt.token_count or is_tokenize_only):
            raise make_bad_request_error(f"`{prepared.param}` has no tokens.", prepared.param, "invalid_value")
        return prepared
    chat_input = prompt_input.chat_input
    estimates = [correct_estimate(estimate, chat_input.overflow_count) for estimate in image_token_estimates]
    # The coordinator retries an overflow only if it names no field, which is the case for the engine's.
    param = "input" if chat_input.truncation else None

    def build_prompt(items: list[PromptItem], reject_oversized: bool) -> PreparedPrompt:
        resolved_input = prompt_input if items is prompt_input.items else prompt_input._replace(items=items)
        try:
            prompt = builder.build_chat_prompt(resolved_input, reject_oversized=reject_oversized)
        except ApiError as error:
            raise _set_overflow_param(error, param) from None
        token_count = prompt.token_count + _count_image_tokens(items, estimates) if estimates else prompt.token_count
        return PreparedPrompt(prompt, token_count, param)

    def build_within_limit(items: list[PromptItem], max_token_count: int) -> PreparedPrompt | None:
        try:
            prepared = build_prompt(items, reject_oversized=True)
        except ApiError as error:
            if error.info.code == "context_length_exceeded":
                return None
            raise
        return prepared if prepared.estimated_token_count <= max_token_count else None

    items = prompt_input.items
    if chat_input.truncation:
        context_length = builder.model.context_length
        max_tokens = params.sampling.max_tokens or context_length
        max_prompt_tokens = context_length - max(1, min(max_tokens, int(context_length * _MAX_OUTPUT_FRACTION)))
        threshold = context_length if chat_input.truncation == "on_overflow" else max_prompt_tokens
        if untruncated_prompt := build_within_limit(items, threshold - 1):
            return untruncated_prompt
        items = truncate_items(items, lambda items: build_within_limit(items, max_prompt_tokens) is not None)
    prepared = build_prompt(items, reject_oversized=not may_exceed_context)
    if params.child_count > 1:
        _validate_copied_bytes(prepared.prompt, params.child_count)
    return prepared


def build_next_message(builder: PromptBuilder, message: PreprocessRequest, prepared: PreparedPrompt) -> NextMessage:
    """Return the request for dispatch, or an OutputChunk for tokenization, token counting and validation."""
    params = message.request.params
    options = params.encoder_options
    context_length = builder.model.context_length
    prompt = prepared.prompt
    if isinstance(options, TokenCountOptions):
        return OutputChunk(message.key, prompt_usage=Usage(input_tokens=prepared.estimated_token_count), usage=Usage())
    if isinstance(options, TokenizationOptions):
        return OutputChunk(message.key, data=_encode_tokenization(builder, options, prepared), usage=Usage())
    is_embedding = isinstance(options, EmbeddingOptions)
    if prompt.token_count > (context_length if is_embedding else context_length - 1):
        error = make_context_length_error(prompt.token_count, context_length, has_output=not is_embedding)
        raise _set_overflow_param(error, prepared.param)
    if is_embedding:
        return EmbedRequest(
            message.key,
            attempt=message.attempt,
            prompt=prompt.packed_ids,
            postprocess_params=msgspec.msgpack.encode(params),
        )
    generate_request = _build_generate_request(builder, message, prompt)  # Also validates the engine's limits.
    return OutputChunk(message.key, usage=Usage()) if isinstance(options, ValidationOptions) else generate_request


def _prepare_raw_prompt(
    builder: PromptBuilder, raw_prompt: RawPrompt, *, tenant: str, may_exceed_context: bool
) -> PreparedPrompt:
    param = raw_prompt.param
    if isinstance(raw_prompt.prompt, list):
        validate_token_ids(raw_prompt.prompt, builder.prompt_tokenizer.vocabulary_size, param)
    elif not may_exceed_context:
        try:
            builder.reject_oversized_prompt(raw_prompt.prompt, tenant)
        except ApiError as error:
            raise _set_overflow_param(error, param) from None
    prompt = builder.build_raw_prompt(raw_prompt)
    return PreparedPrompt(prompt, prompt.token_count, param)


def _set_overflow_param(error: ApiError, param: str | None) -> ApiError:
    is_overflow = error.info.code == "context_length_exceeded"
    return ApiError.from_info(replace(error.info, param=param)) if is_overflow else error


def _count_image_tokens(items: list[PromptItem], estimates: list[int]) -> int:
    """Return the tokens that the images in `items` take in addition to their placeholders."""
    contents = (getattr(item, "content", "") for item in items)
    return sum(estimates[int(index)] - 1 for content in contents for index in IMAGE_MARKER_PATTERN.findall(content))


def _validate_copied_bytes(prompt: Prompt, choice_count: int) -> None:
    size = len(prompt.packed_ids) + sum(map(len, prompt.images)) + len(msgspec.msgpack.encode(prompt.parser_config))
    if prompt.structured_output:
        size += len(prompt.structured_output.source)
    if size * choice_count > MAX_COPIED_BYTES:
        message = (
            f"The prompt, with its images and grammar, takes {size / _MEBIBYTE:.1f} MiB for each of {choice_count}"
            f" choices, and the limit for all is {MAX_COPIED_BYTES // _MEBIBYTE} MiB. Lower `n`."
        )
        raise ApiError(413, "request_too_large", message, param="n")


def _encode_tokenization(builder: PromptBuilder, options: TokenizationOptions, prepared: PreparedPrompt) -> bytes:
    if options.output_format in ("responses_token_count", "messages_token_count"):
        return tokenization.encode_count(options, prepared.estimated_token_count)
    token_ids = unpack_ids(prepared.prompt.packed_ids)
    if options.output_format == "text":
        return tokenization.encode_text(builder.prompt_tokenizer.decode_ids(token_ids))
    return tokenization.encode_tokens(token_ids, builder.model.context_length)


def _build_generate_request(builder: PromptBuilder, message: PreprocessRequest, prompt: Prompt) -> GenerateRequest:
    params = message.request.params
    resumed_ids = message.resume_state.token_ids  # The output of earlier attempts.
    if prompt.stop_ids or prompt.logit_bias:
        sampling = replace(
            params.sampling,
            stop_token_ids=(params.sampling.stop_token_ids or ()) + prompt.stop_ids,
            logit_bias=(params.sampling.logit_bias or {}) | prompt.logit_bias,
        )
        params = replace(params, sampling=sampling)
    if isinstance(params.encoder_options, MessagesOptions):
        options = replace(params.encoder_options, context_length=builder.model.context_length)
        params = replace(params, encoder_options=options)
    validate_sampling(
        params.sampling, vocabulary_size=builder.prompt_tokenizer.vocabulary_size, eos_ids=builder.model.eos_ids
    )
    sampling = _apply_token_limits(
        params.sampling,
        context_length=builder.model.context_length,
        prompt_tokens=prompt.token_count,
        resumed_tokens=len(resumed_ids),
    )
    tokenized_prompt = None
    if params.return_token_ids:
        token_ids = unpack_ids(prompt.packed_ids)
        tokenized_prompt = TokenizedText(builder.prompt_tokenizer.decode_ids(token_ids), token_ids)
    postprocess_params = PostprocessParams(
        params=params,
        resume_state=message.resume_state,
        parser_config=prompt.parser_config,
        prompt_characters=prompt.character_count,
        prompt=tokenized_prompt,
    )
    return GenerateRequest(
        message.key,
        attempt=message.attempt,
        prompt=prompt.packed_ids + pack_ids(resumed_ids) if resumed_ids else prompt.packed_ids,
        sampling=sampling,
        structured_output=prompt.structured_output,
        is_logit_bias_optional=bool(prompt.logit_bias) and not message.request.params.sampling.logit_bias,
        images=prompt.images,
        stream=params.stream or bool(params.stop),
        finish_reason=_get_resumed_finish_reason(resumed_ids, sampling, builder.model),
        postprocess_params=msgspec.msgpack.encode(postprocess_params),
    )


def _apply_token_limits(
    sampling: SamplingParams, *, context_length: int, prompt_tokens: int, resumed_tokens: int
) -> SamplingParams:
    """Cap `max_tokens` at the remaining context, and subtract `resumed_tokens` from it and from `min_tokens`."""
    remaining_tokens = context_length - prompt_tokens
    max_tokens = min(sampling.max_tokens or remaining_tokens, remaining_tokens)
    min_tokens = sampling.min_tokens or 0
    if min_tokens > max_tokens:
        raise make_bad_request_error(f"`min_tokens` is above the output limit of {max_tokens} tokens.", "min_tokens")
    return replace(
        sampling, max_tokens=max_tokens - resumed_tokens, min_tokens=max(0, min_tokens - resumed_tokens) or None
    )


def _get_resumed_finish_reason(
    resumed_ids: list[int], sampling: SamplingParams, model: ModelInfo
) -> EngineFinishReason | None:
    """Return the finish reason if `resumed_ids` is already the complete output.

    An attempt can fail after the engine's last token but before its finish reason.
    """
    if resumed_ids and resumed_ids[-1] in sampling.get_stop_ids(model.eos_ids):
        return "stop"
    return None if sampling.max_tokens else "length"
