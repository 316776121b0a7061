"""Measures how far outputs lie from the float model's, in the space that their roles give."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import SECOND, Outputs
from narrowgauge.measure.metric import TOTAL_LOSS, Preview, Records, Scorer, SetMetric, is_broken
from narrowgauge.measure.outputs import unpadded
from narrowgauge.measure.roles import SATURATED, OutputRole, Reading

Align: TypeAlias = Callable[[Sample, Outputs, Outputs], Sequence[Outputs]]

_SCALE_GAP = 8.0
_MOST_RUNS = 6
_FEW_COLUMNS, _MANY_CHANNELS = 16, 100
_BROKEN = 1e3
_TINY = 1e-30
_RULED_OUT = 1e3
"""A logit this far below the best is a mask, or as good as one."""
_OFFSET = 2.0
"""A mean of this many standard deviations is an offset, which would pass for signal."""
_USUAL = 0.75
"""Samples up to this quantile are usual, and those beyond it are outliers."""
_MOST_SIGNAL, _MOST_ERROR = 10.0, 3.0
"""One sample counts for at most this many usual ones: in its signal, and in its error."""


class _Channels(NamedTuple):
    axis: int
    group: Array


def _split(values: list[Array]) -> _Channels | None:
    """Find the axis whose channels hold different quantities, such as boxes beside scores."""
    if len({value.ndim for value in values}) > 1 or not all(value.size for value in values):
        return None
    for axis in sorted(range(1, values[0].ndim), key=lambda axis: values[0].shape[axis]):
        if len({value.shape[axis] for value in values}) > 1:
            continue
        others = tuple(other for other in range(values[0].ndim) if other != axis)
        low = np.min([value.min(others) for value in values], axis=0).astype(np.float64)
        high = np.max([value.max(others) for value in values], axis=0).astype(np.float64)
        if not np.isfinite([low, high]).all():
            continue
        group = _without_stray_channels(_by_scale(low, high))
        # Columns that each stay near a level of their own would pass their distance for signal.
        has_level = (np.minimum(abs(low), abs(high)) > high - low) & (high > low) & (abs(high) > 1)
        if 1 < len(group) <= _FEW_COLUMNS and has_level.any():
            apart = np.where(has_level, len(group) + np.arange(len(group)), group)
            return _Channels(axis, np.unique(apart, return_inverse=True)[1])
        # Quantities lie side by side. Scattered groups are only quiet channels of one quantity.
        if group.any() and np.count_nonzero(np.diff(group)) < _MOST_RUNS:
            return _Channels(axis, group)
    return None


def _without_stray_channels(group: Array) -> Array:
    """Join lone channels amid very many to their neighbours: they are only quiet ones of those."""
    for number in np.unique(group) if len(group) > _MANY_CHANNELS else ():
        channels = np.flatnonzero(group == number)
        if channels[0] >= _FEW_COLUMNS and channels[-1] < len(group) - 1:
            before, after = group[channels - 1], group[channels + 1]
            if (before == after).all() and (before != number).all():
                group[channels] = before
    return np.unique(group, return_inverse=True)[1]


def _by_scale(low: Array, high: Array) -> Array:
    """Group channels: those within 0 to 1 together, the rest by the gaps between their peaks."""
    peaks = np.maximum(-low, high)
    scores = (low >= 0) & (high <= 1)
    ordered = np.sort(peaks[~scores])
    starts = ordered[1:][ordered[1:] > _SCALE_GAP * ordered[:-1]]
    group = np.where(scores, -1, np.searchsorted(starts, peaks, side="right"))
    return np.unique(group, return_inverse=True)[1]


def _aligned(sample: Sample, name: str, outputs: Outputs, reference: Outputs) -> list[Array]:
    """Return the expected and actual values. Rows that only one model gives are wholly wrong."""
    expected, actual = (unpadded(sample, name, side[name]) for side in (reference, outputs))
    if actual.shape != expected.shape:
        if actual.ndim != expected.ndim:
            actual = np.zeros_like(expected)
        size = np.maximum(actual.shape, expected.shape)
        expected, actual = (
            np.pad(side, [(0, more) for more in size - side.shape]) for side in (expected, actual)
        )
    return [expected.astype(np.float64), actual.astype(np.float64)]


def without_offsets(arrays: Sequence[Array], axis: int) -> list[Array]:
    """Centre logits as a softmax does, and zero those that the first array rules out."""
    with np.errstate(invalid="ignore"):
        counts = arrays[0] > arrays[0].max(axis, keepdims=True) - _RULED_OUT
        if counts.all():
            return [array - array.mean(axis, keepdims=True) for array in arrays]
        kept = [np.where(counts, array, 0) for array in arrays]
        number = np.maximum(counts.sum(axis, keepdims=True), 1)
        return [
            np.where(counts, logits - logits.sum(axis, keepdims=True) / number, 0)
            for logits in kept
        ]


def powers(sample: Sample, outputs: Outputs, reference: Outputs) -> tuple[float, float]:
    """Return the energy of the signal and of the noise in the raw values, whatever their roles."""
    if is_broken(outputs, reference):
        signal = powers(sample, reference, reference)[0] if outputs is not reference else 0.0
        return signal, _BROKEN * signal
    names = [name for name in _compared(reference) if not name.endswith(SECOND)]
    parts = [_Part(name).energies(sample, outputs, reference) for name in names]
    signal, noise = sum(parts, np.zeros((2, 1)))[:, 0]
    return float(signal), float(noise)


def sqnr(signal: float, noise: float) -> float:
    """Return the SQNR in decibels. It is at most 200, which stands for equal outputs."""
    return min(200.0, 10 * math.log10(max(signal, _TINY) / noise)) if noise else 200.0


def _compared(outputs: Outputs) -> list[str]:
    """Name the float outputs. Class numbers and counts are compared only if there are none."""
    kinds = {name: value.dtype.kind for name, value in outputs.items()}
    floats = [name for name, kind in kinds.items() if kind == "f"]
    return floats or [name for name, kind in kinds.items() if kind in "biu"]


@dataclass(frozen=True)
class _Part:
    """One output in one space, with a column of energies for each group of its channels."""

    name: str
    class_axis: int | None = None
    saturates: bool = False
    channels: _Channels | None = None
    offsets: Array | None = None

    def energies(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        keys = (key for key in (self.name, self.name + SECOND) if key in reference)
        texts = [self._of_one(*_aligned(sample, key, outputs, reference)) for key in keys]
        return np.asarray(np.sum(texts, axis=0))

    def _of_one(self, expected: Array, actual: Array) -> Array:
        if self.class_axis is not None and expected.size and expected.ndim:
            expected, actual = without_offsets([expected, actual], self.class_axis)
        expected, actual = self.clipped(expected), self.clipped(actual)
        counts = np.abs(expected) < 1e20  # masked scores would drown everything else
        if not counts.all():
            expected, actual = np.where(counts, expected, 0), np.where(counts, actual, 0)
        signal, noise = (self.by_group(values**2) for values in (expected, actual - expected))
        if self.offsets is not None:
            total, count = self.by_group(expected), self.by_group(counts)
            signal = np.maximum(signal - 2 * self.offsets * total + self.offsets**2 * count, 0)
        return np.array([signal, noise])

    def clipped(self, values: Array) -> Array:
        return values.clip(-SATURATED, SATURATED) if self.saturates else values

    def by_group(self, values: Array) -> Array:
        if self.channels is None:
            return np.array([values.sum()])
        axis, group = self.channels
        if values.shape[axis : axis + 1] != group.shape:
            return np.full(group.max() + 1, values.sum())
        return np.bincount(group, values.sum(tuple(set(range(values.ndim)) - {axis})))


def _part(preview: Preview, name: str, class_axis: int | None, saturates: bool) -> _Part:
    """Work out an output's channel groups and offsets from the preview."""
    part = _Part(name, class_axis, saturates)
    if class_axis is not None:
        return part
    values = [part.clipped(unpadded(sample, name, outputs[name])) for sample, outputs in preview]
    part, moments = replace(part, channels=_split(values)), []
    for value in values:
        counts = np.abs(value) < np.float32(1e20)
        kept = np.where(counts, value, 0).astype(np.float64)
        moments.append([part.by_group(term) for term in (counts, kept, kept**2)])
    count, total, energy = np.sum(moments, axis=0)
    mean = total / np.maximum(count, 1)
    variance = energy / np.maximum(count, 1) - mean**2
    # A constant has nothing but its value to be measured against.
    is_offset = (mean**2 > _OFFSET**2 * variance) & (variance > 1e-12 * mean**2)
    return replace(part, offsets=np.where(is_offset, mean, 0)) if is_offset.any() else part


