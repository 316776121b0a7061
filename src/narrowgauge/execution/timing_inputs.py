"""What a model is fed while it is timed: the user's samples, or generated values."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import cycle, islice
from typing import TypeAlias

import numpy as np

from narrowgauge.data.generated import complete_shapes, generate_inputs
from narrowgauge.data.samples import Samples
from narrowgauge.data.shapes import Shapes, axis_names, batch_axes, batch_size, named_sizes, size_of
from narrowgauge.errors import DataError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Runnable, fixed_batch
from narrowgauge.measure.open_axes import open_axes, takes, unpadded
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.runtimes.integer_ports import as_stored

Feed: TypeAlias = dict[str, Array]
SampleOpener: TypeAlias = Callable[[Sequence[Port], Shapes], AbstractContextManager[Samples]]

_FEEDS = 8
_SAMPLES_COMPARED = 5


def timing_feeds(
    ports: Sequence[Port], shapes: Shapes, batch: int | None, opener: SampleOpener | None
) -> list[Feed]:
    """A few inputs of one shape, in the types that the model stores."""
    if opener is None:
        return [generate_inputs(ports, complete_shapes(ports, shapes, batch))]
    batch = batch or batch_size(ports, shapes) or next((s[0] for s in shapes.values() if s), None)
    with opener(ports, shapes) as samples:
        feeds = batches(samples, ports, batch)
    return [as_stored(ports, feed) for feed in feeds]


def batches(samples: Samples, ports: Sequence[Port], batch: int | None = None) -> list[Feed]:
    """The first samples, stacked. Those of another shape than the very first are left out."""
    if not len(samples):
        raise DataError("The data holds no samples. Check the path.")
    axes = batch_axes(ports)
    fixed = (port.shape[0] for port in ports if port.shape and not axes.get(port.name))
    size = batch or next(fixed, None) or 1
    rows = [each.inputs for each in samples.read(range(min(len(samples), max(size, _FEEDS))))]
    rows = [row for row in rows if shapes_of(row) == shapes_of(rows[0])]
    endless = cycle(rows)
    return [_stacked(list(islice(endless, size)), axes) for _ in range(max(1, len(rows) // size))]


def shapes_of(feed: Mapping[str, Array]) -> Shapes:
    """The shapes that a timing holds for."""
    return {name: array.shape for name, array in feed.items()}


def _stacked(rows: Sequence[Mapping[str, Array]], axes: Mapping[str, int]) -> Feed:
    feed = dict(rows[0])
    for name, first in rows[0].items():
        axis = axes.get(name, 0)
        if first.shape[axis : axis + 1] == (1,):
            feed[name] = np.concatenate([row[name] for row in rows], axis)
    return feed


def inputs_to_time(
    session: Runnable,
    samples: Samples,
    shapes: Mapping[str, tuple[int, ...]],
    texts_at_once: int | None = None,
) -> dict[str, Array]:
    """A real sample of middling size, repeated or cut to the deployed shapes.

    A batch of texts is of different ones, padded to the longest, since padding may cost less.
    """
    inputs = _middling(session, samples, shapes)
    if (mask := attention_mask(inputs)) is None:
        return inputs
    is_open = not shapes and fixed_batch(session.inputs) is None
    count = (is_open and texts_at_once) or len(mask)
    places = np.linspace(0, len(samples), count, endpoint=False).astype(int).tolist()
    rows = [each.inputs for each in samples.read(places)] if count > 1 else []
    texts = {tuple({each.shape[:2] for each in row.values()}) for row in rows}
    if not rows or any(len(each) > 1 or each[0][:-1] != (1,) for each in texts):
        return inputs
    length = max(each[0][1] for each in texts) if is_open else mask.shape[1]

    def padded(text: Array) -> Array:
        return np.pad(text, [(0, length * (axis == 1)) for axis in range(text.ndim)])[:, :length]

    batch = {name: np.concatenate([padded(row[name]) for row in rows]) for name in inputs}
    tried = [dict(unpadded(batch, open_axes(session.inputs)))] * is_open + [batch]
    return next((each for each in tried if takes(session, each)), inputs)


def _middling(
    session: Runnable, samples: Samples, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    spread = range(0, len(samples), -(-len(samples) // _SAMPLES_COMPARED))
    sizes = [sum(each.size for each in sample.inputs.values()) for sample in samples.read(spread)]
    middling = sorted(zip(sizes, spread, strict=True))[len(sizes) // 2][1]
    inputs = dict(next(samples.read([middling])).inputs)
    named = named_sizes(session.inputs, shapes)
    axes, batch = batch_axes(session.inputs), batch_size(session.inputs, shapes)
    for port in session.inputs:
        array = inputs[port.name]
        declared: list[int | None] = []
        if port.shape and len(port.shape) == array.ndim:
            pairs = zip(port.shape, axis_names(port), strict=True)
            declared = [size or size_of(name, named) for size, name in pairs]
            if port.name in axes and array.shape[axes[port.name]] == 1:
                declared[axes[port.name]] = declared[axes[port.name]] or batch
        wanted = shapes.get(port.name) or declared
        for axis, size in enumerate(wanted):
            if size and size != array.shape[axis]:
                array = array.take(range(size), axis, mode="wrap")
        inputs[port.name] = array
    return inputs
