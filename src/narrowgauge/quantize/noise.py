"""A model of the rounding noise that a weighted layer adds, from statistics alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.layers import Weights
from narrowgauge.quantize.statistics import Channels, TensorStatistics

_ROWS = 256
"""Output channels are many and alike, so this many stand for all."""
_LEAPS = 24


@dataclass(frozen=True)
class NoiseModel:
    largest: Array
    """(outputs, inputs): the largest weight over the window."""
    power: Array
    """(outputs, inputs): the summed squares over the window."""
    channel: Array
    """(outputs or 1, inputs): which channel of the input each weight meets."""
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

    def noise(self, input_step: float, gain: Array | None = None) -> float:
        """Noise power over signal power at the output, with the input's channels × `gain`."""
        factors = np.ones(self.channel.shape, np.float32) if gain is None else gain[self.channel]
        variance = self.variance[self.channel]
        from_input = input_step**2 * (self.power / factors**2).sum(axis=1)
        weight_steps = (self.largest / factors).max(axis=1) / 127
        from_weights = weight_steps**2 * self.positions * (variance * factors**2).sum(axis=1)
        return float((from_input + from_weights).sum() / 12 / self._signal)

    def response(self, input_noise: Array) -> float:
        """The same, for this noise power in each of the input's channels."""
        return float((self.power * input_noise[self.channel]).sum() / self._signal)

    @cached_property
    def _signal(self) -> float:
        return max(float((self.power * self.variance[self.channel]).sum()), 1e-30)


class ClippingModel:
    """The error to expect where later samples pass the peaks that a tensor's channels showed.

    One sample in n + 1 sets a channel's new peak. How far the peaks stand above their runners-up
    tells by how much: little for bell-shaped values, many times for features that seldom fire.
    """

    def __init__(self, tensor: TensorStatistics) -> None:
        channels = tensor.channels
        assert channels is not None
        peak, second = channels.peak, np.broadcast_to(channels.runner_up, channels.peak.shape)
        leaps = np.sort(peak[second > 0] / second[second > 0])[::-1] if second.any() else np.ones(1)
        # The few largest leaps do the harm, so they are taken singly and the rest in larger bands.
        edges = np.unique(np.geomspace(1, len(leaps) + 1, _LEAPS).astype(int)) - 1
        self._peaks = np.minimum(peak[:, None] * leaps[edges[:-1]], peak.max())
        self._chances = np.diff(edges) / len(leaps) * len(peak) / max(tensor.elements, 1)

    def noise(self, limits: Array) -> Array:
        """The mean squared error of each channel, when it is clipped at its limit."""
        return np.asarray(np.maximum(self._peaks - limits[:, None], 0) ** 2 @ self._chances)
