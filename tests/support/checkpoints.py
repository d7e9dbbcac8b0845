"""Writes small checkpoints with seeded random weights."""

import json

import numpy as np
from safetensors.numpy import save_file

VOCAB_SIZE = 128
HIDDEN_SIZE = 64
INTERMEDIATE_SIZE = 80  # Not a multiple of the quantization block size.
CONTEXT_LENGTH = 32_768
EOS_ID = 2

COMMON_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
LLAMA_CONFIG = COMMON_CONFIG | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_LENGTH,
    "tie_word_embeddings": False,
    "eos_token_id": EOS_ID,
}
QWEN3_OVERRIDES = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "head_dim": 32}
GRANITE_OVERRIDES = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
GRANITE_HYBRID_OVERRIDES = GRANITE_OVERRIDES | {
    "architectures": ["GraniteMoeHybridForCausalLM"],
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 48,
}
BERT_CONFIG = COMMON_CONFIG | {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 32}


def write_decoder_checkpoint(directory, dtype=np.float32, sharded=False, **overrides):
    """Write a Llama checkpoint into `directory`. `overrides` update config.json, including the architecture."""
    config = LLAMA_CONFIG | overrides
    shapes = {"model.embed_tokens.weight": (VOCAB_SIZE, HIDDEN_SIZE), "model.norm.weight": (HIDDEN_SIZE,)}
    for layer_index in range(COMMON_CONFIG["num_hidden_layers"]):
        for name, shape in _get_decoder_layer_shapes(config).items():
            shapes[f"model.layers.{layer_index}.{name}.weight"] = shape
            if config.get("attention_bias") and name.startswith("self_attn"):
                shapes[f"model.layers.{layer_index}.{name}.bias"] = shape[:1]
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (VOCAB_SIZE, HIDDEN_SIZE)
    return _write_checkpoint(directory, config, shapes, dtype=dtype, sharded=sharded)


def write_encoder_checkpoint(directory, modules=("Transformer", "Pooling", "Normalize"), pooling=None, **overrides):
    """Write a BERT checkpoint with sentence-transformers files. `pooling` is the content of the pooling config."""
    shapes = {
        "embeddings.word_embeddings.weight": (VOCAB_SIZE, HIDDEN_SIZE),
        "embeddings.position_embeddings.weight": (BERT_CONFIG["max_position_embeddings"], HIDDEN_SIZE),
        "embeddings.token_type_embeddings.weight": (2, HIDDEN_SIZE),
        "embeddings.LayerNorm.weight": (HIDDEN_SIZE,),
        "embeddings.LayerNorm.bias": (HIDDEN_SIZE,),
    }
    layer_shapes = {
        "attention.self.query": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.self.key": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.self.value": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.output.dense": (HIDDEN_SIZE, HIDDEN_SIZE),
        "attention.output.LayerNorm": (HIDDEN_SIZE,),
        "intermediate.dense": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "output.dense": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
        "output.LayerNorm": (HIDDEN_SIZE,),
    }
    for layer_index in range(COMMON_CONFIG["num_hidden_layers"]):
        for name, shape in layer_shapes.items():
            shapes[f"encoder.layer.{layer_index}.{name}.weight"] = shape
            shapes[f"encoder.layer.{layer_index}.{name}.bias"] = shape[:1]
    _write_checkpoint(directory, BERT_CONFIG | overrides, shapes)
    module_list = [{"type": f"sentence_transformers.models.{name}"} for name in modules]
    (directory / "modules.json").write_text(json.dumps(module_list))
    (directory / "1_Pooling").mkdir()
    (directory / "1_Pooling/config.json").write_text(json.dumps(pooling or {"pooling_mode_mean_tokens": True}))
    return directory


def _get_decoder_layer_shapes(config):
    head_size = config.get("head_dim", 16)
    shapes = {
        "input_layernorm": (HIDDEN_SIZE,),
        "post_attention_layernorm": (HIDDEN_SIZE,),
        "self_attn.q_proj": (4 * head_size, HIDDEN_SIZE),
        "self_attn.k_proj": (2 * head_size, HIDDEN_SIZE),
        "self_attn.v_proj": (2 * head_size, HIDDEN_SIZE),
        "self_attn.o_proj": (HIDDEN_SIZE, 4 * head_size),
    }
    if config["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm": (head_size,), "self_attn.k_norm": (head_size,)}
    if mlp_size := config.get("shared_intermediate_size"):
        return shapes | {
            "shared_mlp.input_linear": (2 * mlp_size, HIDDEN_SIZE),
            "shared_mlp.output_linear": (HIDDEN_SIZE, mlp_size),
        }
    return shapes | {
        "mlp.gate_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.up_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
    }


def _write_checkpoint(directory, config, shapes, *, dtype=np.float32, sharded=False):
    # RandomState's sequence is stable across numpy versions, and every supported dtype holds these fractions exactly.
    random = np.random.RandomState(0)
    # Normalization weights are centered on 1, and all others on 0.
    weights = {
        name: (random.randint(-32, 33, shape) / 128 + name.lower().endswith("norm.weight")).astype(dtype)
        for name, shape in shapes.items()
    }
    directory.mkdir(parents=True, exist_ok=True)
    if sharded:
        weight_map = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
        for shard in set(weight_map.values()):
            save_file({name: weights[name] for name in weights if weight_map[name] == shard}, directory / shard)
        (directory / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    else:
        save_file(weights, directory / "model.safetensors")
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text("{}")
    return directory
