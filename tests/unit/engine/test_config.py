"""Parsing of config.json, including values that the default model's file does not have."""

import json
import math

import pytest

from tokenbus.engine.config import GraniteHybridConfig, read_config
from tokenbus.engine.model_files import ModelError

CONFIG = {
    "model_type": "granitemoehybrid",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "layer_types": ["attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
}


def read_modified_config(directory, encoding="utf-8", **overrides):
    (directory / "config.json").write_text(json.dumps(CONFIG | overrides), encoding)
    return read_config(directory)


@pytest.mark.parametrize(
    "overrides", [{}, {"hidden_act": "swish"}, {"time_step_limit": [0.0, math.inf]}, {"encoding": "utf-8-sig"}]
)
def test_config_without_architectures_is_selected_by_model_type(tmp_path, overrides):
    assert isinstance(read_modified_config(tmp_path, **overrides), GraniteHybridConfig)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model_type": "mamba2", "time_step_limit": [0.0, math.inf]}, "architecture is mamba2.*--backend"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_unsupported_config_is_rejected_with_its_cause(tmp_path, overrides, message):
    with pytest.raises(ModelError, match=message):
        read_modified_config(tmp_path, **overrides)
