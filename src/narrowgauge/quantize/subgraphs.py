"""Makes the subgraphs of branches and loops into layers of the network that calls them.

A subgraph's tensor has any number of values in one run. A probe gives them as a log: a flat float
tensor that holds, for each value, its shape, `END_OF_SHAPE` and its elements. Logs can be joined
end to end, which is all that it takes to get one out of a branch or a loop in any format.

A loop must not append each step to one carried log, which would copy all earlier steps every time.
Each format avoids that with the operators that it has.
"""

import math
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace

from narrowgauge.graph.tensor import Array, Shape
from narrowgauge.graph.work import Work
from narrowgauge.quantize.network import Layer, Network, OpenedSubgraph, OtherWork
from narrowgauge.quantize.statistics import Statistics

OPEN_SUBGRAPHS = "open-bodies"
"""The name of the rewrite that does this. Without it, control flow is one opaque layer."""

LOG_PORT = "narrowgauge_log_"
"""A probe's port gives a log if its name begins with this."""
END_OF_SHAPE, NO_ENTRY = -1.0, -2.0
"""NO_ENTRY pads a log, and stands in for an empty one, which not every runtime takes."""
_PADDING_AT_ONCE = 4096

AS_MATMUL = "#matmul"
_ADDED_ENDING = re.compile(rf"(#\d+|{AS_MATMUL})+$")


class Names:
    """Hands out names that are not taken. Files keep names apart only within one graph."""

    def __init__(self, taken: Iterable[str] = (), mark: str = "#") -> None:
        # Each name has the highest number that was tried after it, so that the thousandth
        # request for one name does not try all the earlier numbers again.
        self._taken = dict.fromkeys(taken, 1)
        self._mark = mark

    def claim(self, wanted: str) -> str:
        """Take the name, with the mark and the lowest free number after it if necessary."""
        return self._claim_in(self._taken, wanted)

    def claim_alongside(self, *groups: Iterable[str]) -> list[list[str]]:
        """Claim several groups of names, which may repeat each other's but no earlier ones."""
        scopes = [ChainMap({}, self._taken) for _ in groups]
        claimed = [
            [self._claim_in(scope, wanted) for wanted in group]
            for scope, group in zip(scopes, groups, strict=True)
        ]
        for scope in scopes:
            self._taken.update(scope.maps[0])
        return claimed

    def _claim_in(self, taken: MutableMapping[str, int], wanted: str) -> str:
        name = wanted
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}{self._mark}{taken[wanted]}"
        taken[name] = 1
        return name


def told_apart(name: str, taken: set[str]) -> str:
    """Claim one name as `Names` would, and add it to `taken`. For a few names only."""
    distinct = Names(taken).claim(name)
    taken.add(distinct)
    return distinct


def name_in_file(name: str) -> str:
    """Return the name of the operator that a layer stands for, without any suffix that we added."""
    return _ADDED_ENDING.sub("", name)


def entries(log: Array) -> Iterator[Array]:
    """Yield the values in a log."""
    position, shape = 0, list[int]()
    while position < len(log):
        mark, position = log[position], position + 1
        if mark == END_OF_SHAPE:
            size = math.prod(shape)
            yield log[position : position + size].reshape(shape)
            position, shape = position + size, []
        elif mark != NO_ENTRY:
            shape.append(int(mark))
        else:
            is_entry = log[position : position + _PADDING_AT_ONCE] != NO_ENTRY
            position += int(is_entry.argmax()) if is_entry.any() else len(is_entry)


def runs_of(layer: Layer, statistics: Statistics) -> float:
    """Return how often the layer runs in one run of the model, on average."""
    if layer.subgraph is None:
        return 1.0
    seen = statistics.get(layer.subgraph.witness)
    return seen.samples / seen.runs if seen and seen.runs else 0.0


def with_subgraphs(outer: Network, subgraphs: Mapping[str, Sequence[Network]]) -> Network:
    """Add the layers of subgraphs, which are given by their callers' names, to the network.

    Those under "" are entry points that no sample runs.
    """
    if not any(subgraphs.values()):
        return outer
    inner = {
        caller: [layer for network in called for layer in _called_by(caller, network)]
        for caller, called in subgraphs.items()
    }
    layers = []
    for layer in outer.layers:
        if called := subgraphs.get(layer.name):
            layers += inner.pop(layer.name)
            results = (tensor for network in called for tensor in network.outputs)
            inputs = tuple(dict.fromkeys((*layer.inputs, *results)))
            layer = replace(layer, inputs=inputs, obstacle="only runs its subgraphs")
        layers.append(layer)
    parts = [outer, *(network for called in subgraphs.values() for network in called)]
    return Network(
        (*layers, *(layer for rest in inner.values() for layer in rest)),
        outer.inputs,
        outer.outputs,
        {name: read for part in parts for name, read in part.constants.items()},
        _joined(
            [part.other_work for part in parts], {name for name in subgraphs if subgraphs[name]}
        ),
        any(part.has_state for part in parts),
        {name: data for part in parts for name, data in part.padded.items()},
        {name: span for part in parts for name, span in part.rounded.items()},
        outer.witness,
    )


def _called_by(caller: str, subgraph: Network) -> Iterator[Layer]:
    """Yield a subgraph's layers, each marked with its caller and its witness tensor."""
    own = [
        candidate
        for candidate in subgraph.layers
        if candidate.subgraph is None and candidate.is_heavy
    ]
    witness = subgraph.witness or next((tensor for heavy in own for tensor in heavy.outputs), "")
    for layer in subgraph.layers:
        place = layer.subgraph or OpenedSubgraph((), witness)
        yield replace(
            layer, subgraph=OpenedSubgraph((caller, *place.callers), caller and place.witness)
        )


def _joined(parts: Sequence[OtherWork], callers: set[str]) -> OtherWork:
    """Combine the counted work of a network and its subgraphs."""

    def count(shapes: Mapping[str, Shape]) -> dict[str, Work]:
        own = ({name: shapes[name] for name in part.sized_by if name in shapes} for part in parts)
        by_part = map(OtherWork.at, parts, own)
        return {name: work for works in by_part for name, work in works.items()}

    layers = frozenset(name for part in parts for name in part.layers) - callers
    return OtherWork(layers, tuple(name for part in parts for name in part.sized_by), count)
