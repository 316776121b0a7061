"""Indexes an IR's top level or a subgraph by the names that Plans use."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from narrowgauge.formats.openvino.document import IrDocument, IrGraph, id_of, subgraphs_of
from narrowgauge.formats.openvino.read import graph_of, operator_layers, tensor_ends
from narrowgauge.graph import Operator
from narrowgauge.graph.naming import distinct_names
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.subgraphs import Names

Reader = Callable[[], Array]

_FLOATS = ("FLOAT32", "FLOAT16", "BFLOAT16", "FLOAT64")
_RESHAPES = ("Convert", "Reshape", "Squeeze", "Unsqueeze")
_CALLERS = ("If", "Loop", "TensorIterator")
_HEAVY = re.compile("Convolution|MatMul|Einsum|Cell$|Sequence$")


class Prepared:
    """One level of an IR: its neutral view, and the way from each name back to the XML."""

    def __init__(
        self,
        document: IrDocument,
        opens: bool = False,
        taken: Names | None = None,
        only_stores: bool = False,
    ) -> None:
        """Index one level, avoiding the names `taken`.

        With `opens`, index its heavy subgraphs too.
        """
        self.document = document
        self.only_stores = only_stores
        """OpenVINO 2026.5 crashes on integer kernels, and on logs, in a Loop that runs no step."""
        self.with_subgraphs = graph_of(document)
        self.graph = graph = self.with_subgraphs.main
        self.names = distinct_names(graph)
        """Of the tensors, by index."""
        if taken is None:
            taken = Names([*self.names, *(operator.name for operator in graph.operators)])
        else:
            # An operator may share its name with a tensor of its own subgraph.
            wanted = [operator.name for operator in graph.operators]
            self.names, operator_names = taken.claim_alongside(self.names, wanted)
            renamed = zip(graph.operators, operator_names, strict=True)
            operators = tuple(replace(operator, name=name) for operator, name in renamed)
            self.graph = graph = replace(graph, operators=operators)
            subgraphs = (graph, *self.with_subgraphs.subgraphs[1:])
            self.with_subgraphs = replace(self.with_subgraphs, subgraphs=subgraphs)
        self.witness = taken.claim("narrowgauge/runs") if only_stores else ""
        """Stands for its tensors in a probe, which can then only count how often it runs."""
        network = IrGraph(document.root)
        self.ends = dict(zip(self.names, tensor_ends(network), strict=True))
        """The output port of each tensor."""
        layers = zip(graph.operators, operator_layers(network), strict=True)
        self.ids = {operator.name: id_of(layer) for operator, layer in layers}
        self.subgraphs: dict[str, dict[str, Prepared]] = defaultdict(dict)
        """The opened ones, by their caller's name and their tag."""
        for operator in graph.operators if opens else ():
            for subgraph in subgraphs_of(network.layers[self.ids[operator.name]]):
                types = (inner.attrib["type"] for inner in subgraph.iter("layer"))
                if operator.type in _CALLERS and any(map(_HEAVY.search, types)):
                    # Every step of a TensorIterator must give a log of one length.
                    deeper = operator.type != "TensorIterator"
                    stores = only_stores or self._may_run_no_step(operator)
                    inner = IrDocument(subgraph, document.constants, document.files)
                    self.subgraphs[operator.name][subgraph.tag] = Prepared(
                        inner, deeper, taken, stores
                    )
        self._readers: dict[int, list[Operator]] = defaultdict(list)
        for operator in graph.operators:
            if operator.type != "ShapeOf":
                for index in operator.inputs:
                    self._readers[index].append(operator)

    def _may_run_no_step(self, caller: Operator) -> bool:
        settings = caller.inputs[:2] if caller.type == "Loop" else ()  # its trips and condition
        return not all(any(self.integers(position) or ()) for position in settings)

    def is_float(self, index: int) -> bool:
        return self.graph.tensors[index].type_name == "FLOAT32"

    def readers(self, index: int) -> list[Operator]:
        """List the operators that read a tensor's values, and not just its shape."""
        return self._readers[index]

    def sole_reader(self, index: int) -> Operator | None:
        readers = self._readers[index]
        return readers[0] if len(readers) == 1 and index not in self.graph.outputs else None

    def fixed_shape(self, index: int) -> tuple[int, ...] | None:
        shape = self.graph.tensors[index].shape
        return None if shape is None or None in shape else tuple(size or 0 for size in shape)

    def integers(self, index: int) -> list[int] | None:
        """Return the values of a constant setting, such as axes, or None if it is computed."""
        values = self.graph.tensors[index].buffer
        return None if values is None else list(values.ravel().tolist())

    def constant(self, index: int) -> Reader | None:
        """Return a reader for a float constant, behind any float16 compression and reshaping."""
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
