"""Measures each layer's own error and its accumulated error.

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
from narrowgauge.comparison.ports import AlignedModel
from narrowgauge.comparison.sides import Arrays, LoadedCut, Side, TensorProbe
from narrowgauge.comparison.tally import ErrorTally, Grid, energy, grid_of, signal_of
from narrowgauge.errors import NarrowgaugeError
from narrowgauge.graph import Port
from narrowgauge.graph.cut import cut_between
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.output_error import without_offsets

_NOTICEABLE = 1e-3
"""Below this noise ÷ signal, in power, no equalization is looked for."""
_MOSTLY_EXPLAINED = 0.5
_AT_THE_LIMIT = np.float32(1e-4)
"""The weight of values that may be clipped. They decide only for a channel that has no others."""


class EqualizationFit:
    """A running least-squares fit of what brings each channel back to the float model's scale."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._products: Array = np.zeros(())
        self._squares: Array = np.zeros(())

    def learn(self, actual: Array, predicted: Array, unclipped: Array | None) -> None:
        """Add one sample to the fit."""
        others = tuple(axis for axis in range(actual.ndim) if axis != self._axis)
        usable = actual if unclipped is None else actual * np.where(unclipped, 1, _AT_THE_LIMIT)
        products, squares = (
            np.nan_to_num((usable * side).sum(others, keepdims=True, dtype=np.float64))
            for side in (predicted, actual)
        )
        if products.shape != self._products.shape:
            self._products, self._squares = np.zeros_like(products), np.zeros_like(squares)
        self._products += products
        self._squares += squares

    @property
    def undoing(self) -> Array:
        """Return the factors that bring each channel back to the float model's scale."""
        known = (self._squares > 0) & (self._products > 0)
        ratios = self._products / np.where(known, self._squares, 1)
        return np.where(known, ratios, 1).astype(np.float32)


def suspected_equalization(
    actual: Array, predicted: Array, unclipped: Array | None
) -> EqualizationFit | None:
    """Fit channel scales that explain most of the difference.

    Later layers show if they are undone.
    """
    noise = energy(actual - predicted)
    if actual.ndim < 2 or not _NOTICEABLE * energy(predicted) < noise < np.inf:
        return None
    equalizations = [EqualizationFit(axis) for axis in {1, actual.ndim - 1}]
    for equalization in equalizations:
        equalization.learn(actual, predicted, unclipped)
    left = [energy(actual * equalization.undoing - predicted) for equalization in equalizations]
    return equalizations[int(np.argmin(left))] if min(left) < _MOSTLY_EXPLAINED * noise else None


@dataclass
class Watched:
    """One matched tensor, with the float layer that makes it and the tally of its errors."""

    tensor: int
    match: Match
    starts: list[int]
    piece: LoadedCut | None = None
    grid: Grid | None = None
    equalization: EqualizationFit | None = None
    class_axis: int | None = None
    """The class axis of an output that holds logits, whose errors are taken as the metrics take
    them.
    """
    tally: ErrorTally = field(default_factory=ErrorTally)


