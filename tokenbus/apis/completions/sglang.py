"""Decodes requests and encodes responses of SGLang's /generate."""

import time

import msgspec
from msgspec.json import encode

from tokenbus.apis.common_fields import (
    ChoiceCount,
    SamplingFields,
    TokenCount,
    TokenId,
    TopLogprobsCount,
    make_inference_call,
)
from tokenbus.apis.completions.prompts import Prompts, parse_prompts
from tokenbus.apis.decoding import (
    BodyDecoder,
    Ignored,
    Unsupported,
    make_unsupported_error,
    reject_unsupported_fields,
    require_field,
)
from tokenbus.apis.encoder import Encoder
from tokenbus.apis.sse import format_event
from tokenbus.schemas.encoder_options import GenerateOptions
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.request import DecodedCall, RequestParams
from tokenbus.schemas.stored.tokens import Logprob, Usage


class SglangSamplingParams(SamplingFields, kw_only=True):
    max_new_tokens: TokenCount | None = None
    min_new_tokens: TokenId | None = None
    sampling_seed: TokenId | None = None
    n: ChoiceCount | None = None

    custom_params: Unsupported = None
    ebnf: Unsupported = None
    json_schema: Unsupported = None
    no_stop_trim: Unsupported = None
    regex: Unsupported = None
    stop_regex: Unsupported = None
    structural_tag: Unsupported = None


class GenerateBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    text: Prompts | None = None
    input_ids: Prompts | None = None
    sampling_params: SglangSamplingParams | None = None
    stream: bool | None = None
    return_logprob: bool | None = None
    top_logprobs_num: TopLogprobsCount | None = None
    logprob_start_len: int | None = None

    audio_data: Unsupported = None
    custom_logit_processor: Unsupported = None
    image_data: Unsupported = None
    input_embeds: Unsupported = None
    lora_path: Unsupported = None
    return_hidden_states: Unsupported = None
    session_params: Unsupported = None
    token_ids_logprob: Unsupported = None
    video_data: Unsupported = None

    return_text_in_logprobs: Ignored = None
    rid: Ignored = None


_body_decoder = BodyDecoder(GenerateBody)


def decode_request(raw_body: bytes, tenant: str) -> DecodedCall:
    body = _body_decoder.decode(raw_body)
    sampling_fields = body.sampling_params or SglangSamplingParams()
    reject_unsupported_fields(sampling_fields, "sampling_params.")
    if body.logprob_start_len not in (None, -1):
        raise make_unsupported_error("logprob_start_len", str(body.logprob_start_len))
    if body.text is not None and body.input_ids is not None:
        raise make_bad_request_error("Give `text` or `input_ids`, not both.", "input_ids")
    prompt_field = require_field(body.input_ids if body.text is None else body.text, "text")
    prompts = parse_prompts(prompt_field, "input_ids" if body.text is None else "text")
    sampling_fields.min_tokens = sampling_fields.min_new_tokens or sampling_fields.min_tokens
    if sampling_fields.sampling_seed is not None:
        sampling_fields.seed = sampling_fields.sampling_seed
    top_logprobs_count = (body.top_logprobs_num or 0) if body.return_logprob else None
    sampling = sampling_fields.make_sampling_params(sampling_fields.max_new_tokens, top_logprobs_count)
    is_prompt_list = prompts[0].prompt is not prompt_field
    params = RequestParams(
        id=generate_id(""),
        tenant=tenant,
        created=time.time(),
        model=body.model or "",
        encoder_options=GenerateOptions(as_list=is_prompt_list),
        sampling=sampling,
        stop=sampling_fields.get_stop_strings(),
        stream=bool(body.stream),
    )
    return make_inference_call(params, prompts, sampling_fields.n or 1)


class GenerateEncoder(Encoder[GenerateOptions]):
    """As in SGLang, each event of a stream holds all the text so far."""

    def start_stream(self, usage: Usage) -> None:
        self._prompt_usage = usage

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        meta_info = {**self._make_meta_info(self._prompt_usage), "finish_reason": None}
        self._write_event(encode({"text": part.text, "index": self.params.choice_index, "meta_info": meta_info}))

    def encode_body(self, result: GenerationResult) -> bytes:
        output_ids = result.sampled_tokens.ids if result.sampled_tokens else []
        meta_info = self._make_meta_info(result.usage) | {"completion_tokens": result.usage.output_tokens}
        if result.finish_reason == "length":
            meta_info["finish_reason"] = {"type": "length", "length": result.usage.output_tokens}
        else:
            meta_info["finish_reason"] = {
                "type": "stop",
                "matched": result.stop_string or next(reversed(output_ids), None),
            }
        if self.params.sampling.logprobs is not None:
            logprobs = result.get_logprobs()
            meta_info["output_token_logprobs"] = [_encode_logprob(logprob) for logprob in logprobs]
            meta_info["output_top_logprobs"] = [
                [_encode_logprob(candidate) for candidate in logprob.top_logprobs] for logprob in logprobs
            ]
        response = {
            "text": result.get_text("text"),
            "output_ids": output_ids,
            "index": self.params.choice_index,
            "meta_info": meta_info,
        }
        # With several child requests, `merge_bodies` builds the list.
        if self.options.as_list and self.params.child_count == 1 and not self.params.stream:
            return encode([response])
        return encode(response)

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        self._write_event(body)
        if self.params.child_count == 1:
            self.end_merged_stream(result.usage)

    def _make_meta_info(self, usage: Usage) -> dict[str, object]:
        return {"id": self.params.id, "prompt_tokens": usage.input_tokens, "cached_tokens": usage.cached_tokens}

    def _write_event(self, data: bytes) -> None:
        self.buffer.append(format_event(data))


def _encode_logprob(logprob: Logprob) -> tuple[float, int, str]:
    return logprob.logprob, logprob.id, logprob.token
