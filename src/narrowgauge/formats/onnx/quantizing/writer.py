"""Applies a Plan to a prepared ONNX model."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.accelerators import HTP_OPERATORS
from narrowgauge.formats.onnx.quantizing.blocks import as_matmul_n_bits
from narrowgauge.formats.onnx.quantizing.conversions import Conversions
from narrowgauge.formats.onnx.quantizing.dynamic import DynamicKernels
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    attribute,
    is_standard,
    name_of,
    sole_reader,
)
from narrowgauge.formats.onnx.quantizing.fusion import is_zero_padding
from narrowgauge.formats.onnx.quantizing.network import WEIGHTLESS, is_dilated, slope_and_offset
from narrowgauge.formats.onnx.quantizing.weights import FLOAT_BIAS, Constants
from narrowgauge.formats.onnx.view import graphs_of
from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.float16 import MATMUL_N_BITS, has_block_kernel
from narrowgauge.quantize.integers import integer_bias, integer_weights
from narrowgauge.quantize.network import QUANTIZED, Layer, Network, Role
from narrowgauge.quantize.plan import LayerPlan, Plan
from narrowgauge.quantize.source import FUSE_ATTENTION

PAD_INPUT_CHANNELS = "pad-input-channels"
"""The rewrite that pads input channels to a multiple of four, for the fastest Conv kernel."""
GATHER_INTEGERS = "gather-integers"
"""The rewrite that scales an embedding's rows after the lookup, and not on loading."""
STORE_ONCE = "store-once"
"""The rewrite that stores tied weights once, although layers read them in different layouts."""
FOLD_FOUR_BITS = "fold-four-bits"
"""The rewrite that unpacks a Gemm's transposed 4-bit weights on loading. No kernel reads them."""
OPTIONS = (
    PAD_INPUT_CHANNELS,
    FLOAT_BIAS,
    GATHER_INTEGERS,
    STORE_ONCE,
    FOLD_FOUR_BITS,
    FUSE_ATTENTION,
    HTP_OPERATORS,
    MATMUL_N_BITS,
)

_SMALL_KERNEL = 8192


