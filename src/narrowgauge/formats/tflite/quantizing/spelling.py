"""Writes the canonical operators that passes add as TFLite's builtin ones."""

from typing import Any

import numpy as np

from narrowgauge.formats.tflite.quantizing.editable import TfliteNode, TfliteSubgraph, TfliteValue
from narrowgauge.graph.editor import Node, Op
from narrowgauge.graph.tensor import Shape

_TYPES = {
    Op.ADD: ("ADD", "AddOptions"),
    Op.MULTIPLY: ("MUL", "MulOptions"),
    Op.DIVIDE: ("DIV", "DivOptions"),
    Op.PRODUCT: ("BATCH_MATMUL", "BatchMatMulOptions"),
    Op.LOG: ("LOG", None),
    Op.SQRT: ("SQRT", None),
}
_WITH_BATCH_DIMS, _WITH_HALF_PIXELS = 5, 3


def spelled_out(subgraph: TfliteSubgraph, node: Node, shape: Shape) -> list[TfliteNode]:
    """Return a node's operators. The last output of the last one is its result, of this shape."""
    schema, data = subgraph.schema, node.inputs[0]

    def tensor(type: str = "FLOAT32") -> str:
        """Add a tensor of the result's shape and this type."""
        signature = [size or -1 for size in shape] if None in shape else None
        sizes = [size or 1 for size in shape]
        table = schema.new(
            "Tensor", shape=sizes, shape_signature=signature, type=type, has_rank=True
        )
        return subgraph.add(node.name, TfliteValue(table))

    def integers(values: Any) -> str:
        return subgraph.add(f"{node.name}/setting", subgraph.constant(np.array(values, np.int32)))

    def one(type: str, *inputs: str, version: int = 1, options: Any = None) -> list[TfliteNode]:
        is_moved = type in ("SLICE", "RESHAPE")
        result = tensor(subgraph.values[data].table.type if is_moved else "FLOAT32")
        return [subgraph.node(type, inputs, result, version, options)]

    match node.op:
        case Op.EQUAL:
            same = subgraph.node("EQUAL", node.inputs, tensor("BOOL"))
            return [same, *one("CAST", same.name)]
        case Op.SOFTMAX:
            return one("SOFTMAX", data, options=schema.new("SoftmaxOptions", beta=1.0))
        case Op.SUM | Op.MAX:
            type, options = "SUM" if node.op is Op.SUM else "REDUCE_MAX", "ReducerOptions"
            return one(type, data, integers(node.axes), options=schema.new(options, keep_dims=True))
        case Op.RANK:
            inputs, outputs = (data, integers(node.sizes[0])), (tensor(), tensor("INT32"))
            return [TfliteNode("TOPK_V2", 1, inputs, outputs, schema.new("Operator"))]
        case Op.GATHER_EACH:
            gathering = schema.new("GatherOptions", axis=1, batch_dims=1)
            return one("GATHER", *node.inputs, version=_WITH_BATCH_DIMS, options=gathering)
        case Op.RESHAPE:
            return one("RESHAPE", data, integers([size or -1 for size in shape]))
        case Op.TRANSPOSE:
            return one("TRANSPOSE", data, integers(node.axes))
        case Op.SLICE:
            ((axis, taken),) = node.slices.items()
            starts, sizes = np.zeros(len(shape)), np.full(len(shape), -1)
            starts[axis], sizes[axis] = taken.start, taken.stop - taken.start
            return one("SLICE", data, integers(starts), integers(sizes))
        case Op.RESIZE:
            order = (0, *node.axes, *{1, 2, 3}.difference(node.axes))
            if order != (0, 1, 2, 3):  # its kernel takes the channels last
                return _resized_between_transposes(subgraph, node, shape, order)
            centred = schema.new("ResizeBilinearOptions", half_pixel_centers=True)
            type = "RESIZE_BILINEAR"
            return one(type, data, integers(node.sizes), version=_WITH_HALF_PIXELS, options=centred)
    type, named = _TYPES[node.op]
    return one(type, *node.inputs, options=named and schema.new(named))


def _resized_between_transposes(
    subgraph: TfliteSubgraph, node: Node, shape: Shape, order: tuple[int, ...]
) -> list[TfliteNode]:
    """Resize data whose channels are not last, by transposing it before and after."""
    given = subgraph.values[node.inputs[0]].shape
    back = tuple(order.index(axis) for axis in range(len(order)))
    steps = [
        (Op.TRANSPOSE, order, (shape[0], *(given[axis] for axis in order[1:]))),
        (Op.RESIZE, (1, 2), tuple(shape[axis] for axis in order)),
        (Op.TRANSPOSE, back, shape),
    ]
    nodes: list[TfliteNode] = []
    for op, axes, result in steps:
        inputs = nodes[-1].outputs if nodes else node.inputs
        nodes += spelled_out(
            subgraph, Node(node.name, op, inputs, (), axes, sizes=node.sizes), result
        )
    return nodes
