"""Fits a generative model's matrices to their input, by smoothing, clipping and GPTQ.

Smoothing is SmoothQuant (Xiao et al., 2022) where the input is quantized, and AWQ (Lin et al.,
2023) where only the weights are. Its strength is searched for each input, by the error that will be
left once GPTQ has compensated what it can.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.linalg import blas

from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.encodings import Encoding
from narrowgauge.quantize import folder_plan as plans
from narrowgauge.quantize.folder_plan import TINY, Encoded, MatrixPlan
from narrowgauge.quantize.rounding import MatrixGptq
from narrowgauge.quantize.weights import PAIR_LIMIT, largest_pair_sums, within_pair_limit

_KEPT_ROWS = 4
"""This many rows of each sample are kept.

The first and the largest are among them, since they set a shared scale.
"""
_TRIED_OUTPUTS = 192
_ROUNDED_AT_ONCE = 2**21
_CLIPPING = (1.08, 1.0, 0.94, 0.88, 0.82)
_STRENGTHS = (0.25, 0.5, 0.75)
_MIGRATIONS = ((0.35, 0.35), (0.5, 0.5), (0.65, 0.35), (0.8, 0.2), (0.65, 0.65), (0.8, 0.5))
"""SmoothQuant's factor is activation^a ÷ weight^b. These are the pairs (a, b) that are tried."""
_WORTH_SMOOTHING = 0.95
FEWEST_ROWS_TO_FIT = 32
"""A fit to fewer rows follows chance. On other text it left SmolLM2's feed-forward layers with up
to 2.8 times the error of rounding to nearest, and from 32 rows on with about as much or less."""


class InputMoments:
    """Accumulates the Hessian and the peaks of the activations that some matrices read."""

    def __init__(self, width: int) -> None:
        self._sums = np.zeros((width, width), np.float32, order="F")
        self._kept: list[Array] = []
        self.rows_read = 0
        self.rows = 0
        """The number of rows in the statistics, which leave out those that are all zero."""
        self.peaks: Array = np.zeros(width, np.float32)

    def add(self, activations: Array) -> None:
        """Add one sample's activations. An expert that gets none of its tokens has none."""
        rows = activations.reshape(-1, len(self.peaks))
        self.rows_read += len(rows)
        # Some exports give an expert every token, with zeros for those that went elsewhere.
        if not (is_used := rows.any(axis=1)).all():
            rows = rows[is_used]
        if not len(rows):
            return
        emphasis = _emphasis(rows)
        evened = rows * emphasis
        self._sums = blas.ssyrk(1.0, evened.T, 1.0, self._sums, overwrite_c=True)
        self.peaks = np.maximum(self.peaks, np.abs(evened, out=evened).max(axis=0))
        self.rows += len(rows)
        spread = np.linspace(0, len(rows) - 1, _KEPT_ROWS - 1).astype(int)
        self._kept.append(rows[np.append(spread, emphasis.argmin())])

    @property
    def hessian(self) -> Array:
        """Return the Hessian, which is the mean of x·xᵀ."""
        return np.asarray((self._sums + np.triu(self._sums, 1).T) / self.rows)

    @property
    def examples(self) -> Array:
        """Return the rows that were kept, as (samples, rows, inputs)."""
        return np.stack(self._kept)


def _emphasis(rows: Array) -> Array:
    """Return a weight for each row that caps massive activations, which would swamp the Hessian."""
    norms = np.sqrt(np.einsum("...i,...i->...", rows, rows))[..., None] + TINY
    return np.asarray(np.minimum(2 * np.median(norms) / norms, 1), np.float32)


def as_quantized(inputs: Array, smoothing: Array | None, encoding: Encoding) -> Array:
    """Round the inputs as the kernel would. The last two axes hold the values of one run."""
    if encoding.activations is None:
        return inputs
    unit = np.ones(1, np.float32) if smoothing is None else smoothing
    if encoding.activations == "token":
        unit = unit * (np.abs(inputs / unit).max(axis=-1, keepdims=True) + TINY)
    values = inputs / unit
    low, high = (f(values, axis=(-2, -1), keepdims=True, initial=0) for f in (np.min, np.max))
    step = (high - low) / 255 + TINY
    return np.asarray(np.rint(values / step) * step * unit)


def output_error(inputs: Array, weights: Array, encoded: Encoded) -> Array:
    """Return the error that encoding a matrix adds to its outputs, as (rows, outputs)."""
    seen = as_quantized(inputs, encoded.smoothing, encoded.encoding).reshape(-1, inputs.shape[-1])
    rows, error = inputs.reshape(seen.shape), np.empty((len(seen), len(weights)), np.float32)
    for part in plans.slabs(weights):
        error[:, part] = seen @ encoded.restored(part).T - rows @ weights[part].T
    return error


