"""Decides one layer's weight scales, rounding and bias.

On x86 without VNNI, two neighbouring uint8 × int8 products are added in 16 bits, which saturates
unless the two weights sum to at most 128 in size. Bounding those sums, instead of halving every
weight, keeps most of the eighth bit, because a channel's largest weights are seldom neighbours.
"""

from dataclasses import dataclass

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize import integers
from narrowgauge.quantize.network import Layer, Weights
from narrowgauge.quantize.plan import Equalization, LayerPlan
from narrowgauge.quantize.statistics import Channels

PAIR_LIMIT = 128

_BIAS_LIMIT = 2**30
"""A bias may take half of int32, which leaves the rest for the products that are added to it."""
_INT16_BIAS_LIMIT = 2**38
"""The same with signed 16-bit activations, whose bias an NPU keeps in 40 bits."""
_SMALLEST_SCALE = 1e-12
_MANY_SCALES, _FINE_ENOUGH = 8192, 16
"""A vocabulary's scales are rounded up so that each fits a byte, where that costs 3% of a step."""
_BLOCKS = (64, 32, 16)
"""The group sizes for 4-bit weights, best first."""


def can_saturate(layer: Layer) -> bool:
    """Say whether the layer's kernel can saturate. Depthwise kernels widen their operands first."""
    weights = layer.weights
    return weights is not None and not (
        layer.kind is Kind.DEPTHWISE and weights.groups == weights.outputs
    )


def _position_orders(positions: int, inputs: int, window: tuple[int, ...]) -> list[Array | slice]:
    """List the orders in which a kernel may walk through a convolution's window.

    With one input channel, each pair spans two positions. Most kernels go row by row, but OpenVINO
    goes column by column on a CPU that has AVX-512 VBMI.
    """
    by_rows = slice(None)
    if inputs > 1 or len(window) < 2:
        return [by_rows]
    return [by_rows, np.arange(positions).reshape(window).swapaxes(-1, -2).ravel()]


def _pairs(rows: Array, inputs: int) -> list[tuple[Array, Array]]:
    """List the pairs of neighbouring weights that a kernel may add in 16 bits."""
    # With an odd number of inputs, which weights meet depends on the kernel's padding.
    firsts = (0,) if inputs % 2 == 0 else (0, 1)
    return [(rows[:, first:-1:2], rows[:, first + 1 :: 2]) for first in firsts]


def largest_pair_sums(matrix: Array, window: tuple[int, ...] = ()) -> Array:
    """Return the largest |a + b| over the weights that a kernel may pair, for each output channel.

    `matrix` is (outputs, positions, inputs), and `window` is the shape of its positions.
    """
    outputs, positions, inputs = matrix.shape
    sums = [
        np.abs(np.add(first, second, dtype=np.float32)).max(axis=1, initial=0)
        for order in _position_orders(positions, inputs, window)
        for first, second in _pairs(matrix[:, order].reshape(outputs, -1), inputs)
    ]
    return np.asarray(np.max(sums, axis=0))


def within_pair_limit(integers: Array, window: tuple[int, ...] = ()) -> Array:
    """Return the same int8 weights, with any pair that is too large shrunk to fit."""
    outputs, positions, inputs = integers.shape
    bounded = integers.copy()
    for order in _position_orders(positions, inputs, window):
        rows = bounded[:, order].reshape(outputs, -1).astype(np.int16)
        for first, second in _pairs(rows, inputs):
            total = first + second
            excess = total - np.clip(total, -PAIR_LIMIT, PAIR_LIMIT)
            first -= excess // 2
            second -= excess - excess // 2
        bounded[:, order] = rows.reshape(integers.shape)
    return bounded


@dataclass(frozen=True)
class WeightJob:
    """Everything that a layer's weights depend on, besides statistics and equalization."""

    precision: Precision
    float_output: bool
    input_scale: float | None
    saturates: bool
    correct_bias: bool
    compensate: bool
    may_meet_integer_kernel: bool = False
    """Whether an integer kernel may read these weights even if the layer only stores them."""
    one_matmul_scale: bool = False
    has_int64_bias: bool = False


def block_size(inputs: int) -> int | None:
    """Return the group size for 4-bit weights, or None where none divides a row."""
    return next((size for size in _BLOCKS if inputs % size == 0), None)


