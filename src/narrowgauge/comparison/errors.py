"""Each layer's own and accumulated error.

The float model is cut at every matched tensor. Each piece is given what the other model's layer
was given, so the difference between their results is that layer's doing alone.
"""

from collections import ChainMap, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from narrowgauge.comparison.matching import Match, Matcher
from narrowgauge.comparison.ports import Twin
from narrowgauge.comparison.sides import Arrays, Piece, Probe, Side
from narrowgauge.comparison.tally import Grid, Tally, energy, grid_of, signal_of
from narrowgauge.errors import NarrowgaugeError
from narrowgauge.graph import Port
from narrowgauge.graph.cut import cut_between
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.output_error import without_offsets

_NOTICEABLE = 1e-3
"""Noise over signal, in power, below which factors are not looked for."""
_MOSTLY_EXPLAINED = 0.5
_AT_THE_LIMIT = np.float32(1e-4)
"""The weight of values that may be clipped. They decide only for a channel that has no others."""


class Equalization:
    """A running least-squares fit of what brings each channel back to the float model's scale."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._products: Array = np.zeros(())
        self._squares: Array = np.zeros(())

    def learn(self, found: Array, predicted: Array, unclipped: Array | None) -> None:
        others = tuple(axis for axis in range(found.ndim) if axis != self._axis)
        usable = found if unclipped is None else found * np.where(unclipped, 1, _AT_THE_LIMIT)
        products, squares = (
            np.nan_to_num((usable * each).sum(others, keepdims=True, dtype=np.float64))
            for each in (predicted, found)
        )
        if products.shape != self._products.shape:
            self._products, self._squares = np.zeros_like(products), np.zeros_like(squares)
        self._products += products
        self._squares += squares

    @property
    def undoing(self) -> Array:
        known = (self._squares > 0) & (self._products > 0)
        ratios = self._products / np.where(known, self._squares, 1)
        return np.where(known, ratios, 1).astype(np.float32)


def suspected_equalization(
    found: Array, predicted: Array, unclipped: Array | None
) -> Equalization | None:
    """Scales that would explain most of the difference. Whether they are harmless shows later."""
    noise = energy(found - predicted)
    if found.ndim < 2 or not _NOTICEABLE * energy(predicted) < noise < np.inf:
        return None
    equalizations = [Equalization(axis) for axis in {1, found.ndim - 1}]
    for equalization in equalizations:
        equalization.learn(found, predicted, unclipped)
    left = [energy(found * equalization.undoing - predicted) for equalization in equalizations]
    return equalizations[int(np.argmin(left))] if min(left) < _MOSTLY_EXPLAINED * noise else None


@dataclass
class Watched:
    tensor: int
    match: Match
    starts: list[int]
    piece: Piece | None = None
    grid: Grid | None = None
    equalization: Equalization | None = None
    class_axis: int | None = None
    """Of an output that holds logits, whose errors are taken as the metrics take them."""
    tally: Tally = field(default_factory=Tally)


class ErrorStudy:
    """Runs like a model with no outputs, and keeps a tally for each matched tensor."""

    outputs: tuple[Port, ...] = ()

    def __init__(
        self,
        reference: Side,
        other: Side,
        twin: Twin,
        example: Mapping[str, Array],
        class_axes: Mapping[str, int],
        scratch: Path,
    ) -> None:
        self.inputs = reference.session.inputs
        self._reference, self._twin = reference, twin
        ours, theirs = reference.structure, other.structure
        exposed = [index for index, value in theirs.values.items() if not value.is_inner]
        self._expect = Probe(reference, list(ours.values), scratch)
        self._find = Probe(other, exposed, scratch)
        expected, found = self._expect.run(example), self._find.run(twin.feed(example))
        matches = Matcher(ours, theirs, expected, found).matches()
        taken = {match.other.tensor for match in matches.values()}
        self.unmatched_other = [theirs.names[index] for index in found if index not in taken]
        self.unmatched_float = [
            ours.names[index]
            for index in expected
            if index not in matches and not ours.values[index].is_inner
        ]
        self.watched: dict[int, Watched] = {}
        ports = reference.output_names
        for index, match in matches.items():
            self.watched[index] = watched = Watched(index, match, ours.between(matches, index)[1])
            watched.class_axis = class_axes.get(ports.get(index, ""))
            watched.grid = grid_of(theirs, match.other, found[match.other.tensor].ndim)
            if index in ours.main.producers:
                with suppress(NarrowgaugeError):  # it then has only an accumulated error
                    cut = cut_between(ours.main, watched.starts, [index])
                    watched.piece = Piece(reference, cut, scratch, threads=1)
        with np.errstate(all="ignore"):
            self._settle_equalizations(reference.by_tensor(example), expected, found)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        expected, found = self._expect.run(inputs), self._find.run(self._twin.feed(inputs))
        given = self._reference.by_tensor(inputs)
        with np.errstate(all="ignore"):
            for watched in self.watched.values():
                if watched.tensor in expected:
                    self._count(watched, given, expected[watched.tensor], found)
        return {}

    def _count(self, each: Watched, given: Arrays, whole: Array, found: Arrays) -> None:
        raw = _aligned(each, found, whole)
        predicted = _predict(each, given, whole)
        if raw is None:
            given[each.tensor] = whole
            return
        region, grid = each.match.alignment.region(), _aligned_grid(each, found, whole)
        own = None if predicted is None else predicted[region]
        values, real = whole[region] if own is None else own, raw
        if each.equalization is not None:
            each.equalization.learn(raw, values, _unclipped(raw, grid))
            real, values = raw * each.equalization.undoing, values / each.equalization.undoing
        given[each.tensor] = _completed(each, real, whole if predicted is None else predicted)
        expected, counts = whole[region], signal_of(whole[region])
        if each.class_axis is not None and not region:
            expected, real, *rest = without_offsets(
                [whole, real, *[values] * (own is not None)], each.class_axis
            )
            own = rest[0] if rest else None
        if counts is not None:
            real, expected, values = real[counts], expected[counts], values[counts]
            own = None if own is None else own[counts]
            grid = Grid(grid.low.min(), grid.high.max(), grid.step.max()) if grid else None
        each.tally.add_errors(real, expected, own)
        each.tally.add_values(values, grid)

    def _settle_equalizations(self, given: Arrays, expected: Arrays, found: Arrays) -> None:
        """Keep the scales that the next layers undo. Those that reach the outputs are an error."""
        raws: Arrays = {}
        for index, watched in self.watched.items():
            whole = expected[index]
            raw, predicted = _aligned(watched, found, whole), _predict(watched, given, whole)
            assert raw is not None
            base = whole if predicted is None else predicted
            if signal_of(whole) is None:
                unclipped = _unclipped(raw, _aligned_grid(watched, found, whole))
                watched.equalization = suspected_equalization(
                    raw, base[watched.match.alignment.region()], unclipped
                )
            raws[index] = _completed(watched, raw, base)
            given[index] = _completed(
                watched, raw * watched.equalization.undoing if watched.equalization else raw, base
            )
        readers: dict[int, list[Watched]] = defaultdict(list)
        for reader in self.watched.values():
            for start in reader.starts:
                readers[start].append(reader)
        for index, watched in reversed(self.watched.items()):
            if watched.equalization is None:
                continue
            undone, as_it_is = (
                sum(_misfit(reader, arrays) for reader in readers[index])
                for arrays in (given, ChainMap({index: raws[index]}, given))
            )
            if index in self._reference.structure.main.outputs or not undone < as_it_is:
                watched.equalization, given[index] = None, raws[index]


def _predict(each: Watched, given: Mapping[int, Array], whole: Array) -> Array | None:
    """What the float layer makes of the other model's values. An input has no layer."""
    if each.piece is None:
        return whole if each.tensor in given else None
    try:
        predicted = np.asarray(each.piece.run(given)[each.tensor], np.float32)
    except (NarrowgaugeError, KeyError):  # shapes that depend on the values may disagree
        return None
    return predicted if predicted.shape == whole.shape else None


