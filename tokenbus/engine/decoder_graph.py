"""The forward pass of a decoder-only model for one sequence.

Inputs: `embeddings` of the new tokens, `last_position`, `total_length`, and `past.N` for each layer's keys (even N)
and values (odd N). Outputs: the last token's `logits`, and `present.N`.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from tokenbus.engine.config import DecoderConfig
from tokenbus.engine.graph_builder import CONTRIB_DOMAIN, GraphBuilder, Shape


def compute_rotary_angles(config: DecoderConfig) -> NDArray[np.float32]:
    """Return the RoPE angle for each position (row) and each pair of a head's channels (column)."""
    rope = config.rope
    frequencies = (rope.rope_theta or config.rope_theta) ** -(np.arange(0, config.head_size, 2) / config.head_size)
    if rope.scaling_type == "llama3":
        # Keep the high frequencies, divide the low ones by rope.factor, and interpolate between them.
        rotation_counts = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        unscaled_share = np.interp(rotation_counts, [rope.low_freq_factor, rope.high_freq_factor], [0, 1])
        frequencies *= unscaled_share + (1 - unscaled_share) / rope.factor
    return np.outer(np.arange(config.context_length), frequencies).astype(np.float32)


class DecoderGraph:
    """Adds the layers that `config` describes to `builder`."""

    def __init__(self, builder: GraphBuilder, config: DecoderConfig) -> None:
        self._builder = builder
        self._config = config
        angles = compute_rotary_angles(config)
        self._position_inputs = [
            builder.add_input("last_position", [1], TensorProto.INT32),
            builder.add_input("total_length", [], TensorProto.INT32),
            builder.add_constant(np.cos(angles)),
            builder.add_constant(np.sin(angles)),
        ]

    def add_layers(self, embedding_table: NDArray[Any]) -> None:
        """Add the whole model. `embedding_table` is the output projection if the config ties the two."""
        builder = self._builder
        config = self._config
        hidden = builder.add_input("embeddings", [1, "new_tokens", config.hidden_size])
        hidden = builder.add_scaling(hidden, config.embedding_multiplier)
        for layer_index in range(config.num_hidden_layers):
            for add_sublayer in (self._add_attention, self._add_mlp):
                update = builder.add_scaling(add_sublayer(hidden, layer_index), config.residual_multiplier)
                hidden = builder.add_node("Add", [hidden, update])
        last_token = builder.add_node("Gather", [hidden, builder.add_constant(np.array([-1]))], axis=1)
        normalized = self._add_rms_norm(last_token, "model.norm", config.hidden_size)
        if config.tie_word_embeddings:
            logits = builder.add_matmul(normalized, embedding_table)
        else:
            logits = builder.add_linear(
                normalized, "lm_head", input_size=config.hidden_size, output_size=config.vocab_size
            )
        builder.add_output("logits", builder.add_scaling(logits, 1 / config.logits_scaling))

    def _add_attention(self, hidden: str, layer_index: int) -> str:
        builder = self._builder
        config = self._config
        prefix = f"model.layers.{layer_index}"
        query_size = config.num_attention_heads * config.head_size
        kv_size = config.kv_head_count * config.head_size
        normalized = self._add_rms_norm(hidden, f"{prefix}.input_layernorm", config.hidden_size)
        query, key, value = (
            builder.add_linear(
                normalized, f"{prefix}.self_attn.{name}", input_size=config.hidden_size, output_size=size
            )
            for name, size in (("q_proj", query_size), ("k_proj", kv_size), ("v_proj", kv_size))
        )
        if config.has_qk_norm:
            query = self._add_head_norm(query, f"{prefix}.self_attn.q_norm")
            key = self._add_head_norm(key, f"{prefix}.self_attn.k_norm")
        cache_indexes = (2 * layer_index, 2 * layer_index + 1)
        cache_shape: Shape = [1, config.kv_head_count, "capacity", config.head_size]
        past = [builder.add_input(f"past.{index}", cache_shape) for index in cache_indexes]
        present = [builder.declare_output(f"present.{index}", cache_shape) for index in cache_indexes]
        attention = builder.add_node(
            "GroupQueryAttention",
            [query, key, value, *past, *self._position_inputs],
            *present,
            domain=CONTRIB_DOMAIN,
            num_heads=config.num_attention_heads,
            kv_num_heads=config.kv_head_count,
            scale=config.attention_multiplier or config.head_size**-0.5,
            do_rotary=1,
        )
        return builder.add_linear(
            attention, f"{prefix}.self_attn.o_proj", input_size=query_size, output_size=config.hidden_size
        )

    def _add_mlp(self, hidden: str, layer_index: int) -> str:
        builder = self._builder
        config = self._config
        prefix = f"model.layers.{layer_index}"
        normalized = self._add_rms_norm(hidden, f"{prefix}.post_attention_layernorm", config.hidden_size)
        projection_size = 2 * config.mlp_size // len(config.gate_up_names)
        projections = [
            builder.add_linear(
                normalized, f"{prefix}.{name}", input_size=config.hidden_size, output_size=projection_size
            )
            for name in config.gate_up_names
        ]
        if len(projections) == 1:
            second_half = f"{prefix}.up"
            projections = [builder.add_node("Split", projections, second_half, axis=-1, num_outputs=2), second_half]
        gate, up = projections
        silu = builder.add_node("Mul", [gate, builder.add_node("Sigmoid", [gate])])
        return builder.add_linear(
            builder.add_node("Mul", [silu, up]),
            f"{prefix}.{config.down_name}",
            input_size=config.mlp_size,
            output_size=config.hidden_size,
        )

    def _add_head_norm(self, source: str, name: str) -> str:
        """Apply the RMS norm `name` to each attention head of `source` separately."""
        builder = self._builder
        head_size = self._config.head_size
        # In a Reshape, 0 keeps the size of that axis.
        heads = builder.add_node("Reshape", [source, builder.add_constant(np.array([0, 0, -1, head_size]))])
        normalized = self._add_rms_norm(heads, name, head_size)
        return builder.add_node("Reshape", [normalized, builder.add_constant(np.array([0, 0, -1]))])

    def _add_rms_norm(self, source: str, name: str, size: int) -> str:
        inputs = [source, self._builder.add_vector(f"{name}.weight", size)]
        return self._builder.add_node("SimplifiedLayerNormalization", inputs, epsilon=self._config.rms_norm_eps)