class MatrixFitter:
    """Fits the matrices that read one input, and so share its smoothing and its Hessian.

    An input with too few rows, such as a rare expert's, is taken to be white noise of the same
    power. Then nothing is smoothed, and GPTQ rounds each weight to nearest.
    """

    def __init__(self, matrices: Sequence[Array], moments: InputMoments) -> None:
        self._matrices, self._peaks, self._examples = matrices, moments.peaks, moments.examples
        self._has_enough_rows, hessian = moments.rows >= FEWEST_ROWS_TO_FIT, moments.hessian
        if not self._has_enough_rows:
            hessian = np.eye(len(hessian), dtype=np.float32) * np.diag(hessian).mean()
        self._rounding = MatrixGptq(hessian, moments.rows)
        every = max(1, sum(map(len, matrices)) // _TRIED_OUTPUTS)
        self._tried = np.concatenate([plans.smoothed(matrix[::every], None) for matrix in matrices])

    def fit(self, encoding: Encoding, quickly: bool = False) -> tuple[list[MatrixPlan], float]:
        """Return a Plan for each matrix, and the mean squared error expected in their outputs.

        `quickly` leaves out GPTQ and the search for clipping, which take most of the time.
        """
        block = encoding.block_for(len(self._peaks))
        assert block is not None
        if not encoding.is_fitted:
            plan = MatrixPlan(encoding=encoding.name, block=block)
            # Its kernel rounds the input in blocks too, which adds about as much again.
            return [plan] * len(self._matrices), 2 * self._error(encoding, block, None)
        best, least = None, _WORTH_SMOOTHING * self._error(encoding, block, None)
        for smoothing in self._smoothings(encoding) if self._has_enough_rows else ():
            if (error := self._error(encoding, block, smoothing)) < least:
                best, least = smoothing, error
        return [
            self._plan(matrix, encoding, block, best, quickly) for matrix in self._matrices
        ], least

    @cached_property
    def _weight_power(self) -> Array:
        return np.asarray(np.mean(self._tried**2, axis=0))

    def _smoothings(self, encoding: Encoding) -> Iterator[Array]:
        """Yield the scalings to try: AWQ's for weight-only quantization, or else SmoothQuant's."""
        typical, powers = np.sqrt(self._rounding.power), list(_MIGRATIONS)
        sizes = [self._peaks, np.sqrt(self._peaks * typical)]
        if encoding.activations is None:
            sizes, powers = [typical, np.sqrt(self._rounding.costs)], [(a, a) for a in _STRENGTHS]
        weights = _floored(np.sqrt(self._weight_power))
        for size in map(_floored, sizes):
            for up, down in powers:
                smoothing = size**up / weights**down
                yield np.asarray(smoothing / np.median(smoothing), np.float32)

    def _error(self, encoding: Encoding, block: int, smoothing: Array | None) -> float:
        """Predict the mean squared error of the outputs with this smoothing."""
        costs = self._rounding.costs if encoding.is_fitted else self._rounding.power
        costs = costs if smoothing is None else costs / smoothing**2
        scales = _unclipped(plans.smoothed(self._tried, smoothing), block, encoding)
        error = float(np.mean(scales**2 @ costs.reshape(-1, block).sum(axis=1))) / 12
        if encoding.activations:
            noise = as_quantized(self._examples, smoothing, encoding) - self._examples
            error += float(np.mean((noise * _emphasis(self._examples)) ** 2 @ self._weight_power))
        return error

    def _plan(
        self, matrix: Array, encoding: Encoding, block: int, smoothing: Array | None, quickly: bool
    ) -> MatrixPlan:
        """Choose one matrix's scales and, unless `quickly`, clip them and round by GPTQ."""
        scales = np.empty((len(matrix), matrix.shape[1] // block), np.float32)
        offsets, unit = np.empty(matrix.shape, np.int8), 1 if smoothing is None else smoothing
        for rows in plans.slabs(matrix, _ROUNDED_AT_ONCE):
            weights = plans.smoothed(matrix[rows], None)
            even = plans.smoothed(weights, smoothing)
            scales[rows] = _unclipped(even, block, encoding)
            if encoding.blocks and not quickly:
                costs = self._rounding.costs / unit**2
                for part in plans.slabs(even, 2**16):
                    _clip(even[part], scales[rows][part], costs, encoding)
            whole = nearest = plans.nearest(even, scales[rows], encoding)
            if not quickly:
                steps = np.repeat(scales[rows], block, axis=1) / unit
                whole = self._rounding.rounded(weights, steps, plans.limits_of(encoding))
            if encoding.activations:
                whole = within_pair_limit(whole.copy()[:, None])[:, 0]
            offsets[rows] = whole - nearest
        return MatrixPlan(
            encoding=encoding.name,
            block=block,
            smoothing=smoothing,
            scales=scales,
            rounding_offsets=plans.pack_offsets(offsets),
        )


def _floored(sizes: Array) -> Array:
    """Raise the smallest sizes, since a channel that was silent in calibration may not stay so."""
    return np.asarray(np.maximum(sizes, 0.02 * np.median(sizes) + 1e-5 * sizes.max() + 1e-12))


def _unclipped(weights: Array, block: int, encoding: Encoding) -> Array:
    """Return scales that clip nothing, and keep pairs of weights from saturating on x86."""
    scales = plans.plain_scales(weights, block, encoding)
    if encoding.activations:
        return np.maximum(scales, largest_pair_sums(weights[:, None])[:, None] / (PAIR_LIMIT - 1))
    return scales


def _clip(weights: Array, scales: Array, costs: Array, encoding: Encoding) -> None:
    """Change each group's scale to the multiple of it whose rounding costs least."""
    steps = weights.reshape(*scales.shape, -1) / scales[..., None]
    errors = []
    for factor in _CLIPPING:
        missed = np.clip(np.rint(steps / factor), *plans.limits_of(encoding)) * factor - steps
        errors.append(np.einsum("obi,obi,bi->ob", missed, missed, costs.reshape(steps.shape[1:])))
    scales *= np.array(_CLIPPING, np.float32)[np.argmin(errors, axis=0)]
