"""Samples a request's tokens from the model's logits, applying the sampling parameters in vLLM's order."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from tokenbus.protos import vllm_pb2 as pb

MIN_SAMPLING_TEMPERATURE = 1e-5  # Below it, decoding is greedy.

type Scores = NDArray[np.float64]


class SampledToken(NamedTuple):
    id: int
    logprobs: dict[int, float] | None = None  # By token id: the sampled token first, then the top tokens.


class Sampler:
    def __init__(
        self, params: pb.SamplingParams, prompt: list[int], *, eos_ids: list[int], matcher: LLMatcher | None = None
    ) -> None:
        self._matcher = matcher
        self._params = params
        self._prompt_ids = np.unique(prompt)
        self._stop_ids = [*eos_ids, *params.stop_token_ids]
        self._output_counts: Counter[int] = Counter()
        self._random = np.random.default_rng(params.seed % 2**32 if params.HasField("seed") else None)

    def sample_token(self, logits: NDArray[np.float32]) -> SampledToken:
        params = self._params
        scores = logits.astype(np.float64)
        scores[list(params.logit_bias)] += list(params.logit_bias.values())
        self._apply_penalties(scores)
        if self._output_counts.total() < params.min_tokens:
            scores[self._stop_ids] = -np.inf
        if self._matcher:
            is_allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
            # If min_tokens or logit_bias excludes every token that the grammar allows, the grammar takes precedence.
            scores = np.where(is_allowed, scores.clip(min=-1e9), -np.inf)
        temperature = params.temperature if params.HasField("temperature") else 1.0
        is_greedy = temperature < MIN_SAMPLING_TEMPERATURE
        token_id = int(scores.argmax()) if is_greedy else self._sample_randomly(scores / temperature)
        self._output_counts[token_id] += 1
        if self._matcher:
            self._matcher.consume_token(token_id)
        logprobs = _compute_logprobs(logits, token_id, params.logprobs) if params.HasField("logprobs") else None
        return SampledToken(token_id, logprobs)

    def _apply_penalties(self, scores: Scores) -> None:
        params = self._params
        output_ids = np.fromiter(self._output_counts, np.int64)
        if penalty := params.repetition_penalty:
            # Unlike the frequency and presence penalties, this one also applies to prompt tokens.
            seen_ids = np.union1d(self._prompt_ids, output_ids)
            scores[seen_ids] *= np.where(scores[seen_ids] > 0, 1 / penalty, penalty)
        counts = np.fromiter(self._output_counts.values(), np.int64)
        scores[output_ids] -= params.frequency_penalty * counts + params.presence_penalty

    def _sample_randomly(self, scores: Scores) -> int:
        params = self._params
        weights = np.exp(scores - scores.max())  # The most probable token has weight 1.
        weights[weights < params.min_p] = 0
        if 0 < params.top_k < len(weights):
            weights[weights < np.partition(weights, -params.top_k)[-params.top_k]] = 0
        if 0 < params.top_p < 1:
            descending = np.sort(weights)[::-1]
            cumulative = descending.cumsum()
            weights[weights < descending[cumulative.searchsorted(params.top_p * cumulative[-1])]] = 0
        return int(self._random.choice(len(weights), p=weights / weights.sum()))


def _compute_logprobs(logits: NDArray[np.float32], token_id: int, top_count: int) -> dict[int, float]:
    """Return the logprobs of `token_id` and the `top_count` most probable tokens, from the unmodified `logits`."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    top_ids = np.argsort(-logprobs)[:top_count]
    return {int(index): float(logprobs[index]) for index in (token_id, *top_ids)}