def plan_weights(
    layer: Layer, job: WeightJob, equalizations: dict[str, Equalization], channels: Channels | None
) -> LayerPlan:
    """Work out one layer's scales, rounding and corrected bias."""
    assert layer.weights is not None
    matrix = integers.float_weights(layer, job.precision, equalizations)
    before, after = integers.equalization_of(layer, job.precision, equalizations)
    bias = layer.bias if layer.bias is None or after is None else layer.bias * after
    meets_kernel = job.precision.computes_in_integers or job.may_meet_integer_kernel
    bounded = job.saturates and meets_kernel and can_saturate(layer)
    scales = _scales(matrix, layer.weights.window, job, bias, bounded)
    if job.one_matmul_scale and meets_kernel and not layer.weights.window:
        scales = np.full_like(scales, scales.max())
    steps = integers.weight_steps(scales, matrix.shape[2])
    rounded = plain = integers.nearest(matrix, scales, job.precision)
    if job.compensate and channels is not None:
        from narrowgauge.quantize.rounding import gptq  # SciPy is slow to import

        limits = integers.weight_limits(job.precision)
        rounded = gptq(matrix, steps, limits, layer.weights, channels, before)
        if bounded:
            rounded = within_pair_limit(rounded, layer.weights.window)
    if job.correct_bias and bias is not None and channels is not None:
        mean = channels.mean if before is None else channels.mean * before
        bias = bias - _response(layer.weights, rounded * steps - matrix, mean)
        if job.precision is Precision.INT8 and job.input_scale is not None:
            drift = _rounding_drift(channels, before, job.input_scale)
            bias = bias - _response(layer.weights, matrix, drift)
    return LayerPlan(
        precision=job.precision,
        float_output=job.float_output,
        weight_scales=scales,
        rounding_offsets=None if rounded is plain else rounded - plain,
        bias=None if bias is None else bias.astype(np.float32),
        more_scales=tuple(
            _scales(weights.matrix(), weights.window, job, None, bounded)
            for weights in layer.more_weights
        ),
    )


def _response(weights: Weights, matrix: Array, levels: Array) -> Array:
    """Return each output of a layer with this matrix, if each input channel stays at its level."""
    spread = weights.spread(levels.astype(np.float32))[:, 0]
    return np.asarray((matrix.sum(axis=1) * spread).sum(axis=1))


def _rounding_drift(channels: Channels, equalization: Array | None, step: float) -> Array:
    """Return how far rounding moves each channel's mean, where the examples show that it does.

    Rounding errors cancel unless the values crowd within a step, as most do after a GELU or SiLU.
    """
    values = np.concatenate(channels.examples, axis=1) / np.float32(step)
    if equalization is not None:
        values *= equalization[:, None]
    errors = np.rint(values) - values
    mean = errors.mean(axis=1)
    by_chance = 1 / 12 / errors.shape[1]
    trust = np.maximum(1 - by_chance / np.maximum(mean**2, 1e-20), 0)
    return np.asarray(step * trust * mean)


def _scales(
    matrix: Array, window: tuple[int, ...], job: WeightJob, bias: Array | None, bounded: bool
) -> Array:
    """Choose the weight scales, wide enough for the bias to fit and, if `bounded`, for any pair."""
    if job.precision is Precision.INT4_WEIGHTS:
        return _block_scales(matrix)
    largest = np.maximum(matrix.max(axis=(1, 2)), -matrix.min(axis=(1, 2)))
    if bounded:
        largest = np.maximum(largest, largest_pair_sums(matrix, window))
    scales = np.maximum(largest / 127, _SMALLEST_SCALE)
    if bias is not None and job.input_scale is not None:
        # A channel of near-zero weights would otherwise push its bias out of int32.
        limit = _INT16_BIAS_LIMIT if job.has_int64_bias else _BIAS_LIMIT
        scales = np.maximum(scales, np.abs(bias) / (job.input_scale * limit))
    if len(scales) >= _MANY_SCALES:
        unit, multiples = integers.in_bytes(scales)
        if np.median(multiples) >= _FINE_ENOUGH:
            scales = multiples * unit
    return np.asarray(scales[:, None], np.float32)


def _block_scales(matrix: Array) -> Array:
    """Choose each 4-bit group's scale. Clipping its largest weight often beats coarser steps."""
    blocks = np.ascontiguousarray(matrix).reshape(len(matrix), -1, block_size(matrix.shape[2]) or 1)
    full = np.maximum(np.maximum(blocks.max(axis=2) / 7, blocks.min(axis=2) / -8), _SMALLEST_SCALE)
    options = [full * np.float32(share) for share in (1.0, 0.92, 0.84)]
    errors = []
    for option in options:
        error = np.rint(blocks / option[..., None]).clip(-8, 7) * option[..., None] - blocks
        errors.append(np.einsum("obi,obi->ob", error, error))
    return np.asarray(np.choose(np.argmin(errors, axis=0), options), np.float32)
