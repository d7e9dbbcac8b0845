"""Rejects what an engine cannot take. Past some of these limits, an engine crashes instead of rejecting the request."""

from collections.abc import Collection

from tokenbus.schemas.errors import make_bad_request_error
from tokenbus.schemas.request import SamplingParams

# The sizes of the per-request buffers in vLLM's `v1/worker/gpu/sample/logit_bias.py`.
MAX_LOGIT_BIAS_ENTRIES = 1024
MAX_MIN_TOKENS_STOP_IDS = 128
# vLLM also counts the end tokens of the tokenizer and of `generation_config.json`, and need not report them.
MAX_UNREPORTED_EOS_IDS = 8


def validate_token_ids(token_ids: Collection[int] | None, vocabulary_size: int, param: str) -> None:
    if token_ids and (token_id := max(token_ids)) >= vocabulary_size:
        message = f"`{param}` has the token id {token_id}, which is not in the model's vocabulary of {vocabulary_size}."
        raise make_bad_request_error(message, param, "invalid_value")


def validate_sampling(sampling: SamplingParams, *, vocabulary_size: int, eos_ids: tuple[int, ...]) -> None:
    """Raise a 400 if `sampling`, which includes the stop ids and biases that tokenbus adds, is past a limit."""
    validate_token_ids(sampling.logit_bias, vocabulary_size, "logit_bias")
    validate_token_ids(sampling.stop_token_ids, vocabulary_size, "stop_token_ids")
    if sampling.logit_bias and len(sampling.logit_bias) > MAX_LOGIT_BIAS_ENTRIES:
        message = (
            f"`logit_bias` has {len(sampling.logit_bias)} entries, including any that `tool_choice` adds,"
            f" and the limit is {MAX_LOGIT_BIAS_ENTRIES}."
        )
        raise make_bad_request_error(message, "logit_bias", "invalid_value")
    if sampling.min_tokens and sampling.stop_token_ids:
        stop_id_count = len({*sampling.stop_token_ids, *eos_ids})  # vLLM counts `eos_ids` even with `ignore_eos`.
        max_stop_id_count = MAX_MIN_TOKENS_STOP_IDS - MAX_UNREPORTED_EOS_IDS
        if stop_id_count > max_stop_id_count:
            message = (
                f"`stop_token_ids` and the model's end tokens are {stop_id_count} ids,"
                f" and the limit with `min_tokens` is {max_stop_id_count}."
            )
            raise make_bad_request_error(message, "stop_token_ids", "invalid_value")
