"""Finds the float model's tensor for each of the other model's: by name, then by structure."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from narrowgauge.comparison.alignment import Alignment, best_alignment
from narrowgauge.comparison.structure import LayerGraph, LayerValue, plain_type
from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array

_ALIKE = 0.9
"""The likeness at which values alone show two tensors at one depth to be the same."""
_SAME = 0.98
_SAME_ROLE = 0.3
_DEPTH_SLIP = 2
"""Rewrites add or remove a few MatMuls, and so shift the depth of all that follows by this much."""


@dataclass(frozen=True)
class Match:
    """The other model's tensor that stands for one of the float model's."""

    other: LayerValue
    alignment: Alignment
    by: Literal["name", "structure"]


class Matcher:
    """Matches tensors by `expected` and `actual`, both models' values for one sample."""

    def __init__(
        self,
        reference: LayerGraph,
        other: LayerGraph,
        expected: Mapping[int, Array],
        actual: Mapping[int, Array],
    ) -> None:
        self._reference, self._other = reference, other
        self._expected, self._actual = expected, actual
        self._matches: dict[int, Match] = {}
        self._by_depth: dict[int, list[LayerValue]] = defaultdict(list)
        for index in expected:
            self._by_depth[reference.values[index].depth].append(reference.values[index])

    def matches(self) -> dict[int, Match]:
        """Return the match of each float tensor, in running order."""
        self._match_names()
        self._correct_names()
        for slip in (0, _DEPTH_SLIP):
            self._match_structure(slip)
        return {
            position: self._matches[position]
            for position in sorted(self._matches, key=self._reference.position)
        }

    def _match_names(self) -> None:
        values = self._reference.values
        named = {name: index for index in self._expected for name in values[index].names}
        for tensor, array in self._actual.items():
            value = self._other.values[tensor]
            for index in (named[name] for name in value.names if name in named):
                best = best_alignment(array, self._expected[index])
                if best is None or index in self._matches:
                    continue
                # Exporters number their tensors, so a name may recur on an unrelated one.
                if values[index].depth == value.depth or best[0] >= _SAME_ROLE:
                    self._matches[index] = Match(value, best[1], "name")
                    break

    def _correct_names(self) -> None:
        """Move a match to the end of its layer, since a fused operator may keep an earlier name."""
        for index, match in list(self._matches.items()):
            if not self._reference.values[index].is_inner:
                continue
            array, last = self._actual[match.other.tensor], index
            while last in self._expected and self._reference.values[last].is_inner:
                last = self._reference.readers[last][0].outputs[0]
            if last in self._matches or last not in self._expected:
                continue
            named, later = (
                best_alignment(array, self._expected[position]) for position in (index, last)
            )
            if named and later and later[0] > named[0]:
                del self._matches[index]
                self._matches[last] = Match(match.other, later[1], "structure")

    def _match_structure(self, slip: int) -> None:
        """Match the remaining tensors by their values, among those at most `slip` layers apart."""
        taken = {match.other.tensor for match in self._matches.values()}
        waiting = [
            self._other.values[position] for position in self._actual if position not in taken
        ]
        offers = [offer for value in waiting for offer in self._offers(value, slip)]
        for _, index, match in sorted(offers, key=lambda offer: -offer[0]):
            if index not in self._matches and match.other.tensor not in taken:
                self._matches[index] = match
                taken.add(match.other.tensor)

    def _offers(self, value: LayerValue, slip: int) -> Iterator[tuple[float, int, Match]]:
        """Yield each float tensor that this value could stand for, with a score."""
        depths = range(value.depth - slip, value.depth + slip + 1)
        for own in (candidate for depth in depths for candidate in self._by_depth[depth]):
            if own.tensor in self._matches:
                continue
            best = best_alignment(self._actual[value.tensor], self._expected[own.tensor])
            if best is None:
                continue
            score, alignment = best
            # A damaged layer resembles nothing, and is known only by its place.
            placed = not slip and not own.is_inner and _role(own) == _role(value) is not None
            if (placed and alignment.fit == "whole") or score >= (_SAME if slip else _ALIKE):
                yield score + _SAME_ROLE * placed, own.tensor, Match(value, alignment, "structure")


def _role(value: LayerValue) -> str | None:
    if value.head is None:
        return "input"
    if value.head.kind is not Kind.OTHER:
        return str(value.head.kind)
    if plain_type(value.head) in ("add", "qlinearadd"):
        return "add"
    return "output" if value.is_output else None
