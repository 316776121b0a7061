"""Chooses the input shapes at which a model's costs are counted."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from narrowgauge.formats.propagation import Rule, propagate
from narrowgauge.graph import Graph, Port, Tensor
from narrowgauge.graph.elements import byte_size
from narrowgauge.graph.layers import Describer, described
from narrowgauge.graph.tensor import Shape

Shapes: TypeAlias = Mapping[str, Sequence[int]]
InputShapes: TypeAlias = Callable[[Sequence[Port]], Shapes] | None


@dataclass(frozen=True)
class Sizing:
    """The shape of each input: the user's, or else an assumed batch of 1."""

    shapes: Shapes
    is_given: bool

    def apply(self, tensor: Tensor, shape: Shape | None) -> Tensor:
        """Give a tensor a shape.

        The user's replaces the file's; an assumed one only serves costs.
        """
        if tensor.is_constant or tensor.element_count is not None:
            return tensor
        if not self.is_given:
            return tensor.changed(assumed_shape=shape)
        shape = tensor.shape if shape is None else shape
        size = byte_size(tensor.type_name, shape)
        return tensor.changed(shape=shape, memory_size=size, assumed_shape=None)


def choose_sizing(inputs: Sequence[Port], input_shapes: InputShapes) -> Sizing:
    """Choose the user's shapes, or else a batch of 1 where only batch axes are open."""
    if input_shapes and (given := input_shapes(inputs)):
        return Sizing(given, is_given=True)
    open_ports = [port for port in inputs if port.shape is None or None in port.shape]
    if any(port.shape is None or None in port.shape[1:] for port in open_ports):
        return Sizing({}, is_given=False)
    batches = {port.name: [1 if n is None else n for n in port.shape or ()] for port in open_ports}
    return Sizing(batches, is_given=False)


def settle(
    graph: Graph, input_shapes: InputShapes, rules: Mapping[str, Rule], describe: Describer
) -> Graph:
    """Work out the main subgraph's open dimensions, and count its costs again."""
    sizing, main = choose_sizing(graph.inputs, input_shapes), graph.main
    inputs = {
        port.name: main.tensors[position]
        for port, position in zip(graph.inputs, main.inputs, strict=True)
    }
    if not sizing.is_given and all(inputs[name].assumed_shape for name in sizing.shapes):
        return graph
    shapes = propagate(
        main, {inputs[name].index: shape for name, shape in sizing.shapes.items()}, rules
    )
    tensors = tuple(sizing.apply(tensor, shapes.get(tensor.index)) for tensor in main.tensors)
    operators = tuple(described(operator, tensors, describe) for operator in main.operators)
    settled = replace(main, tensors=tensors, operators=operators)
    return replace(graph, subgraphs=tuple(settled if s is main else s for s in graph.subgraphs))
