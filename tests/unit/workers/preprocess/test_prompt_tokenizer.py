"""Tokenization of long prompts, which are split at turn boundaries and cached."""

import random
import re

import pytest

from tests.support.pipeline import load_template_pipeline
from tokenbus.workers.preprocess import prompt_tokenizer
from tokenbus.workers.preprocess.packing import unpack_ids


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_1", "gemma4", "deepseekv3_v5", "mistral_nemo", "gptoss"])
def test_tokenizer_returns_same_ids_when_long_prompt_is_encoded_turn_by_turn(template_name, monkeypatch):
    pipeline = load_template_pipeline(template_name)
    rng = random.Random(template_name)
    words = ["oak", " ", "\n", "é", "<|im_end|>", "<", "[INST]", "<|start|>", "  ", "12"]
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": "".join(rng.choices(words, k=900))} for index in range(15)
    ]
    incremental_ids = [pipeline.encode_prompt(messages[:message_count]) for message_count in (9, 15, 15)]
    monkeypatch.setattr(prompt_tokenizer, "_MAX_UNSPLIT_CHARACTERS", 10**9)
    assert incremental_ids == [pipeline.encode_prompt(messages[:message_count]) for message_count in (9, 15, 15)]


@pytest.mark.parametrize("template_name", ["qwen3", "llama3_1", "gemma4", "mistral_nemo"])
def test_tokenizer_reuses_sampled_ids_when_prompt_is_long(template_name):
    pipeline = load_template_pipeline(template_name)
    model = pipeline.model
    tokenizer = pipeline.prompt_builder.prompt_tokenizer
    answer = "Open the window."
    turn = [{"role": "user", "content": "An oak. " * 500}, {"role": "assistant", "content": answer}]
    prompt = pipeline.render_prompt(turn * 6 + turn[:1])
    sampled_ids = model.encode_bytes(answer.encode())  # One id per byte, unlike the tokenizer's own encoding.
    cached_turns = [
        (match.start(), tokenizer.get_cached_turn("tenant", tuple(sampled_ids)))
        for match in re.finditer(answer, prompt)
    ]
    first_segment, *later_segments = map(model.encode, prompt.split(answer))
    expected = first_segment + [token_id for segment in later_segments for token_id in sampled_ids + segment]
    assert len(prompt) > prompt_tokenizer._MAX_UNSPLIT_CHARACTERS
    assert len(cached_turns) == 6
    assert sampled_ids != model.encode(answer)
    for _ in ("cold", "cached"):  # The second iteration reads the tokenizer's cache.
        assert unpack_ids(tokenizer.encode_prompt(prompt, "tenant", cached_turns)) == expected
