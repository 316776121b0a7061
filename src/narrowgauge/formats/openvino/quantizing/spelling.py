"""Writes the canonical operators that passes add as OpenVINO layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowgauge.formats.openvino.document import End
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.graph.editor import Node, Op

_TYPES = {
    Op.ADD: "Add",
    Op.MULTIPLY: "Multiply",
    Op.DIVIDE: "Divide",
    Op.PRODUCT: "MatMul",
    Op.LOG: "Log",
    Op.SQRT: "Sqrt",
    Op.FLOOR: "Floor",
    Op.MAXIMUM: "Maximum",
}
_LENGTH_STEP = 8
"""A trimmed text keeps a multiple of this many tokens: OpenVINO compiles anew for each length."""
_BILINEAR = {
    "mode": "linear_onnx",
    "shape_calculation_mode": "sizes",
    "coordinate_transformation_mode": "half_pixel",
}


def spelled_out(
    editor: LayerEditor, node: Node, inputs: Sequence[End], sizes: Sequence[int]
) -> End:
    """Add the node's layers, and give its result, which has these sizes."""

    def add(
        type: str, *operands: Any, dims: Sequence[int | str] = sizes, of: str = "FP32", **data: str
    ) -> End:
        """Add one layer, with a constant for each plain operand."""
        ends = [
            editor.constant(f"{node.name}/setting", np.array(operand, np.int64))
            if isinstance(operand, list | int)
            else operand
            for operand in operands
        ]
        return editor.add(type, node.name, ends, dims, of, **data)

    def reshaped(source: End, target: Any, dims: Sequence[int], zero: str = "false") -> End:
        return add("Reshape", source, target, dims=dims, of=precision(source), special_zero=zero)

    def precision(source: End) -> str:
        return editor.network.port(source).attrib["precision"]

    def real_tokens() -> End:
        return editor.convert(reshaped(inputs[1], [-1], [-1]), node.name, "BOOL")

    def length_of(source: End) -> End:
        rank = len(editor.sizes(source))
        shape = add("ShapeOf", source, dims=[rank], of="I64", output_type="i64")
        return add("Gather", shape, 1, 0, dims=[], of="I64", batch_dims="0")

    data, axes = inputs[0], list(node.axes)
    match node.op:
        case Op.EQUAL:
            return editor.convert(add("Equal", *inputs, of="BOOL"), node.name)
        case Op.TO_FLOAT:
            return editor.convert(data, node.name)
        case Op.SOFTMAX:
            return add("SoftMax", data, axis="-1")
        case Op.SUM | Op.MAX:
            return add(
                "ReduceSum" if node.op is Op.SUM else "ReduceMax", data, axes, keep_dims="true"
            )
        case Op.RANK:
            options = {"mode": "max", "sort": "value", "index_element_type": "i32"}
            values = add("TopK", data, node.sizes[0], axis="-1", **options)
            return editor.second_output(values, "I32")
        case Op.GATHER_EACH:
            return add("Gather", *inputs, 1, batch_dims="1")
        case Op.RESHAPE:
            return reshaped(data, list(node.sizes), sizes, "true")
        case Op.TRANSPOSE:
            return add("Transpose", data, axes)
        case Op.SLICE:
            ((axis, taken),) = node.slices.items()
            return add("Slice", data, [taken.start], [taken.stop], [1], [axis], of=precision(data))
        case Op.SHAPE:
            return editor.convert(add("ShapeOf", data, of="I64", output_type="i64"), node.name)
        case Op.RESIZE:
            target = list(node.sizes) or editor.convert(inputs[1], node.name, "INT64")
            return add("Interpolate", data, target, axes, **_BILINEAR)
        case Op.PACK:
            rows = reshaped(data, [-1, *node.sizes], [-1, *node.sizes])
            places = add("NonZero", real_tokens(), dims=[1, -1], of="I64", output_type="i64")
            return add("Gather", rows, places, 0, batch_dims="0")
        case Op.TRIM:
            mask = editor.convert(inputs[1], node.name, "INT64")
            largest = add("ReduceMax", mask, [1], dims=[-1, 1], of="I64", keep_dims="true")
            is_real = add("Equal", mask, largest, dims=[-1, -1], of="BOOL")
            places = add("NonZero", is_real, dims=[2, -1], of="I64", output_type="i64")
            lasts = add("ReduceMax", places, [1], dims=[2], of="I64", keep_dims="false")
            beyond = add("FloorMod", lasts, _LENGTH_STEP, dims=[2], of="I64")
            starts = add("Subtract", lasts, beyond, dims=[2], of="I64")
            ends = add("Add", starts, _LENGTH_STEP, dims=[2], of="I64")
            return add("Slice", data, [0, 0], ends, [1, 1], [0, 1], of=precision(data))
        case Op.UNTRIM:
            kept, whole = map(length_of, inputs)
            places = add("Range", 0, whole, 1, dims=[-1], of="I64")
            last = add("Add", kept, -1, dims=[], of="I64")
            places = add("Minimum", places, last, dims=[-1], of="I64")
            return add("Gather", data, places, 1, of=precision(data), batch_dims="0")
        case Op.KEEP:
            places = add("NonZero", inputs[1], dims=[1, -1], of="I64", output_type="i64")
            places = reshaped(places, [-1], [-1])
            return add("Gather", data, places, axes[0], of=precision(data), batch_dims="0")
        case Op.UNPACK:
            real = editor.convert(real_tokens(), node.name, "INT64")
            counts = add("CumSum", real, 0, dims=[-1], of="I64")
            places = add("Add", counts, -1, dims=[-1], of="I64")
            shape = add("ShapeOf", inputs[1], dims=[2], of="I64", output_type="i64")
            rows = add("Squeeze", data, [0], dims=[-1, sizes[-1]])
            return add("Gather", rows, reshaped(places, shape, sizes[:2]), 0, batch_dims="0")
    return add(_TYPES[node.op], *inputs)
