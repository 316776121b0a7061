"""Holds the rules by which TFLite operators' output shapes follow from their inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np

from narrowgauge.formats import propagation as rules
from narrowgauge.formats.propagation import Rule, hollow, integers
from narrowgauge.graph import Kind, Operator
from narrowgauge.graph.tensor import Array

_LIKE_FIRST = """
    ABS COS CUMSUM DEQUANTIZE DYNAMIC_UPDATE_SLICE ELU EXP FAKE_QUANT GELU HARD_SWISH INSTANCE_NORM
    L2_NORMALIZATION LEAKY_RELU LOCAL_RESPONSE_NORMALIZATION LOG LOGICAL_NOT LOGISTIC LOG_SOFTMAX
    QUANTIZE RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 REVERSE_V2 RMS_NORM ROUND RSQRT SIGN SIN SOFTMAX
    SQRT SQUARE TANH ZEROS_LIKE
"""
_BROADCASTING = """
    ADD_N GREATER_EQUAL LESS_EQUAL LOGICAL_AND LOGICAL_OR NOT_EQUAL POW PRELU SQUARED_DIFFERENCE
"""
_FOLDED: dict[str, Callable[..., Any]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.divide,
    "NEG": np.negative,
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "SELECT": np.where,
    "SELECT_V2": np.where,
    "EQUAL": np.equal,
    "LESS": np.less,
    "GREATER": np.greater,
}


def _windowed(op: Operator, data: Array, weights: Array | None = None, *_: Array) -> Array:
    is_first = op.kind is Kind.CONVOLUTION and data.ndim == 4
    channels = data.shape[-1] if weights is None else weights.shape[0 if is_first else -1]
    return hollow((data.shape[0], *rules.slid(op.window, data.shape[1:-1]), channels))


def _fully_connected(op: Operator, data: Array, weights: Array, *_: Array) -> Array:
    rows = data.shape[:-1] if op.options.get("keep_num_dims") else [data.size // weights.shape[-1]]
    return hollow((*rows, weights.shape[0]))


def _batch_matmul(op: Operator, left: Array, right: Array) -> Array:
    names = ("adj_x", "adj_y") if "adj_x" in op.options else ("adjoint_lhs", "adjoint_rhs")
    return rules.matrix_product(left, right, *(op.options[name] for name in names))


def _slice(op: Operator, data: Array, begin: Array, size: Array) -> Array:
    spans = zip(integers(begin), integers(size), strict=True)
    return data[tuple(slice(start, None if count < 0 else start + count) for start, count in spans)]


def _reducing(function: Callable[..., Any] | None = None) -> Rule:
    return lambda op, x, axes: rules.reduce(x, axes, op.options.get("keep_dims", False), function)


RULES: dict[str, Rule] = {
    **dict.fromkeys(_LIKE_FIRST.split(), rules.like_first),
    **dict.fromkeys(_BROADCASTING.split(), rules.elementwise()),
    **{type: rules.elementwise(function) for type, function in _FOLDED.items()},
    **dict.fromkeys(("CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D"), _windowed),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), _windowed),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "ARG_MAX", "ARG_MIN"), _reducing()),
    **dict.fromkeys(
        ("PAD", "PADV2", "MIRROR_PAD"),
        lambda op, x, pads, *_: hollow(x.shape + np.reshape(integers(pads), (-1, 2)).sum(1)),
    ),
    **dict.fromkeys(
        ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
        lambda op, x, size: hollow((x.shape[0], *integers(size), x.shape[-1])),
    ),
    "BATCH_MATMUL": _batch_matmul,
    "BROADCAST_TO": lambda op, x, shape: rules.broadcast(x, shape),
    "CAST": rules.unchanged,
    "CONCATENATION": lambda op, *parts: rules.concatenate(parts, op.options["axis"]),
    "EMBEDDING_LOOKUP": lambda op, indices, table: rules.gather(table, indices, 0, 0),
    "EXPAND_DIMS": lambda op, x, axis: np.expand_dims(x, integers(axis)),
    "FILL": lambda op, shape, value: rules.broadcast(value, shape),
    "FULLY_CONNECTED": _fully_connected,
    "GATHER": lambda op, x, position: rules.gather(
        x, position, op.options["axis"], op.options["batch_dims"]
    ),
    "PACK": lambda op, *parts: rules.concatenate(
        [np.expand_dims(part, op.options["axis"]) for part in parts], op.options["axis"]
    ),
    "RANGE": rules.arange,
    "REDUCE_PROD": _reducing(np.prod),
    "RESHAPE": lambda op, x, shape=None: x.reshape(
        op.options["new_shape"] if shape is None else integers(shape)
    ),
    "SHAPE": rules.shape_of,
    "SLICE": _slice,
    "SPLIT": lambda op, axis, x: rules.split_evenly(op, x, axis),
    "SPLIT_V": lambda op, x, sizes, axis: rules.split(x, axis, integers(sizes)),
    "SQUEEZE": lambda op, x: x.squeeze(tuple(op.options.get("squeeze_dims", ())) or None),
    "STRIDED_SLICE": lambda op, *inputs: rules.strided_slice(
        lambda mask, position: op.options[f"{mask}_mask"] >> position & 1, *inputs
    ),
    "TILE": lambda op, x, times: hollow(np.multiply(x.shape, integers(times))),
    "TRANSPOSE": lambda op, x, order: x.transpose(integers(order)),
    "TRANSPOSE_CONV": lambda op, shape, *_: hollow(integers(shape)),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": lambda op, x, *rest: hollow((*x.shape[:-1], rest[7].shape[1])),
    "UNPACK": lambda op, x: np.moveaxis(x, op.options["axis"], 0)[0, ...],
}
