"""The statistics that calibration keeps of each activation. None grows with the sample count."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from narrowgauge.graph.tensor import Array

# A bin is the exponent and the top four mantissa bits of a float32: 16 bins to an octave.
_SHIFT = 19
_FIRST = (127 - 30) << 4
_PER_SIGN = 64 << 4

BINS = 2 * _PER_SIGN

_EDGES = ((np.arange(_PER_SIGN + 1, dtype=np.uint32) + _FIRST) << _SHIFT).view(np.float32)
MAGNITUDES = (_EDGES[:-1].astype(np.float64) + _EDGES[1:]) / 2
MAGNITUDES[0] = 0.0
"""The middle of each bin, for either sign. The first holds zero and all below 2^-30."""

_LEADING = np.arange(1 << (32 - _SHIFT))
_SIGN, _MAGNITUDE = np.divmod(_LEADING, len(_LEADING) // 2)
_BIN_OF = np.clip(_MAGNITUDE - _FIRST, 0, _PER_SIGN - 1) + _SIGN * _PER_SIGN
"""The bin for each value of a float's leading bits."""

LARGEST = 1e15
"""Beyond this, sums of squares overflow float32, and scales and biases turn to NaN."""

_HISTOGRAM_VALUES = 4096
"""About how many values of a tensor are counted for each sample; its extremes always are."""
_MOMENT_ROWS = 256
"""About how many positions of a tensor go into the channel moments for each sample."""
_EXAMPLES, _EXAMPLES_EACH = 128, 16
"""How many values of each channel are kept as they are, and how many of them a sample gives."""
_COVARIANCE_BLOCK = 512
"""The Hessian is block-diagonal, with at most this many channels a block, to bound its cost."""


def empty() -> Array:
    """Return a histogram with nothing counted."""
    return np.zeros((2, _PER_SIGN), np.int64)


def count(sampled: Array, weight: int, singles: Array) -> Array:
    """Return a histogram as (2, bins of a sign): the positive values, and then the negative ones.

    Each of the `sampled` values stands for `weight`, and each of the `singles` for itself.
    """
    counts = np.bincount(_bins(sampled), minlength=BINS)
    counts *= weight
    np.add.at(counts, _bins(singles), 1)
    return counts.reshape(2, _PER_SIGN)


def _bins(values: Array) -> Array:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.asarray(_BIN_OF.take(bits >> _SHIFT))


@dataclass(frozen=True)
class Observer:
    """What to keep of one tensor, beyond its range and histogram."""

    channel_axis: int | None = None
    covariance: bool = False


@dataclass
class Channels:
    """The extremes and the summed moments of each channel of one tensor."""

    low: Array
    high: Array
    rows: int
    sums: Array
    squares: Array
    neighbours: Array
    """Summed products of each value and the next position's."""
    waiting: list[Array]
    """Values as (channels, positions) that are not yet in the products.

    One large MatMul is quicker than many.
    """
    _products: list[Array] = field(default_factory=list)
    examples: list[Array] = field(default_factory=list)
    """Values from the first samples, as (channels, positions)."""
    runner_up: Array = field(default_factory=lambda: np.zeros((), np.float32))
    """The peak that each channel would have without the sample that gave it."""

    def products(self) -> list[Array]:
        """Return the summed outer products for each block of channels, if they were asked for."""
        if self.waiting:
            table, self.waiting = np.concatenate(self.waiting, axis=1), []
            blocks = np.array_split(table, -(-len(table) // _COVARIANCE_BLOCK))
            self._add_products([block @ block.T for block in blocks])
        return self._products

    def _add_products(self, more: list[Array]) -> None:
        for mine, theirs in zip(self._products, more, strict=False):
            mine += theirs
        self._products = self._products or more

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))

    @property
    def mean(self) -> Array:
        return np.asarray(self.sums / self.rows)

    @property
    def variance(self) -> Array:
        return np.asarray(np.maximum(self.squares / self.rows - self.mean**2, 0))

    @property
    def neighbour_correlation(self) -> float:
        """Return the correlation between neighbouring positions, over all channels."""
        covariance = np.sum(self.neighbours / self.rows - self.mean**2)
        return float(np.clip(covariance / max(self.variance.sum(), 1e-30), 0, 0.9))

    def merge(self, other: "Channels") -> None:
        lesser = np.minimum(self.peak, other.peak)
        self.runner_up = np.maximum(np.maximum(self.runner_up, other.runner_up), lesser)
        np.minimum(self.low, other.low, out=self.low)
        np.maximum(self.high, other.high, out=self.high)
        self.rows += other.rows
        self.sums += other.sums
        self.squares += other.squares
        self.neighbours += other.neighbours
        self._add_products(other._products)
        for more in other.examples:
            if sum(example.shape[1] for example in self.examples) < _EXAMPLES:
                self.examples.append(more)
        self.waiting += other.waiting
        if sum(table.shape[1] for table in self.waiting) >= _MOMENT_ROWS:
            self.products()


