"""Least squares for pruning: which inputs of a layer matter least, and its weights without them."""

from dataclasses import dataclass

import numpy as np
import scipy

from narrowgauge.graph.tensor import Array

_RIDGE = 0.01
"""The ridge, as a share of the mean variance.

It pulls toward the trained weights where the samples say little.
"""
_SCARCITY = 0.1
"""The further ridge where there are only as many rows as inputs."""
_ROWS_AT_ONCE = 2048


@dataclass
class Moments:
    """Accumulates the covariances of a layer's inputs and the residual to fit, in fixed memory."""

    is_centred: bool
    """Whether the layer has a bias, to take up the means."""
    rows: int = 0

    def __post_init__(self) -> None:
        self._waiting: list[Array] = []
        self._width = 0
        self._shift = self._sums = self._products = np.zeros(0, np.float32)

    def add(self, inputs: Array, lacking: Array | None = None) -> None:
        """Add a row for each token.

        `lacking` is the residual: what the layer's outputs should gain.
        """
        self._width = inputs.shape[1]
        self._waiting.append(inputs if lacking is None else np.hstack([inputs, lacking]))
        if sum(map(len, self._waiting)) >= _ROWS_AT_ONCE:
            self._absorb()

    @property
    def mean(self) -> Array:
        """Return the means of the inputs and then the residual, or zeros where there is no bias."""
        self._absorb()
        return np.asarray((self._shift + self._sums / self.rows) * self.is_centred)

    def covariances(self) -> tuple[Array, Array]:
        """Return the inputs' covariance with its ridge, and their covariance with the residual."""
        self._absorb()
        offset, width = self._sums / self.rows * self.is_centred, self._width
        covariance = self._products / self.rows - np.outer(offset[:width], offset)
        ridge = (_RIDGE + _SCARCITY * width / self.rows) * (
            np.trace(covariance) / (width or 1) or 1.0
        )
        covariance[np.diag_indices(width)] += ridge
        return covariance[:, :width], covariance[:, width:]

    def _absorb(self) -> None:
        """Add the waiting rows to the sums, in one large MatMul."""
        if not self._waiting:
            return
        table, self._waiting, width = np.concatenate(self._waiting), [], self._width
        if not self.rows:  # sums about a rough mean keep their precision in float32
            self._shift = table.mean(axis=0) * self.is_centred
            self._sums = np.zeros_like(self._shift)
            self._products = np.zeros((width, table.shape[1]), np.float32)
        table -= self._shift
        inputs = np.ascontiguousarray(table[:, :width])
        self._products[:, :width] += inputs.T @ inputs
        self._products[:, width:] += inputs.T @ table[:, width:]
        self._sums += table.sum(axis=0)
        self.rows += len(table)


def removal_order(
    covariance: Array, weights: Array, width: int, counts: list[int]
) -> tuple[Array, list[float]]:
    """Rank the units from the most to the least needed, and return the error at each count.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993): at each of the falling counts, the
    units go whose loss the others can best make up for. A unit is `width` inputs, and `weights` are
    (outputs, inputs).
    """
    inverse = scipy.linalg.inv(covariance, assume_a="pos")
    rows, alive = weights.T.copy(), np.arange(len(covariance) // width)
    gone: list[int] = []
    errors = [0.0]
    for count in counts:
        units = np.arange(len(rows)).reshape(-1, width)
        own = inverse[units[:, :, None], units[:, None, :]]
        costs = np.sum(rows[units] * (np.linalg.inv(own) @ rows[units]), axis=(1, 2))
        order = np.argsort(costs, kind="stable")
        leaving, staying = order[: len(alive) - count], np.sort(order[len(alive) - count :])
        out, left = units[leaving].ravel(), units[staying].ravel()
        corner, side = np.linalg.inv(inverse[np.ix_(out, out)]), inverse[np.ix_(left, out)]
        solved = corner @ rows[out]
        errors.append(errors[-1] + max(float(np.vdot(rows[out], solved)), 0.0))
        rows = rows[left] - side @ solved
        inverse = inverse.take(left, 0).take(left, 1)
        inverse -= side @ corner @ side.T
        gone += alive[leaving].tolist()
        alive = alive[staying]
    return np.array([*alive, *reversed(gone)], int), errors[1:]


def correction(covariance: Array, cross: Array) -> Array:
    """Solve for the change in the weights, as (outputs, inputs), that best fits the residual."""
    factor = scipy.linalg.cho_factor(covariance, check_finite=False)
    return np.asarray(scipy.linalg.cho_solve(factor, cross, check_finite=False).T)
