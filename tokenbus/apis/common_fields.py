"""The request fields that all generation APIs share, including vLLM's extensions."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tokenbus.apis.call_size import measure_copies
from tokenbus.apis.decoding import Ignored, Unsupported, UnsupportedUnlessTrue, check_depth
from tokenbus.schemas.encoder_options import EncoderOptions
from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.request import InferenceCall, RequestInput, RequestParams, SamplingParams

MAX_CHILD_REQUESTS = 2048
_MIN_TOKENS_LIMIT = 2**21  # The exclusive upper bound of the `min_tokens` field.
_INT32_MAX = 2**31 - 1

type TokenCount = Annotated[int, Meta(ge=1, le=_INT32_MAX)]
type TokenId = Annotated[int, Meta(ge=0, lt=2**21)]  # A packed id is a 3-byte varint, which holds 21 bits.
type ChoiceCount = Annotated[int, Meta(ge=1, le=128)]
type TopLogprobsCount = Annotated[int, Meta(ge=0, le=20)]
type LogitBias = Annotated[dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=4096)]
type Fraction = Annotated[float, Meta(ge=0, le=1)]
type Penalty = Annotated[float, Meta(ge=-2, le=2)]
type StopString = Annotated[str, Meta(max_length=1000)]
type StopStrings = Annotated[list[StopString], Meta(max_length=64)]


class SamplingFields(msgspec.Struct, kw_only=True):
    stop: StopString | StopStrings | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1, le=_INT32_MAX)] | None = None
    min_p: Fraction | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=10)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, lt=_MIN_TOKENS_LIMIT)] | None = None
    stop_token_ids: Annotated[tuple[TokenId, ...], Meta(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    logit_bias: LogitBias | None = None

    # Rejected rather than ignored: other servers implement these, so a client that sends one depends on it.
    bad_words: Unsupported = None
    echo: Unsupported = None
    guided_choice: Unsupported = None
    guided_grammar: Unsupported = None
    guided_json: Unsupported = None
    guided_regex: Unsupported = None
    include_stop_str_in_output: Unsupported = None
    prompt_logprobs: Unsupported = None
    skip_special_tokens: UnsupportedUnlessTrue = None
    structured_outputs: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    use_beam_search: Unsupported = None

    def make_sampling_params(self, max_tokens: int | None, logprobs: int | None = None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            min_p=self.min_p,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            repetition_penalty=self.repetition_penalty,
            seed=self.seed,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            logit_bias=self.logit_bias,
            logprobs=logprobs,
        )

    def get_stop_strings(self) -> list[str]:
        stop_strings = [self.stop] if isinstance(self.stop, str) else self.stop or ()
        return [stop_string for stop_string in stop_strings if stop_string]


class GenerationBody(SamplingFields, kw_only=True):
    model: str
    stream: bool | None = None

    def make_request_params(
        self, request_id: str, tenant: str, *, sampling: SamplingParams, encoder_options: EncoderOptions
    ) -> RequestParams:
        return RequestParams(
            id=request_id,
            tenant=tenant,
            created=time.time(),
            model=self.model,
            encoder_options=encoder_options,
            sampling=sampling,
            stop=self.get_stop_strings(),
            stream=bool(self.stream),
        )


class ChatInputBody(GenerationBody, kw_only=True):
    chat_template_kwargs: dict[str, Any] | None = None

    add_generation_prompt: UnsupportedUnlessTrue = None
    chat_template: Unsupported = None
    continue_final_message: Unsupported = None

    def encode_template_options(self) -> bytes:
        if self.chat_template_kwargs:
            check_depth(self.chat_template_kwargs, "chat_template_kwargs")
        return msgspec.json.encode(self.chat_template_kwargs or {})


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: Ignored = None
    include_obfuscation: Ignored = None


def make_non_generation_params(
    id_prefix: str, tenant: str, model: str | None, encoder_options: EncoderOptions
) -> RequestParams:
    """Build the parameters of a request that samples no tokens. If `model` is None, the only served model is used."""
    return RequestParams(
        id=generate_id(id_prefix),
        tenant=tenant,
        created=time.time(),
        model=model or "",
        encoder_options=encoder_options,
    )


def make_inference_call(params: RequestParams, inputs: Sequence[RequestInput], choice_count: int = 1) -> InferenceCall:
    """Build a call with `choice_count` requests for each of `inputs`. Reject too many or too large copies."""
    request_count = len(inputs) * choice_count
    if request_count > MAX_CHILD_REQUESTS:
        raise make_bad_request_error(
            f"Prompts times `n` make {request_count} requests, and the limit is {MAX_CHILD_REQUESTS}."
        )
    call = InferenceCall(params, list(inputs), choice_count)
    measure_copies(call)
    return call
