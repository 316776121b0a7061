"""Turns a tensor's statistics into its range, and a range into a scale and zero point."""

import math
from typing import Literal, TypeAlias

import numpy as np

from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.network import UNBOUNDED
from narrowgauge.quantize.plan import Scale
from narrowgauge.quantize.statistics import MAGNITUDES, TensorStatistics

Range: TypeAlias = tuple[float, float]
RangeMethod: TypeAlias = Literal["least-error", "min-max"] | float
"""A number is the percentile of the values that the range keeps, at each end."""

METHODS: tuple[RangeMethod, ...] = ("least-error", "min-max", 99.999)

STEPS = 255
_NARROWEST = 1e-6
_UNSEEN_REACH = 6.0
_MOST_LOG_GROWTH = 0.5
_MASK_LEVEL = -1e3
_MASK_GAP = 20
"""In a masked tensor, all other values lie this many times nearer to zero than the mask does."""


def min_max(tensor: TensorStatistics) -> Range:
    """Return the range that covers every value seen, and zero."""
    return min(tensor.low, 0.0), max(tensor.high, 0.0)


def percentile(tensor: TensorStatistics, percent: float) -> Range:
    """Return the range that keeps this percentage of the values at each end."""
    low, high = min_max(tensor)
    beyond = np.cumsum(tensor.counts[:, ::-1], axis=1)[:, ::-1]
    kept = (beyond > (1 - percent / 100) * tensor.counts.sum()).sum(axis=1)
    above, below = MAGNITUDES[np.minimum(kept, len(MAGNITUDES) - 1)]
    return max(low, -float(below)), min(high, float(above))


def least_error(tensor: TensorStatistics) -> Range:
    """Return the range with the least squared error (MSE), rounding and clipping together.

    Where the samples' peaks differ, later samples will pass the largest seen. So the error is also
    counted on a copy of the values, enlarged by the doubt about their peak.
    """
    reach = _UNSEEN_REACH * tensor.peak_spread / math.sqrt(max(tensor.samples, 1))
    growth = math.exp(min(reach, _MOST_LOG_GROWTH))
    seen_low, seen_high = min_max(tensor)
    low, high = growth * seen_low, growth * seen_high
    shares = np.geomspace(1, 1 / 16, 33)
    highs, lows = high * shares, -low * shares
    clipping = [
        np.mean(
            [
                np.maximum(factor * np.minimum(MAGNITUDES, end) - ends[:, None], 0) ** 2 @ counts
                for factor in (1, growth)
            ],
            axis=0,
        )
        for ends, end, counts in zip(
            (highs, lows), (seen_high, -seen_low), tensor.counts, strict=True
        )
    ]
    step = (highs[:, None] + lows) / STEPS
    rounding = tensor.counts[:, 1:].sum() * step**2 / 12
    error = rounding + clipping[0][:, None] + clipping[1]
    best_high, best_low = np.unravel_index(error.argmin(), error.shape)
    return -float(lows[best_low]), float(highs[best_high])


def range_of(tensor: TensorStatistics, method: RangeMethod) -> Range:
    """Return the range that the method gives."""
    if isinstance(method, str):
        return min_max(tensor) if method == "min-max" else least_error(tensor)
    return percentile(tensor, method)


def is_masked(tensor: TensorStatistics) -> bool:
    """Say whether it holds an attention mask's −inf, −3e38 or −10000, far from its other values."""
    if not tensor.is_finite:
        return tensor.elements > 0
    if tensor.low > _MASK_LEVEL or tensor.high > -tensor.low / _MASK_GAP:
        return False
    depth = min(-tensor.low, MAGNITUDES[-1])
    between = (depth / _MASK_GAP < MAGNITUDES) & (depth / 4 > MAGNITUDES)
    return not tensor.counts[1, between].any()


def scale_for(span: Range, platform: Platform, limits: Range = UNBOUNDED) -> Scale:
    """Return a valid scale for any range, even an empty one, that stays within the limits."""
    low, high = max(min(span[0], 0.0), limits[0]), min(max(span[1], 0.0), limits[1])
    if high - low < _NARROWEST:
        # Nothing was seen here, so leave room for what other samples may bring.
        high = min(1.0, limits[1]) if high == low else min(_NARROWEST, limits[1])
    first = 0 if platform.activation_type == "uint8" else -128
    if platform.symmetric_activations:
        return Scale(scale=float(np.float32(max(-low, high) / 127)), zero_point=first + 128)
    step = (high - low) / STEPS
    zero = round(-low / step)
    if zero > 0:
        step = min(step, -limits[0] / zero)
    if zero < STEPS:
        step = min(step, limits[1] / (STEPS - zero))
    stored = np.float32(step)
    if float(stored) > step:
        stored = np.nextafter(stored, np.float32(0))
    return Scale(scale=float(stored), zero_point=first + zero)