def _misfit(reader: Watched, given: Mapping[int, Array]) -> float:
    found, region = given[reader.tensor], reader.match.alignment.region()
    predicted = _predict(reader, given, found)
    return 0.0 if predicted is None else energy((found - predicted)[region]) / (energy(found) or 1)


def _aligned(each: Watched, found: Arrays, whole: Array) -> Array | None:
    alignment = each.match.alignment
    try:
        array = alignment.apply(found[each.match.other.tensor], whole.shape)
    except (KeyError, ValueError):
        return None
    return array if array.shape == whole[alignment.region()].shape else None


def _aligned_grid(each: Watched, found: Arrays, whole: Array) -> Grid | None:
    if each.grid is None:
        return None
    if each.grid.low.size == 1:
        return Grid(*(part.reshape(()) for part in each.grid))
    shape, alignment = found[each.match.other.tensor].shape, each.match.alignment
    return Grid(*(alignment.apply(np.broadcast_to(part, shape), whole.shape) for part in each.grid))


def _unclipped(raw: Array, grid: Grid | None) -> Array | None:
    if grid is None:
        return None
    return np.asarray((raw > grid.low + grid.step / 2) & (raw < grid.high - grid.step / 2))


def _completed(each: Watched, part: Array, rest: Array) -> Array:
    """Where the other model keeps one token, the float layer supplies the others."""
    region = each.match.alignment.region()
    if not region:
        return part
    whole = rest.copy()
    whole[region] = part
    return whole
