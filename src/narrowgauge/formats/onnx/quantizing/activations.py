"""Rewrites hard-swish as a Mul by a HardSigmoid, its only ONNX form that runs in integers.

The other formats' converters give it an operator of its own, with an integer kernel.
"""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    is_standard,
    name_of,
    open_nodes,
    operand,
    sole_reader,
)


def gate_hard_swish(model: ir.Model) -> bool:
    """Rewrite HardSwish, and Clip(x + 3, 0, 6) with its division by 6 before or after the Mul."""
    editor, changed = ModelEditor(model), False
    for node in open_nodes(model):
        data = operand(node, 0)
        if is_standard(node, "HardSwish") and data and data.dtype is ir.DataType.FLOAT:
            gate = editor.add(node, "HardSigmoid", [data], f"{node.name}/gate", alpha=1 / 6)
            node.op_type, changed = "Mul", True
            editor.set_input(node, 1, gate.outputs[0])
        elif chain := _spelled_out(node):
            data, division = chain
            gate = editor.add(node, "HardSigmoid", [data], name_of(node), alpha=1 / 6)
            node.outputs[0].replace_all_uses_with(gate.outputs[0])
            editor.remove(node)
            gate.name, changed = name_of(node), True
            undivided = next(value for value in division.inputs if array_of(value) is None)
            assert undivided is not None
            editor.hand_over(division.outputs[0], undivided)
            editor.remove(division)
    return changed


def _spelled_out(clip: ir.Node) -> tuple[ir.Value, ir.Node] | None:
    """Return the x of a Clip that is part of a hard-swish, and the node that divides by 6."""
    if not (is_standard(clip, "Clip") and _is(operand(clip, 1), 0) and _is(operand(clip, 2), 6)):
        return None
    add = clip.inputs[0].producer() if clip.inputs[0] is not None else None
    data = _other_operand(add, "Add", 3)
    after = sole_reader(clip.outputs[0])
    if data is None or after is None or array_of(data) is not None:
        return None
    is_product = is_standard(after, "Mul") and all(
        array_of(value) is None for value in after.inputs
    )
    last = sole_reader(after.outputs[0]) if is_product else after
    if last is None:
        return None
    divides = is_standard(last, "Div") and _is(last.inputs[1], 6)
    return (data, last) if divides or _other_operand(last, "Mul", 1 / 6) else None


def _other_operand(node: ir.Node | None, type: str, number: float) -> ir.Value | None:
    """Return a node's other operand, if the node has this type and one operand is the number."""
    if node is None or not is_standard(node, type):
        return None
    first, second = node.inputs
    return first if _is(second, number) else second if _is(first, number) else None


def _is(value: ir.Value | None, number: float) -> bool:
    """Say whether a value is this number, as a scalar or as Paddle's vector of one."""
    constant = array_of(value)
    if constant is None or constant.dtype != np.float32 or constant.shape not in ((), (1,)):
        return False
    return bool(np.isclose(constant.item(), number, rtol=1e-5, atol=0))
