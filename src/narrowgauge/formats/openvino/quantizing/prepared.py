"""An IR's top level, with the names that Plans use and the way back to its XML."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from narrowgauge.formats.openvino.document import Document, Network, id_of
from narrowgauge.formats.openvino.read import graph_of, operator_layers, tensor_ends
from narrowgauge.graph import Operator
from narrowgauge.graph.naming import distinct_names
from narrowgauge.graph.tensor import Array

Reader = Callable[[], Array]

_FLOATS = ("FLOAT32", "FLOAT16", "BFLOAT16", "FLOAT64")
_RESHAPES = ("Convert", "Reshape", "Squeeze", "Unsqueeze")


class Prepared:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.with_bodies = graph_of(document)
        self.graph = graph = self.with_bodies.main
        self.names = distinct_names(graph)
        """Of the tensors, by index."""
        network = Network(document.root)
        self.ends = dict(zip(self.names, tensor_ends(network), strict=True))
        """The output port of each tensor."""
        layers = zip(graph.operators, operator_layers(network), strict=True)
        self.ids = {operator.name: id_of(layer) for operator, layer in layers}
        self._readers: dict[int, list[Operator]] = defaultdict(list)
        for operator in graph.operators:
            if operator.type != "ShapeOf":
                for index in operator.inputs:
                    self._readers[index].append(operator)

    def is_float(self, index: int) -> bool:
        return self.graph.tensors[index].type_name == "FLOAT32"

    def readers(self, index: int) -> list[Operator]:
        """Of the tensor's values; its shape may have others."""
        return self._readers[index]

    def sole_reader(self, index: int) -> Operator | None:
        readers = self._readers[index]
        return readers[0] if len(readers) == 1 and index not in self.graph.outputs else None

    def fixed_shape(self, index: int) -> tuple[int, ...] | None:
        shape = self.graph.tensors[index].shape
        return None if shape is None or None in shape else tuple(size or 0 for size in shape)

    def integers(self, index: int) -> list[int] | None:
        """The values of a constant setting, such as axes."""
        values = self.graph.tensors[index].buffer
        return None if values is None else list(values.ravel().tolist())

    def constant(self, index: int) -> Reader | None:
        """A float constant, seen through the float16 compression and reshaping around it."""
        tensor, shape = self.graph.tensors[index], self.fixed_shape(index)
        maker = self.graph.producers.get(index)
        if shape is None or tensor.type_name not in _FLOATS:
            return None
        if tensor.is_constant:
            return lambda: np.asarray(tensor.buffer, np.float32)
        if maker is None or maker.type not in (*_RESHAPES, "Transpose", "Multiply"):
            return None
        if (first := self.constant(maker.inputs[0])) is None:
            return None
        if maker.type in _RESHAPES:
            return lambda: first().reshape(shape)
        if maker.type == "Transpose":
            order = self.integers(maker.inputs[1])
            return None if order is None else lambda: first().transpose(order or None)
        second = self.constant(maker.inputs[1])
        return None if second is None else lambda: first() * second()
