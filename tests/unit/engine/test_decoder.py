"""The decoder's forward pass and prefix cache. Expected values are those of transformers 5.19 in float32."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.checkpoints import (
    GRANITE_HYBRID_OVERRIDES,
    GRANITE_OVERRIDES,
    QWEN3_OVERRIDES,
    write_decoder_checkpoint,
)
from tests.support.transformers_outputs import TRANSFORMERS_OUTPUTS
from tokenbus.engine.config import read_config
from tokenbus.engine.decoder import DecoderModel, KVCache
from tokenbus.engine.prefix_cache import BLOCK_TOKENS, PrefixCache

PROMPT = list(range(100))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA_LOGITS = TRANSFORMERS_OUTPUTS["llama"]["logits"]
LLAMA3_LOGITS = [0.4502, 0.7249, -0.6143, 0.6755]
ARCHITECTURE_OVERRIDES = {
    "llama": {},
    "qwen3": QWEN3_OVERRIDES,
    "granite": GRANITE_OVERRIDES,
    "granite_hybrid": GRANITE_HYBRID_OVERRIDES,
}


def load_model(directory, precision="float32", **variant):
    write_decoder_checkpoint(directory, **variant)
    return DecoderModel(directory, read_config(directory), precision)


def compute_logits(model):
    return model.forward(PROMPT, KVCache(model.config))


@pytest.mark.parametrize("architecture", ARCHITECTURE_OVERRIDES)
def test_architecture_matches_logits_and_greedy_output_of_transformers(tmp_path, architecture):
    expected = TRANSFORMERS_OUTPUTS[architecture]
    model = load_model(tmp_path, **ARCHITECTURE_OVERRIDES[architecture])
    kv_cache = KVCache(model.config)
    logits = model.forward(PROMPT, kv_cache)
    assert logits[:4] == pytest.approx(expected["logits"], abs=2e-4)
    greedy_ids = []
    for _ in expected["greedy_ids"]:
        greedy_ids.append(int(logits.argmax()))
        logits = model.forward(greedy_ids[-1:], kv_cache)
    assert greedy_ids == expected["greedy_ids"]


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({"dtype": np.float16}, LLAMA_LOGITS),
        ({"dtype": ml_dtypes.bfloat16, "sharded": True}, LLAMA_LOGITS),
        ({"architectures": None}, LLAMA_LOGITS),
        ({"tie_word_embeddings": True}, [0.7019, -0.5211, 0.3021, -0.2283]),
        ({"attention_bias": True}, [-0.2614, -1.202, 0.4674, -0.6297]),
        ({"rope_theta": 500.0, "rope_scaling": LLAMA3_ROPE}, LLAMA3_LOGITS),
        ({"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}, LLAMA3_LOGITS),
    ],
)
def test_checkpoint_variant_matches_logits_of_transformers(tmp_path, variant, expected):
    assert compute_logits(load_model(tmp_path, **variant))[:4] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("overrides", ARCHITECTURE_OVERRIDES.values(), ids=ARCHITECTURE_OVERRIDES)
def test_int8_logits_are_close_to_float32(tmp_path, overrides):
    expected = compute_logits(load_model(tmp_path, "float32", **overrides))
    assert compute_logits(load_model(tmp_path, "int8", **overrides)) == pytest.approx(expected, abs=0.15)


def test_chunked_prefill_gives_the_same_logits(tmp_path):
    model = load_model(tmp_path)
    kv_cache = KVCache(model.config)
    for chunk in (PROMPT[:1], PROMPT[1:40], PROMPT[40:41], PROMPT[41:]):
        logits = model.forward(chunk, kv_cache)
    assert logits == pytest.approx(compute_logits(model), abs=1e-4)


def test_full_prefix_cache_evicts_the_last_blocks_of_old_prefixes(tmp_path):
    model = load_model(tmp_path)
    block = KVCache(model.config)
    block.reserve(BLOCK_TOKENS)
    prefix_cache = PrefixCache(max_bytes=4 * block.buffer.nbytes)

    def save_prompt(prompt):
        kv_cache = KVCache(model.config)
        model.forward(prompt, kv_cache)
        prefix_cache.save_blocks(prompt, kv_cache, previous_length=0)

    def count_cached_blocks(prompt):
        kv_cache = KVCache(model.config)
        prefix_cache.restore_prefix(prompt, kv_cache)
        return kv_cache.length // BLOCK_TOKENS

    save_prompt(PROMPT)
    assert count_cached_blocks(PROMPT) == 4
    save_prompt([7] * BLOCK_TOKENS)
    assert (count_cached_blocks(PROMPT), count_cached_blocks([7] * 50)) == (3, 1)