class ErrorStudy:
    """Runs like a model with no outputs, and keeps a tally for each matched tensor."""

    outputs: tuple[Port, ...] = ()

    def __init__(
        self,
        reference: Side,
        other: Side,
        aligned: AlignedModel,
        example: Mapping[str, Array],
        class_axes: Mapping[str, int],
        scratch: Path,
    ) -> None:
        self.inputs = reference.session.inputs
        self._reference, self._other_aligned = reference, aligned
        ours, theirs = reference.structure, other.structure
        exposed = [index for index, value in theirs.values.items() if not value.is_inner]
        self._expect = TensorProbe(reference, list(ours.values), scratch)
        self._find = TensorProbe(other, exposed, scratch)
        expected, actual = self._expect.run(example), self._find.run(aligned.feed(example))
        matches = Matcher(ours, theirs, expected, actual).matches()
        taken = {match.other.tensor for match in matches.values()}
        self.unmatched_other = [theirs.names[index] for index in actual if index not in taken]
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
            watched.grid = grid_of(theirs, match.other, actual[match.other.tensor].ndim)
            if index in ours.main.producers:
                with suppress(NarrowgaugeError):  # it then has only an accumulated error
                    cut = cut_between(ours.main, watched.starts, [index])
                    watched.piece = LoadedCut(reference, cut, scratch, threads=1)
        with np.errstate(all="ignore"):
            self._settle_equalizations(reference.by_tensor(example), expected, actual)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        expected, actual = (
            self._expect.run(inputs),
            self._find.run(self._other_aligned.feed(inputs)),
        )
        given = self._reference.by_tensor(inputs)
        with np.errstate(all="ignore"):
            for watched in self.watched.values():
                if watched.tensor in expected:
                    self._count(watched, given, expected[watched.tensor], actual)
        return {}

    def _count(self, watched: Watched, given: Arrays, whole: Array, actual: Arrays) -> None:
        """Tally one tensor's errors, and put the other model's value in `given` for the next
        layers.
        """
        raw = _aligned(watched, actual, whole)
        predicted = _predict(watched, given, whole)
        if raw is None:
            given[watched.tensor] = whole
            return
        region, grid = watched.match.alignment.region(), _aligned_grid(watched, actual, whole)
        own = None if predicted is None else predicted[region]
        values, real = whole[region] if own is None else own, raw
        if watched.equalization is not None:
            watched.equalization.learn(raw, values, _unclipped(raw, grid))
            real, values = raw * watched.equalization.undoing, values / watched.equalization.undoing
        given[watched.tensor] = _completed(watched, real, whole if predicted is None else predicted)
        expected, counts = whole[region], signal_of(whole[region])
        if watched.class_axis is not None and not region:
            expected, real, *rest = without_offsets(
                [whole, real] if own is None else [whole, real, values], watched.class_axis
            )
            own = rest[0] if rest else None
        if counts is not None:
            real, expected, values = real[counts], expected[counts], values[counts]
            own = None if own is None else own[counts]
            grid = Grid(grid.low.min(), grid.high.max(), grid.step.max()) if grid else None
        watched.tally.add_errors(real, expected, own)
        watched.tally.add_values(values, grid)

    def _settle_equalizations(self, given: Arrays, expected: Arrays, actual: Arrays) -> None:
        """Keep the scales that the next layers undo. Those that reach the outputs are an error."""
        raws: Arrays = {}
        for index, watched in self.watched.items():
            whole = expected[index]
            raw, predicted = _aligned(watched, actual, whole), _predict(watched, given, whole)
            assert raw is not None
            base = whole if predicted is None else predicted
            if signal_of(whole) is None:
                unclipped = _unclipped(raw, _aligned_grid(watched, actual, whole))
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


def _predict(watched: Watched, given: Mapping[int, Array], whole: Array) -> Array | None:
    """Run the float layer on the other model's values.

    An input has no layer, and stays as it is.
    """
    if watched.piece is None:
        return whole if watched.tensor in given else None
    try:
        predicted = np.asarray(watched.piece.run(given)[watched.tensor], np.float32)
    except (NarrowgaugeError, KeyError):  # shapes that depend on the values may disagree
        return None
    return predicted if predicted.shape == whole.shape else None


def _misfit(reader: Watched, given: Mapping[int, Array]) -> float:
    """Return a reader's relative error if it is given these values."""
    actual, region = given[reader.tensor], reader.match.alignment.region()
    predicted = _predict(reader, given, actual)
    return (
        0.0 if predicted is None else energy((actual - predicted)[region]) / (energy(actual) or 1)
    )


def _aligned(watched: Watched, actual: Arrays, whole: Array) -> Array | None:
    """Return the other model's value in the float model's layout, or None if it does not fit."""
    alignment = watched.match.alignment
    try:
        array = alignment.apply(actual[watched.match.other.tensor], whole.shape)
    except (KeyError, ValueError):
        return None
    return array if array.shape == whole[alignment.region()].shape else None


def _aligned_grid(watched: Watched, actual: Arrays, whole: Array) -> Grid | None:
    if watched.grid is None:
        return None
    if watched.grid.low.size == 1:
        return Grid(*(part.reshape(()) for part in watched.grid))
    shape, alignment = actual[watched.match.other.tensor].shape, watched.match.alignment
    return Grid(
        *(alignment.apply(np.broadcast_to(part, shape), whole.shape) for part in watched.grid)
    )


def _unclipped(raw: Array, grid: Grid | None) -> Array | None:
    if grid is None:
        return None
    return np.asarray((raw > grid.low + grid.step / 2) & (raw < grid.high - grid.step / 2))


def _completed(watched: Watched, part: Array, rest: Array) -> Array:
    """Fill in the tokens that the other model does not keep from the float layer's result."""
    region = watched.match.alignment.region()
    if not region:
        return part
    whole = rest.copy()
    whole[region] = part
    return whole
