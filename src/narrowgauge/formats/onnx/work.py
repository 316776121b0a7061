"""Counts an ONNX model's work at the shapes that its samples had."""

from collections.abc import Collection, Mapping
from functools import partial

import onnx_ir as ir

from narrowgauge.formats.onnx.operator_table import layer_of
from narrowgauge.formats.onnx.shapes import infer_shapes
from narrowgauge.formats.onnx.view import graph_of, values_of
from narrowgauge.graph import Graph, Operator, Subgraph, Tensor
from narrowgauge.graph.tensor import Shape
from narrowgauge.graph.work import Gap, Work, WorkCounter, open_operands, resized
from narrowgauge.quantize.network import OtherWork


def other_work(model: ir.Model, graph: Graph, counted: Collection[str]) -> OtherWork:
    """Return a counter for the main subgraph's operators that are not already `counted`."""
    main, working = graph.main, WorkCounter(graph).by_operator()
    operators = [op for op in main.operators if op.name in working and op.name not in counted]
    sized_by = {
        tensor.tensor_name: tensor.index
        for op in operators
        for tensor in open_operands(main, op)
        if _is_float32(main, op, tensor)
    }
    in_subgraphs = any(op.subgraphs and Gap.SIZE in working[op.name].gaps for op in operators)
    count = partial(_count, model if in_subgraphs and not main.index else None, graph, sized_by)
    return OtherWork(frozenset(op.name for op in operators), tuple(sized_by), count)


def _is_float32(main: Subgraph, operator: Operator, tensor: Tensor) -> bool:
    """Say whether a tensor is float32. After a contrib operator, go by the weights' type."""
    if tensor.type_name != "UNKNOWN" or operator.subgraphs:
        return tensor.type_name == "FLOAT32"
    types = {main.tensors[index].type_name for index in operator.inputs[:2] if index >= 0}
    return tensor.index in (*operator.inputs[:2], *operator.outputs) and "FLOAT32" in types


def _count(
    model: ir.Model | None, graph: Graph, indices: Mapping[str, int], shapes: Mapping[str, Shape]
) -> dict[str, Work]:
    """Count these operators' work. With `model`, first carry the shapes into the subgraphs."""
    by_index = {indices[name]: shape for name, shape in shapes.items()}
    if model is not None and shapes:
        model = model.clone()
        values = values_of(model.graph)
        for index, shape in by_index.items():
            values[index].shape = ir.Shape(shape)
        infer_shapes(model)
        graph = graph_of(model)
    return WorkCounter(resized(graph, by_index, layer_of)).by_operator()
