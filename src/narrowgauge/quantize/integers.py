"""The integers that a Plan stands for. Every format's writer takes its numbers from here."""

from collections.abc import Iterator, Mapping

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import Layer, Role, Weights
from narrowgauge.quantize.plan import Equalization, Plan, Scale


def weight_limits(precision: Precision) -> tuple[int, int]:
    """Return the lowest and the highest integer that a weight may be."""
    return (-8, 7) if precision is Precision.INT4_WEIGHTS else (-127, 127)


def equalization_of(
    layer: Layer, precision: Precision, equalizations: Mapping[str, Equalization]
) -> tuple[Array | None, Array | None]:
    """Return the factors that the layer's input arrives with, and those it gives its output."""
    if layer.role is not Role.WEIGHTED or not precision.computes_in_integers:
        return None, None
    before, after = equalizations.get(layer.inputs[0]), equalizations.get(layer.outputs[0])
    return before.factors if before else None, after.factors if after and after.folded else None


def float_weights(
    layer: Layer, precision: Precision, equalizations: Mapping[str, Equalization]
) -> Array:
    """Return the float weights after equalization, as (outputs, positions, inputs)."""
    assert layer.weights is not None
    matrix = layer.weights.matrix()
    before, after = equalization_of(layer, precision, equalizations)
    if before is not None:
        matrix = matrix / layer.weights.spread(before)
    return matrix if after is None else matrix * after[:, None, None]


def weight_steps(scales: Array, inputs: int) -> Array:
    """Shape the scales to broadcast over (outputs, positions, inputs)."""
    blocks = scales.shape[1]
    return scales[:, None, :] if blocks == 1 else np.repeat(scales, inputs // blocks, 1)[:, None, :]


def nearest(matrix: Array, scales: Array, precision: Precision) -> Array:
    """Round the weights to nearest, as int8."""
    ratios = matrix / weight_steps(scales, matrix.shape[2])
    np.rint(ratios, out=ratios)
    return np.asarray(np.clip(ratios, *weight_limits(precision), out=ratios), np.int8)


def integer_weights(layer: Layer, plan: Plan) -> Array:
    """Return int8 weights as (outputs, positions, inputs). `Weights.native` restores the layout."""
    chosen = plan.layers[layer.name]
    assert chosen.weight_scales is not None
    matrix = float_weights(layer, chosen.precision, plan.equalizations)
    rounded = nearest(matrix, chosen.weight_scales, chosen.precision)
    if chosen.rounding_offsets is not None:
        rounded += chosen.rounding_offsets
    return rounded


def stored_weights(layer: Layer, plan: Plan) -> Iterator[tuple[Weights, Array, Array]]:
    """Yield each 8-bit operand with its integers, in its own layout, and its channels' scales."""
    chosen = plan.layers[layer.name]
    assert layer.weights is not None
    assert chosen.weight_scales is not None
    first = layer.weights.native(integer_weights(layer, plan))
    yield layer.weights, first, chosen.weight_scales[:, 0]
    for weight, scales in zip(layer.more_weights, chosen.more_scales, strict=True):
        yield (
            weight,
            weight.native(nearest(weight.matrix(), scales, chosen.precision)),
            scales[:, 0],
        )


def in_bytes(scales: Array) -> tuple[np.float32, Array]:
    """Round the scales up to multiples of a power of two.

    Return that, and the multiples as uint8.
    """
    unit = np.float32(2 ** np.ceil(np.log2(float(scales.max()) / 255)))
    return unit, np.ceil(scales / unit).astype(np.uint8)


def along_outputs(weights: Weights, scales: Array) -> Array:
    """Shape the channels' scales to broadcast over the weights in their own layout."""
    others = (axis for axis in range(len(weights.shape)) if axis != weights.output_axis)
    return np.expand_dims(scales, tuple(others))


def integer_bias(layer: Layer, plan: Plan) -> tuple[Array, Array]:
    """Return a static layer's bias and its scales.

    It is int32, or int64 with signed 16-bit activations.
    """
    chosen = plan.layers[layer.name]
    assert chosen.weight_scales is not None
    assert chosen.bias is not None
    incoming = plan.scales_in(chosen.precision)[layer.inputs[0]]
    scales = chosen.weight_scales[:, 0] * np.float32(incoming.scale)
    is_wide = chosen.precision is Precision.INT16_ACTIVATIONS and plan.int16_type == "int16"
    dtype = np.int64 if is_wide else np.int32
    return np.rint(chosen.bias.astype(np.float64) / scales).astype(dtype), scales


def integer_constant(values: Array, scale: Scale, plan: Plan, in_int16: bool = False) -> Array:
    """Quantize a constant operand as an activation would be."""
    dtype = plan.int16_type if in_int16 else plan.activation_type
    limits = np.iinfo(dtype)
    with np.errstate(over="ignore"):  # the lowest float, as padding
        rounded = (
            np.rint(np.asarray(values, np.float32) / np.float32(scale.scale)) + scale.zero_point
        )
    return np.asarray(np.clip(rounded, limits.min, limits.max), dtype)
