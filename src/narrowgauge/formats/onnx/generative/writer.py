"""Writes encoded matrices as ONNX Runtime's integer kernels.

The kernels work in float32. In a float16 model each gets a Cast before and after it, so that all
other operators and the ports keep their types.
"""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.generative import Encoder, Matrix, encoded_alike, joined
from narrowgauge.formats.onnx.generative.operands import compute_type
from narrowgauge.formats.onnx.quantizing.blocks import packed
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    is_standard,
    operand,
    sole_reader,
)
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.folder_plan import TINY, Encoded

_MICROSOFT = "com.microsoft"
_INT8_ARITHMETIC = 4
"""The accuracy level at which MatMulNBits quantizes its input too."""


class MatrixWriter:
    """Replaces a model's float MatMuls and embeddings with their encoded forms."""

    def __init__(self, model: ir.Model, standard_operators: bool) -> None:
        self._model, self._editor, self._is_standard = model, ModelEditor(model), standard_operators
        self._stored: dict[Hashable, ir.Value] = {}

    def write(self, matrices: Sequence[tuple[ir.Node, Matrix]], encoder: Encoder) -> None:
        """Encode each matrix, and replace its operator."""
        tables = {node for node, matrix in matrices if matrix.is_embedding}
        for group in encoded_alike(matrices, encoder):
            if (node := next(iter(group))) in tables:
                self._embedding(node, group[node])
            else:
                self._matmuls(group)

    def _matmuls(self, group: dict[ir.Node, Encoded]) -> None:
        """Replace MatMuls that read one input with a single kernel, and split its result."""
        (node, first), every = next(iter(group.items())), list(group.values())
        sizes = [len(encoded.integers) for encoded in every]
        results, biases = zip(*map(_with_bias, group, sizes), strict=True)
        bias = np.concatenate(biases)
        kernel = self._blocks if first.encoding.blocks else self._dynamic
        source = self._smoothed(list(group), first.smoothing)
        addend = self._constant(node, bias) if bias.any() else None
        outputs = [kernel(node, source, joined(every), addend)]
        if every[1:]:
            inputs = [outputs[0], self._constant(node, np.array(sizes, np.int64))]
            split = self._editor.add(
                node, "Split", inputs, f"{node.name}/parts", len(sizes), axis=-1
            )
            outputs = list(split.outputs)
        for old, new in zip(results, outputs, strict=True):
            self._editor.hand_over(old, self._in_own_type(node, new))

    def _in_own_type(self, node: ir.Node, result: ir.Value) -> ir.Value:
        """Cast a float32 result to the type that the replaced operator gave."""
        dtype = compute_type(node)
        return result if dtype == ir.DataType.FLOAT else self._apply(node, "Cast", result, to=dtype)

    def _smoothed(self, nodes: list[ir.Node], smoothing: Array | None) -> ir.Value:
        """Give the operators' input in float32, divided by the smoothing factors.

        A float32 norm that only they read takes the factors into its own weights. One in float16
        does not, since its weights or its output could overflow.
        """
        source = nodes[0].inputs[0]
        assert source is not None
        if compute_type(nodes[0]) != ir.DataType.FLOAT:
            source = self._apply(nodes[0], "Cast", source, to=ir.DataType.FLOAT)
        if smoothing is None:
            return source
        norm, readers = source.producer(), (use.node for use in source.uses())
        is_own = all(reader in nodes or is_standard(reader, "Shape") for reader in readers)
        if norm and is_standard(norm, "LayerNormalization", "RMSNormalization") and is_own:
            arrays = [array_of(value) for value in norm.inputs[1:]]
            fitting = [
                held for held in arrays if held is not None and held.shape == smoothing.shape
            ]
            if len(fitting) == len(arrays) and not source.is_graph_output():
                for slot, array in enumerate(fitting, 1):
                    norm.replace_input_with(slot, self._constant(norm, array / smoothing))
                return source
        return self._apply(nodes[0], "Mul", source, 1 / smoothing)

    def _blocks(
        self, node: ir.Node, source: ir.Value, encoded: Encoded, bias: ir.Value | None
    ) -> ir.Value:
        """Add a MatMulNBits, whose weights have a scale for each group."""
        outputs, inputs = encoded.integers.shape
        return self._runtime_operator(
            node,
            "MatMulNBits",
            [source, _packed(encoded), encoded.scales, *([None, None, bias] if bias else [])],
            K=inputs,
            N=outputs,
            bits=encoded.encoding.bits,
            block_size=encoded.block,
            accuracy_level=_INT8_ARITHMETIC,
        )

    def _dynamic(
        self, node: ir.Node, source: ir.Value, encoded: Encoded, bias: ir.Value | None
    ) -> ir.Value:
        """Add a kernel with dynamic quantization.

        It has one scale for all tokens. To give each token its own, they are first scaled to one
        range.
        """
        weights, scales, peak = encoded.integers.T, encoded.scales[:, 0], None
        if encoded.encoding.activations == "token":
            sizes = self._apply(node, "Abs", source)
            peak = self._apply(node, "ReduceMax", sizes, np.array([-1], np.int64))
            peak = self._apply(node, "Add", peak, np.array(TINY, np.float32))
            source = self._apply(node, "Div", source, peak)
        if self._is_standard:
            name = f"{node.name}/quantized"
            whole, step, zero = self._editor.add(
                node, "DynamicQuantizeLinear", [source], name, 3
            ).outputs
            sums = self._apply(node, "MatMulInteger", whole, weights, zero)
            sums = self._apply(node, "Cast", sums, to=ir.DataType.FLOAT)
            result = self._apply(node, "Mul", sums, self._apply(node, "Mul", step, scales))
        else:
            own, bias = ([None, bias], None) if bias and not peak else ([], bias)
            inputs = [source, weights, scales, *own]
            result = self._runtime_operator(node, "DynamicQuantizeMatMul", inputs)
        result = self._apply(node, "Mul", result, peak) if peak else result
        return self._apply(node, "Add", result, bias) if bias else result

    def _embedding(self, node: ir.Node, encoded: Encoded) -> None:
        """Store an embedding in MatMulNBits' layout, so that a tied output layer can share it."""
        tokens, bits, codes = node.inputs[1], encoded.encoding.bits, np.arange(256)[:, None]
        numbers = (codes >> np.arange(0, 8, bits)) % 2**bits - 2 ** (bits - 1)
        stored = self._apply(node, "Gather", _packed(encoded), tokens)
        stored = self._apply(node, "Cast", stored, to=ir.DataType.INT32)
        whole = self._apply(node, "Gather", numbers.astype(np.float32), stored)
        scales = self._apply(node, "Gather", encoded.scales, tokens)
        scales = self._apply(node, "Unsqueeze", scales, np.array([-2, -1], np.int64))
        width = np.array(encoded.integers.shape[1:], np.int64)
        shape = self._apply(node, "Concat", self._apply(node, "Shape", tokens), width, axis=0)
        rows = self._apply(node, "Reshape", self._apply(node, "Mul", whole, scales), shape)
        if encoded.smoothing is not None:
            rows = self._apply(node, "Div", rows, encoded.smoothing)
        self._editor.hand_over(node.outputs[0], self._in_own_type(node, rows))

    def _runtime_operator(
        self, node: ir.Node, kind: str, inputs: Sequence[ir.Value | Array | None], **options: Any
    ) -> ir.Value:
        """Add one of ONNX Runtime's own operators before a node, and return its output."""
        result = self._apply(node, kind, *inputs, **options)
        self._model.opset_imports[_MICROSOFT] = 1
        made = result.producer()
        assert made is not None
        made.domain = _MICROSOFT
        return result

    def _apply(
        self, node: ir.Node, kind: str, *inputs: ir.Value | Array | None, **options: Any
    ) -> ir.Value:
        """Add a standard operator before a node, and return its output."""
        values = [
            self._constant(node, operand) if isinstance(operand, np.ndarray) else operand
            for operand in inputs
        ]
        return self._editor.value(node, kind, values, f"{node.name}/{kind}", **options)

    def _constant(self, node: ir.Node, array: Array) -> ir.Value:
        """Add a constant, or reuse an equal one: a merged decoder's branches share weights."""
        array = np.asarray(array, order="C")
        key = hashlib.sha256(array.data).digest(), array.shape, array.dtype
        if key not in self._stored:
            self._stored[key] = self._editor.constant(f"{node.name}/constant", array)
        return self._stored[key]


def _with_bias(node: ir.Node, outputs: int) -> tuple[ir.Value, Array]:
    """Return a layer's result after its bias is added, and that bias in float32."""
    result, none = node.outputs[0], np.zeros(outputs, np.float32)
    if is_standard(node, "Gemm") and (given := array_of(operand(node, 2))) is not None:
        return result, none + given.reshape(-1)
    add = sole_reader(result)
    for value in add.inputs if add and is_standard(add, "Add") else ():
        if add and (bias := array_of(value)) is not None and bias.shape == none.shape:
            return add.outputs[0], bias.astype(np.float32)
    return result, none


def _packed(encoded: Encoded) -> Array:
    return packed(encoded.integers, encoded.encoding.bits, encoded.scales.shape[1])
