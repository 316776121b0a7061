"""Makes small edits to a graph, with new names that are unique and the same on every run."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.subgraphs import Names

OPEN = "narrowgauge.open"
"""Marks, in its `meta`, a subgraph whose operators are quantized like any others."""


def open_graphs(model: ir.Model) -> list[ir.Graph]:
    """List the main graph and the subgraphs that were opened."""
    return [graph for graph in model.graphs() if graph is model.graph or graph.meta.get(OPEN)]


def open_nodes(model: ir.Model) -> list[ir.Node]:
    """List the nodes of the main graph and of the subgraphs that were opened."""
    return [node for graph in open_graphs(model) for node in graph]


def array_of(value: ir.Value | None) -> Array | None:
    """Return a constant's values, or None for a computed value."""
    tensor = constant_of(value)
    return None if tensor is None else tensor.numpy()


def operand(node: ir.Node, slot: int) -> ir.Value | None:
    """Return a node's input, or None for an optional one that is left out."""
    return node.inputs[slot] if slot < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return an attribute's value, or the default where the node does not have it."""
    stored = node.attributes.get(name)
    return default if stored is None else stored.value


def is_standard(node: ir.Node | None, *types: str) -> bool:
    """Say whether a node has one of these types, in ONNX's own domain."""
    return node is not None and not node.domain and node.op_type in types


def sole_reader(value: ir.Value) -> ir.Node | None:
    """Return a value's only reader, or None if a second node, a subgraph or the user needs it."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def name_of(named: ir.Value | ir.Node | None) -> str:
    """Return a node's or a value's name, or "" for an input that is left out."""
    return "" if named is None else named.name or ""


def drop_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that no output needs."""
    graphs = list(model.graphs())
    for graph in reversed(graphs):
        for node in reversed(list(graph)):
            if not any(output.uses() or output.is_graph_output() for output in node.outputs):
                graph.remove(node, safe=True)
    for graph in graphs:
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output() or value.is_graph_input()):
                del graph.initializers[name]


class ModelEditor:
    """Edits a model. New constants go into the main graph, where all subgraphs can read them."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        value_names = (
            name_of(value)
            for graph in model.graphs()
            for value in (
                *graph.inputs,
                *graph.initializers.values(),
                *(output for node in graph for output in node.outputs),
            )
        )
        self._values = Names(value_names, mark="_")
        self._nodes = Names(map(name_of, open_nodes(model)), mark="_")

    def within(self, graph: ir.Graph) -> "ModelEditor":
        """Return an editor that shares this one's names, and puts what is new into `graph`."""
        inner = copy(self)
        inner.graph = graph
        return inner

    def constant(self, name: str, data: Array, dtype: ir.DataType | None = None) -> ir.Value:
        """Add an initializer under a unique name."""
        name = self._values.claim(name)
        tensor = ir.Tensor(np.asarray(data, order="C"), dtype, name=name)
        value = ir.Value(
            name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape
        )
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        before: ir.Node | ir.Graph | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Insert a node ahead of another, or at a graph's end. Its outputs are named after it."""
        node = ir.node(
            op_type, inputs, attributes, num_outputs=outputs, name=self._nodes.claim(name)
        )
        for output in node.outputs:
            output.name = self._values.claim(name)
        if isinstance(before, ir.Node):
            before.prepend(node)
        else:
            (self.graph if before is None else before).append(node)
        return node

    def value(
        self,
        before: ir.Node | ir.Graph | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        **attributes: Any,
    ) -> ir.Value:
        """Insert a node that has one output, and return that output."""
        return self.add(before, op_type, inputs, name, 1, **attributes).outputs[0]

    def hand_over(self, old: ir.Value, new: ir.Value, spare: Sequence[ir.Node] = ()) -> None:
        """Give `new` the name and the readers of `old`, apart from the readers in `spare`."""
        for node, slot in list(old.uses()):
            if node not in spare:
                node.replace_input_with(slot, new)
        if old.is_graph_output() and (graph := old.graph) is not None:
            for position in [index for index, output in enumerate(graph.outputs) if output is old]:
                graph.outputs[position] = new
        if new.const_value is None:  # a constant already has its type and shape
            new.type, new.shape = old.type, old.shape
        name = name_of(old)
        self.rename(old, f"{name}/float")
        new.name = name

    def rename(self, value: ir.Value, name: str) -> None:
        value.name = self._values.claim(name)

    def remove(self, node: ir.Node) -> None:
        assert node.graph is not None
        node.graph.remove(node, safe=True)

    def set_input(self, node: ir.Node, slot: int, value: ir.Value | None) -> None:
        if slot >= len(node.inputs):
            node.resize_inputs(slot + 1)
        node.replace_input_with(slot, value)
