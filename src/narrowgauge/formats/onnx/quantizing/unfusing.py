"""Takes a Conv or MatMul out of a fused operator that has no integer form as a whole.

ONNX Runtime fuses again, on loading, whatever stays in float.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    open_nodes,
    operand,
)
from narrowgauge.formats.onnx.quantizing.operands import CONTRIB, float_constant

# The attributes that a fused activation's parameters stand for. Clip's are inputs.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Clip": ("min", "max"),
}


def unfuse(model: ir.Model) -> bool:
    """Split the FusedConv, FusedGemm and FusedMatMul of a model that ONNX Runtime optimized."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        if node.domain != CONTRIB or (weights := float_constant(operand(node, 1))) is None:
            continue
        activation = attribute(node, "activation", "Relu")
        swaps_data = any(
            attribute(node, f"trans{operand_name}") for operand_name in ("A", "BatchA", "BatchB")
        )
        if node.op_type in ("FusedConv", "FusedGemm") and activation in _ACTIVATIONS:
            _unfuse_activation(editor, node)
            changed = True
        elif node.op_type == "FusedMatMul" and len(weights.shape) == 2 and not swaps_data:
            matrix = weights.numpy().T if attribute(node, "transB") else weights.numpy()
            scaled = matrix * np.float32(attribute(node, "alpha", 1))
            node.replace_input_with(1, editor.constant(f"{node.name}/weights", scaled))
            node.domain, node.op_type, changed = "", "MatMul", True
            node.attributes.clear()
    return changed


def _unfuse_activation(editor: ModelEditor, node: ir.Node) -> None:
    """Split a fused node into its plain form, any addition, and its activation."""
    activation, addend = attribute(node, "activation"), operand(node, 3)
    named = (attribute(node, f"activation_{parameter}") for parameter in ("alpha", "beta"))
    numbers = attribute(node, "activation_params") or [
        given for given in named if given is not None
    ]
    for name in [key for key in node.attributes if key.startswith("activation")]:
        del node.attributes[name]
    node.domain, node.op_type = "", node.op_type.removeprefix("Fused")
    node.resize_inputs(min(len(node.inputs), 3))
    result = node.outputs[0]
    if addend is not None:
        result = _followed(editor, result, "Add", addend)
    if activation == "Clip":
        _followed(editor, result, "Clip", *numbers)
    elif activation:
        settings = dict(zip(_ACTIVATIONS[activation], numbers, strict=False))
        _followed(editor, result, activation, **settings)


def split_gemm(model: ir.Model) -> bool:
    """Rewrite as an Einsum each Gemm with transposed data, weights first, or a non-bias addend."""
    editor, changed = ModelEditor(model), False
    for node in [candidate for candidate in open_nodes(model) if is_standard(candidate, "Gemm")]:
        first, second = (float_constant(value) is not None for value in node.inputs[:2])
        addend, bias = operand(node, 2), array_of(operand(node, 2))
        has_row = addend is None or (bias is not None and (bias.ndim < 2 or len(bias) == 1))
        if first == second or (second and has_row and not attribute(node, "transA")):
            continue
        alpha, beta = (attribute(node, key, 1.0) for key in ("alpha", "beta"))
        left = "km" if attribute(node, "transA") else "mk"
        right = "nk" if attribute(node, "transB") else "kn"
        node.attributes.clear()
        node.attributes.add(ir.AttrString("equation", f"{left},{right}->mn"))
        node.resize_inputs(2)
        node.op_type, result, changed = "Einsum", node.outputs[0], True
        if alpha != 1:
            result = _followed(editor, result, "Mul", alpha)
        if addend is not None and beta != 1:
            factor = editor.constant(f"{node.name}/beta", np.array(beta, np.float32))
            addend = editor.value(node, "Mul", [addend, factor], f"{node.name}/addend")
        if addend is not None:
            _followed(editor, result, "Add", addend)
    return changed


def _followed(
    editor: ModelEditor, value: ir.Value, type: str, *others: ir.Value | float, **attributes: Any
) -> ir.Value:
    """Insert a node after the value, whose result takes the value's name and readers."""
    maker = value.producer()
    assert maker is not None
    name = f"{maker.name}/{type}"
    inputs = [
        source
        if isinstance(source, ir.Value)
        else editor.constant(name, np.array(source, np.float32))
        for source in (value, *others)
    ]
    node = editor.add(maker, type, inputs, name, **attributes)
    maker.append(node)
    editor.hand_over(value, node.outputs[0], spare=[node])
    return node.outputs[0]
