"""Runs a BERT encoder on one sequence and pools its output into an embedding."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tokenbus.engine.checkpoint import read_weights
from tokenbus.engine.config import EncoderConfig
from tokenbus.engine.graph_builder import CONTRIB_DOMAIN, GraphBuilder, Precision
from tokenbus.engine.pooling import read_pooling


class EncoderModel:
    def __init__(self, model_directory: Path, config: EncoderConfig, precision: Precision) -> None:
        self.config = config
        self._pooling = read_pooling(model_directory)
        position_count = config.max_position_embeddings
        self.context_length = min(position_count, self._pooling.max_length or position_count)
        builder = GraphBuilder(read_weights(model_directory), precision)
        self._token_table, position_table, type_table = (
            builder.pop_weight(f"embeddings.{name}_embeddings.weight", row_count, config.hidden_size)
            for name, row_count in (
                ("word", config.vocab_size),
                ("position", position_count),
                ("token_type", config.type_vocab_size),
            )
        )
        # The input is a single segment, so every token has type 0.
        self._position_table = position_table.astype(np.float32) + type_table[0].astype(np.float32)
        _add_encoder_layers(builder, config)
        self._session = builder.create_session()

    def compute_embedding(self, token_ids: list[int]) -> NDArray[np.float32]:
        embeddings = self._token_table[token_ids].astype(np.float32) + self._position_table[: len(token_ids)]
        (hidden_states,) = self._session.run(None, {"embeddings": embeddings[None]})
        return self._pooling.compute_embedding(hidden_states[0])


def _add_encoder_layers(builder: GraphBuilder, config: EncoderConfig) -> None:
    """Add the graph from the summed input `embeddings` to the output `hidden_states`."""
    hidden_size = config.hidden_size

    def add_layer_norm(source: str, name: str) -> str:
        parameters = [builder.add_vector(f"{name}.LayerNorm.{suffix}", hidden_size) for suffix in ("weight", "bias")]
        return builder.add_node("LayerNormalization", [source, *parameters], epsilon=config.layer_norm_eps)

    def add_residual_output(source: str, residual: str, name: str, *, input_size: int) -> str:
        projection = builder.add_linear(source, f"{name}.dense", input_size=input_size, output_size=hidden_size)
        return add_layer_norm(builder.add_node("Add", [projection, residual]), name)

    hidden = add_layer_norm(builder.add_input("embeddings", [1, "tokens", hidden_size]), "embeddings")
    for layer_index in range(config.num_hidden_layers):
        prefix = f"encoder.layer.{layer_index}"
        projections = [
            builder.add_linear(
                hidden, f"{prefix}.attention.self.{name}", input_size=hidden_size, output_size=hidden_size
            )
            for name in ("query", "key", "value")
        ]
        attention = builder.add_node(
            "MultiHeadAttention", projections, domain=CONTRIB_DOMAIN, num_heads=config.num_attention_heads
        )
        hidden = add_residual_output(attention, hidden, f"{prefix}.attention.output", input_size=hidden_size)
        intermediate = builder.add_linear(
            hidden, f"{prefix}.intermediate.dense", input_size=hidden_size, output_size=config.intermediate_size
        )
        activation = builder.add_node("Gelu", [intermediate])
        hidden = add_residual_output(activation, hidden, f"{prefix}.output", input_size=config.intermediate_size)
    builder.add_output("hidden_states", hidden)