class OnnxPlanWriter:
    """Edits a model in place, as a Plan says."""

    def __init__(self, model: ir.Model, network: Network, plan: Plan) -> None:
        self._network = network
        self._plan = plan
        self._editor = ModelEditor(model)
        self._conversions = Conversions(self._editor, plan)
        self._int16_conversions = Conversions(self._editor, plan, in_int16=True)
        self._constants = Constants(self._editor, plan)
        self._dynamic = DynamicKernels(self._editor, self._constants, self._conversions, plan)
        # A subgraph that was not opened may repeat a name of the main graph.
        nodes = [node for graph in reversed(graphs_of(model)) for node in graph]
        self._nodes = {name_of(node): node for node in nodes}
        # A placeholder after each node marks where its output's conversions go.
        self._marks = {node: ir.node("Mark", [], num_outputs=0, name="") for node in nodes}
        for node, mark in self._marks.items():
            node.append(mark)

    def apply(self) -> None:
        """Write the planned layers, and shield the rest from the runtime's optimizer."""
        for layer in self._network.layers:
            if self._quantized(layer):
                self._write(layer)
            elif skip := self._plan.skips.get(layer.name):
                node = self._nodes[layer.name]
                self._round_input(node, layer.inputs.index(skip), self._conversions)
        for mark in self._marks.values():
            self._editor.remove(mark)
        self._conversions.fold_equalization()
        self._int16_conversions.fold_equalization()
        for layer in self._network.layers:
            node, chosen = self._nodes[layer.name], self._quantized(layer)
            if is_standard(node, "AveragePool") and not is_dilated(node):
                node.attributes.pop("dilations", None)  # its integer kernel refuses even ones
            if chosen is None:
                self._shield(layer, node)
            elif chosen.precision.is_static and chosen.float_output and layer.kind is Kind.MATMUL:
                self._keep_from_gemm(layer, node)
                self._keep_from_clamp(layer)

    def _quantized(self, layer: Layer) -> LayerPlan | None:
        """Return the layer's plan, unless it stays in float32 or float16."""
        chosen = self._plan.layers.get(layer.name)
        return None if chosen is None or chosen.precision is Precision.FLOAT16 else chosen

    def _write(self, layer: Layer) -> None:
        """Write one layer in its planned precision."""
        chosen, node = self._plan.layers[layer.name], self._nodes[layer.name]
        last = self._nodes[layer.folded[-1]] if layer.folded else node
        is_wide = chosen.precision is Precision.INT16_ACTIVATIONS
        conversions = self._int16_conversions if is_wide else self._conversions
        is_for_cpu = HTP_OPERATORS not in self._plan.rewrites
        if not chosen.precision.computes_in_integers:
            self._store_weights(layer, node)
        elif chosen.precision is Precision.DYNAMIC:
            if last is not node:
                self._float_bias(layer, node)
            self._dynamic.write(layer, node)
        elif node.op_type == "Pad" and is_for_cpu:
            self._pad(node)
        else:
            for slot in range(len(layer.inputs)):
                self._round_input(node, slot, conversions)
            if layer.role is Role.WEIGHTED:
                self._static_weights(layer, node)
            elif node.op_type == "HardSigmoid" and is_for_cpu:
                self._as_addition(layer, node)
            for output in () if chosen.float_output else last.outputs:
                conversions.quantize_output(output, self._marks[last])

    def _round_input(self, node: ir.Node, slot: int, conversions: Conversions) -> None:
        value = node.inputs[slot]
        assert value is not None
        node.replace_input_with(slot, conversions.restored(value, node))

    def _static_weights(self, layer: Layer, node: ir.Node) -> None:
        """Give a statically quantized layer its integer weights and bias."""
        assert layer.weights is not None
        weights = layer.weights.native(integer_weights(layer, self._plan))
        missing = -layer.weights.inputs % 4
        paddable = layer.kind is Kind.CONVOLUTION and layer.weights.groups == 1
        # One channel would grow fourfold, which is much of the file for a Fourier basis.
        paddable &= layer.weights.inputs >= 3 or layer.weights.size <= _SMALL_KERNEL
        if missing and paddable and PAD_INPUT_CHANNELS in self._plan.rewrites:
            weights = self._pad_channels(layer, node, weights, missing)
        scales = self._plan.layers[layer.name].weight_scales
        assert scales is not None
        node.replace_input_with(
            1,
            self._constants.dequantized(
                node, "weights", weights, scales[:, 0], layer.weights.output_axis
            ),
        )
        if layer.bias is None:
            return
        stays_an_add = node.op_type == "MatMul" and not self._may_become_gemm(node)
        if stays_an_add or FLOAT_BIAS in self._plan.rewrites:
            self._float_bias(layer, node)
        else:
            bias = self._constants.dequantized(
                node, "bias", *integer_bias(layer, self._plan), axis=0
            )
            self._set_bias(layer, node, bias)

    def _may_become_gemm(self, product: ir.Node) -> bool:
        """Say whether ONNX Runtime may fuse a MatMul with the Add after it into a Gemm.

        That Gemm runs in float unless its bias is int32.
        """
        shape = product.outputs[0].shape
        if shape is None or len(shape) == 2 or shape.is_static():
            return True
        return all(value.shape and value.shape.is_static() for value in self._editor.graph.inputs)

    def _keep_from_gemm(self, layer: Layer, product: ir.Node) -> None:
        """Turn the Add after a MatMul into a Sum, which is not fused, if its addend is no bias."""
        if layer.bias is not None or FLOAT_BIAS in self._plan.rewrites:
            return
        add, shape = sole_reader(product.outputs[0]), product.outputs[0].shape
        if add is not None and is_standard(add, "Add") and (shape is None or len(shape) == 2):
            add.op_type = "Sum"

    def _keep_from_clamp(self, layer: Layer) -> None:
        """Separate a layer from a clamp that the runtime would fuse, leaving the layer in float."""
        clamp = sole_reader(self._nodes[(layer.name, *layer.folded)[-1]].outputs[0])
        if clamp is None or not is_standard(clamp, "Clip", "Relu"):
            return
        scale = self._plan.scales.get(name_of(clamp.outputs[0]))
        if scale and (clamp.op_type == "Clip" or scale.zero_point not in (0, -128)):
            self._set_apart(clamp)

    def _pad_channels(self, layer: Layer, node: ir.Node, weights: Array, missing: int) -> Array:
        """Pad a convolution's input with zero channels, and return its weights padded to match."""
        amounts = np.zeros((2, weights.ndim), np.int64)
        amounts[1, 1] = missing
        tensor, restored = layer.inputs[0], node.inputs[0]
        assert restored is not None
        maker = restored.producer()
        assert maker is not None
        inputs = [maker.inputs[0], self._constants.of(node, "padding", amounts.ravel())]
        padded = self._editor.value(node, "Pad", inputs, f"{node.name}/padded")
        node.replace_input_with(0, self._conversions.dequantize(padded, tensor, node))
        return np.pad(weights, amounts.T)

    def _store_weights(self, layer: Layer, node: ir.Node) -> None:
        """Store a float layer's weights in 8 or 4 bits."""
        if has_block_kernel(layer, self._plan):
            self._float_bias(layer, node)
            as_matmul_n_bits(self._editor, self._constants, layer, node, self._plan)
            return
        if self._plan.layers[layer.name].precision is Precision.INT4_WEIGHTS:
            unfused = attribute(node, "transB") and FOLD_FOUR_BITS in self._plan.rewrites
            self._constants.store_four_bits(layer, node, unfused or layer.role is Role.EMBEDDING)
        elif layer.role is Role.EMBEDDING and GATHER_INTEGERS in self._plan.rewrites:
            self._constants.gather_integers(layer, node, self._marks[node])
        else:
            self._constants.store_eight_bits(layer, node)
        self._float_bias(layer, node)

    def _float_bias(self, layer: Layer, node: ir.Node) -> None:
        values = self._plan.layers[layer.name].bias
        if values is not None:
            self._set_bias(layer, node, self._constants.of(node, "bias", values))

    def _set_bias(self, layer: Layer, node: ir.Node, bias: ir.Value) -> None:
        """Set the bias of a Conv or Gemm, or of the Add that follows a MatMul."""
        holder, slot = node, 2
        if node.op_type == "MatMul":
            holder = self._nodes[layer.folded[0]]
            slot = 1 if holder.inputs[0] is node.outputs[0] else 0
        self._editor.set_input(holder, slot, bias)

    def _pad(self, node: ir.Node) -> None:
        """Make a Pad work on the integers, since runtimes do not fuse it with its QDQ nodes."""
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
        """Write HardSigmoid as an integer Add, whose scale is its slope and whose range clamps."""
        restored = node.inputs[0].producer() if node.inputs[0] is not None else None
        assert restored is not None
        (slope, offset), (stored, _, zero_point) = slope_and_offset(node), restored.inputs
        step = np.array(slope * self._plan.scales[layer.inputs[0]].scale, np.float32)
        one, zero = (np.array(number, self._plan.activation_type) for number in (1, 0))
        addends = {
            "sloped": (stored, step, zero_point),
            "offset": (one, np.array(offset, np.float32), zero),
        }
        for slot, (what, operands) in enumerate(addends.items()):
            name, editor = f"{node.name}/{what}", self._editor
            inputs = [
                editor.constant(name, operand) if isinstance(operand, np.ndarray) else operand
                for operand in operands
            ]
            editor.set_input(node, slot, editor.value(node, "DequantizeLinear", inputs, name))
        node.op_type = "Add"
        node.attributes.clear()

    def _shield(self, layer: Layer, node: ir.Node) -> None:
        """Keep a float layer in float. Between two QDQ pairs, ONNX Runtime would quantize it."""
        weighted = is_standard(node, "Conv", "ConvTranspose", "Gemm")
        unfit = is_standard(node, "AveragePool") and layer.role is Role.OPAQUE
        if not (weighted or unfit) or node.inputs[0] is None or layer.obstacle == QUANTIZED:
            return
        maker = node.inputs[0].producer()
        while maker is not None and WEIGHTLESS.get(maker.op_type, (None,))[0] is Role.MOVE:
            maker = maker.inputs[0].producer() if maker.inputs[0] is not None else None
        if is_standard(maker, "DequantizeLinear"):
            self._set_apart(node)

    def _set_apart(self, node: ir.Node) -> None:
        """Put a Sum of one operand after a node. Unlike an Identity, it survives the optimizer."""
        # The HTP has no such Sum.
        kind, count = ("Max", 2) if HTP_OPERATORS in self._plan.rewrites else ("Sum", 1)
        copy = self._editor.value(node, kind, [node.inputs[0]] * count, f"{node.name}/in_float")
        node.replace_input_with(0, copy)
