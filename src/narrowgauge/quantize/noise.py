"""A model of the rounding noise that a weighted layer adds, from statistics alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.network import Weights
from narrowgauge.quantize.statistics import Channels, TensorStatistics

_ROWS = 256
"""Output channels are many and alike, so this many stand for all."""
_LEAPS = 24


@dataclass(frozen=True)
class NoiseModel:
    """Predicts a weighted layer's output noise from its weights and its input's variance."""

    largest: Array
    """The largest weight over the window, as (outputs, inputs)."""
    power: Array
    """The summed squares over the window, as (outputs, inputs)."""
    channel: Array
    """The input channel that each weight meets, as (outputs or 1, inputs)."""
    positions: int
    variance: Array

    @classmethod
    def of(cls, weights: Weights, channels: Channels) -> "NoiseModel":
        rows = slice(None, None, 1 if weights.groups > 1 else -(-weights.outputs // _ROWS))
        matrix = weights.matrix()[rows]
        channel = weights.spread(np.arange(weights.groups * weights.inputs))[:, 0]
        return cls(
            np.abs(matrix).max(axis=1),
            np.square(matrix).sum(axis=1),
            channel,
            matrix.shape[1],
            channels.variance,
        )

    def noise(self, input_step: float, equalization: Array | None = None) -> float:
        """Return noise power ÷ signal power at the output, with the input's channels so scaled."""
        factors = (
            np.ones(self.channel.shape, np.float32)
            if equalization is None
            else equalization[self.channel]
        )
        variance = self.variance[self.channel]
        from_input = input_step**2 * (self.power / factors**2).sum(axis=1)
        weight_steps = (self.largest / factors).max(axis=1) / 127
        from_weights = weight_steps**2 * self.positions * (variance * factors**2).sum(axis=1)
        return float((from_input + from_weights).sum() / 12 / self._signal)

    def sensitivity(self) -> Array:
        """Return that ratio for one unit of noise power in each of the input's channels."""
        channel = np.broadcast_to(self.channel, self.power.shape)
        summed = np.bincount(channel.ravel(), self.power.ravel(), len(self.variance))
        return np.asarray(summed / self._signal)

    @cached_property
    def _signal(self) -> float:
        return max(float((self.power * self.variance[self.channel]).sum()), 1e-30)


class ClippingModel:
    """Predicts the error where later samples exceed the peaks that a tensor's channels showed.

    One sample in n + 1 sets a channel's new peak. How far the peaks stand above their runners-up
    tells by how much: little for bell-shaped values, many times for features that seldom fire.
    """

    def __init__(self, tensor: TensorStatistics, readers: Sequence[NoiseModel]) -> None:
        assert tensor.channels is not None
        peak = tensor.channels.peak.astype(np.float64)
        second = np.broadcast_to(tensor.channels.runner_up, peak.shape)
        self._sensitivity = np.sum([reader.sensitivity() for reader in readers], axis=0)
        reach = np.sqrt(self._sensitivity) + 1e-30
        leaps = np.divide(peak, second, out=np.ones_like(peak), where=second > 0)
        # The few largest leaps do the harm, so they are taken singly and the rest in larger bands.
        edges = np.unique(np.geomspace(1, len(leaps) + 1, _LEAPS).astype(int)) - 1
        order = np.argsort(-leaps, kind="stable")
        # Channels have their own units, so a leap moves the output no more than the one seen.
        effects = np.maximum.reduceat((peak * reach)[order], edges[:-1])
        ceilings = np.clip(effects / reach[:, None], peak[:, None], peak.max())
        self._peaks = np.minimum(peak[:, None] * leaps[order[edges[:-1]]], ceilings)
        self._chances = np.diff(edges) / max(tensor.elements, 1)

    def noise(self, limits: Array) -> float:
        """Return the readers' noise ÷ signal with each channel clipped at its limit."""
        clipped = np.maximum(self._peaks - limits[:, None], 0) ** 2 @ self._chances
        return float(clipped @ self._sensitivity)