class OutputError:
    """Noise power over signal power, as a mean over outputs and their channel groups.

    The signal's power is fixed from the preview, so independent sources of noise add up.
    """

    def __init__(
        self, preview: Preview, readings: Sequence[Reading], align: Align | None = None
    ) -> None:
        """`align` turns both models' outputs into what is compared, if that is not their values."""
        self._align = align
        if align:
            preview = [(sample, align(sample, outputs, outputs)[1]) for sample, outputs in preview]
        first = preview[0][1]
        names = _compared({reading.output: first[reading.output] for reading in readings})
        spaces = {
            (
                reading.output,
                reading.axis if reading.ignores_offset else None,
                reading.saturates,
            ): reading.role is OutputRole.STATE
            for reading in readings
            if reading.output in names
        }
        self.names = list(spaces)
        self._parts = [_part(preview, *space) for space in spaces]
        self.class_axes = {name: axis for name, axis, _ in spaces if axis is not None}
        """The outputs that may be logits, and where their classes lie."""
        own = [[p.energies(sample, out, out)[0] for sample, out in preview] for p in self._parts]
        sizes = [len(energies[0]) for energies in own]
        self.group_outputs = np.repeat([name for name, _, _ in spaces], sizes).tolist()
        """The output that each channel group belongs to."""
        # A KV cache has dozens of outputs, which together matter no more than the answer does.
        states = max(1, sum(spaces.values()))
        weights = np.repeat([1 / states if state else 1.0 for state in spaces.values()], sizes)
        self._weights = weights / weights.sum() if own else np.ones(1)
        signals = np.concatenate(own, axis=1) if own else np.zeros((1, 1))
        usual = np.quantile(signals, _USUAL, axis=0, method="lower")
        self._most = np.where(usual > _TINY, _MOST_SIGNAL * usual, np.inf)
        self._signal = _nonzero(np.minimum(signals, self._most).mean(axis=0))

    def measure(
        self, sample: Sample, outputs: Outputs, reference: Outputs
    ) -> tuple[float, float, float]:
        """Return the error, and the total energy of the signal and of the noise."""
        if is_broken(outputs, reference):
            signal = float(self.energies(sample, reference, reference)[0].sum())
            return _BROKEN, signal, _BROKEN * signal
        signal, noise = self.energies(sample, outputs, reference)
        error = min(_BROKEN / 2, float(self._weights @ (noise / self._signal)))
        return error, float(signal.sum()), float(noise.sum())

    def relative(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        """Return the error of a sample whose size or signal may exceed those of the preview."""
        if is_broken(outputs, reference):
            return math.inf
        signal, noise = self.energies(sample, outputs, reference)
        return float(self._weights @ (noise / np.maximum(signal, self._signal)))

    def energies(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        """Return signal and noise with a column for each group. An outlier's are scaled down."""
        if self._align:
            outputs, reference = self._align(sample, outputs, reference)
        columns = [part.energies(sample, outputs, reference) for part in self._parts]
        energies = np.concatenate(columns, axis=1) if columns else np.zeros((2, 1))
        return np.asarray(energies * np.minimum(1, self._most / np.maximum(energies[0], _TINY)))


def mean_error(errors: Sequence[float]) -> float:
    """Return a mean that a few samples cannot swamp, unless their outputs are not finite."""
    values = np.asarray(errors)
    if not values.any():
        return 0.0
    most = _MOST_ERROR * np.quantile(values[values > 0], _USUAL, method="lower")
    return float(np.where(values == _BROKEN, values, np.minimum(values, most)).mean())


def _nonzero(signal: Array) -> Array:
    """Replace zero signal by 1, since a group that is always zero has no scale of its own."""
    return np.where(signal > _TINY, signal, 1.0)


class RelativeError(SetMetric):
    """The RMS error of the worst channel group, in percent of that group's RMS signal."""

    name = "relative-error"
    unit = "percent"
    default_threshold = 10.0
    needs_labels = False
    higher_is_better = False
    continuous = True
    caveat = (
        "It shows how far the outputs moved, not whether the task still succeeds. "
        "Labels, or --decoder for a detector, give a metric that does."
    )

    def __init__(self, preview: Preview, names: Sequence[str]) -> None:
        self._error = OutputError(preview, [Reading(name, OutputRole.SIGNAL) for name in names])

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        return self._error.energies(sample, outputs, reference)

    def deciding_output(self, records: Records) -> str | None:
        if len(set(self._error.group_outputs)) < 2:
            return self.output
        signal, noise = np.mean(records, axis=0)
        return str(self._error.group_outputs[np.argmax(noise / _nonzero(signal))])

    def _scorer(self, records: Records) -> Scorer:
        energies = np.stack(records)

        def score(keep: Array) -> float:
            signal, noise = energies[keep].mean(axis=0)
            return 100 * float(np.sqrt(np.max(noise / _nonzero(signal))))

        return score

    def headroom(self, reference_records: Records) -> float:
        return TOTAL_LOSS

    def _per_unit(self, reference_score: float) -> float:
        return -1.0
