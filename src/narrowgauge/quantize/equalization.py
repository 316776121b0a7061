"""Equalizing the channels of an activation, which share one scale.

Weak channels are amplified and their readers' weights shrunk to match. Folded into the producer's
weights this is cross-layer equalization (Nagel et al., 2019) and costs nothing. As a multiplication
before a matrix product it is SmoothQuant (Xiao et al., 2022). Folding pushes no channel past
the range that the tensor already has, so that a Relu6 before it stays valid.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.noise import ClippingModel, NoiseModel
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.ranges import STEPS, Range, min_max
from narrowgauge.quantize.statistics import Channels, TensorStatistics

_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_HEADROOM = 1.5
"""One channel's extreme is less well known than the tensor's, so it is given this much room."""
_USUAL_CREST = 4.0
"""A channel's usual peak ÷ RMS. One that seldom fires has not shown its true peak, and gets more
room.
"""
_LARGEST_FACTOR = 64.0
_WORTH_FOLDING = 0.3
_HARMLESS = 1e-3
"""Below this noise, folding gains less than it loses by clipping rare features."""
_WORTH_MULTIPLYING = {True: 0.85, False: 0.5}
"""The share of the noise that may remain, with static scales and with dynamic ones."""


def integer_readers(tensor: str, network: Network, placement: Placement) -> list[Layer]:
    """List the layers that compute on this tensor in integers."""
    precisions = placement.precisions
    return [
        layer
        for layer in network.consumers(tensor)
        if layer.name in precisions and precisions[layer.name].computes_in_integers
    ]


def can_fold(tensor: str, network: Network, placement: Placement) -> bool:
    """Whether the weights on both sides of the tensor can absorb its scales."""
    producer, readers = network.producers.get(tensor), network.consumers(tensor)
    return (
        producer is not None
        and _is_plain(producer)
        and placement.gives_integers(producer)
        and tensor not in network.outputs
        and all(
            _is_plain(reader)
            and placement.is_static(reader)
            and reader.channel_axis == producer.channel_axis
            for reader in readers
        )
    )


def can_multiply(tensor: str, network: Network, placement: Placement) -> bool:
    """Say whether the scales can be a float multiplication before MatMuls, as in SmoothQuant."""
    return not placement.gives_integers(network.producers.get(tensor)) and all(
        reader.role is Role.WEIGHTED and reader.kind is Kind.MATMUL
        for reader in integer_readers(tensor, network, placement)
    )


def can_round_by_channel(
    tensor: str, network: Network, placement: Placement, platform: Platform
) -> bool:
    """Say whether the scales can join the rounding after an activation such as SiLU."""
    producer, readers = network.producers.get(tensor), network.consumers(tensor)
    return (
        producer is not None
        and producer.type in platform.scales_channels
        and tensor not in network.outputs
        and all(
            _is_plain(reader) and reader.kind is not Kind.MATMUL and placement.is_static(reader)
            for reader in readers
        )
    )


def multiplies_for_free(tensor: str, network: Network, placement: Placement) -> bool:
    """Whether its producer can apply the scales, since nothing needs the tensor without them."""
    producer = network.producers.get(tensor)
    return (
        producer is not None
        and producer.absorbs_equalization
        and producer.name not in placement.precisions
        and tensor not in network.outputs
        and len(integer_readers(tensor, network, placement)) == len(network.consumers(tensor))
    )


def _is_plain(layer: Layer) -> bool:
    return layer.role is Role.WEIGHTED and layer.kind is not Kind.TRANSPOSED_CONVOLUTION


class Equalized(NamedTuple):
    """Equalization factors for a tensor's channels, with the range that results."""

    factors: Array
    span: Range
    """The tensor's range once the factors are applied."""


def best_equalization(
    tensor: TensorStatistics, readers: Sequence[NoiseModel], static: bool, folded: bool
) -> Equalized | None:
    """Return the factors with the least modelled noise, or None where they are not worth it."""
    channels, span = tensor.channels, min_max(tensor)
    assert channels is not None
    clipping = ClippingModel(tensor, readers) if static else None

    def noise(option: Equalized) -> float:
        low, high = option.span
        total = sum(reader.noise((high - low) / STEPS, option.factors) for reader in readers)
        return total + (clipping.noise(max(-low, high) / option.factors) if clipping else 0)

    plain = noise(Equalized(np.ones_like(channels.high), span))
    if folded and plain < _HARMLESS:
        return None
    options = list(_options(channels, span, static, folded))
    noises = list(map(noise, options))
    worth = _WORTH_FOLDING if folded else _WORTH_MULTIPLYING[static]
    return options[int(np.argmin(noises))] if min(noises) < worth * plain else None


def fitted_to(equalized: Equalized, tensor: TensorStatistics) -> Equalized:
    """Keep the factors that were chosen for another model, and widen their range for this one."""
    assert tensor.channels is not None
    factors, (low, high) = equalized
    lowest, highest = (tensor.channels.low * factors).min(), (tensor.channels.high * factors).max()
    return Equalized(factors, (min(low, float(lowest)), max(high, float(highest))))


def _options(channels: Channels, span: Range, static: bool, folded: bool) -> Iterator[Equalized]:
    """Yield an equalization for each migration strength."""
    tiny = np.float32(1e-20)
    crest = channels.peak / np.maximum(np.sqrt(channels.squares / channels.rows), tiny)
    headroom = np.maximum(_HEADROOM, crest / _USUAL_CREST) if static else 1.0
    # After a GELU every channel reaches the range's short side, so that side must be free to grow.
    reach = max(-span[0], span[1])
    low, high = span if folded else (-reach, reach)
    room = np.minimum(
        np.where(channels.high > 0, high / np.maximum(channels.high, tiny), np.inf),
        np.where(channels.low < 0, low / np.minimum(channels.low, -tiny), np.inf),
    )
    # A channel that was never active says nothing about how large it can get.
    room = np.where(np.isfinite(room), room / headroom, 1).clip(1, _LARGEST_FACTOR)
    for strength in _STRENGTHS:
        factors = (room**strength).astype(np.float32)
        spare = np.minimum(factors, _HEADROOM) if static else 1.0
        lowest, highest = (
            (channels.low * factors * spare).min(),
            (channels.high * factors * spare).max(),
        )
        ends = np.clip([min(lowest, span[0]), max(highest, span[1])], low, high)
        yield Equalized(factors, (float(ends[0]), float(ends[1])))
