"""Reads scales and zero points, which an IR spells out in layers and not on tensors."""

from dataclasses import replace

import numpy as np

from narrowgauge.formats.openvino.operator_table import KEEP_VALUES
from narrowgauge.graph import Operator, Quantization, Subgraph, Tensor
from narrowgauge.graph.elements import bits_of
from narrowgauge.graph.tensor import Array


def with_quantization(subgraph: Subgraph) -> Subgraph:
    """Mark what FakeQuantize writes, and integers that are converted, shifted and scaled."""
    tensors = list(subgraph.tensors)

    def mark(index: int, **changes: object) -> None:
        tensors[index] = tensors[index].changed(**changes)

    for operator in subgraph.operators:
        if not operator.inputs or not operator.outputs:
            continue
        first, output = operator.inputs[0], operator.outputs[0]
        if operator.type == "FakeQuantize":
            mark(output, is_fake_quantized=True, quantization=_of_limits(subgraph, operator))
        elif operator.type == "Multiply" and (scaled := _of_scaling(subgraph, operator)):
            mark(scaled[0].index, quantization=scaled[1])
            mark(output, is_fake_quantized=True)
        elif operator.type in KEEP_VALUES or operator.type == "Convert":
            data = operator.inputs if operator.type == "Concat" else (first,)
            if all(tensors[index].is_fake_quantized for index in data):
                for index in operator.outputs:
                    mark(index, is_fake_quantized=True)
    return replace(subgraph, tensors=tuple(tensors))


def _before_convert(subgraph: Subgraph, index: int) -> Tensor:
    producer = subgraph.producers.get(index)
    is_converted = producer is not None and producer.type == "Convert"
    return subgraph.tensors[producer.inputs[0] if producer and is_converted else index]


def _by_channel(subgraph: Subgraph, index: int) -> Array | None:
    """Read a constant that varies along one axis at most. Scales for each group are left unread."""
    tensor = _before_convert(subgraph, index)
    if not tensor.is_constant or sum(size != 1 for size in tensor.shape or ()) > 1:
        return None
    return np.asarray(tensor.buffer).astype(np.float64)


def _of_limits(subgraph: Subgraph, operator: Operator) -> Quantization | None:
    """Derive the scale and zero point from a FakeQuantize's limits, with levels counted from 0."""
    low, high = (_by_channel(subgraph, index) for index in operator.inputs[3:5])
    if low is None or high is None or low.size != high.size != 1 != low.size:
        return None
    with np.errstate(all="ignore"):
        scale = (high - low) / (operator.options["levels"] - 1)
        return _quantization(scale, -low / scale, subgraph.tensors[operator.outputs[0]])


def _of_scaling(
    subgraph: Subgraph, multiply: Operator
) -> tuple[Tensor, Quantization | None] | None:
    """Find the integer tensor that a Multiply dequantizes, and its scales."""
    source, zero = multiply.inputs[0], np.zeros(())
    shift = subgraph.producers.get(source)
    shifted = shift is not None and shift.type == "Subtract"
    stored = _before_convert(subgraph, shift.inputs[0] if shift and shifted else source)
    is_narrow = (bits_of(stored.type_name) or 32) <= 8 and stored.type_name != "BOOL"
    if not is_narrow or stored.index not in subgraph.fixed:
        return None
    scale = _by_channel(subgraph, multiply.inputs[1])
    given = _by_channel(subgraph, shift.inputs[1]) if shift and shifted else zero
    if scale is None or given is None:
        return stored, None
    return stored, _quantization(scale, given, stored)


def _quantization(scale: Array, zero: Array, tensor: Tensor) -> Quantization | None:
    """Combine scales and zero points, or return None if they vary along more than one axis."""
    shape = np.broadcast_shapes(scale.shape, zero.shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    if len(axes) > 1:
        return None
    scales = np.broadcast_to(scale, shape).ravel().tolist()
    zeros = np.nan_to_num(np.broadcast_to(zero, shape), posinf=0, neginf=0).ravel().round()
    axis = axes[0] + len(tensor.shape or shape) - len(shape) if axes else None
    return Quantization(tuple(scales), tuple(map(int, zeros)), axis)
