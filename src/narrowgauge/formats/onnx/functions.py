"""Local functions: inlining them, and counting the work inside them."""

from collections import defaultdict
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from narrowgauge.formats.onnx.shapes import infer_shapes
from narrowgauge.formats.onnx.view import graph_of, graphs_of
from narrowgauge.formats.sizing import Shapes
from narrowgauge.graph import Graph, Operator, Subgraph
from narrowgauge.graph.work import Gap, Work, WorkCounter, summed

_CALL = "narrowgauge.call"


def inline_functions(model: ir.Model) -> None:
    # ONNX lets a function import another opset if its operators mean the same. The pass does not.
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)


def with_calls_counted(graph: Graph, model: ir.Model, shapes: Shapes) -> Graph:
    """The model's view, where a call has the multiply-accumulates of what it stands for."""
    calls = _work_by_call(model.clone(), shapes) if model.functions else {}

    def counted(subgraph: Subgraph, operator: Operator) -> Operator:
        work = summed(calls.get(f"{subgraph.index}/{operator.index}", ()))
        count = None if Gap.SIZE in work.gaps else work.total
        return replace(operator, multiply_accumulates=count) if work else operator

    subgraphs = tuple(
        replace(each, operators=tuple(counted(each, op) for op in each.operators))
        for each in graph.subgraphs
    )
    return replace(graph, subgraphs=subgraphs)


def _work_by_call(model: ir.Model, shapes: Shapes) -> dict[str, list[Work]]:
    """Inlining hands a call's metadata on to each node that takes its place."""
    for number, body in enumerate(graphs_of(model)):
        for index, node in enumerate(body):
            if node.op_identifier() in model.functions:
                node.metadata_props[_CALL] = f"{number}/{index}"
    inline_functions(model)
    infer_shapes(model, shapes)
    inlined, found = graph_of(model), defaultdict(list)
    counter, inside_calls = WorkCounter(inlined), set[int]()
    for body, subgraph in zip(graphs_of(model), inlined.subgraphs, strict=True):
        for node, operator in zip(body, subgraph.operators, strict=True):
            if call := node.metadata_props.get(_CALL):
                inside_calls.update(operator.subgraphs)
                if subgraph.index not in inside_calls:
                    found[call].append(counter.of_operator(subgraph, operator))
    return found
