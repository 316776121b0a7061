"""Shrinks an image inside the model, and brings its maps and coordinates back to scale."""

import math
from typing import Literal

import numpy as np
from pydantic import Field, PositiveInt

from narrowgauge.document import Record
from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Op
from narrowgauge.graph.tensor import Array, Shape
from narrowgauge.passes.building import Term
from narrowgauge.passes.sizes import Resizer

MARK = "/resize/"
"""This text is in the name of each node that the pass adds."""

_LARGEST_STRIDE = 32
_ROUNDING = 1e-3
"""Keeps a whole number of steps from being rounded down to the one below it in float32."""


class Coordinates(Record):
    """The fields of an output that are in the input's pixels."""

    axis: int
    sides: tuple[Literal[0, 1] | None, ...]
    """For each field: 0 along the height, 1 along the width, and None for anything else."""


class OpenSizes(Record):
    """How a model with an open height or width shrinks images of other sizes than the samples'."""

    steps: tuple[PositiveInt, PositiveInt]
    """Each side loses a multiple of its step, so every stride divides what it divided before."""
    map_slopes: dict[str, tuple[float, float]] = Field(default_factory=dict)
    """For each map, the rows and columns that it loses for each one that the image loses."""


class Resizing(Record):
    """Shrinks an image of the size `seen` to `size`."""

    input: str
    axes: tuple[int, int]
    seen: tuple[PositiveInt, PositiveInt]
    size: tuple[PositiveInt, PositiveInt]
    maps: dict[str, tuple[tuple[int, int], tuple[PositiveInt, PositiveInt]]] = Field(
        default_factory=dict
    )
    """Outputs that are enlarged again, each with its two axes and their sizes for `seen`."""
    coordinates: dict[str, Coordinates] = Field(default_factory=dict)
    open_sizes: OpenSizes | None = Field(default=None, exclude_if=lambda value: value is None)
    """The rule for other sizes. Without it, any image is shrunk in proportion, however small."""
    crop: tuple[PositiveInt, PositiveInt] | None = Field(
        default=None, exclude_if=lambda value: value is None
    )
    """The size of the centre that is cut out first, of an image whose size is fixed."""


