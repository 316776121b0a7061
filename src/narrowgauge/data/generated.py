"""Makes up valid inputs for a model, so that it can be timed without data."""

import logging
import re
from collections.abc import Mapping, Sequence

import numpy as np

from narrowgauge.data.shapes import (
    Shapes,
    axis_names,
    batch_axes,
    batch_size,
    describe,
    named_sizes,
    size_of,
)
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array

_log = logging.getLogger(__name__)

_SEQUENCE = 64
_IMAGE = 224
_CHANNELS = 3
_LARGEST_ID = 100  # below any tokenizer's vocabulary size
_TOKENS = re.compile("input_?ids|token|word")
_ONES = re.compile("mask|len")
_ZEROS = re.compile("type|segment")


def complete_shapes(
    ports: Sequence[Port], shapes: Mapping[str, tuple[int, ...]], batch: int | None = None
) -> Shapes:
    """Return a shape for every input.

    Open sizes that were not given are guessed, with a warning.
    """
    complete = dict(shapes)
    axes, given_batch = batch_axes(ports), batch_size(ports, shapes)
    # An axis that is a sum of others, such as a mask's over past and new tokens, is settled last.
    for port in sorted(ports, key=lambda port: any("+" in (n or "") for n in axis_names(port))):
        if port.name not in complete:
            complete[port.name] = _made_up(port, ports, complete, axes, given_batch or 1)
    complete = {port.name: complete[port.name] for port in ports}
    return _batched(complete, axes, batch) if batch else complete


def generate_inputs(
    ports: Sequence[Port], shapes: Mapping[str, tuple[int, ...]] | None = None
) -> dict[str, Array]:
    """Make the same inputs on every call: token ids in range, full masks, floats from 0 to 1."""
    complete = complete_shapes(ports, shapes or {})
    return {port.name: np.asarray(_values(port, complete[port.name])) for port in ports}


def _made_up(
    port: Port, ports: Sequence[Port], known: Shapes, axes: Mapping[str, int], batch: int
) -> tuple[int, ...]:
    """Guess one input's shape from its axes' names, a similar input, or the usual sizes."""
    sizes, borrowed = named_sizes(ports, known), _borrowed(port, ports, known)
    if port.shape is None:
        return borrowed or ()
    shape, is_guessed = [], False
    for axis, (size, name) in enumerate(zip(port.shape, axis_names(port), strict=True)):
        if size is None:
            size = size_of(name, sizes)
        if size is None and borrowed:
            size = borrowed[axis]
        if size is None:
            is_batch = axis == axes.get(port.name)
            size = batch if is_batch else _usual(port.shape)[axis]
            is_guessed |= not is_batch or (axis > 0 and name is None)
        if name:
            sizes.setdefault(name, size)
        shape.append(size)
    if is_guessed:
        _log.warning("Taking %s as %s. Set it with --shape.", describe(port), shape)
    return tuple(shape)


def _borrowed(
    port: Port, ports: Sequence[Port], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[int, ...] | None:
    """Return the shape of another input that is declared alike, as a mask follows its token ids."""
    alike = (
        shapes[other.name] for other in ports if other.name in shapes and other.shape == port.shape
    )
    return next(alike, None)


def _usual(declared: Sequence[int | None]) -> tuple[int, ...]:
    """Return the usual sizes for an input: an image's if it has four axes, or else a sequence's."""
    if len(declared) != 4:
        return (_SEQUENCE,) * len(declared)
    if declared[3] in (1, 3, 4):
        return (1, _IMAGE, _IMAGE, _CHANNELS)
    return (1, _CHANNELS, _IMAGE, _IMAGE)


def _batched(shapes: Shapes, axes: Mapping[str, int], batch: int) -> Shapes:
    """Set the batch on each input's open batch axis, or else on a first axis that all share."""
    places = {**axes, **{name: 0 for name, shape in shapes.items() if shape and name not in axes}}
    first = next((shapes[name][axis] for name, axis in places.items()), None)
    return shapes | {
        name: (*shapes[name][:axis], batch, *shapes[name][axis + 1 :])
        for name, axis in places.items()
        if shapes[name][axis] == first
    }


def _values(port: Port, shape: tuple[int, ...]) -> Array:
    """Make valid values for one input, going by its type and its name."""
    random = np.random.default_rng(0)
    name = port.name.lower()
    if port.dtype.kind in "OSU":
        return np.full(shape, "text", port.dtype if port.dtype.kind == "O" else None)
    if port.dtype.kind == "b" or (_ONES.search(name) and not port.quantization):
        return np.ones(shape, port.dtype)
    if port.dtype.kind not in "iu":
        return np.asarray(random.random(shape)).astype(port.dtype)
    if port.dtype.itemsize <= 2:  # pixels, or a quantized signal
        limits = np.iinfo(port.dtype)
        return random.integers(limits.min, limits.max, shape, port.dtype, endpoint=True)
    if "position" in name and shape:
        return np.broadcast_to(np.arange(shape[-1], dtype=port.dtype), shape).copy()
    if _TOKENS.search(name) and not _ZEROS.search(name):
        return random.integers(1, _LARGEST_ID, shape, port.dtype)
    return np.zeros(shape, port.dtype)  # the one index that every table has
