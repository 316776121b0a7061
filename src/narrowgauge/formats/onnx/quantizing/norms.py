"""Finds a normalization's scale and bias, into which equalization folds at no cost."""

import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    operand,
    sole_reader,
)
from narrowgauge.graph.tensor import Array

Slot = tuple[ir.Node, int]


def scaling_slots(value: ir.Value) -> list[Slot]:
    """Find the constant operands that together scale a value's last axis. Most values have none."""
    node = value.producer()
    if node is None or value is not node.outputs[0]:
        return []
    if is_standard(node, "LayerNormalization", "RMSNormalization"):
        slots = [(node, slot) for slot in (1, 2) if operand(node, slot) is not None]
        fits = attribute(node, "axis", -1) == -1 and all(map(_holds_a_row, slots))
        return slots if fits else []
    rows = [slot for slot in range(len(node.inputs)) if _holds_a_row((node, slot))]
    if not is_standard(node, "Mul", "Add") or len(rows) != 1:
        return []
    if node.op_type == "Mul":
        return [(node, rows[0])]
    other = node.inputs[1 - rows[0]]
    before = scaling_slots(other) if other is not None and sole_reader(other) else []
    return [*before, (node, rows[0])] if before else []


def scale_operands(editor: ModelEditor, slots: list[Slot], factors: Array) -> None:
    """Multiply the constants that `scaling_slots` found, without touching shared ones."""
    for node, slot in slots:
        row = array_of(node.inputs[slot])
        assert row is not None
        node.replace_input_with(slot, editor.constant(f"{node.name}/smoothed", row * factors))


def _holds_a_row(slot: Slot) -> bool:
    value = slot[0].inputs[slot[1]]
    tensor = None if value is None else value.const_value
    return tensor is not None and tensor.dtype is ir.DataType.FLOAT and len(tensor.shape) == 1
