"""Rewrites a convolution as a MatMul of shifted copies of the input (im2col)."""

from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.read import infer_shapes, load_model, name_nodes
from narrowgauge.formats.onnx.save import save_model
from narrowgauge.formats.onnx.shapes import declared_shape
from narrowgauge.graph.operator import same_pads
from narrowgauge.graph.tensor import Array

_TO_THE_END = 2**63 - 1
_STEPPED_SLICE_OPSET = 10
_PADS_AS_INPUT_OPSET = 11


def write_as_products(path: Path, layers: Collection[str], output: Path) -> dict[str, str]:
    """Rewrite the layers that allow it, and map each new node's name to its layer.

    Nothing is written where that is empty.
    """
    model = load_model(path)
    infer_shapes(model)
    name_nodes(model)
    origins: dict[str, str] = {}
    for node in list(model.graph):
        if node.name not in layers or (node.domain, node.op_type) != ("", "Conv"):
            continue
        weights = constant_of(node.inputs[1])
        pads = None if weights is None else _pads(node, weights.shape.numpy()[2:])
        if weights is None or pads is None:
            continue
        builder = _Im2colBuilder(node, model.opset_imports[""])
        result = builder.convolve(weights.numpy(), pads)
        ir.convenience.replace_nodes_and_values(
            model.graph, node, [node], builder.nodes, node.outputs, [result]
        )
        origins |= {str(added.name): str(node.name) for added in builder.nodes}
    if origins:
        save_model(model, output, external=True)
    return origins


def _ints(node: ir.Node, name: str, default: list[int]) -> list[int]:
    return list(node.attributes.get_ints(name, default))


def _pads(node: ir.Node, taps: Sequence[int]) -> list[int] | None:
    """Work out a convolution's explicit padding, or return None if it needs an unknown size."""
    rank = len(taps)
    mode = node.attributes.get_string("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return _ints(node, "pads", [0] * 2 * rank)
    shape = declared_shape(node.inputs[0]) if node.inputs[0] else None
    sizes = shape[2:] if shape else (None,) * rank
    strides, dilations = (_ints(node, name, [1] * rank) for name in ("strides", "dilations"))
    pads = same_pads(sizes, tuple(taps), strides, dilations)
    return pads if pads is None or mode == "SAME_UPPER" else pads[rank:] + pads[:rank]


class _Im2colBuilder:
    """Builds the nodes that replace one convolution."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        self._node, self._opset = node, opset
        self.nodes: list[ir.Node] = []

    def convolve(self, weights: Array, pads: list[int]) -> ir.Value:
        """Build the whole convolution, and return its output."""
        source, _, bias = (*self._node.inputs, None)[:3]
        assert source is not None
        taps = weights.shape[2:]
        spatial = list(range(2, 2 + len(taps)))
        padded = self._padded(source, pads)
        shifted = [self._shifted(padded, tap, taps) for tap in product(*map(range, taps))]
        columns = self._add(
            "Transpose", self._add("Concat", *shifted, axis=1), perm=[0, *spatial, 1]
        )
        result = self._multiplied(columns, weights)
        if bias is not None:
            result = self._add("Add", result, bias)
        return self._add(
            "Transpose", result, perm=[0, spatial[-1], *(axis - 1 for axis in spatial)]
        )

    def _padded(self, source: ir.Value, pads: list[int]) -> ir.Value:
        if not any(pads):
            return source
        rank = len(pads) // 2
        amounts = [0, 0, *pads[:rank], 0, 0, *pads[rank:]]
        if self._opset < _PADS_AS_INPUT_OPSET:
            return self._add("Pad", source, pads=amounts)
        return self._add("Pad", source, amounts)

    def _shifted(self, padded: ir.Value, tap: Sequence[int], taps: Sequence[int]) -> ir.Value:
        """Slice out what one tap of the filter sees, at every position of the output."""
        ones = [1] * len(taps)
        strides, dilations = (_ints(self._node, name, ones) for name in ("strides", "dilations"))
        starts = [position * step for position, step in zip(tap, dilations, strict=True)]
        ends = [
            (position + 1 - count) * step or _TO_THE_END
            for position, count, step in zip(tap, taps, dilations, strict=True)
        ]
        axes = list(range(2, 2 + len(taps)))
        if self._opset >= _STEPPED_SLICE_OPSET:
            return self._add("Slice", padded, starts, ends, axes, strides)
        window = self._add("Slice", padded, starts=starts, ends=ends, axes=axes)
        return self._add("MaxPool", window, kernel_shape=ones, strides=strides)

    def _multiplied(self, columns: ir.Value, weights: Array) -> ir.Value:
        """Multiply [batch, *spatial, tap × channel] columns by the weights, channels last."""
        groups = self._node.attributes.get_int("group", 1)
        outputs, channels, rank = *weights.shape[:2], weights.ndim - 2
        matrices = weights.reshape(groups, outputs // groups, channels, -1).transpose(0, 3, 2, 1)
        matrices = matrices.reshape(groups, *[1] * (rank - 1), -1, outputs // groups)
        if groups == 1:
            return self._add("MatMul", columns, matrices.reshape(-1, outputs))
        kept, spatial = [0] * (rank + 1), list(range(1, rank + 1))
        split = self._add("Reshape", columns, [*kept, -1, groups, channels])
        by_group = self._add("Transpose", split, perm=[0, rank + 2, *spatial, rank + 1, rank + 3])
        result = self._add("MatMul", self._add("Reshape", by_group, [*kept, 0, -1]), matrices)
        last = self._add("Transpose", result, perm=[0, *(x + 1 for x in spatial), 1, rank + 2])
        return self._add("Reshape", last, [*kept, outputs])

    def _add(self, op_type: str, *inputs: ir.Value | list[int] | Array, **options: Any) -> ir.Value:
        """Add a node, with a constant for each input that is not a value, and return its output."""
        values = [
            operand if isinstance(operand, ir.Value) else self._constant(operand)
            for operand in inputs
        ]
        name = f"{self._node.name}/gemm/{op_type}{len(self.nodes)}"
        self.nodes.append(ir.node(op_type, values, options, name=name))
        self.nodes[-1].outputs[0].name = f"{name}_output"
        return self.nodes[-1].outputs[0]

    def _constant(self, values: list[int] | Array) -> ir.Value:
        array = np.array(values, np.int64) if isinstance(values, list) else values
        return self._add("Constant", value=ir.tensor(np.ascontiguousarray(array)))
