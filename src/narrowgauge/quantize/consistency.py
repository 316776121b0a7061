"""Checks that a Plan read from a file fits its model, before a writer relies on it."""

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.integers import equalization_of
from narrowgauge.quantize.network import Layer, Role
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.source import Source


def first_misfit(plan: Plan, source: Source) -> str | None:
    """Say how a stored Plan fails to fit the model, or return None if it fits."""
    for name in set(plan.rewrites) - set(source.rewrites):
        return f"the rewrite {name!r} does not apply to it"
    limits = np.iinfo(plan.activation_type)
    for tensor, scale in plan.scales.items():
        if not limits.min <= scale.zero_point <= limits.max:
            return f"the zero point of {tensor!r} is not {plan.activation_type}"
    for tensor, scale in plan.int16_scales.items():
        if scale.zero_point < 0 or (scale.zero_point and plan.int16_type == "int16"):
            return f"the 16-bit zero point of {tensor!r} is not 0"
    for name in plan.input_shapes.keys() - set(source.network.inputs):
        return f"there is no input {name!r}"
    for name, tensor in plan.skips.items():
        layer = source.network.by_name.get(name)
        if layer is None or tensor not in layer.inputs or tensor not in plan.scales:
            return f"no addition {name!r} has the scaled input {tensor!r}"
    for name in plan.layers:
        layer = source.network.by_name.get(name)
        if layer is None:
            return f"there is no layer {name!r}"
        if problem := _layer_misfit(layer, plan) or _weights_misfit(layer, plan):
            return f"the layer {name!r} {problem}"
    return None


def _layer_misfit(layer: Layer, plan: Plan) -> str | None:
    chosen = plan.layers[layer.name]
    needs_integers = chosen.precision is not Precision.FLOAT16
    if (layer.role is Role.OPAQUE and needs_integers) or chosen.precision not in layer.precisions:
        return f"cannot be {chosen.precision}"
    if chosen.precision.is_static:
        for tensor in (*layer.inputs, *(() if chosen.float_output else layer.outputs)):
            if tensor not in plan.scales_in(chosen.precision):
                return f"has no scale for {tensor!r}"
    return None


def _weights_misfit(layer: Layer, plan: Plan) -> str | None:
    chosen, weights = plan.layers[layer.name], layer.weights
    if weights is None or chosen.precision is Precision.FLOAT16:
        return None
    scales = chosen.weight_scales
    if scales is None or not all(map(_are_scales, (scales, *chosen.more_scales))):
        return "has no valid weight scales"
    if [scale.shape for scale in chosen.more_scales] != [
        (weight.outputs, 1) for weight in layer.more_weights
    ]:
        return "has arrays of the wrong shape"
    before, after = equalization_of(layer, chosen.precision, plan.equalizations)
    positions = weights.size // weights.outputs // weights.inputs
    shapes = (
        (scales[:, 0], (weights.outputs,)),
        (chosen.bias, (weights.outputs,)),
        (chosen.rounding_offsets, (weights.outputs, positions, weights.inputs)),
        (before, (weights.groups * weights.inputs,)),
        (after, (weights.outputs,)),
    )
    wrong = any(array is not None and array.shape != shape for array, shape in shapes)
    if wrong or weights.inputs % scales.shape[1] or (chosen.bias is None) != (layer.bias is None):
        return "has arrays of the wrong shape"
    return None


def _are_scales(values: Array) -> bool:
    return values.ndim == 2 and bool((np.isfinite(values) & (values > 0)).all())
