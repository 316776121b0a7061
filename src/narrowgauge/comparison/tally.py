"""The running sums of one layer's errors, clipping and values."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from narrowgauge.comparison.alignment import sketch
from narrowgauge.comparison.sides import along
from narrowgauge.comparison.structure import LayerGraph, LayerValue
from narrowgauge.graph.tensor import Array
from narrowgauge.report.pages.page import Histogram

BROKEN = 1e4
"""The error, in percent, that stands for values that are not finite. No error is larger."""

_MASK, _BELOW_SIGNAL = -9e3, -1e3
_VALUES_KEPT = 1024
_MOST_SKETCHES = 256
_BINS = 48


class Grid(NamedTuple):
    """What a tensor's integers can hold, for the whole tensor or along its channels."""

    low: Array
    high: Array
    step: Array


def grid_of(structure: LayerGraph, value: LayerValue, rank: int) -> Grid | None:
    """Return what a value is rounded to, shaped to broadcast, or None where it stays float."""
    if value.rounded is None:
        return None
    tensor = structure.main.tensors[value.rounded]
    maker = structure.main.producers.get(value.rounded)
    quantization = tensor.quantization
    if maker is not None and "levels" in maker.options:
        first, last = 0, int(maker.options["levels"]) - 1
    elif tensor.dtype is not None and tensor.dtype.kind in "iu":
        first, last = np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max
    else:
        return None
    assert quantization is not None
    zero, step = (
        along(values, quantization.axis, rank)
        for values in (quantization.zero_points, quantization.scales)
    )
    zero, step = zero.astype(np.float64), step.astype(np.float64)
    ends = (first - zero) * step, (last - zero) * step
    return Grid(np.minimum(*ends), np.maximum(*ends), np.abs(step))


def signal_of(reference: Array) -> Array | None:
    """Return a mask of the values that count, or None for all.

    An attention mask's −1e9 does not.
    """
    low, high = float(reference.min()), float(reference.max())
    if low > _MASK and math.isfinite(high):
        return None
    counts = np.isfinite(reference)
    is_mask = not ((reference > _MASK) & (reference < _BELOW_SIGNAL)).any()
    return np.asarray(counts & (reference > _MASK) if is_mask else counts)


def energy(values: Array) -> float:
    """Return the sum of squares, in float64 if it would overflow. NaN counts as infinite."""
    flat = values.ravel(order="K")
    total = float(flat @ flat)
    if not math.isfinite(total):
        total = float(np.square(flat, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


def percent(noise: float, signal: float) -> float:
    """Return the RMS error in percent of the RMS signal, from their energies."""
    if not noise:
        return 0.0
    if not math.isfinite(noise):
        return BROKEN
    return min(100 * math.sqrt(noise / signal), BROKEN - 1) if signal else 100.0


@dataclass
class ErrorTally:
    """The running sums of one tensor's errors and values."""

    signal: float = 0.0
    noise: float = 0.0
    own_signal: float = 0.0
    own_noise: float | None = None
    count: int = 0
    clipped: int = 0
    nonzero: int = 0
    zeroed: int = 0
    low: float = math.inf
    high: float = -math.inf
    range: tuple[float, float] | None = None
    kept: list[Array] = field(default_factory=list)

    def add_errors(self, actual: Array, expected: Array, predicted: Array | None) -> None:
        """Add one sample. `predicted` is what the float layer makes of the other model's inputs."""
        signal = energy(expected)
        self.signal += signal
        self.noise += energy(actual - expected)
        # A layer is not to blame for what it was given: NaN, or values far too large.
        if predicted is not None and math.isfinite(given := energy(predicted)):
            self.own_signal += max(signal, given)
            self.own_noise = (self.own_noise or 0.0) + energy(actual - predicted)

    def add_values(self, values: Array, grid: Grid | None) -> None:
        """Add one sample's values before rounding, and count those the grid clips or zeroes."""
        if not values.size or not math.isfinite(float(values.max()) - float(values.min())):
            return
        self.low = min(self.low, float(values.min()))
        self.high = max(self.high, float(values.max()))
        if len(self.kept) < _MOST_SKETCHES:
            self.kept.append(sketch(values, _VALUES_KEPT).astype(np.float32))
        if grid is None:
            return
        half = (grid.step / 2).astype(np.float32)
        below, above = (grid.low - half).astype(np.float32), (grid.high + half).astype(np.float32)
        self.range = float(grid.low.min()), float(grid.high.max())
        self.count += values.size
        self.clipped += int(np.count_nonzero((values < below) | (values > above)))
        nonzero = int(np.count_nonzero(values != 0))
        self.nonzero += nonzero
        self.zeroed += nonzero - int(np.count_nonzero(np.abs(values) >= half))

    def figures(self) -> dict[str, Any]:
        """Return its fields of a ComparedLayer."""
        is_finite = self.range is not None and all(map(math.isfinite, self.range))
        own = None if self.own_noise is None else percent(self.own_noise, self.own_signal)
        return {
            "own_error": own,
            "accumulated_error": percent(self.noise, self.signal),
            "clipped": self.clipped / self.count if self.count else None,
            "zeroed": max(self.zeroed, 0) / self.nonzero if self.nonzero else None,
            "range": self.range if is_finite else None,
            "seen": (self.low, self.high) if self.kept else None,
        }

    def histogram(self) -> Histogram | None:
        if not self.kept or self.low == self.high:
            return None
        values = np.concatenate(self.kept).astype(np.float64)
        counts = np.histogram(values, _BINS, (self.low, self.high))[0]
        counts[[0, -1]] = np.maximum(counts[[0, -1]], 1)  # the extremes were seen, if not drawn
        return Histogram(self.low, self.high, counts.tolist())
