"""Counts a model's multiply-accumulates, with those in the subgraphs that it calls."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

from narrowgauge.graph.cost import is_marked_integer, weights_of
from narrowgauge.graph.layers import Describer, described
from narrowgauge.graph.model import Graph, Signature, Subgraph
from narrowgauge.graph.operator import Kind, Operator
from narrowgauge.graph.tensor import Shape, Tensor

_BRANCHING = ("If", "IF", "STABLEHLO_CASE")
_LOOPING = ("Loop", "Scan", "SequenceMap", "TensorIterator", "WHILE", "STABLEHLO_WHILE")
_LIGHT = re.compile("Embed|Norm|Gather|Gelu|QLinear|Quantize")
"""Custom operators whose weights are tables or addends, by the words in ONNX Runtime's names."""
_MOST_TRIPS = 10**6
"""A larger limit is how exporters write that there is none."""


class Gap(StrEnum):
    """Why a count is only a lower bound."""

    SIZE = "size"
    TRIPS = "trips"
    CUSTOM = "custom"


@dataclass(frozen=True)
class Work:
    """Multiply-accumulates in one run."""

    total: int = 0
    marked_integer: int = 0
    has_weights: bool = False
    gaps: frozenset[Gap] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.total or self.gaps or self.has_weights)


def summed(parts: Iterable[Work], times: int = 1) -> Work:
    """Return the work of doing all the parts this many times."""
    listed = list(parts)
    return Work(
        times * sum(work.total for work in listed),
        times * sum(work.marked_integer for work in listed),
        any(work.has_weights for work in listed),
        frozenset(gap for work in listed for gap in work.gaps),
    )


class WorkCounter:
    """Counts the most that a run can do: a branch's costliest side, and a loop up to its limit."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._subgraphs: dict[int, Work] = {}

    def whole(self) -> Work:
        """Count the work of every entry point."""
        subgraphs = self._graph.subgraphs
        called = {
            position
            for subgraph in subgraphs
            for op in subgraph.operators
            for position in op.subgraphs
        }
        called.discard(self._graph.main.index)
        return summed(
            self.of_subgraph(position)
            for position in range(len(subgraphs))
            if position not in called
        )

    def by_operator(self) -> dict[str, Work]:
        """Count the work of each operator in the main subgraph that does any, or holds weights."""
        main = self._graph.main
        return {op.name: work for op in main.operators if (work := self.of_operator(main, op))}

    def of_subgraph(self, index: int) -> Work:
        """Count the work of one run through a subgraph."""
        if index not in self._subgraphs:
            self._subgraphs[index] = Work()  # a damaged file's subgraph may call itself
            subgraph = self._graph.subgraphs[index]
            self._subgraphs[index] = summed(
                self.of_operator(subgraph, op) for op in subgraph.operators
            )
        return self._subgraphs[index]

    def of_operator(self, subgraph: Subgraph, operator: Operator) -> Work:
        """Count an operator's work, with that of the subgraphs that it calls."""
        if not operator.subgraphs:
            return _own_work(subgraph, operator)
        called = [self.of_subgraph(index) for index in operator.subgraphs]
        work = summed(called)
        if operator.type in _BRANCHING:
            costliest = max(called, key=lambda branch: branch.total)
            return replace(work, total=costliest.total, marked_integer=costliest.marked_integer)
        if operator.type not in _LOOPING or not (work.total or work.gaps):
            return work
        trips = min(_limits(self._graph, subgraph, operator), default=_MOST_TRIPS)
        if trips >= _MOST_TRIPS:
            return replace(work, gaps=work.gaps | {Gap.TRIPS})
        return summed(called, max(trips, 0))


