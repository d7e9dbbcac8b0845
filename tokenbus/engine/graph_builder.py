"""Builds an ONNX graph from a checkpoint's tensors, and opens an onnxruntime session for it."""

import os
from typing import Any, Literal

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from tokenbus.engine.checkpoint import Weights
from tokenbus.engine.model_files import ModelError

type Precision = Literal["int8", "float32"]
type Shape = list[int | str]

CONTRIB_DOMAIN = "com.microsoft"  # onnxruntime's fused operators.
QUANTIZATION_BLOCK_SIZE = 32  # Weights that share one scale.
MAX_THREADS = 4  # Decoding is bound by memory bandwidth, and the other roles need cores too.


def quantize_matrix(matrix: NDArray[np.float32]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return `matrix` in the layout of MatMulNBits: blocks of bytes with zero point 128, and one scale per block."""
    row_count, column_count = matrix.shape
    padded = np.pad(matrix, [(0, 0), (0, -column_count % QUANTIZATION_BLOCK_SIZE)])
    blocks = padded.reshape(row_count, -1, QUANTIZATION_BLOCK_SIZE)
    scales = np.abs(blocks).max(axis=-1) / 127
    blocks /= np.where(scales > 0, scales, 1)[..., None]
    blocks += 128.5  # The extra 0.5 makes the truncating cast round to nearest.
    return blocks.astype(np.uint8), scales


class GraphBuilder:
    """Each `add_` method appends to the graph and returns the name of the resulting tensor."""

    def __init__(self, weights: Weights, precision: Precision) -> None:
        self._weights = weights
        self._precision = precision
        self._graph = helper.make_graph([], "model", [], [])
        self._external_tensors: Weights = {}  # Kept outside the graph, since a protobuf cannot exceed 2 GB.

    def pop_weight(self, name: str, *shape: int) -> NDArray[Any]:
        """Remove the tensor `name` from the checkpoint, so that its memory is freed once it is converted."""
        if name not in self._weights or self._weights[name].shape != shape:
            raise ModelError(f"its weights do not match config.json: there is no {name} of shape {shape}.")
        return self._weights.pop(name)

    def add_input(self, name: str, shape: Shape, element_type: int = TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def declare_output(self, name: str, shape: Shape | None = None) -> str:
        self._graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
        return name

    def add_output(self, name: str, source: str) -> str:
        self._graph.node.append(helper.make_node("Identity", [source], [name]))
        return self.declare_output(name)

    def add_node(self, operator: str, inputs: list[str], *extra_outputs: str, **attributes: Any) -> str:
        output = f"{operator}.{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(operator, inputs, [output, *extra_outputs], **attributes))
        return output

    def add_constant(self, array: NDArray[Any]) -> str:
        name = f"constant.{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def add_vector(self, name: str, size: int) -> str:
        """Add the checkpoint's one-dimensional tensor `name` as a constant."""
        return self.add_constant(self.pop_weight(name, size).astype(np.float32))

    def add_scaling(self, source: str, factor: float) -> str:
        if factor == 1:
            return source
        return self.add_node("Mul", [source, self.add_constant(np.array(factor, np.float32))])

    def add_linear(self, source: str, name: str, *, input_size: int, output_size: int) -> str:
        """Add the checkpoint's linear layer `name`, with its bias if it has one."""
        product = self.add_matmul(source, self.pop_weight(f"{name}.weight", output_size, input_size))
        if f"{name}.bias" not in self._weights:
            return product
        return self.add_node("Add", [product, self.add_vector(f"{name}.bias", output_size)])

    def add_matmul(self, source: str, matrix: NDArray[Any]) -> str:
        """Multiply `source` by the transpose of `matrix`, in the builder's precision."""
        matrix = matrix.astype(np.float32, copy=False)
        if self._precision == "float32":
            inputs = [source, self._add_external_constant(matrix)]
            return self.add_node("FusedMatMul", inputs, domain=CONTRIB_DOMAIN, transB=1)
        blocks, scales = quantize_matrix(matrix)
        return self.add_node(
            "MatMulNBits",
            [source, self._add_external_constant(blocks), self._add_external_constant(scales)],
            domain=CONTRIB_DOMAIN,
            K=matrix.shape[1],
            N=matrix.shape[0],
            bits=8,
            block_size=QUANTIZATION_BLOCK_SIZE,
            accuracy_level=4,  # Quantize the activations to int8 too.
        )

    def create_session(self) -> ort.InferenceSession:
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
        model = helper.make_model(self._graph, opset_imports=opsets, ir_version=10)
        options = ort.SessionOptions()
        options.intra_op_num_threads = min(os.process_cpu_count() or 1, MAX_THREADS)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = [ort.OrtValue.ortvalue_from_numpy(tensor) for tensor in self._external_tensors.values()]
        options.add_external_initializers(list(self._external_tensors), values)  # The session copies them.
        return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def _add_external_constant(self, array: NDArray[Any]) -> str:
        name = f"constant.{len(self._graph.initializer)}"
        tensor = self._graph.initializer.add(
            name=name,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            dims=array.shape,
            data_location=TensorProto.EXTERNAL,
        )
        tensor.external_data.add(key="location", value="memory")
        self._external_tensors[name] = array
        return name
