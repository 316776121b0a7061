"""Replaces a model's random operators with fixed noise, so that two models can be compared.

Only the copy that is loaded for a comparison is edited. A written model keeps its operators.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from narrowgauge.runtimes.contract import NOISE_OPERATORS

_HAS_RANGE, _HAS_CAST_LIKE = 11, 15
"""The first opsets with these operators."""
_TABLE_SIZE, _ROW_STRIDE = 65537, 7919
"""Both are prime, so that each row of a tensor starts at another place in the table."""


def fix_noise(graph: onnx.GraphProto, opset: int) -> None:
    """Replace each operator that draws noise, in this graph and in its subgraphs."""
    nodes: list[onnx.NodeProto] = []
    drawn = 0
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                fix_noise(attribute.g, opset)
        if node.op_type in NOISE_OPERATORS and opset >= _HAS_RANGE:
            nodes += _table_lookup(node, _table(node, seed=drawn), opset)
            drawn += 1
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)


def _table(node: onnx.NodeProto, seed: int) -> onnx.TensorProto:
    """Draw numbers from the operator's own distribution."""
    settings = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    rng = np.random.default_rng(seed)
    if "Normal" in node.op_type:
        values = rng.normal(settings.get("mean", 0), settings.get("scale", 1), _TABLE_SIZE)
    else:
        values = rng.uniform(settings.get("low", 0), settings.get("high", 1), _TABLE_SIZE)
    dtype = helper.tensor_dtype_to_np_dtype(settings.get("dtype", onnx.TensorProto.FLOAT))
    return numpy_helper.from_array(values.astype(dtype))


def _table_lookup(
    node: onnx.NodeProto, table: onnx.TensorProto, opset: int
) -> list[onnx.NodeProto]:
    """Build the nodes that fill the operator's output from the table.

    A value depends only on its row and column, so a longer tensor starts with the same noise.
    """
    nodes: list[onnx.NodeProto] = []

    def apply(kind: str, *inputs: str, **attributes: object) -> str:
        name = f"{node.output[0]}/noise_{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    def constant(value: object) -> str:
        return apply("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    has_type = any(each.name == "dtype" for each in node.attribute)
    takes_type_of_input = bool(node.input) and not has_type and opset >= _HAS_CAST_LIKE
    stated = [list(each.ints) for each in node.attribute if each.name == "shape"]
    shape = constant(stated[0]) if stated else apply("Shape", node.input[0])
    size = apply("ReduceProd", shape, keepdims=0)
    width = apply("Gather", apply("Concat", constant([1]), shape, axis=0), constant(-1))
    positions = apply("Range", constant(0), size, constant(1))
    row_starts = apply("Mul", apply("Div", positions, width), constant(_ROW_STRIDE))
    places = apply("Add", row_starts, apply("Mod", positions, width))
    places = apply("Mod", places, constant(_TABLE_SIZE))
    values = apply("Reshape", apply("Gather", apply("Constant", value=table), places), shape)
    if takes_type_of_input:
        apply("CastLike", values, node.input[0])
    nodes[-1].output[0], nodes[-1].name = node.output[0], node.name
    return nodes
