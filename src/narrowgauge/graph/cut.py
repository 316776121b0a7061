"""Decides which operators and tensors a cut holds. Each format writes it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from narrowgauge.errors import OptionError
from narrowgauge.graph.model import Graph, Subgraph
from narrowgauge.graph.naming import distinct_names
from narrowgauge.graph.operator import Operator


@dataclass(frozen=True)
class Cut:
    """Operators of one subgraph, and the tensors that enter and leave them, all by index."""

    subgraph: int
    operators: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def cut_operators(subgraph: Subgraph, indices: Iterable[int]) -> Cut:
    """Cut out these operators, with those that only prepare their weights or open their variables.

    The outputs are all that the rest of the model needs from them, and their loose ends.
    """
    chosen = set(indices)
    kept = _with_ancestors(subgraph, chosen, lambda index: _is_carried(subgraph, index))
    inside = {index for position in kept for index in subgraph.reads(subgraph.operators[position])}
    others = (operator for operator in subgraph.operators if operator.index not in kept)
    outside = {index for other in others for index in subgraph.reads(other)}
    read = inside | outside | set(subgraph.outputs)
    made = [subgraph.operators[position] for position in sorted(chosen)]
    loose = [
        operator
        for operator in made
        if read.isdisjoint(operator.outputs) and not operator.is_stateful
    ]
    needed = {index for index in outside if not _is_carried(subgraph, index)}
    needed.update(subgraph.outputs, (index for operator in loose for index in operator.outputs))
    written = _written(made)
    outputs = [index for index in written if index in needed]
    outputs = outputs or [index for index in written if index not in inside]
    if not outputs:
        raise OptionError("These operators give no output. Select some that do.")
    return _cut(subgraph, kept, (), _ordered(outputs, subgraph.outputs))


def cut_between(subgraph: Subgraph, inputs: Sequence[int], outputs: Sequence[int]) -> Cut:
    """Cut out what computes `outputs` from `inputs`, and from the model's own inputs if needed."""
    starts = set(inputs)
    outputs = list(dict.fromkeys(outputs or subgraph.outputs))
    ends = (index for index in outputs if index not in starts)
    last = {subgraph.producers[index].index for index in ends if index in subgraph.producers}
    kept = _with_ancestors(subgraph, last, lambda index: index not in starts)
    if not kept:
        raise OptionError("No operator lies between those tensors. Name a later output.")
    operators = [subgraph.operators[position] for position in kept]
    read = {index for operator in operators for index in subgraph.reads(operator)}
    for index in inputs:
        name = subgraph.tensors[index].tensor_name
        if subgraph.tensors[index].is_constant:
            raise OptionError(f"{name!r} is a constant. Leave it out of the inputs.")
        if index not in read:
            raise OptionError(f"The outputs do not depend on {name!r}. Leave it out of the inputs.")
        if index in subgraph.producers and subgraph.producers[index].index in kept:
            raise OptionError(
                f"{name!r} is made by an operator whose other outputs are needed. "
                "Name all of them as inputs."
            )
    return _cut(subgraph, kept, inputs, outputs)


def find_tensor(graph: Graph, subgraph: Subgraph, name: str) -> int:
    """Find a tensor by its name, by another name that it has, or by a signature's name for it."""
    known = {other: tensor.index for tensor in subgraph.tensors for other in tensor.other_names}
    for signature in graph.signatures:
        if signature.subgraph == subgraph.index:
            known |= {**signature.inputs, **signature.outputs}
    known |= {own_name: index for index, own_name in enumerate(distinct_names(subgraph))}
    holders = [tensor.index for tensor in subgraph.tensors if tensor.tensor_name == name]
    if len(holders) > 1:
        raise OptionError(f"Tensors {holders} are all named {name!r}. Cut by operators instead.")
    if name not in known:
        close = get_close_matches(name, known, 1)
        advice = f"Did you mean {close[0]!r}?" if close else "`inspect -v 1` lists them."
        raise OptionError(f"Subgraph {subgraph.index} has no tensor {name!r}. {advice}")
    return known[name]


def _is_carried(subgraph: Subgraph, index: int) -> bool:
    """Say whether the cut takes this tensor along, as it does weights and variables."""
    return index in subgraph.fixed or subgraph.tensors[index].type_name == "RESOURCE"


def _with_ancestors(subgraph: Subgraph, start: set[int], follow: Callable[[int], bool]) -> set[int]:
    """Add the operators that these depend on, through the tensors that `follow` accepts."""
    kept, pending = set(start), list(start)
    while pending:
        for index in filter(follow, subgraph.reads(subgraph.operators[pending.pop()])):
            producer = subgraph.producers.get(index)
            if producer is not None and producer.index not in kept:
                kept.add(producer.index)
                pending.append(producer.index)
    if any(subgraph.operators[position].is_stateful for position in kept):
        # An operator with neither inputs nor outputs gives the variables their first values.
        kept.update(
            operator.index
            for operator in subgraph.operators
            if not operator.inputs + operator.outputs
        )
    return kept


def _written(operators: Iterable[Operator]) -> list[int]:
    return [index for operator in operators for index in operator.outputs if index >= 0]


def _ordered(indices: Iterable[int], first: Sequence[int]) -> list[int]:
    wanted = dict.fromkeys(indices)
    return list(dict.fromkeys([*(index for index in first if index in wanted), *wanted]))


def _cut(subgraph: Subgraph, kept: set[int], named: Sequence[int], outputs: Sequence[int]) -> Cut:
    operators = [subgraph.operators[position] for position in sorted(kept)]
    read = [*(index for operator in operators for index in subgraph.reads(operator)), *outputs]
    # What nothing feeds is a constant, a variable or an operator's scratch space.
    given, written = {*subgraph.inputs, *named}, set(_written(operators))
    fed = (index for index in read if index in given or index in subgraph.producers)
    inputs = _ordered((index for index in fed if index not in written), [*named, *subgraph.inputs])
    return Cut(subgraph.index, tuple(sorted(kept)), tuple(inputs), tuple(outputs))
