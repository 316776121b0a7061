"""Holds the rules by which OpenVINO layers' output shapes follow from their inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from narrowgauge.formats import propagation as rules
from narrowgauge.formats.propagation import Rule, hollow, integers
from narrowgauge.graph import Operator
from narrowgauge.graph.tensor import Array

_LIKE_FIRST = """
    Abs BatchNormInference Clamp Cos CumSum Elu Erf Exp FakeConvert FakeQuantize Gelu
    GroupNormalization HSigmoid HSwish HardSigmoid LRN Log LogSoftmax LogicalNot MVN Mish
    PReLU ReLU Relu Roll Round ScatterElementsUpdate ScatterNDUpdate ScatterUpdate Selu
    ShuffleChannels Sigmoid Sign Sin SoftMax SoftPlus Softmax Swish Tanh IsNaN IsInf NormalizeL2
"""
_BROADCASTING = """
    BitwiseAnd BitwiseOr GreaterEqual LessEqual LogicalAnd LogicalOr NotEqual SquaredDifference
"""
_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Subtract": np.subtract,
    "Multiply": np.multiply,
    "Divide": np.divide,
    "FloorMod": np.mod,
    "Mod": np.fmod,
    "Floor": np.floor,
    "Ceiling": np.ceil,
    "Sqrt": np.sqrt,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Select": np.where,
    "Negative": np.negative,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Power": np.float_power,
}


def _windowed(op: Operator, data: Array, weights: Array | None = None) -> Array:
    channels = data.shape[1] if weights is None else np.prod(weights.shape[: 1 - data.ndim])
    round_up = op.options.get("rounding_type", "floor") != "floor"
    return hollow((data.shape[0], channels, *rules.slid(op.window, data.shape[2:], round_up)))


def _reshape(op: Operator, data: Array, shape: Array) -> Array:
    copies = op.options["special_zero"]
    sizes = enumerate(integers(shape))
    return data.reshape([data.shape[axis] if copies and not size else size for axis, size in sizes])


def _slice(op: Operator, data: Array, *bounds: Array) -> Array:
    starts, stops, steps, *axes = map(integers, bounds)
    index = [slice(None)] * data.ndim
    for position, span in enumerate(zip(starts, stops, steps, strict=True)):
        index[axes[0][position] if axes else position] = slice(*span)
    return data[tuple(index)]


def _interpolate(op: Operator, data: Array, *rest: Array) -> Array:
    """Apply Interpolate's rule. Version 4 takes sizes and scales, and version 11 only one."""
    by_scale = op.options["shape_calculation_mode"] == "scales"
    targets, axes = (rest[by_scale], rest[2:]) if op.version == 4 else (rest[0], rest[1:])
    shape = list(data.shape)
    for position, axis in enumerate(integers(axes[0]) if axes else range(data.ndim)):
        shape[axis] = int(
            shape[axis] * float(targets[position]) + 1e-5 if by_scale else targets[position]
        )
    return hollow(shape)


def _reducing(function: Callable[..., Any] | None = None) -> Rule:
    return lambda op, x, axes: rules.reduce(x, axes, op.options["keep_dims"], function)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_LIKE_FIRST.split(), rules.like_first),
    **dict.fromkeys(_BROADCASTING.split(), rules.elementwise()),
    **{type: rules.elementwise(function) for type, function in _FOLDED.items()},
    **dict.fromkeys(("Convolution", "GroupConvolution", "AvgPool", "MaxPool"), _windowed),
    **{f"Reduce{name}": _reducing() for name in ("Mean", "Sum", "Max", "Min", "L1", "L2")},
    **dict.fromkeys(("Convert", "ConvertLike", "Identity"), rules.unchanged),
    "AdaptiveAvgPool": lambda op, x, size: hollow((*x.shape[:2], *integers(size))),
    "Broadcast": lambda op, x, shape, *_: rules.broadcast(x, shape),
    "Concat": lambda op, *parts: rules.concatenate(parts, op.options["axis"]),
    "Gather": lambda op, x, position, axis: rules.gather(
        x, position, integers(axis)[0], op.options.get("batch_dims", 0)
    ),
    "Interpolate": _interpolate,
    "MatMul": lambda op, a, b: rules.matrix_product(
        a, b, op.options["transpose_a"], op.options["transpose_b"]
    ),
    "Pad": lambda op, x, before, after, *_: hollow(
        np.sum([x.shape, integers(before), integers(after)], 0)
    ),
    "Range": rules.arange,
    "ReduceProd": _reducing(np.prod),
    "Reshape": _reshape,
    "ScaledDotProductAttention": lambda op, q, k, v, *_: hollow((*q.shape[:-1], v.shape[-1])),
    "ShapeOf": rules.shape_of,
    "Slice": _slice,
    "Split": rules.split_evenly,
    "Squeeze": lambda op, x, axes=None: x.squeeze(None if axes is None else tuple(integers(axes))),
    "StridedSlice": lambda op, *inputs: rules.strided_slice(
        lambda mask, position: any(op.options.get(f"{mask}_mask", ())[position : position + 1]),
        *inputs,
    ),
    "Tile": lambda op, x, times: hollow(np.multiply(x.shape, integers(times))),
    "Transpose": lambda op, x, order: x.transpose(integers(order) or None),
    "Unsqueeze": lambda op, x, axes: np.expand_dims(x, integers(axes)),
    "VariadicSplit": lambda op, x, axis, sizes: rules.split(x, axis, integers(sizes)),
}
