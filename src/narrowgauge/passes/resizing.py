"""Shrinking a picture inside the model, and bringing its maps and coordinates back to scale."""

import math

import numpy as np

from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Op
from narrowgauge.graph.tensor import Array
from narrowgauge.passes.building import Term
from narrowgauge.passes.sizes import Resizer
from narrowgauge.quantize.plan import Coordinates, Resizing

MARK = "/resize/"
"""In the name of each node that it adds."""

_LARGEST_STRIDE = 32


def shrink_input(editor: Editor, resizing: Resizing, keeps_ports: bool = True) -> None:
    """Without `keeps_ports` the outputs take whatever sizes they come to."""
    shape, axes = editor.shape(resizing.input), resizing.axes
    outputs = {*resizing.maps, *resizing.coordinates}
    if shape is None or len(shape) != 4 or not outputs <= editor.outputs:
        raise ModelError(f"The input {resizing.input!r} cannot be resized so.")
    picture, resizer = Term(editor, resizing.input + MARK, resizing.input, shape), Resizer(editor)
    given: Term | Array = np.array(resizing.seen)
    shrunk: Term | Array = np.array(resizing.size)
    if any(shape[axis] is None for axis in axes):
        if not editor.has_open_shapes:
            raise ModelError(f"The input {resizing.input!r} has no fixed size.")
        # Other sizes stay multiples of what this one is, since a network's branches must meet.
        step = np.array(math.gcd(*resizing.size, _LARGEST_STRIDE))
        given = picture.then(Op.SHAPE, (4,)).slice(0, axes[0], axes[1] + 1)
        steps = given * (np.divide(resizing.size, resizing.seen) / step)
        shrunk = (steps + np.array(0.5)).apply(Op.FLOOR) * step
    small = _resized(picture, axes, shrunk)
    editor.redirect(resizing.input, small.name)
    resizer.read[resizing.input] = {axis: small.shape[axis] for axis in axes}
    resizer.run()
    if not keeps_ports:
        editor.open_outputs()
    for name in sorted(outputs):
        result = Term(editor, name + MARK, name, resizer.shape(name))
        if name in resizing.maps:
            sides, sizes = resizing.maps[name]
            wanted = given * np.divide(sizes, resizing.seen)
            is_open = isinstance(wanted, Term)
            result = _resized(result, sides, wanted + np.array(0.5) if is_open else np.array(sizes))
        if name in resizing.coordinates:
            factors = given / shrunk
            result = _rescaled(result, resizing.coordinates[name], factors)
        editor.replace_output(name, result.name)


def _resized(picture: Term, axes: tuple[int, int], sizes: Term | Array) -> Term:
    if isinstance(sizes, Term):
        return picture.then(Op.RESIZE, picture.sized(dict.fromkeys(axes)), sizes, axes=axes)
    fixed = tuple(sizes.tolist())
    shape = picture.sized(dict(zip(axes, fixed, strict=True)))
    return picture.then(Op.RESIZE, shape, axes=axes, sizes=fixed)


def _rescaled(output: Term, fields: Coordinates, factors: Term | Array) -> Term:
    """`factors` are those of the height and the width."""
    by_side = np.array([[side == each for each in (0, 1)] for side in fields.sides], np.float32)
    sizes = (len(by_side), *(1,) * (len(output.shape) - fields.axis - 1))
    others: Array = 1 - by_side.sum(axis=1).reshape(sizes)
    if isinstance(factors, Term):
        return output * ((factors * by_side).reduce(Op.SUM, 1).reshape(*sizes) + others)
    return output * np.asarray((by_side @ factors).reshape(sizes) + others)
