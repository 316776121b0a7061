"""Opens the subgraphs of If, Loop and Scan to the quantizer."""

from collections.abc import Iterator

import onnx_ir as ir

from narrowgauge.formats.onnx.constants import subgraphs_of
from narrowgauge.formats.onnx.quantizing.editor import OPEN, is_standard, name_of
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS
from narrowgauge.formats.onnx.quantizing.simplify import lift_constants
from narrowgauge.formats.onnx.view import graphs_of
from narrowgauge.quantize.subgraphs import Names


def open_subgraphs(model: ir.Model) -> bool:
    """Mark the subgraphs that have heavy layers, and give everything in them a unique name."""
    opened = set(_worth_opening(model.graph))
    if not opened:
        return False
    nodes, values = Names(), Names()
    for graph in graphs_of(model):
        graph.meta[OPEN] = graph in opened
        made = (value for node in graph for value in node.outputs if value.name)
        for value in dict.fromkeys((*graph.inputs, *graph.initializers.values(), *made)):
            value.name = values.claim(name_of(value))
        for node in graph:
            node.name = nodes.claim(name_of(node))
    lift_constants(model)
    return True


def _worth_opening(graph: ir.Graph) -> Iterator[ir.Graph]:
    """Yield the subgraphs that may hold a heavy layer."""
    for node in graph:
        for subgraph in subgraphs_of(node) if is_standard(node, "If", "Loop", "Scan") else ():
            if any(map(_may_be_heavy, subgraph.all_nodes())):
                yield subgraph
                # Every step of a Scan must give a log of one length, which a branch would not.
                yield from () if node.op_type == "Scan" else _worth_opening(subgraph)


def _may_be_heavy(node: ir.Node) -> bool:
    if node.op_type == "Gather":
        return node.inputs[0] is not None and node.inputs[0].is_initializer()
    return node.op_type in WITH_WEIGHTS


def sink_constants(model: ir.Model) -> None:
    """Move each constant to the innermost graph around its readers, where optimizers look."""
    callers = {
        subgraph: node for node in model.graph.all_nodes() for subgraph in subgraphs_of(node)
    }

    def way_to(graph: ir.Graph | None) -> list[ir.Graph]:
        assert graph is not None
        return [*way_to(callers[graph].graph), graph] if graph in callers else [graph]

    for value in list(model.graph.initializers.values()):
        ways = (way_to(graph) for graph in dict.fromkeys(use.node.graph for use in value.uses()))
        shared = [step[0] for step in zip(*ways, strict=False) if len(set(step)) == 1]
        if shared[1:] and not value.is_graph_output():
            del model.graph.initializers[name_of(value)]
            shared[-1].register_initializer(value)
