"""The embedded engine's token sampler."""

import numpy as np
import pytest

from tokenbus.engine.sampler import Sampler
from tokenbus.protos import vllm_pb2 as pb

PROBABILITIES = [0.5, 0.3, 0.15, 0.05]
SAMPLE_COUNT = 2000


def sample_tokens(count, logits=None, **params):
    """Sample `count` tokens from the same `logits`. Token 0 is both the prompt and the EOS token."""
    sampler = Sampler(pb.SamplingParams(**{"seed": 1} | params), prompt=[0], eos_ids=[0])
    logits = np.array(logits or np.log(PROBABILITIES), np.float32)
    return [sampler.sample_token(logits).id for _ in range(count)]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, PROBABILITIES),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, np.square(PROBABILITIES)),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_k": 1000}, PROBABILITIES),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
        ({"min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
        ({"logit_bias": {0: -100, 3: np.log(4)}}, [0, 0.3, 0.15, 0.2]),
    ],
)
def test_sampler_follows_distribution_defined_by_sampling_params(params, weights):
    frequencies = np.bincount(sample_tokens(SAMPLE_COUNT, **params), minlength=4) / SAMPLE_COUNT
    assert frequencies == pytest.approx(np.divide(weights, sum(weights)), abs=0.04)
    assert list(frequencies > 0) == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    ("logits", "params", "expected"),
    [
        ([3, 2.5, 0], {"presence_penalty": 1}, [0, 1, 0, 0]),
        ([3, 2.5, 0], {"frequency_penalty": 1}, [0, 1, 0, 1]),
        ([3, 2.5, 2], {"repetition_penalty": 2}, [1, 2, 0, 0]),
        ([-2, -2.5, -3], {"repetition_penalty": 2}, [1, 2, 0, 0]),
        ([3, 2.5, 2], {"min_tokens": 2, "stop_token_ids": [1]}, [2, 2, 0, 0]),
    ],
)
def test_greedy_sampling_applies_penalties_and_min_tokens(logits, params, expected):
    assert sample_tokens(4, logits, temperature=0, **params) == expected


def test_sampler_is_deterministic_only_when_seed_is_set():
    assert sample_tokens(50, seed=-5) == sample_tokens(50, seed=-5) != sample_tokens(50, seed=5)
    assert sample_tokens(50, seed=None) != sample_tokens(50, seed=None)
