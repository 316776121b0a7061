"""Opens ONNX files."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from narrowgauge.formats.limits import reading
from narrowgauge.formats.onnx.shapes import infer_shapes
from narrowgauge.formats.onnx.view import graph_of, graphs_of, input_ports, name_nodes
from narrowgauge.formats.onnx.weights import parse
from narrowgauge.formats.sizing import InputShapes, Shapes, choose_sizing
from narrowgauge.graph import Graph, Operator, Subgraph
from narrowgauge.graph.work import Gap, Work, WorkCounter, summed

__all__ = ["graph_of", "infer_shapes", "load_model", "name_nodes", "read_graph"]

# What onnx_ir warns of is raised here as an error. Without a handler it would also be printed.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())

_CALL = "narrowgauge.call"


def load_model(path: Path) -> ir.Model:
    """Load a model for editing, with its nodes in an order in which they can run."""
    with reading(path, DecodeError):
        model = parse(path)
        if not model.opset_imports or not model.graph.outputs:
            raise ValueError("it lacks a graph with outputs, or its operator sets")
        _respell_default_domain(model.opset_imports)
        for function in model.functions.values():
            _respell_default_domain(function.opset_imports)
        if not all(_runs_in_order(graph) for graph in model.graphs()):
            model.graph.sort()
        for value in _undefined(model):
            raise ValueError(f"nothing defines the tensor {value.name!r}")
    return model


def read_graph(path: Path, input_shapes: InputShapes = None) -> Graph:
    """Read a model as a Graph, with its shapes inferred and its functions' work counted."""
    model = load_model(path)
    sizing = choose_sizing(input_ports(model), input_shapes)
    infer_shapes(model, sizing.shapes)
    return _with_calls_counted(graph_of(model, assumed=not sizing.is_given), model, sizing.shapes)


def _respell_default_domain(opsets: dict[str, int]) -> None:
    """Spell the default domain "", not "ai.onnx". Where a file has both, the later one counts."""
    if "ai.onnx" in opsets:
        opsets[""] = [opsets[domain] for domain in opsets if domain in ("", "ai.onnx")][-1]
        del opsets["ai.onnx"]


def _runs_in_order(graph: ir.Graph) -> bool:
    """Say whether every node comes after the nodes that it reads."""
    pending = set(graph)
    for node in graph:
        if any(value is not None and value.producer() in pending for value in node.inputs):
            return False
        pending.remove(node)
    return True


def _undefined(model: ir.Model) -> Iterator[ir.Value]:
    """Yield the values that are read, but that nothing defines."""
    for graph in model.graphs():
        for value in (*(source for node in graph for source in node.inputs), *graph.outputs):
            if value is None or value.producer() or value.is_graph_input():
                continue
            if not value.is_initializer():
                yield value


def inline_functions(model: ir.Model) -> None:
    """Put each function's body in place of its calls."""
    # ONNX lets a function import another opset if its operators mean the same. The pass does not.
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
    InlinePass()(model)


def _with_calls_counted(graph: Graph, model: ir.Model, shapes: Shapes) -> Graph:
    """Give each function call in the Graph the multiply-accumulates of the function's body."""
    calls = _work_by_call(model.clone(), shapes) if model.functions else {}

    def counted(subgraph: Subgraph, operator: Operator) -> Operator:
        work = summed(calls.get(f"{subgraph.index}/{operator.index}", ()))
        count = None if Gap.SIZE in work.gaps else work.total
        return replace(operator, multiply_accumulates=count) if work else operator

    subgraphs = tuple(
        replace(subgraph, operators=tuple(counted(subgraph, op) for op in subgraph.operators))
        for subgraph in graph.subgraphs
    )
    return replace(graph, subgraphs=subgraphs)


def _work_by_call(model: ir.Model, shapes: Shapes) -> dict[str, list[Work]]:
    """Inline the functions, and collect the work of the nodes that replace each call."""
    for number, body in enumerate(graphs_of(model)):
        for index, node in enumerate(body):
            if node.op_identifier() in model.functions:
                node.metadata_props[_CALL] = f"{number}/{index}"
    inline_functions(model)
    infer_shapes(model, shapes)
    inlined, work_by_call = graph_of(model), defaultdict(list)
    counter, inside_calls = WorkCounter(inlined), set[int]()
    for body, subgraph in zip(graphs_of(model), inlined.subgraphs, strict=True):
        for node, operator in zip(body, subgraph.operators, strict=True):
            if call := node.metadata_props.get(_CALL):
                inside_calls.update(operator.subgraphs)
                if subgraph.index not in inside_calls:
                    work_by_call[call].append(counter.of_operator(subgraph, operator))
    return work_by_call
