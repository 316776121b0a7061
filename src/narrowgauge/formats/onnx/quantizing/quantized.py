"""Recognises what is already quantized in a partly quantized or quantization-aware model."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of, fold
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    is_standard,
    name_of,
    open_nodes,
    operand,
)
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS
from narrowgauge.passes.layers import rounded_range

_KERNELS = (
    *("QLinearConv", "QLinearMatMul", "Integer", "NBits", "Bnb4", "QGemm", "QAttention"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
)
_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_BYTES = (np.int8, np.uint8)


def is_quantized(node: ir.Node) -> bool:
    """Say whether a node is an integer kernel, or reads weights that were rounded."""
    if any(part in node.op_type for part in _KERNELS):
        return True
    return node.op_type in WITH_WEIGHTS and any(map(_is_rounded_constant, node.inputs[:2]))


def _is_rounded_constant(value: ir.Value | None) -> bool:
    """Say whether a value is a constant that has passed through a DequantizeLinear."""
    passed = set[str]()
    while value and (maker := value.producer()):
        if maker.op_type not in (*_CONVERSIONS, "Transpose", "Reshape", "Concat", "Cast"):
            break
        passed.add(maker.op_type)
        value = maker.inputs[0]
    return "DequantizeLinear" in passed and constant_of(value) is not None


def fold_quantized_weights(model: ir.Model) -> bool:
    """Round the float weights that training left behind a QuantizeLinear, as loading would."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        if not is_standard(node, "QuantizeLinear") or node.outputs[0].is_graph_output():
            continue
        inputs = [array_of(value) for value in node.inputs]
        if all(array is not None for array in inputs):
            # The reference has this operator only from opset 19, where it means the same.
            results = fold(node, inputs, max(model.opset_imports[""], 19), 0)
            if results and results[0].dtype in _BYTES:
                editor.hand_over(node.outputs[0], editor.constant("constant", results[0]))
                editor.remove(node)
                changed = True
    return changed


def rounded_ranges(graph: ir.Graph) -> dict[str, tuple[float, float]]:
    """Return the range of each activation that comes from a QDQ node, or goes only to one."""
    ranges = {}
    for node in (candidate for candidate in graph if candidate.op_type in _CONVERSIONS):
        scale, zero = (array_of(operand(node, slot)) for slot in (1, 2))
        if scale is None or zero is None or scale.size > 1 or zero.dtype not in _BYTES:
            continue
        value = node.inputs[0] if node.op_type == "QuantizeLinear" else node.outputs[0]
        assert value is not None
        if value is node.outputs[0] or len(value.uses()) == 1:
            ranges[name_of(value)] = rounded_range(zero.dtype.name, scale.item(), zero.item())
    return ranges
