"""Writes the canonical operators that passes add as standard ONNX ones, of opset 13 or later."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor
from narrowgauge.graph.editor import Node, Op

_TYPES = {
    Op.ADD: "Add",
    Op.MULTIPLY: "Mul",
    Op.DIVIDE: "Div",
    Op.PRODUCT: "MatMul",
    Op.LOG: "Log",
    Op.SQRT: "Sqrt",
    Op.FLOOR: "Floor",
    Op.MAXIMUM: "Max",
    Op.SOFTMAX: "Softmax",
}
_AXES_AS_INPUT = 18
"""The opset from which ReduceMax takes its axes as ReduceSum does."""
_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64


def spelled_out(editor: ModelEditor, node: Node, inputs: Sequence[ir.Value], rank: int) -> ir.Value:
    """Append the ONNX operators for a canonical node, and return its result, of this `rank`."""

    def add(type: str, *operands: Any, **attributes: Any) -> ir.Value:
        """Append one operator, with a constant for each plain operand, and return its result."""
        values = [
            operand
            if operand is None or isinstance(operand, ir.Value)
            else editor.constant(f"{node.name}/setting", np.asarray(operand, _type_of(operand)))
            for operand in operands
        ]
        outputs = 2 if type == "TopK" else 1
        return editor.add(None, type, values, node.name, outputs, **attributes).outputs[-1]

    def real_tokens() -> ir.Value:
        return add("Cast", add("Reshape", inputs[1], [-1]), to=ir.DataType.BOOL)

    data = inputs[0]
    match node.op:
        case Op.EQUAL:
            return add("Cast", add("Equal", *inputs), to=_FLOAT)
        case Op.TO_FLOAT:
            return add("Cast", data, to=_FLOAT)
        case Op.SUM:
            return add("ReduceSum", data, node.axes)
        case Op.MAX if editor.graph.opset_imports[""] < _AXES_AS_INPUT:
            return add("ReduceMax", data, axes=list(node.axes))
        case Op.MAX:
            return add("ReduceMax", data, node.axes)
        case Op.RANK:
            return add("TopK", data, node.sizes)
        case Op.GATHER_EACH:
            return add("GatherND", data, add("Unsqueeze", inputs[1], [2]), batch_dims=1)
        case Op.RESHAPE:
            return add("Reshape", data, node.sizes)
        case Op.TRANSPOSE:
            return add("Transpose", data, perm=list(node.axes))
        case Op.SLICE:
            ((axis, taken),) = node.slices.items()
            return add("Slice", data, [taken.start], [taken.stop], [axis])
        case Op.SHAPE:
            return add("Cast", add("Shape", data), to=_FLOAT)
        case Op.RESIZE if node.sizes and data.is_graph_input():
            # Unlike sizes, factors leave the batch open. They are rounded down.
            factors = np.ones(rank, np.float32)
            for axis, size in zip(node.axes, node.sizes, strict=True):
                factors[axis] = (size + 1e-3) / data.shape[axis]  # type: ignore[index,operator]
            return add("Resize", data, None, factors, mode="linear")
        case Op.RESIZE:
            (first, last), shape = node.axes, add("Shape", data)
            outer = [add("Slice", shape, [0], [first]), add("Slice", shape, [last + 1], [rank])]
            sides = node.sizes or add("Cast", inputs[1], to=_INT64)
            sizes = add("Concat", outer[0], sides, outer[1], axis=0)
            return add("Resize", data, None, None, sizes, mode="linear")
        case Op.PACK:
            rows = add("Reshape", data, [-1, *node.sizes])
            return add("Gather", rows, add("NonZero", real_tokens()))
        case Op.TRIM:
            mask = add("Cast", inputs[1], to=ir.DataType.INT32)
            lasts = add("ArgMax", mask, axis=1, keepdims=0, select_last_index=1)
            return add("Slice", data, [0], add("Add", add("ReduceMax", lasts), [1]), [1])
        case Op.UNTRIM:
            kept, whole = (add("Gather", add("Shape", tensor), 1) for tensor in inputs)
            places = add("Min", add("Range", 0, whole, 1), add("Sub", kept, 1))
            return add("Gather", data, places, axis=1)
        case Op.KEEP:
            places = add("Reshape", add("NonZero", inputs[1]), [-1])
            return add("Gather", data, places, axis=node.axes[0])
        case Op.UNPACK:
            counts = add("CumSum", add("Cast", real_tokens(), to=_INT64), np.array(0))
            places = add("Reshape", add("Sub", counts, [1]), add("Shape", inputs[1]))
            return add("Gather", add("Squeeze", data, [0]), places)
    return add(_TYPES[node.op], *inputs)


def _type_of(setting: Any) -> type:
    return np.float32 if np.asarray(setting).dtype.kind == "f" else np.int64
