"""GPTQ (Frantar et al., 2022): weight rounding that compensates for its own errors.

Weights are rounded one input at a time, and each error is passed on to the inputs that are
correlated with it and not yet rounded. The Hessian of a convolution's patch is modelled as the
covariance of its channels times that of its positions, so no patch is ever unfolded.
"""

import numpy as np
from scipy import linalg
from threadpoolctl import ThreadpoolController

from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.network import Weights
from narrowgauge.quantize.statistics import Channels

_DAMPING, _MEDIAN_DAMPING = 0.02, 0.05
_PANEL = 32
_THREADS = ThreadpoolController()


def gptq(
    matrix: Array,
    steps: Array,
    limits: tuple[int, int],
    weights: Weights,
    channels: Channels,
    equalization: Array | None,
) -> Array:
    """Round a layer's float `matrix` by GPTQ, and return int8 as (outputs, positions, inputs)."""
    # Outputs go last, so that the step for one input touches contiguous memory.
    remaining = np.array(matrix.transpose(1, 2, 0), np.float32, order="C")
    units = np.broadcast_to(np.ascontiguousarray(steps[:, 0, :].T), remaining.shape[1:])
    # The many small MatMuls take twice as long when several threads share each one.
    with _THREADS.limit(limits=1, user_api="blas"):
        across = _inverse_factor(
            _position_covariance(weights.window, channels.neighbour_correlation)
        )
        blocks = _channel_factors(channels, equalization) if weights.groups == 1 else []
        rounded = np.empty(remaining.shape, np.int8)
        for position, values in enumerate(remaining):
            if blocks:
                _round_channels(values.copy(), units, limits, blocks, rounded[position])
            else:
                rounded[position] = np.clip(np.rint(values / units), *limits)
            error = values - rounded[position] * units
            for later in range(position + 1, len(remaining)):
                remaining[later] -= across[position, later] * error
    return rounded.transpose(2, 0, 1)


def _round_channels(
    values: Array, units: Array, limits: tuple[int, int], blocks: list[Array], out: Array
) -> None:
    """Run GPTQ's loop over the input channels, with one inverse Hessian factor for each block."""
    start = 0
    for inverse_factor in blocks:
        rows = slice(start, start + len(inverse_factor))
        block, block_units, block_out = values[rows], units[rows], out[rows]
        for first in range(0, len(block), _PANEL):
            last = min(first + _PANEL, len(block))
            # A row that is done holds its error from then on.
            block[first:last] -= inverse_factor[:first, first:last].T @ block[:first]
            for row in range(first, last):
                block[row] -= inverse_factor[first:row, row] @ block[first:row]
                whole = np.rint(block[row] / block_units[row]).clip(*limits)
                block_out[row] = whole
                block[row] -= whole * block_units[row]
        start += len(inverse_factor)


def _position_covariance(window: tuple[int, ...], correlation: float) -> Array:
    """Model the covariance of a window's positions from the correlation of neighbours."""
    covariance: Array = np.ones((1, 1))
    for size in window:
        covariance = np.kron(covariance, linalg.toeplitz(correlation ** np.arange(size)))
    return covariance


def _channel_factors(channels: Channels, equalization: Array | None) -> list[Array]:
    """Return the inverse Hessian factor of each block of input channels."""
    inverse_factors, start = [], 0
    for products in channels.products():
        rows = slice(start, start + len(products))
        covariance = products / channels.rows - np.outer(channels.mean[rows], channels.mean[rows])
        if equalization is not None:
            covariance *= np.outer(equalization[rows], equalization[rows])
        # With few rows for each channel, most of what looks like correlation is chance.
        chance = len(products) / (len(products) + channels.rows)
        variances = np.maximum(np.diag(covariance), 0)
        inverse_factors.append(
            _inverse_factor((1 - chance) * covariance + chance * np.diag(variances))
        )
        start += len(products)
    return inverse_factors


def _inverse_factor(covariance: Array) -> Array:
    """Return the inverse Hessian factor, whose row i shares input i's error among later inputs."""
    size = len(covariance)
    damped = covariance + np.eye(size) * max(_DAMPING * np.trace(covariance) / size, 1e-20)
    return _factored(damped)[0]


def _factored(damped: Array) -> tuple[Array, Array]:
    """Return the inverse Hessian factor, and each input's variance unexplained by later ones."""
    size = len(damped)
    try:
        # The upper Cholesky factor of the inverse, without forming the inverse.
        flipped = linalg.cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    except (linalg.LinAlgError, ValueError):
        return np.eye(size, dtype=np.float32), np.diag(damped)
    factor = linalg.solve_triangular(flipped, np.eye(size))
    return np.asarray(factor / np.diag(factor)[:, None], np.float32), np.diag(flipped) ** 2


class MatrixGptq:
    """GPTQ with act-order, for the matrices that share one input and so one Hessian."""

    def __init__(self, hessian: Array, rows: int) -> None:
        """Factor the Hessian, which is the mean of x·xᵀ over this many rows of the input."""
        power = np.diag(hessian).astype(np.float64)
        self._order = np.argsort(-power, kind="stable")
        chance = (len(power) / (len(power) + rows)) ** 2
        # Damp by the median, since a few channels of a language model outweigh all the others.
        floor = _MEDIAN_DAMPING * np.median(power) + 1e-6 * power.mean() + 1e-20
        damped = (1 - chance) * hessian[np.ix_(self._order, self._order)].astype(np.float64)
        np.fill_diagonal(damped, power[self._order] + floor)
        self._inverse_factor, unexplained = _factored(damped)
        self.power: Array = (power + floor).astype(np.float32)
        self.costs: Array = unexplained[np.argsort(self._order)].astype(np.float32)
        """What a unit of squared rounding error costs at each input, once it is compensated."""

    def rounded(self, matrix: Array, steps: Array, limits: tuple[int, int]) -> Array:
        """Round `matrix` by GPTQ to int8. It and `steps` are (outputs, inputs)."""
        out = np.empty(matrix.shape[::-1], np.int8)
        with _THREADS.limit(limits=1, user_api="blas"):
            values, units = matrix.T[self._order], steps.T[self._order]
            _round_channels(values, units, limits, [self._inverse_factor], out)
        return np.ascontiguousarray(out[np.argsort(self._order)].T)
