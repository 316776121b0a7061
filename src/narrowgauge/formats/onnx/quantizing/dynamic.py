"""Writes the kernels of dynamic quantization, which find their input's scale on each run."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.conversions import Conversions
from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, name_of, operand
from narrowgauge.formats.onnx.quantizing.operands import CONTRIB
from narrowgauge.formats.onnx.quantizing.weights import Constants
from narrowgauge.quantize.integers import stored_weights
from narrowgauge.quantize.network import Layer
from narrowgauge.quantize.plan import Plan

_LSTM_INPUTS = 8


class DynamicKernels:
    """Replaces float nodes with dynamic kernels, each of which keeps the node's name."""

    def __init__(
        self, editor: ModelEditor, constants: Constants, conversions: Conversions, plan: Plan
    ) -> None:
        self._editor, self._constants, self._conversions = editor, constants, conversions
        self._plan = plan

    def write(self, layer: Layer, node: ir.Node) -> None:
        """Replace a MatMul, an LSTM or an Attention with its dynamic form."""
        if not layer.runtime_operator:
            self._matmul(layer, node)
            return
        write = self._lstm if node.op_type == "LSTM" else self._attention
        inputs = write(layer, node)
        for slot, value in enumerate(inputs):
            self._editor.set_input(node, slot, value)
        node.domain, node.op_type = CONTRIB, layer.runtime_operator
        self._editor.graph.opset_imports.setdefault(CONTRIB, 1)

    def _matmul(self, layer: Layer, node: ir.Node) -> None:
        """Replace a MatMul or Gemm with an integer MatMul, its rescaling and its bias."""
        editor, name, bias = self._editor, name_of(node), self._plan.layers[layer.name].bias
        ((weights, integers, scales),) = stored_weights(layer, self._plan)
        stored, scale, zero_point = self._input(node)
        steps = self._constants.scales(node, scales)
        matrix = np.moveaxis(integers, weights.output_axis, -1)
        inputs = [stored, self._constants.operand(node, "weights", matrix), zero_point]
        product = editor.add(node, "MatMulInteger", [*inputs, self._zero(node)], name)
        sums = editor.value(node, "Cast", product.outputs, f"{name}/sums", to=ir.DataType.FLOAT)
        step = editor.value(node, "Mul", [scale, steps], f"{name}/step")
        result = editor.value(node, "Mul", [sums, step], f"{name}/scaled")
        if node.op_type == "Gemm" and bias is not None:
            addend = self._constants.of(node, "bias", bias)
            result = editor.value(node, "Add", [result, addend], f"{name}/biased")
        editor.hand_over(node.outputs[0], result)
        editor.remove(node)
        product.name = name

    def _attention(self, layer: Layer, node: ir.Node) -> list[ir.Value | None]:
        """Build the inputs of ONNX Runtime's QAttention."""
        ((_, integers, scales),) = stored_weights(layer, self._plan)
        stored, scale, zero_point = self._input(node)
        weights = self._constants.operand(node, "weights", integers)
        bias = self._constants.of(node, "bias", np.asarray(self._plan.layers[layer.name].bias))
        steps = self._constants.of(node, "scales", scales)
        mask, past = operand(node, 3), operand(node, 4)
        node.attributes.pop("qkv_hidden_sizes", None)
        return [stored, weights, bias, scale, steps, mask, zero_point, self._zero(node), past]

    def _lstm(self, layer: Layer, node: ir.Node) -> list[ir.Value | None]:
        """Build the inputs of ONNX Runtime's DynamicQuantizeLSTM."""
        inputs = [operand(node, slot) for slot in range(_LSTM_INPUTS)]
        for slot, (_, integers, scales) in enumerate(stored_weights(layer, self._plan), 1):
            inputs[slot] = self._constants.operand(node, "weights", integers.swapaxes(1, 2))
            steps = np.broadcast_to(scales, integers.shape[:2])
            zeros = self._editor.constant(f"{node.name}/zeros", np.zeros(steps.shape, np.int8))
            inputs += [self._constants.of(node, "scales", steps), zeros]
        node.attributes.pop("layout", None)
        return inputs

    def _input(self, node: ir.Node) -> tuple[ir.Value, ...]:
        assert node.inputs[0] is not None
        return self._conversions.dynamic(node.inputs[0], node)

    def _zero(self, node: ir.Node) -> ir.Value:
        """Build a zero point of 0. ONNX Runtime 1.23 needs one under `x64quantprecision`."""
        return self._editor.constant(f"{node.name}/weights_zero_point", np.zeros((), np.int8))