@dataclass
class TensorStatistics:
    """The range, histogram and shape of one tensor. NaN or infinity makes its range infinite."""

    low: float = math.inf
    high: float = -math.inf
    samples: int = 0
    elements: int = 0
    shapes: Array = field(default_factory=lambda: np.zeros(0))
    """The count, and then the summed sizes of each axis, of the samples of the first rank seen."""
    log_peaks: Array = field(default_factory=lambda: np.zeros(3))
    """The count, sum and summed squares of the logarithms of the samples' largest magnitudes."""
    counts: Array = field(default_factory=empty)
    channels: Channels | None = None
    runs: int = 0
    """The runs of the model.

    In a branch or a loop, a tensor may have fewer or more samples than that.
    """

    @property
    def size(self) -> float:
        """Return its mean number of elements."""
        return self.elements / max(self.samples, 1)

    @property
    def shape(self) -> tuple[int, ...]:
        """Return its mean shape."""
        return tuple(round(size / self.shapes[0]) for size in self.shapes[1:].tolist())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def is_moderate(self) -> bool:
        """Say whether its values are small enough for their moments not to overflow."""
        return self.is_finite and max(-self.low, self.high) < LARGEST

    @property
    def peak_spread(self) -> float:
        """Return the standard deviation of the logarithm of a sample's largest magnitude."""
        count, total, squares = self.log_peaks
        return math.sqrt(max(squares - total**2 / count, 0) / (count - 1)) if count > 1 else 0.0

    def merge(self, other: "TensorStatistics") -> None:
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.samples += other.samples
        self.runs += other.runs
        self.elements += other.elements
        if len(self.shapes) == len(other.shapes):
            self.shapes = self.shapes + other.shapes
        elif not len(self.shapes):
            self.shapes = other.shapes
        self.log_peaks += other.log_peaks
        self.counts += other.counts
        if self.channels is None:
            self.channels = other.channels
        elif other.channels is not None:
            with np.errstate(over="ignore", invalid="ignore"):  # such moments are not used
                self.channels.merge(other.channels)


Statistics: TypeAlias = dict[str, TensorStatistics]


def accumulate(
    statistics: Statistics,
    tensors: Mapping[str, Iterable[Array]],
    observers: Mapping[str, Observer],
    token_mask: Array | None = None,
) -> None:
    """Add the values that each tensor had in one run."""
    for name, observer in observers.items():
        if name not in statistics:
            statistics[name] = TensorStatistics()
        statistics[name].runs += 1
        for value in tensors.get(name, ()):
            statistics[name].merge(describe(value, observer, token_mask))


def describe(
    tensor: Array, observer: Observer | None = None, token_mask: Array | None = None
) -> TensorStatistics:
    """Return the statistics of one value of a tensor. Padding counts toward the extremes only."""
    values = np.atleast_1d(np.asarray(tensor, np.float32))
    described = TensorStatistics(
        samples=1, elements=values.size, shapes=np.array([1, *np.shape(tensor)])
    )
    if values.size == 0:
        return described
    axis = observer.channel_axis if observer else None
    counted = _unpadded(values, token_mask) if axis in (None, -1, 2) else values
    with np.errstate(over="ignore", invalid="ignore"):  # masks overflow, and are then not used
        if observer is None or axis is None:
            extremes = np.array([values.min(), values.max()])
        else:
            described.channels = _describe_channels(values, counted, axis, observer.covariance)
            extremes = np.concatenate([described.channels.low, described.channels.high])
    described.low, described.high = float(extremes.min()), float(extremes.max())
    if not described.is_finite:
        described.low, described.high = -math.inf, math.inf
        return described
    if peak := max(-described.low, described.high):
        described.log_peaks = np.array([1, math.log(peak), math.log(peak) ** 2])
    stride = _stride(counted.size, _HISTOGRAM_VALUES)
    picked = np.ascontiguousarray(counted.ravel()[stride // 2 :: stride])
    missed = extremes[(extremes < picked.min()) | (extremes > picked.max())]
    described.counts = count(picked, stride, missed)
    return described


def _unpadded(values: Array, mask: Array | None) -> Array:
    if mask is None or values.ndim != 3 or values.shape[:2] != mask.shape or not mask.any():
        return values
    return np.asarray(values[mask != 0][None])


def _stride(size: int, wanted: int) -> int:
    """Return a step that has no factor in common with the size, so that it meets every channel."""
    stride = max(1, size // wanted)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def _describe_channels(values: Array, counted: Array, axis: int, covariance: bool) -> Channels:
    whole = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    table = whole if counted is values else counted[0].T
    positions = table.shape[1]
    stride = _stride(positions, _MOMENT_ROWS)
    picked = table[:, stride // 2 :: stride].copy(order="K")
    following = table[:, stride // 2 + 1 :: stride]
    neighbours = np.einsum("cp,cp->c", picked[:, : following.shape[1]], following)
    spacing = -(-picked.shape[1] // _EXAMPLES_EACH)
    return Channels(
        low=whole.min(axis=1),
        high=whole.max(axis=1),
        rows=picked.shape[1],
        sums=picked.sum(axis=1).astype(np.float64),
        squares=np.einsum("cp,cp->c", picked, picked).astype(np.float64),
        neighbours=neighbours.astype(np.float64),
        waiting=[picked] if covariance else [],
        examples=[picked[:, spacing // 2 :: spacing].copy()],
    )
