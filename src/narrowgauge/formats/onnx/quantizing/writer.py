"""Applying a Plan to a prepared model."""

import hashlib

import ml_dtypes
import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.conversions import Conversions
from narrowgauge.formats.onnx.quantizing.editor import Editor, is_standard, name_of, sole_reader
from narrowgauge.formats.onnx.quantizing.fusion import is_zero_padding
from narrowgauge.formats.onnx.quantizing.network import WEIGHTLESS, is_dilated, slope_and_offset
from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.integers import integer_bias, integer_weights
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.plan import Plan

PAD_INPUT_CHANNELS = "pad-input-channels"
"""ONNX Runtime's quickest convolution kernel wants input channels in fours."""
FLOAT_BIAS = "float-bias"
"""TensorRT scales biases itself."""
OPTIONS = (PAD_INPUT_CHANNELS, FLOAT_BIAS)

_FLOAT = ir.DataType.FLOAT


class Writer:
    """Edits the model in place."""

    def __init__(self, model: ir.Model, network: Network, plan: Plan) -> None:
        self._network = network
        self._plan = plan
        self._editor = Editor(model)
        self._conversions = Conversions(self._editor, plan)
        nodes = list(model.graph)
        self._nodes = {name_of(node): node for node in nodes}
        # A placeholder after each node marks where its output's conversions go.
        self._marks = {}
        for node in nodes:
            self._marks[node] = mark = ir.node("Mark", [], num_outputs=0, name="")
            model.graph.insert_after(node, mark)
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        self._last_alias: dict[ir.Value, ir.Value] = {}

    def apply(self) -> None:
        for layer in self._network.layers:
            if layer.name in self._plan.layers:
                self._write(layer)
        self._editor.graph.remove(list(self._marks.values()))
        self._conversions.fold_equalization()
        for layer in self._network.layers:
            node, chosen = self._nodes[layer.name], self._plan.layers.get(layer.name)
            if is_standard(node, "AveragePool") and not is_dilated(node):
                node.attributes.pop("dilations", None)  # its integer kernel refuses even ones
            if chosen is None:
                self._shield(layer, node)
            elif chosen.precision.is_static and chosen.float_output and layer.kind is Kind.MATMUL:
                self._keep_from_gemm(layer, node)
                self._keep_from_clamp(layer)

    def _write(self, layer: Layer) -> None:
        chosen, node = self._plan.layers[layer.name], self._nodes[layer.name]
        last = self._nodes[layer.folded[-1]] if layer.folded else node
        if not chosen.precision.computes_in_integers:
            self._store_weights(layer, node)
        elif chosen.precision is Precision.DYNAMIC:
            self._dynamic_matmul(layer, node, last)
        elif node.op_type == "Pad":
            self._pad(node)
        else:
            for slot, value in enumerate(node.inputs[: len(layer.inputs)]):
                assert value is not None
                node.replace_input_with(slot, self._conversions.restored(value, node))
            if layer.role is Role.WEIGHTED:
                self._static_weights(layer, node)
            elif node.op_type == "HardSigmoid":
                self._as_addition(layer, node)
            for output in () if chosen.float_output else last.outputs:
                self._conversions.quantize_output(output, self._marks[last])

    def _static_weights(self, layer: Layer, node: ir.Node) -> None:
        assert layer.weights is not None
        weights = layer.weights.native(integer_weights(layer, self._plan))
        missing = -layer.weights.inputs % 4
        paddable = layer.kind is Kind.CONVOLUTION and layer.weights.groups == 1
        if missing and paddable and PAD_INPUT_CHANNELS in self._plan.rewrites:
            weights = self._pad_channels(layer, node, weights, missing)
        scales = self._plan.layers[layer.name].weight_scales
        assert scales is not None
        node.replace_input_with(
            1, self._dequantized(node, "weights", weights, scales[:, 0], layer.weights.output_axis)
        )
        if layer.bias is None:
            return
        stays_an_add = node.op_type == "MatMul" and not self._may_become_gemm(node)
        if stays_an_add or FLOAT_BIAS in self._plan.rewrites:
            self._float_bias(layer, node)
        else:
            bias = self._dequantized(node, "bias", *integer_bias(layer, self._plan), axis=0)
            self._set_bias(layer, node, bias)

    def _may_become_gemm(self, product: ir.Node) -> bool:
        """ONNX Runtime joins a MatMul of rank 2, or of a fixed shape, with the Add after it.

        That Gemm runs in float unless its bias is int32.
        """
        shape = product.outputs[0].shape
        if shape is None or len(shape) == 2 or shape.is_static():
            return True
        return all(each.shape and each.shape.is_static() for each in self._editor.graph.inputs)

    def _keep_from_gemm(self, layer: Layer, product: ir.Node) -> None:
        """An addend that is not a bias cannot be int32, but a Sum is not joined."""
        if layer.bias is not None or FLOAT_BIAS in self._plan.rewrites:
            return
        add, shape = sole_reader(product.outputs[0]), product.outputs[0].shape
        if add is not None and is_standard(add, "Add") and (shape is None or len(shape) == 2):
            add.op_type = "Sum"

    def _keep_from_clamp(self, layer: Layer) -> None:
        """A clamp that the next conversion does not make redundant would leave it in float."""
        clamp = sole_reader(self._nodes[(layer.name, *layer.folded)[-1]].outputs[0])
        if clamp is None or not is_standard(clamp, "Clip", "Relu"):
            return
        scale = self._plan.scales.get(name_of(clamp.outputs[0]))
        if scale and (clamp.op_type == "Clip" or scale.zero_point):
            self._set_apart(clamp)

    def _pad_channels(self, layer: Layer, node: ir.Node, weights: Array, missing: int) -> Array:
        amounts = np.zeros((2, weights.ndim), np.int64)
        amounts[1, 1] = missing
        tensor, restored = layer.inputs[0], node.inputs[0]
        assert restored is not None
        maker = restored.producer()
        assert maker is not None
        inputs = [maker.inputs[0], self._constant(node, "padding", amounts.ravel())]
        padded = self._editor.value(node, "Pad", inputs, f"{node.name}/padded")
        node.replace_input_with(0, self._conversions.dequantize(padded, tensor, node))
        return np.pad(weights, amounts.T)

    def _dynamic_matmul(self, layer: Layer, node: ir.Node, last: ir.Node) -> None:
        chosen, data, editor = self._plan.layers[layer.name], node.inputs[0], self._editor
        assert data is not None
        assert chosen.weight_scales is not None
        stored, scale, zero_point = self._conversions.dynamic(data, node)
        steps = self._constant(node, "scales", chosen.weight_scales[:, 0])
        weights = self._operand(node, "weights", integer_weights(layer, self._plan)[:, 0].T)
        name = name_of(node)
        # It is optional, but ONNX Runtime 1.23 aborts without it under `session.x64quantprecision`.
        zero = editor.constant(f"{name}/weights_zero_point", np.zeros((), np.int8))
        product = editor.add(node, "MatMulInteger", [stored, weights, zero_point, zero], name)
        sums = editor.value(node, "Cast", product.outputs, f"{name}/sums", to=_FLOAT)
        step = editor.value(node, "Mul", [scale, steps], f"{name}/step")
        result = editor.value(node, "Mul", [sums, step], f"{name}/scaled")
        if node.op_type == "Gemm" and chosen.bias is not None:
            bias = self._constant(node, "bias", chosen.bias)
            result = editor.value(node, "Add", [result, bias], f"{name}/biased")
        elif last is not node:
            self._float_bias(layer, node)
        editor.hand_over(node.outputs[0], result)
        editor.remove(node)
        product.name = name

    def _store_weights(self, layer: Layer, node: ir.Node) -> None:
        """Cast and Mul, unlike DequantizeLinear, are folded on loading, so this costs no time."""
        chosen, editor, name = self._plan.layers[layer.name], self._editor, name_of(node)
        assert layer.weights is not None
        assert chosen.weight_scales is not None
        integers, scales = integer_weights(layer, self._plan), chosen.weight_scales
        weights = layer.weights.native(integers)
        if chosen.precision is Precision.INT4_WEIGHTS:
            weights = weights.astype(ml_dtypes.int4)
            block = layer.weights.inputs // scales.shape[1]
            steps = scales if layer.weights.output_axis == 0 else scales.T
            if layer.role is not Role.EMBEDDING:
                inputs = [
                    self._constant(node, "weights", weights),
                    self._constant(node, "scales", steps),
                ]
                axis = layer.weights.input_axis
                restored = editor.value(
                    node,
                    "DequantizeLinear",
                    inputs,
                    f"{name}/restored",
                    axis=axis,
                    block_size=block,
                )
                node.replace_input_with(1, restored)
                self._float_bias(layer, node)
                return
            weights, steps = weights.reshape(len(weights), -1, block), steps[..., None]
        else:
            others = tuple(set(range(weights.ndim)) - {layer.weights.output_axis})
            steps = np.expand_dims(scales[:, 0], others)
        stored = self._constant(node, "weights", weights)
        cast = editor.value(node, "Cast", [stored], f"{name}/cast", to=_FLOAT)
        factors = self._constant(node, "scales", steps)
        restored = editor.value(node, "Mul", [cast, factors], f"{name}/restored")
        if weights.shape != layer.weights.shape:
            shape = self._constant(node, "shape", np.array(layer.weights.shape, np.int64))
            restored = editor.value(node, "Reshape", [restored, shape], f"{name}/joined")
        node.replace_input_with(0 if layer.role is Role.EMBEDDING else 1, restored)
        self._float_bias(layer, node)

    def _float_bias(self, layer: Layer, node: ir.Node) -> None:
        values = self._plan.layers[layer.name].bias
        if values is not None:
            self._set_bias(layer, node, self._constant(node, "bias", values))

    def _set_bias(self, layer: Layer, node: ir.Node, bias: ir.Value) -> None:
        holder, slot = node, 2
        if node.op_type == "MatMul":
            holder = self._nodes[layer.folded[0]]
            slot = 1 if holder.inputs[0] is node.outputs[0] else 0
        self._editor.set_input(holder, slot, bias)

    def _pad(self, node: ir.Node) -> None:
        """Runtimes do not fuse a Pad with its conversions, so it works on the integers itself."""
        data, output, name = node.inputs[0], node.outputs[0], name_of(node)
        assert data is not None
        fill = self._conversions.parameters(name_of(data))[1] if is_zero_padding(node) else None
        inputs = [self._conversions.stored(data, node), node.inputs[1], fill, *node.inputs[3:]]
        padded = self._editor.add(node, "Pad", inputs, name)
        padded.attributes.update(node.attributes)
        self._conversions.adopt(output, padded, node)
        self._editor.remove(node)
        padded.name = name

    def _as_addition(self, layer: Layer, node: ir.Node) -> None:
        """HardSigmoid has no integer kernel, but its slope fits a scale, and its range clamps."""
        restored = node.inputs[0].producer() if node.inputs[0] is not None else None
        assert restored is not None
        (slope, offset), (stored, _, zero_point) = slope_and_offset(node), restored.inputs
        step = np.array(slope * self._plan.scales[layer.inputs[0]].scale, np.float32)
        one, zero = (np.array(each, self._plan.activation_type) for each in (1, 0))
        addends = {
            "sloped": (stored, step, zero_point),
            "offset": (one, np.array(offset, np.float32), zero),
        }
        for slot, (what, operands) in enumerate(addends.items()):
            name, editor = f"{node.name}/{what}", self._editor
            inputs = [
                editor.constant(name, e) if isinstance(e, np.ndarray) else e for e in operands
            ]
            editor.set_input(node, slot, editor.value(node, "DequantizeLinear", inputs, name))
        node.op_type = "Add"
        node.attributes.clear()

    def _shield(self, layer: Layer, node: ir.Node) -> None:
        """ONNX Runtime would quantize a float layer that it finds between two conversions."""
        weighted = is_standard(node, "Conv", "ConvTranspose", "Gemm")
        unfit = is_standard(node, "AveragePool") and layer.role is Role.OPAQUE
        if not (weighted or unfit) or node.inputs[0] is None:
            return
        maker = node.inputs[0].producer()
        while maker is not None and WEIGHTLESS.get(maker.op_type, (None,))[0] is Role.MOVE:
            maker = maker.inputs[0].producer() if maker.inputs[0] is not None else None
        if is_standard(maker, "DequantizeLinear"):
            self._set_apart(node)

    def _set_apart(self, node: ir.Node) -> None:
        """Unlike an Identity, a Sum of one operand survives the runtime's optimizer."""
        copy = self._editor.value(node, "Sum", node.inputs[:1], f"{node.name}/in_float")
        node.replace_input_with(0, copy)

    def _dequantized(
        self, node: ir.Node, what: str, stored: Array, scales: Array, axis: int
    ) -> ir.Value:
        zeros = np.zeros(len(scales), stored.dtype)
        if stored.dtype == np.int8:
            integers = self._operand(node, what, stored)
            zero_points = self._editor.constant(f"{node.name}/{what}_zero_points", zeros)
        else:
            integers = self._constant(node, what, stored)
            zero_points = self._constant(node, f"{what}_zero_points", zeros)
        inputs = [integers, self._constant(node, f"{what}_scales", scales), zero_points]
        name = f"{node.name}/{what}_dequantized"
        return self._editor.value(node, "DequantizeLinear", inputs, name, axis=axis)

    def _operand(self, node: ir.Node, what: str, data: Array) -> ir.Value:
        """An integer kernel's int8 weights, under a name that no other kernel reads.

        With `session.x64quantprecision`, ONNX Runtime makes a uint8 twin of each kernel's weights
        and zero points, and fails if it meets a name twice. A Concat of one operand is folded
        into a new name on loading, so shared weights are still stored once.
        """
        if self._plan.activation_type == "int8":  # TensorRT wants the constant itself
            return self._editor.constant(f"{node.name}/{what}", data)
        stored = alias = self._constant(node, what, data)
        if earlier := self._last_alias.get(stored):  # in a chain, since equal nodes are merged
            alias = self._editor.value(node, "Concat", [earlier], f"{node.name}/{what}", axis=0)
        self._last_alias[stored] = alias
        return alias

    def _constant(self, node: ir.Node, what: str, data: Array) -> ir.Value:
        """Equal constants are stored once, so that shared weights stay shared."""
        data = np.ascontiguousarray(data)
        key = (data.dtype, data.shape, hashlib.sha256(data.view(np.uint8).data).digest())
        if key not in self._shared:
            self._shared[key] = self._editor.constant(f"{node.name}/{what}", data)
        return self._shared[key]
