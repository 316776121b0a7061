"""Opening ONNX files."""

import logging
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowgauge.files import PathLike
from narrowgauge.formats.damage import reading
from narrowgauge.formats.detection import expect
from narrowgauge.formats.onnx.functions import with_calls_counted
from narrowgauge.formats.onnx.shapes import infer_shapes
from narrowgauge.formats.onnx.view import graph_of, input_ports, name_nodes
from narrowgauge.formats.onnx.weights import parse
from narrowgauge.formats.sizing import InputShapes, choose_sizing
from narrowgauge.graph import Graph

__all__ = ["graph_of", "infer_shapes", "load_model", "name_nodes", "read_graph"]

# What it warns of is raised here as an error; without a handler it would also be printed.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


def load_model(path: PathLike) -> ir.Model:
    """The editable model, with its nodes in an order in which they can run."""
    path = expect(path, "onnx")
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
    model = load_model(path)
    sizing = choose_sizing(input_ports(model), input_shapes)
    infer_shapes(model, sizing.shapes)
    return with_calls_counted(graph_of(model, assumed=not sizing.is_given), model, sizing.shapes)


def _respell_default_domain(opsets: dict[str, int]) -> None:
    """It is "" or "ai.onnx". Where a file has both, the runtime takes the later."""
    if "ai.onnx" in opsets:
        opsets[""] = [opsets[domain] for domain in opsets if domain in ("", "ai.onnx")][-1]
        del opsets["ai.onnx"]


def _runs_in_order(graph: ir.Graph) -> bool:
    pending = set(graph)
    for node in graph:
        if any(value is not None and value.producer() in pending for value in node.inputs):
            return False
        pending.remove(node)
    return True


def _undefined(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        for value in (*(each for node in graph for each in node.inputs), *graph.outputs):
            if value is None or value.producer() or value.is_graph_input():
                continue
            if not value.is_initializer():
                yield value
