"""Error-compensating weight rounding, after GPTQ (Frantar et al., 2022).

Weights are rounded one input at a time, and each error is passed on to the inputs that are
correlated with it and not yet rounded. The covariance of a convolution's patch is modelled as that
of its channels times that of its positions, so no patch is ever unfolded.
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


def compensated(
    matrix: Array,
    steps: Array,
    limits: tuple[int, int],
    weights: Weights,
    channels: Channels,
    equalization: Array | None,
) -> Array:
    """int8 weights for the float `matrix`, as (outputs, positions, inputs)."""
    # Outputs go last, so that the step for one input touches contiguous memory.
    remaining = np.array(matrix.transpose(1, 2, 0), np.float32, order="C")
    units = np.broadcast_to(np.ascontiguousarray(steps[:, 0, :].T), remaining.shape[1:])
    # The many small products take twice as long when threads have to share each.
    with _THREADS.limit(limits=1, user_api="blas"):
        across = _spreader(_position_covariance(weights.window, channels.neighbour_correlation))
        blocks = _channel_spreaders(channels, equalization) if weights.groups == 1 else []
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
    start = 0
    for spreader in blocks:
        rows = slice(start, start + len(spreader))
        block, block_units, block_out = values[rows], units[rows], out[rows]
        for first in range(0, len(block), _PANEL):
            last = min(first + _PANEL, len(block))
            # A row that is done holds its error from then on.
            block[first:last] -= spreader[:first, first:last].T @ block[:first]
            for row in range(first, last):
                block[row] -= spreader[first:row, row] @ block[first:row]
                whole = np.rint(block[row] / block_units[row]).clip(*limits)
                block_out[row] = whole
                block[row] -= whole * block_units[row]
        start += len(spreader)


def _position_covariance(window: tuple[int, ...], correlation: float) -> Array:
    covariance: Array = np.ones((1, 1))
    for size in window:
        covariance = np.kron(covariance, linalg.toeplitz(correlation ** np.arange(size)))
    return covariance


def _channel_spreaders(channels: Channels, equalization: Array | None) -> list[Array]:
    spreaders, start = [], 0
    for products in channels.products():
        rows = slice(start, start + len(products))
        covariance = products / channels.rows - np.outer(channels.mean[rows], channels.mean[rows])
        if equalization is not None:
            covariance *= np.outer(equalization[rows], equalization[rows])
        # With few rows for each channel, most of what looks like correlation is chance.
        chance = len(products) / (len(products) + channels.rows)
        variances = np.maximum(np.diag(covariance), 0)
        spreaders.append(_spreader((1 - chance) * covariance + chance * np.diag(variances)))
        start += len(products)
    return spreaders


def _spreader(covariance: Array) -> Array:
    """Row i tells how much of input i's error each later input takes on."""
    size = len(covariance)
    damped = covariance + np.eye(size) * max(_DAMPING * np.trace(covariance) / size, 1e-20)
    return _factored(damped)[0]


def _factored(damped: Array) -> tuple[Array, Array]:
    """The spreader, and the variance of each input that the later ones do not explain."""
    size = len(damped)
    try:
        # The upper Cholesky factor of the inverse, without forming the inverse.
        flipped = linalg.cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    except (linalg.LinAlgError, ValueError):
        return np.eye(size, dtype=np.float32), np.diag(damped)
    factor = linalg.solve_triangular(flipped, np.eye(size))
    return np.asarray(factor / np.diag(factor)[:, None], np.float32), np.diag(flipped) ** 2


class MatrixRounding:
    """For the matrices that read one input. The loudest inputs go first, while most can follow."""

    def __init__(self, products: Array, rows: int) -> None:
        """`products` is the mean of x·xᵀ over so many rows of the input."""
        power = np.diag(products).astype(np.float64)
        self._order = np.argsort(-power, kind="stable")
        chance = (len(power) / (len(power) + rows)) ** 2
        # By the median, since a few channels of a language model outweigh all the others.
        floor = _MEDIAN_DAMPING * np.median(power) + 1e-6 * power.mean() + 1e-20
        damped = (1 - chance) * products[np.ix_(self._order, self._order)].astype(np.float64)
        np.fill_diagonal(damped, power[self._order] + floor)
        self._spreader, unexplained = _factored(damped)
        self.power: Array = (power + floor).astype(np.float32)
        self.costs: Array = unexplained[np.argsort(self._order)].astype(np.float32)
        """What a unit of squared rounding error costs at each input, once it is compensated."""

    def rounded(self, matrix: Array, steps: Array, limits: tuple[int, int]) -> Array:
        """int8 weights. `matrix` and `steps` are (outputs, inputs)."""
        out = np.empty(matrix.shape[::-1], np.int8)
        with _THREADS.limit(limits=1, user_api="blas"):
            values, units = matrix.T[self._order], steps.T[self._order]
            _round_channels(values, units, limits, [self._spreader], out)
        return np.ascontiguousarray(out[np.argsort(self._order)].T)
