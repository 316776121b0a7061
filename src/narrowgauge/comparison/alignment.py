"""Lays one model's array over another's, across layouts, padding and a picked token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from narrowgauge.graph.tensor import Array

Sizes = tuple[int, ...]

_SKETCH = 2048
_HUGE = 1e4


@dataclass(frozen=True)
class Alignment:
    """One way to lay the other model's array over the float model's."""

    order: Sizes | None = None
    """The transposition that gives the float model's layout."""
    fit: Literal["whole", "padded", "first", "last"] = "whole"
    """With `first` or `last`, the other model keeps only that position along `axis`."""
    axis: int = 0

    def region(self) -> tuple[slice, ...]:
        """Return the part of the float model's array that the other model has."""
        ends = {"first": slice(0, 1), "last": slice(-1, None)}
        return (*[slice(None)] * self.axis, ends[self.fit]) if self.fit in ends else ()

    def apply(self, other: Array, shape: Sizes) -> Array:
        """Lay `other` out as that region of an array of this shape."""
        other = other if self.order is None else other.transpose(self.order)
        if self.fit == "padded":
            return other[tuple(map(slice, shape))]
        return other.reshape(shape) if self.fit == "whole" else other


def layout_orders(rank: int) -> list[Sizes | None]:
    """List the axis orders to try: as it is, channels first, and channels last."""
    moves = [(0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)]
    return [None, *(dict.fromkeys(moves) if rank >= 3 else ())]


def alignments(other: Sizes, shape: Sizes) -> Iterator[Alignment]:
    """Yield every way in which the shapes could agree, the plainest first."""
    rank = len(other)
    for order in layout_orders(rank):
        moved = other if order is None else tuple(other[axis] for axis in order)
        if [size for size in moved if size != 1] == [size for size in shape if size != 1]:
            yield Alignment(order)
        elif rank == len(shape):
            differing = [axis for axis in range(1, rank) if moved[axis] != shape[axis]]
            if len(differing) != 1 or moved[0] != shape[0]:
                continue
            axis = differing[0]
            if moved[axis] > shape[axis]:
                yield Alignment(order, "padded")
            elif moved[axis] == 1 and order is None:
                yield from (Alignment(None, "first", axis), Alignment(None, "last", axis))


def likeness(other: Array, reference: Array, alignment: Alignment) -> float:
    """Return 1 for equal arrays and about 0 for unrelated ones, with outliers damped."""
    ours = _roots(alignment.apply(other, reference.shape))
    theirs = _roots(reference[alignment.region()])
    energy = float(ours @ ours + theirs @ theirs)
    return 2 * float(ours @ theirs) / energy if energy else 1.0


def best_alignment(other: Array, reference: Array) -> tuple[float, Alignment] | None:
    """Return the greatest likeness and its alignment, or None where no shape fits."""
    ways = alignments(other.shape, reference.shape)
    scored = ((likeness(other, reference, way), way) for way in ways)
    return max(scored, key=lambda pair: pair[0], default=None)


def sketch(array: Array, count: int = _SKETCH) -> Array:
    """Pick about `count` values, at a stride that falls in step with no axis."""
    step = max(1, array.size // count)
    while array.size and math.gcd(step, array.size) != 1:
        step += 1
    return np.asarray(np.asarray(array).flat[::step], np.float64)


def _roots(array: Array) -> Array:
    values = np.nan_to_num(sketch(array)).clip(-_HUGE, _HUGE)
    return np.asarray(np.sign(values) * np.sqrt(np.abs(values)))
