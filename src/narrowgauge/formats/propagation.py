"""Works out open dimensions from the inputs' shapes, for formats with no library to do it.

Each tensor is an array. Small constants and the shapes computed from them have their values; all
others are hollow: they have a shape and take no memory. A rule maps an operator's input arrays to
its outputs. Whatever has no rule, or contradicts the file, stays unknown.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from narrowgauge.graph import Operator, Subgraph, Tensor, Window
from narrowgauge.graph.tensor import Array

Rule: TypeAlias = Callable[..., Array | Sequence[Array]]
"""Maps an Operator and its input arrays to its output arrays."""

SMALL = 256  # elements; anything larger is data, not a shape


def propagate(
    subgraph: Subgraph, shapes: Mapping[int, Sequence[int]], rules: Mapping[str, Rule]
) -> dict[int, tuple[int, ...]]:
    """Return the shapes that follow from the given ones, by tensor index."""
    known: dict[int, Any] = {-1: None}
    for tensor in subgraph.tensors:
        with suppress(ValueError):
            if tensor.index in shapes:
                known[tensor.index] = hollow(shapes[tensor.index])
            elif tensor.element_count is not None:
                known[tensor.index] = _start(tensor)
    for operator in subgraph.operators:
        with (
            suppress(ArithmeticError, LookupError, TypeError, ValueError),
            np.errstate(all="ignore"),
        ):
            results: Any = rules[operator.type](
                operator, *(known[position] for position in operator.inputs)
            )
            results = results if isinstance(results, list) else [results] * len(operator.outputs)
            for index, result in zip(operator.outputs, results, strict=True):
                tensor = subgraph.tensors[index]
                if index >= 0 and _agrees(result.shape, tensor):
                    keep = _has_values(result) and result.size <= SMALL
                    known[index] = result.astype(tensor.dtype) if keep else hollow(result.shape)
    return {index: array.shape for index, array in known.items() if index >= 0}


def _start(tensor: Tensor) -> Array:
    is_number = tensor.dtype is not None and tensor.dtype.kind in "biuf"
    values = tensor.buffer if is_number and (tensor.element_count or 0) <= SMALL else None
    return hollow(tensor.shape) if values is None else values


def _agrees(shape: tuple[int, ...], tensor: Tensor) -> bool:
    """Say whether a shape agrees with every size that the file states for the tensor."""
    stated = shape if tensor.shape is None else tensor.shape
    return len(stated) == len(shape) and all(
        a in (None, b) for a, b in zip(stated, shape, strict=True)
    )


def hollow(shape: Any) -> Array:
    """Make an array that has a shape and no values, and so takes no memory."""
    return np.empty(tuple(shape), np.dtype([]))


def _has_values(*arrays: Array) -> bool:
    return all(array.itemsize for array in arrays)


def integers(array: Array) -> list[int]:
    """Return the values as a flat list. A hollow array raises, which leaves the result unknown."""
    if not _has_values(array):
        raise ValueError("the values are not known")
    return [int(value) for value in array.ravel()]


def like_first(_: Operator, data: Array, *rest: Array) -> Array:
    """Apply the rule for an output that has the first input's shape, but other values."""
    return hollow(data.shape)


def unchanged(_: Operator, data: Array, *rest: Array) -> Array:
    """Apply the rule for casts and identities, which pass known values on."""
    return data


def shape_of(_: Operator, data: Array) -> Array:
    """Apply the rule that turns a shape into values, which later rules can compute with."""
    return np.array(data.shape, np.int64)


def elementwise(function: Callable[..., Any] | None = None) -> Rule:
    """Make a rule that broadcasts its operands, and applies `function` to small known ones."""

    def rule(_: Operator, *operands: Array) -> Array:
        result = hollow(np.broadcast_shapes(*(operand.shape for operand in operands)))
        if function is None or not _has_values(*operands) or result.size > SMALL:
            return result
        return np.asarray(function(*operands))

    return rule


