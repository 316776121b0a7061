"""Writes a Plan's weights as constants, each of which is stored once."""

import hashlib
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, name_of
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.integers import along_outputs, in_bytes, integer_weights, stored_weights
from narrowgauge.quantize.network import Layer, Role
from narrowgauge.quantize.plan import Plan

FLOAT_BIAS = "float-bias"
"""The rewrite that leaves biases in float, since TensorRT scales them itself."""

_FLOAT = ir.DataType.FLOAT
_WORTH_SHARING = 1024


class Constants:
    """Adds constants to a model. Each is named after the first node that asks for it."""

    def __init__(self, editor: ModelEditor, plan: Plan) -> None:
        self._editor, self._plan = editor, plan
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self._last_alias: dict[tuple[ir.Value, object], ir.Value] = {}

    def of(self, node: ir.Node, what: str, data: Array) -> ir.Value:
        """Add a constant, or reuse an equal one, so that shared weights stay shared."""
        data = np.ascontiguousarray(data)
        key = (data.dtype, data.shape, hashlib.sha256(data.view(np.uint8).data).digest())
        if key not in self._shared:
            self._shared[key] = self._editor.constant(f"{node.name}/{what}", data)
        return self._shared[key]

    def scales(self, node: ir.Node, scales: Array) -> ir.Value:
        """Add a layer's scales. Many of them are stored as bytes, where that is exact."""
        unit, multiples = in_bytes(scales)
        if scales.size < _WORTH_SHARING or not np.array_equal(multiples * unit, scales):
            return self.of(node, "scales", scales)
        cast = self._add(node, "Cast", [self.of(node, "scales", multiples)], "scales", to=_FLOAT)
        return self._add(node, "Mul", [cast, self.of(node, "unit", np.array(unit))], "scales")

    def operand(self, node: ir.Node, what: str, data: Array) -> ir.Value:
        """Add an integer kernel's int8 weights, under a name that no other kernel reads.

        With `session.x64quantprecision`, ONNX Runtime makes a uint8 copy of each kernel's weights
        and zero points, and fails if it meets a name twice. A Concat of one operand is folded into
        a new name on loading, so shared weights are still stored once.
        """
        if FLOAT_BIAS in self._plan.rewrites:  # TensorRT wants the constant itself
            return self._editor.constant(f"{node.name}/{what}", data)
        stored = alias = self.of(node, what, data)
        # The Concats form a chain, since the runtime would merge equal nodes.
        if earlier := self._last_alias.get((stored, node.graph)):
            alias = self._editor.value(node, "Concat", [earlier], f"{node.name}/{what}", axis=0)
        self._last_alias[stored, node.graph] = alias
        return alias

    def dequantized(
        self, node: ir.Node, what: str, stored: Array, scales: Array, axis: int
    ) -> ir.Value:
        """Add weights or a bias behind a DequantizeLinear, as a static layer's operand."""
        zeros = np.zeros(len(scales), stored.dtype)
        if stored.dtype == np.int8:
            integers = self.operand(node, what, stored)
            zero_points = self._editor.constant(f"{node.name}/{what}_zero_points", zeros)
        else:
            integers = self.of(node, what, stored)
            zero_points = self.of(node, f"{what}_zero_points", zeros)
        inputs = [integers, self.of(node, f"{what}_scales", scales), zero_points]
        return self._add(node, "DequantizeLinear", inputs, f"{what}_dequantized", axis=axis)

    def store_eight_bits(self, layer: Layer, node: ir.Node) -> None:
        """Store a node's weights in 8 bits, while it goes on computing in float."""
        for weights, integers, scales in stored_weights(layer, self._plan):
            restored = self._restored(node, integers, along_outputs(weights, scales))
            for slot in [
                position
                for position, value in enumerate(node.inputs)
                if name_of(value) == weights.name
            ]:
                node.replace_input_with(slot, restored)

    def store_four_bits(self, layer: Layer, node: ir.Node, folded: bool) -> None:
        """Store a node's weights in 4 bits, with a scale for each group of inputs.

        With `folded`, the runtime unpacks them once on loading. That is for rows that are outputs.
        """
        weights, scales = layer.weights, self._plan.layers[layer.name].weight_scales
        assert weights is not None
        assert scales is not None
        integers = weights.native(integer_weights(layer, self._plan)).astype(ml_dtypes.int4)
        block = weights.inputs // scales.shape[1]
        if folded:
            blocks = integers.reshape(len(integers), -1, block)
            inputs = [self._restored(node, blocks, scales[..., None])]
            inputs.append(self.of(node, "shape", np.array(weights.shape, np.int64)))
            slot = int(layer.role is not Role.EMBEDDING)
            node.replace_input_with(slot, self._add(node, "Reshape", inputs, "joined"))
            return
        steps = scales if weights.output_axis == 0 else scales.T
        inputs = [self.of(node, "weights", integers), self.of(node, "scales", steps)]
        blocking = {"axis": weights.input_axis, "block_size": block}
        restored = self._add(node, "DequantizeLinear", inputs, "restored", **blocking)
        node.replace_input_with(1, restored)

    def gather_integers(self, layer: Layer, node: ir.Node, mark: ir.Node) -> None:
        """Look up 8-bit rows and scale only those, so the embedding stays small in memory too.

        `mark` is the placeholder just after the Gather.
        """
        ((_, integers, scales),) = stored_weights(layer, self._plan)
        editor, name, rows = self._editor, name_of(node), node.outputs[0]
        node.replace_input_with(0, self.of(node, "weights", integers))
        inputs = [self.scales(node, scales[:, None]), node.inputs[1]]
        steps = editor.value(mark, "Gather", inputs, f"{name}/steps")
        cast = editor.add(mark, "Cast", [rows], f"{name}/cast", to=_FLOAT)
        result = editor.value(mark, "Mul", [cast.outputs[0], steps], f"{name}/restored")
        editor.hand_over(rows, result, spare=[cast])

    def _restored(self, node: ir.Node, integers: Array, steps: Array) -> ir.Value:
        """Dequantize with Cast and Mul, which are folded on loading, unlike DequantizeLinear."""
        cast = self._add(node, "Cast", [self.of(node, "weights", integers)], "cast", to=_FLOAT)
        return self._add(node, "Mul", [cast, self.scales(node, steps)], "restored")

    def _add(
        self, node: ir.Node, type: str, inputs: list[ir.Value], what: str, **attributes: Any
    ) -> ir.Value:
        return self._editor.value(node, type, inputs, f"{node.name}/{what}", **attributes)


def store_once(model: ir.Model) -> None:
    """Replace a constant that is another one reshaped or transposed with the nodes that make it."""
    editor, known = ModelEditor(model), dict[object, list[tuple[ir.Value, Array, bool]]]()
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if tensor is None or tensor.size < _WORTH_SHARING or value.is_graph_output():
            continue
        if tensor.dtype not in (_FLOAT, ir.DataType.INT8, ir.DataType.UINT8):
            continue
        values = tensor.numpy()
        for other, view, is_transposed in known.get(_beginning(values), ()):
            if np.array_equal(view, values.reshape(view.shape)):
                first, name = model.graph[0], f"{value.name}/shared"
                if is_transposed:
                    other = editor.value(first, "Transpose", [other], name)
                if view.shape != values.shape:
                    shape = editor.constant(name, np.array(values.shape, np.int64))
                    other = editor.value(first, "Reshape", [other, shape], name)
                value.replace_all_uses_with(other)
                break
        else:
            for view in (values, values.T) if values.ndim == 2 else (values,):
                known.setdefault(_beginning(view), []).append((value, view, view is not values))


def _beginning(values: Array) -> object:
    return values.dtype, values.size, values.flat[:64].tobytes()