def shrink_input(editor: Editor, resizing: Resizing, keeps_ports: bool = True) -> None:
    """Shrink the input. Without `keeps_ports`, the outputs take whatever sizes they come to."""
    shape, axes = editor.shape(resizing.input), resizing.axes
    outputs = {*resizing.maps, *resizing.coordinates}
    if shape is None or len(shape) != 4 or not outputs <= editor.outputs:
        raise ModelError(f"The input {resizing.input!r} cannot be resized so.")
    image, resizer = Term(editor, resizing.input + MARK, resizing.input, shape), Resizer(editor)
    given: Term | Array = np.array(resizing.seen)
    shrunk: Term | Array = np.array(resizing.size)
    if any(shape[axis] is None for axis in axes):
        if not editor.has_open_shapes:
            raise ModelError(f"The input {resizing.input!r} has no fixed size.")
        given = _sides_of(image, axes)
        shrunk = (_within_checked if resizing.open_sizes else _in_proportion)(given, resizing)
    if resizing.crop:
        if isinstance(given, Term) or outputs:
            raise ModelError(f"The input {resizing.input!r} cannot be cropped.")
        for axis, whole, kept in zip(axes, resizing.seen, resizing.crop, strict=True):
            image = image.slice(axis, (whole - kept) // 2, (whole + kept) // 2)
    small = image if resizing.crop == resizing.size else _resized(image, axes, shrunk)
    editor.redirect(resizing.input, small.name)
    resizer.read[resizing.input] = {axis: small.shape[axis] for axis in axes}
    resizer.run()
    if not keeps_ports:
        editor.open_outputs()
    for name in sorted(outputs):
        result = Term(editor, name + MARK, name, resizer.shape(name))
        if name in resizing.maps:
            sizes = _map_sizes(result, resizing, shape, given, shrunk)
            result = _resized(result, resizing.maps[name][0], sizes)
        if name in resizing.coordinates:
            factors = given / shrunk
            result = _rescaled(result, resizing.coordinates[name], factors)
        editor.replace_output(name, result.name)


def _sides_of(image: Term, axes: tuple[int, int]) -> Term:
    return image.then(Op.SHAPE, (len(image.shape),)).slice(0, axes[0], axes[1] + 1)


def _within_checked(given: Term, resizing: Resizing) -> Term:
    """Shrink by no greater share than was checked, and to no less than the size that was checked.

    A network has a smallest size, and sizes that its strides must divide. The result is above the
    first, and a whole number of steps from the given size, so it runs wherever that size does.
    """
    assert resizing.open_sizes is not None
    seen, size = np.array(resizing.seen), np.array(resizing.size)
    steps, minus = np.array(resizing.open_sizes.steps), np.array(-1)
    full_loss: Term = given * (1 - size / seen)
    # Both sides lose the same fraction of that, so that the image keeps its proportions.
    # The fraction is the smaller one that they have room for, and lies between 0 and 1.
    room: Term = (given + -size) / full_loss
    fraction = ((room * minus).reduce(Op.MAX, 0).at_least(minus) * minus).at_least(np.array(0))
    whole_steps: Term = (full_loss * fraction / steps + np.array(_ROUNDING)).apply(Op.FLOOR)
    return given + whole_steps * -steps


def _in_proportion(given: Term, resizing: Resizing) -> Term:
    # Other sizes stay multiples of what this one is, since a network's branches must meet.
    step = np.array(math.gcd(*resizing.size, _LARGEST_STRIDE))
    steps: Term = given * (np.divide(resizing.size, resizing.seen) / step)
    return (steps + np.array(0.5)).apply(Op.FLOOR) * step


def _map_sizes(
    small_map: Term, resizing: Resizing, shape: Shape, given: Term | Array, shrunk: Term | Array
) -> Term | Array:
    """Work out the sizes that the map has in the float model, whose input has this `shape`."""
    axes, sizes = resizing.maps[small_map.name]
    if not (isinstance(given, Term) and isinstance(shrunk, Term)):
        return np.array(sizes)
    half = np.array(0.5)  # the sizes are rounded down
    if resizing.open_sizes is None:
        return given * np.asarray(np.divide(sizes, resizing.seen)) + half
    slopes = resizing.open_sizes.map_slopes.get(small_map.name)
    if slopes is None:
        raise ModelError(f"The output {small_map.name!r} cannot be enlarged so.")
    restored: Term = _sides_of(small_map, axes) + (given + shrunk * np.array(-1)) * np.array(slopes)
    is_open = np.array([shape[axis] is None for axis in resizing.axes])
    fixed: Array = np.where(is_open, 0, sizes)
    return restored * is_open + fixed + half


def _resized(image: Term, axes: tuple[int, int], sizes: Term | Array) -> Term:
    if isinstance(sizes, Term):
        return image.then(Op.RESIZE, image.sized(dict.fromkeys(axes)), sizes, axes=axes)
    fixed = tuple(sizes.tolist())
    shape = image.sized(dict(zip(axes, fixed, strict=True)))
    return image.then(Op.RESIZE, shape, axes=axes, sizes=fixed)


def _rescaled(output: Term, fields: Coordinates, factors: Term | Array) -> Term:
    """Scale an output's coordinates by the `factors` of the height and the width."""
    by_side = np.array([[side == axis for axis in (0, 1)] for side in fields.sides], np.float32)
    sizes = (len(by_side), *(1,) * (len(output.shape) - fields.axis - 1))
    others: Array = 1 - by_side.sum(axis=1).reshape(sizes)
    if isinstance(factors, Term):
        return output * ((factors * by_side).reduce(Op.SUM, 1).reshape(*sizes) + others)
    return output * np.asarray((by_side @ factors).reshape(sizes) + others)