def broadcast(data: Array, shape: Array) -> Array:
    """Broadcast both ways: a size of 1 in `shape` keeps the data's own size."""
    return np.broadcast_to(data, np.broadcast_shapes(data.shape, tuple(integers(shape))))


def arange(_: Operator, *bounds: Array) -> Array:
    """Apply the rule for a range of whole numbers. A long one is hollow."""
    start, stop, step = (integers(bound)[0] for bound in bounds)
    count = len(range(start, stop, step))
    if any(bound.dtype.kind == "f" and bound % 1 for bound in bounds):
        raise ValueError("a range of fractions")
    return np.arange(start, stop, step) if count <= SMALL else hollow([count])


def concatenate(parts: Sequence[Array], axis: int) -> Array:
    """Concatenate arrays. The result has values only if every part has."""
    if _has_values(*parts):
        return np.concatenate(parts, axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return hollow(shape)


def gather(data: Array, indices: Array, axis: int, batch_axes: int) -> Array:
    """Gather along an axis. The indices share their first `batch_axes` with the data."""
    if _has_values(data, indices) and not batch_axes:
        return np.asarray(np.take(data, indices, axis))
    axis %= data.ndim
    return hollow((*data.shape[:axis], *indices.shape[batch_axes:], *data.shape[axis + 1 :]))


def reduce(data: Array, axes: Array, keep: bool, function: Callable[..., Any] | None) -> Array:
    """Reduce axes, which stay as 1 with `keep`. Values are computed only with a `function`."""
    gone = {axis % data.ndim for axis in integers(axes)}
    if function is not None and _has_values(data):
        return np.asarray(function(data, axis=tuple(gone), keepdims=keep))
    sizes = enumerate(data.shape)
    return hollow(1 if axis in gone else size for axis, size in sizes if keep or axis not in gone)


def split(data: Array, axis: Array, sizes: Sequence[int]) -> list[Array]:
    """Split an axis into these sizes, of which one may be −1 for the rest."""
    along = integers(axis)[0]
    sizes = [data.shape[along] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    return np.split(data, np.cumsum(sizes)[:-1], along)


def split_evenly(operator: Operator, data: Array, axis: Array) -> list[Array]:
    """Split an axis into as many equal parts as the operator has outputs."""
    return np.split(data, len(operator.outputs), integers(axis)[0])


def strided_slice(is_set: Callable[[str, int], Any], data: Array, *bounds: Array) -> Array:
    """Take a strided slice. `is_set` reads one bit of a mask, such as begin or shrink_axis."""
    index: list[Any] = []
    for position, (begin, end, *step) in enumerate(zip(*map(integers, bounds), strict=True)):
        if is_set("ellipsis", position):
            index.append(...)
        elif is_set("new_axis", position):
            index.append(None)
        elif is_set("shrink_axis", position):
            index.append(begin)
        else:
            first, last = (
                None if is_set("begin", position) else begin,
                None if is_set("end", position) else end,
            )
            index.append(slice(first, last, *step))
    return np.asarray(data[tuple(index)])


def matrix_product(left: Array, right: Array, swap_left: bool, swap_right: bool) -> Array:
    """Return a hollow array with the shape of a matmul, once its operands are transposed."""
    rows = left.shape[-1 if swap_left else -2 :][:1] if left.ndim > 1 else ()
    columns = right.shape[-2 if swap_right else -1 :][:1] if right.ndim > 1 else ()
    return hollow((*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), *rows, *columns))


def slid(window: Window | None, sizes: Sequence[int], round_up: bool = False) -> list[int]:
    """Return the spatial sizes after a convolution or pooling."""
    if window is None:
        raise ValueError("no window")
    if window.padding.startswith("SAME") and not window.pads:
        return [math.ceil(size / step) for size, step in zip(sizes, window.stride, strict=True)]
    rounded, results = math.ceil if round_up else math.floor, []
    for axis, size in enumerate(sizes):
        reach = ((window.filter[axis] or 0) - 1) * window.dilation[axis] + 1
        room = size + sum(window.pads[axis :: len(sizes)]) - reach
        results.append(rounded(room / window.stride[axis]) + 1)
    return results