def _own_work(subgraph: Subgraph, operator: Operator) -> Work:
    count = operator.multiply_accumulates
    if count == 0 and not operator.is_custom:
        return Work()
    weights = [
        tensor.element_count or 0 for tensor in weights_of(subgraph, operator) if _is_matrix(tensor)
    ]
    if count is None:
        count, gaps = sum(weights), {Gap.SIZE}  # each weight is used at least once
    else:
        is_unknown = weights and not count and not _LIGHT.search(operator.type)
        gaps = {Gap.CUSTOM} if is_unknown else set()
    integer = count if is_marked_integer(subgraph, operator) else 0
    return Work(count, integer, bool(weights), frozenset(gaps))


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size != 1 for size in tensor.shape or ()) > 1


def _limits(graph: Graph, subgraph: Subgraph, loop: Operator) -> Iterator[int]:
    """Yield each number of trips at which the file says that the loop ends."""
    inputs = [subgraph.tensors[index] if index >= 0 else None for index in loop.inputs]
    options = loop.options
    if loop.type == "Loop" and (count := _integer(inputs[0])) is not None and count >= 0:
        yield count
    if loop.type == "Scan":
        axis = (options.get("scan_input_axes") or [0])[0]
        yield from _length(inputs[-options["num_scan_inputs"]], axis, 1)
    if sliced := options.get("sliced"):
        yield from _length(inputs[sliced["input"]], sliced["axis"], sliced["part_size"])
    if loop.type == "WHILE":
        test, body = (
            graph.subgraphs[options[f"{part}_subgraph_index"]] for part in ("cond", "body")
        )
        yield from _counter_limits(inputs, test, body)


def _length(tensor: Tensor | None, axis: int, part: int) -> Iterator[int]:
    shape = tensor and tensor.working_shape
    if shape and (size := shape[axis]) is not None:
        yield size // max(part, 1)


def _counter_limits(inputs: list[Tensor | None], test: Subgraph, body: Subgraph) -> Iterator[int]:
    """Yield the trips of a loop that adds a constant to a counter and tests it against another."""
    given = dict(zip(test.inputs, inputs, strict=False))
    for less in test.operators:
        if less.type != "LESS" or less.inputs[0] not in given:
            continue
        start, stop = (
            _integer(given.get(position, test.tensors[position])) for position in less.inputs
        )
        add = body.producers.get(body.outputs[test.inputs.index(less.inputs[0])])
        step = _integer(body.tensors[add.inputs[1]]) if add and add.type == "ADD" else None
        if start is not None and stop is not None and step:
            yield -((start - stop) // step)


def _integer(tensor: Tensor | None) -> int | None:
    values = tensor.buffer if tensor and tensor.element_count == 1 else None
    return None if values is None or values.dtype.kind not in "iu" else int(values.item())


def open_operands(subgraph: Subgraph, operator: Operator) -> list[Tensor]:
    """List the tensors of open size that the operator's work depends on."""
    is_convolution = operator.kind not in (Kind.OTHER, Kind.MATMUL)
    indices = (*subgraph.reads(operator), *(operator.outputs[:1] if is_convolution else ()))
    return [
        tensor
        for position in indices
        if (tensor := subgraph.tensors[position]).element_count is None
    ]


def entered_at(graph: Graph, subgraph: int) -> Graph:
    """Return the graph with this subgraph as its main one."""
    return replace(graph, signatures=(Signature("", subgraph, {}, {}),))


def resized(graph: Graph, shapes: Mapping[int, Shape], describe: Describer) -> Graph:
    """Return the graph with its costs counted at these shapes of its main subgraph's tensors."""
    main = graph.main
    tensors = tuple(
        tensor.changed(assumed_shape=shapes[tensor.index]) if tensor.index in shapes else tensor
        for tensor in main.tensors
    )
    operators = tuple(
        op if op.multiply_accumulates == 0 else described(op, tensors, describe)
        for op in main.operators
    )
    changed = replace(main, tensors=tensors, operators=operators)
    return replace(graph, subgraphs=tuple(changed if s is main else s for s in graph.subgraphs))
