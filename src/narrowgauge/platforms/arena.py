"""Estimates the tensor arena that TFLite Micro needs for a model, with its reference kernels."""

import math
from typing import NamedTuple

from narrowgauge.graph import Operator, Subgraph

_ALIGNMENT = 16
# What the interpreter keeps beside the activations. Measured with 64-bit pointers, so these
# err on the large side for a microcontroller.
_FIXED, _PER_TENSOR, _PER_OPERATOR, _PER_CHANNEL = 1536, 24, 192, 8
_PLANNING_PER_TENSOR = 96
"""These bytes are needed only while loading, in the space that the activations take later."""
_WITH_TABLES = ("ELU", "LOG_SOFTMAX", "RSQRT")
_TABLE = 1024
_INT16_SOFTMAX_TABLES = 2 * 1040
_WITH_SUMS = ("MEAN", "SUM", "TRANSPOSE_CONV")
"""These operators sum in a buffer of their own: 32 bits, or 64 for a 16-bit convolution."""


class _Buffer(NamedTuple):
    size: int
    first: int
    last: int


def arena_bytes(subgraph: Subgraph) -> int:
    """Estimate the RAM: the planned activations, and the interpreter's own records."""
    tensors, operators = subgraph.tensors, subgraph.operators
    channels = [_scaled_channels(subgraph, operator) for operator in operators]
    tables = sum(operator.type in _WITH_TABLES for operator in operators)
    kept = _PER_OPERATOR * len(operators) + _PER_CHANNEL * sum(channels) + _TABLE * tables
    softmaxes = (operator for operator in operators if operator.type == "SOFTMAX")
    kept += _INT16_SOFTMAX_TABLES * sum(_is_int16(subgraph, softmax) for softmax in softmaxes)
    loading = max(_PLANNING_PER_TENSOR * len(tensors), _PER_CHANNEL * max(channels, default=0))
    working = max(_packed(_buffers(subgraph)), loading)
    return _aligned(working + _FIXED + _PER_TENSOR * len(tensors) + kept)


def _is_int16(subgraph: Subgraph, operator: Operator) -> bool:
    return subgraph.tensors[operator.outputs[0]].type_name == "INT16"


def _scaled_channels(subgraph: Subgraph, operator: Operator) -> int:
    scaled = (subgraph.tensors[index].quantization for index in operator.inputs if index >= 0)
    return max((len(quantization.scales) for quantization in scaled if quantization), default=0)


def _buffers(subgraph: Subgraph) -> list[_Buffer]:
    """List the activations and scratch buffers, each with the first and last step that uses it."""
    tensors, end = subgraph.tensors, len(subgraph.operators)
    first = dict.fromkeys(subgraph.inputs, 0)
    last = dict(first)
    scratch = []
    for step, operator in enumerate(subgraph.operators, start=1):
        first |= dict.fromkeys(operator.outputs, step)
        last |= dict.fromkeys((*operator.inputs, *operator.outputs), step)
        if operator.type in _WITH_SUMS:
            sizes = tensors[operator.outputs[0]].working_shape or ()
            width = 8 if operator.type == "TRANSPOSE_CONV" and _is_int16(subgraph, operator) else 4
            scratch.append(_Buffer(_aligned(width * math.prod(n or 1 for n in sizes)), step, step))
        elif operator.type == "BATCH_MATMUL":  # it keeps a transposed copy of each operand
            copies = (tensors[index].working_size or 0 for index in operator.inputs)
            scratch += [_Buffer(_aligned(size), 0, end) for size in copies]
    last |= dict.fromkeys(subgraph.outputs, end)
    return [
        *(
            _Buffer(_aligned(tensors[i].working_size or 0), first[i], last[i])
            for i in sorted(first)
        ),
        *scratch,
    ]


def _packed(buffers: list[_Buffer]) -> int:
    """Place the buffers as the interpreter does, largest first in the lowest gap.

    Return the size.
    """
    placed: list[tuple[int, _Buffer]] = []
    for buffer in sorted(buffers, key=lambda unplaced: unplaced.size)[::-1]:
        offset = 0
        for start, other in sorted(placed):
            if other.first <= buffer.last and buffer.first <= other.last:
                if start - offset >= buffer.size:
                    break
                offset = max(offset, start + other.size)
        placed.append((offset, buffer))
    return max((offset + buffer.size for offset, buffer in placed), default=0)


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
