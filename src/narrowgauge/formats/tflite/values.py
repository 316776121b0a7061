"""Reads the values of TFLite constants: plain, packed, string and sparse."""

import math

import numpy as np

from narrowgauge.formats.tflite.flatbuffer import FlatTable
from narrowgauge.graph.elements import bits_of, decode, decode_strings
from narrowgauge.graph.tensor import Array


def values_of(tensor: FlatTable, data: Array) -> Array:
    """Read a constant. A type that NumPy cannot hold, such as a block format, comes as bytes."""
    shape, bits = tuple(tensor.shape or ()), bits_of(str(tensor.type))
    if tensor.type == "STRING":
        count = int(data[:4].view("<i4")[0]) if data.size else 0  # the offsets follow it
        return decode_strings(data, data[4 : 4 * (count + 2)].view("<i4")).reshape(shape)
    if bits is None or is_compressed(tensor):
        return data
    if tensor.sparsity is not None:
        return _expand(decode(data, tensor.type, data.size * 8 // bits), shape, tensor.sparsity)
    return decode(data, tensor.type, math.prod(shape)).reshape(shape)


def is_compressed(tensor: FlatTable) -> bool:
    """Say whether circle has compressed the tensor's bytes. TFLite has no such field."""
    return getattr(tensor, "compression_type", "NONE") != "NONE"


def _expand(values: Array, shape: tuple[int, ...], sparsity: FlatTable) -> Array:
    """Make a sparse tensor dense, by walking the levels of its index tree."""
    coordinates = np.zeros((1, 0), np.int64)
    for level in sparsity.dim_metadata:
        if level.format == "DENSE":
            if len(coordinates) * level.dense_size > max(values.size, math.prod(shape)):
                raise ValueError("its sparse layout is larger than its shape")
            counts = np.full(len(coordinates), level.dense_size)
            indices = np.tile(np.arange(level.dense_size), len(coordinates))
        else:
            counts = np.diff(np.array(level.array_segments.values, np.int64))
            indices = np.array(level.array_indices.values, np.int64)
            if counts.sum() != indices.size:
                raise ValueError("its sparse segments do not match its indices")
        coordinates = np.column_stack([np.repeat(coordinates, counts, axis=0), indices])
    order = list(sparsity.traversal_order)
    by_axis = [coordinates[:, order.index(axis)] for axis in range(len(shape))]
    for block, axis in enumerate(sparsity.block_map or ()):
        level = order.index(len(shape) + block)
        size = sparsity.dim_metadata[level].dense_size
        by_axis[axis] = by_axis[axis] * size + coordinates[:, level]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(by_axis)] = values[: len(coordinates)]
    return dense
