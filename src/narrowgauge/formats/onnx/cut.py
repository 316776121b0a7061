"""Cuts a part out of an ONNX model."""

from collections.abc import Callable, Sequence
from functools import cache

import onnx_ir as ir

from narrowgauge.errors import OptionError
from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.view import graphs_of, values_of
from narrowgauge.graph import Graph, Subgraph
from narrowgauge.graph.cut import Cut


def cutting(model: ir.Model, graph: Graph) -> Callable[[Cut], ir.Model]:
    """Return a function that makes any cut as a new model, which shares the weights.

    `model` has had its shapes inferred. It is indexed once, since `compare` cuts out every layer.
    """
    sources = graphs_of(model)

    @cache
    def contents(subgraph: int) -> tuple[list[ir.Value], list[ir.Node]]:
        return values_of(sources[subgraph]), list(sources[subgraph])

    def cut_out(cut: Cut) -> ir.Model:
        index = cut.subgraph
        return _cut_model(model, sources[index], graph.subgraphs[index], *contents(index), cut)

    return cut_out


def _cut_model(
    model: ir.Model,
    source: ir.Graph,
    subgraph: Subgraph,
    values: Sequence[ir.Value],
    all_nodes: Sequence[ir.Node],
    cut: Cut,
) -> ir.Model:
    """Build a model of the cut's nodes, with new inputs and outputs."""
    for value in (values[index] for index in cut.inputs if values[index].type is None):
        raise OptionError(
            f"The type of {value.name!r} is not known, so it cannot become an input. "
            "Include the operator that makes it, or cut elsewhere."
        )
    operators = [subgraph.operators[index] for index in cut.operators]
    used = [*(index for operator in operators for index in subgraph.reads(operator)), *cut.outputs]
    supplied = {*cut.inputs, *(index for operator in operators for index in operator.outputs)}
    weights = [values[index] for index in dict.fromkeys(used) if index not in supplied]
    for value in weights:  # a Constant node outside a subgraph becomes an initializer of the cut
        value.const_value = constant_of(value)
    view = ir.GraphView(
        [values[index] for index in cut.inputs],
        [values[index] for index in cut.outputs],
        nodes=[all_nodes[index] for index in cut.operators],
        initializers=weights,
        doc_string=source.doc_string,
        opset_imports=dict(model.opset_imports),
        name=source.name or "cut",
        metadata_props=dict(source.metadata_props),
    )
    part = view.clone()
    return ir.Model(
        part,
        ir_version=max(model.ir_version, 4),  # older files had to list their weights as inputs
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        functions=list(model.functions.values()),
        metadata_props=dict(model.metadata_props),
    )
