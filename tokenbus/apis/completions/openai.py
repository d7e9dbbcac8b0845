"""Decodes requests and encodes responses of OpenAI's Completions API, which applies no chat template."""

from itertools import accumulate

from tokenbus.apis.choices_encoder import ChoicesEncoder
from tokenbus.apis.common_fields import (
    ChoiceCount,
    GenerationBody,
    StreamOptions,
    TokenCount,
    TopLogprobsCount,
    make_inference_call,
)
from tokenbus.apis.completions.prompts import Prompts, parse_prompts
from tokenbus.apis.decoding import BodyDecoder, Ignored, Unsupported, make_unsupported_error
from tokenbus.schemas.encoder_options import CompletionOptions
from tokenbus.schemas.events import GenerationResult, OutputPart
from tokenbus.schemas.ids import generate_id
from tokenbus.schemas.json_types import JsonObject
from tokenbus.schemas.request import DecodedCall
from tokenbus.schemas.stored.tokens import Logprob, Usage


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Prompts
    max_tokens: TokenCount | None = None
    n: ChoiceCount | None = None
    best_of: ChoiceCount | None = None
    logprobs: TopLogprobsCount | None = None
    stream_options: StreamOptions | None = None
    add_special_tokens: bool | None = None

    response_format: Unsupported = None
    suffix: Unsupported = None

    user: Ignored = None


_body_decoder = BodyDecoder(CompletionBody)


def decode_request(raw_body: bytes, tenant: str) -> DecodedCall:
    body = _body_decoder.decode(raw_body)
    if body.best_of not in (None, 1, body.n):
        raise make_unsupported_error("best_of", str(body.best_of))
    options = CompletionOptions(bool(body.stream_options and body.stream_options.include_usage))
    params = body.make_request_params(
        generate_id("cmpl-"),
        tenant,
        sampling=body.make_sampling_params(body.max_tokens, body.logprobs),
        encoder_options=options,
    )
    return make_inference_call(params, parse_prompts(body.prompt, "prompt", body.add_special_tokens), body.n or 1)


class CompletionEncoder(ChoicesEncoder[CompletionOptions]):
    body_object_type = "text_completion"
    chunk_object_type = "text_completion"

    def start_stream(self, usage: Usage) -> None:
        super().start_stream(usage)
        self._text_offset = 0

    def write_delta(self, part: OutputPart, text: str, logprobs: list[Logprob]) -> None:
        self._write_chunk(text=text, logprobs=self._encode_logprobs(logprobs, self._text_offset))
        self._text_offset += sum(len(logprob.token) for logprob in logprobs)

    def encode_body(self, result: GenerationResult) -> bytes:
        logprobs = self._encode_logprobs(result.get_logprobs(), text_offset=0)
        return self._encode_single_choice(result, text=result.get_text("text"), logprobs=logprobs)

    def end_stream(self, result: GenerationResult, body: bytes) -> None:
        self._write_final_chunk(result, text="", logprobs=None)

    def _encode_logprobs(self, logprobs: list[Logprob], text_offset: int) -> JsonObject | None:
        if self.params.sampling.logprobs is None:
            return None
        tokens = [logprob.token for logprob in logprobs]
        return {
            "tokens": tokens,
            "token_logprobs": [logprob.logprob for logprob in logprobs],
            "top_logprobs": [
                {candidate.token: candidate.logprob for candidate in (*logprob.top_logprobs, logprob)}
                for logprob in logprobs
            ],
            "text_offset": list(accumulate(map(len, tokens), initial=text_offset))[:-1],
        }
