"""Runs a decoder-only model on the new tokens of one sequence."""

from pathlib import Path

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

from tokenbus.engine.checkpoint import read_weights
from tokenbus.engine.config import DecoderConfig, read_eos_ids
from tokenbus.engine.decoder_graph import DecoderGraph
from tokenbus.engine.graph_builder import GraphBuilder, Precision


class KVCache:
    """The attention keys and values of a sequence's first `length` tokens."""

    def __init__(self, config: DecoderConfig) -> None:
        self.length = 0
        # Axes: 2 * layer index (+ 1 for values), head, position, channel.
        self.buffer = np.zeros((2 * config.num_hidden_layers, config.kv_head_count, 0, config.head_size), np.float32)
        self._context_length = config.context_length

    def reserve(self, length: int) -> None:
        """Grow the buffer to hold at least `length` tokens."""
        tensor_count, head_count, capacity, head_size = self.buffer.shape
        if length > capacity:
            capacity = min(max(length, 2 * capacity), self._context_length)
            buffer = np.zeros((tensor_count, head_count, capacity, head_size), np.float32)
            buffer[:, :, : self.length] = self.buffer[:, :, : self.length]
            self.buffer = buffer


class DecoderModel:
    def __init__(self, model_directory: Path, config: DecoderConfig, precision: Precision) -> None:
        self.config = config
        self.eos_ids = read_eos_ids(model_directory)
        builder = GraphBuilder(read_weights(model_directory), precision)
        # The lookup runs outside the graph, so that the table keeps the checkpoint's smaller dtype.
        self._embedding_table = builder.pop_weight("model.embed_tokens.weight", config.vocab_size, config.hidden_size)
        DecoderGraph(builder, config).add_layers(self._embedding_table)
        self._session = builder.create_session()

    def forward(self, token_ids: list[int], kv_cache: KVCache) -> NDArray[np.float32]:
        """Append `token_ids` to `kv_cache`, and return the logits of the next token."""
        total_length = kv_cache.length + len(token_ids)
        kv_cache.reserve(total_length)
        logits = np.empty((1, 1, self.config.vocab_size), np.float32)
        inputs = {
            "embeddings": self._embedding_table[token_ids][None].astype(np.float32),
            "last_position": np.array([total_length - 1], np.int32),
            "total_length": np.array(total_length, np.int32),
        }
        binding = self._session.io_binding()
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output("logits", ort.OrtValue.ortvalue_from_numpy(logits))
        for index, tensor in enumerate(kv_cache.buffer):
            # With one buffer as both past and present, GroupQueryAttention appends in place.
            shared_value = ort.OrtValue.ortvalue_from_numpy(tensor[None])
            binding.bind_ortvalue_input(f"past.{index}", shared_value)
            binding.bind_ortvalue_output(f"present.{index}", shared_value)
        self._session.run_with_iobinding(binding)
        kv_cache.length = total_length
        return logits.ravel()
