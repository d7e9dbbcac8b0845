"""Checks a request against the limits that vLLM applies."""

import math

from tokenbus.protos import vllm_pb2 as pb

MAX_LOGPROBS = 20


class InvalidRequestError(Exception):
    """The request is answered with INVALID_ARGUMENT and this message."""


def validate_prompt(prompt: list[int], *, max_length: int, vocab_size: int) -> None:
    """Raise InvalidRequestError unless `prompt` has 1 to `max_length` ids, all below `vocab_size`."""
    if not prompt:
        raise InvalidRequestError("The prompt is empty.")
    if len(prompt) > max_length:
        raise InvalidRequestError(
            f"The prompt has {len(prompt)} tokens, and the maximum model length allows at most {max_length}."
        )
    _validate_token_ids(prompt, vocab_size)


def validate_sampling_params(params: pb.SamplingParams, vocab_size: int) -> None:
    _validate_token_ids([*params.stop_token_ids, *params.logit_bias], vocab_size)
    max_tokens = params.max_tokens if params.HasField("max_tokens") else math.inf
    # top_p and repetition_penalty may be 0, which is the protobuf default for a field that is not set.
    conditions = {
        "max_tokens must be at least 1.": max_tokens >= 1,
        "min_tokens must not exceed max_tokens.": params.min_tokens <= max_tokens,
        "temperature must be in [0, 2].": 0 <= params.temperature <= 2,
        "top_p must be in (0, 1].": 0 <= params.top_p <= 1,
        "min_p must be in [0, 1].": 0 <= params.min_p <= 1,
        "frequency_penalty must be in [-2, 2].": -2 <= params.frequency_penalty <= 2,
        "presence_penalty must be in [-2, 2].": -2 <= params.presence_penalty <= 2,
        "repetition_penalty must be positive and finite.": 0 <= params.repetition_penalty < math.inf,
        "logit_bias must be finite.": all(map(math.isfinite, params.logit_bias.values())),
        f"logprobs must be in [0, {MAX_LOGPROBS}].": 0 <= params.logprobs <= MAX_LOGPROBS,
        "The embedded engine does not support n > 1.": params.n <= 1,
    }
    for message, is_satisfied in conditions.items():
        if not is_satisfied:
            raise InvalidRequestError(message)


def _validate_token_ids(token_ids: list[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequestError(f"Token id {token_id} is out of vocabulary, whose size is {vocab_size}.")
