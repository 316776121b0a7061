"""Small edits to a graph, with names that are unique and the same on every run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.graph.tensor import Array


def array_of(value: ir.Value | None) -> Array | None:
    """A constant's values; None for anything else."""
    tensor = constant_of(value)
    return None if tensor is None else tensor.numpy()


def operand(node: ir.Node, slot: int) -> ir.Value | None:
    """None for an optional input that is left out."""
    return node.inputs[slot] if slot < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Its value, or the default where the node has none."""
    found = node.attributes.get(name)
    return default if found is None else found.value


def is_standard(node: ir.Node | None, *types: str) -> bool:
    """Whether it is one of these types, in ONNX's own domain."""
    return node is not None and not node.domain and node.op_type in types


def sole_reader(value: ir.Value) -> ir.Node | None:
    """None if anything else needs the value: another node, a body, or the user."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def name_of(named: ir.Value | ir.Node | None) -> str:
    """Empty for an input that is left out."""
    return "" if named is None else named.name or ""


def drop_unused(model: ir.Model) -> None:
    """Remove the nodes and initializers that no output needs."""
    graph = model.graph
    for node in reversed(list(graph)):
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_output():
            del graph.initializers[name]


class Editor:
    """Edits a model's main graph, and adds nodes to its bodies."""

    def __init__(self, model: ir.Model) -> None:
        self.graph = model.graph
        self._values = {
            value.name
            for graph in model.graphs()
            for value in (
                *graph.inputs,
                *graph.initializers.values(),
                *(output for node in graph for output in node.outputs),
            )
        }
        self._nodes = {node.name for node in self.graph}

    def constant(self, name: str, data: Array, dtype: ir.DataType | None = None) -> ir.Value:
        name = _claim(name, self._values)
        tensor = ir.Tensor(np.asarray(data, order="C"), dtype, name=name)
        value = ir.Value(
            name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=tensor.shape
        )
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Insert a node ahead of another, or at the end. Its outputs are named after it."""
        node = ir.node(
            op_type, inputs, attributes, num_outputs=outputs, name=_claim(name, self._nodes)
        )
        for output in node.outputs:
            output.name = _claim(name, self._values)
        if before is None:
            self.graph.append(node)
        else:
            before.prepend(node)
        return node

    def value(
        self,
        before: ir.Node | None,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        name: str,
        **attributes: Any,
    ) -> ir.Value:
        return self.add(before, op_type, inputs, name, 1, **attributes).outputs[0]

    def hand_over(self, old: ir.Value, new: ir.Value, spare: Sequence[ir.Node] = ()) -> None:
        """`new` takes the name and the readers of `old`, apart from the spared ones."""
        for node, slot in list(old.uses()):
            if node not in spare:
                node.replace_input_with(slot, new)
        for position, output in enumerate(self.graph.outputs):
            if output is old:
                self.graph.outputs[position] = new
        if new.const_value is None:  # a constant knows its own
            new.type, new.shape = old.type, old.shape
        name = name_of(old)
        self.rename(old, f"{name}/float")
        new.name = name

    def rename(self, value: ir.Value, name: str) -> None:
        value.name = _claim(name, self._values)

    def remove(self, node: ir.Node) -> None:
        self.graph.remove(node, safe=True)

    def set_input(self, node: ir.Node, slot: int, value: ir.Value) -> None:
        if slot >= len(node.inputs):
            node.resize_inputs(slot + 1)
        node.replace_input_with(slot, value)


def _claim(wanted: str, taken: set[str | None]) -> str:
    name, count = wanted, 1
    while name in taken:
        count += 1
        name = f"{wanted}_{count}"
    taken.add(name)
    return name
