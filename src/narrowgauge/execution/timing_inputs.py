"""Chooses what a model is fed while it is timed: the user's samples, or generated values."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import cycle, islice
from typing import TypeAlias

import numpy as np

from narrowgauge.data.generated import complete_shapes, generate_inputs
from narrowgauge.data.samples import Samples, Subset, spread_positions
from narrowgauge.data.shapes import Shapes, axis_names, batch_axes, batch_size, named_sizes, size_of
from narrowgauge.errors import DataError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Runnable, fixed_batch
from narrowgauge.measure.open_axes import open_axes, takes, unpadded
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.measure.timing import time_once
from narrowgauge.runtimes.integer_ports import as_stored

Feed: TypeAlias = dict[str, Array]
SampleOpener: TypeAlias = Callable[[Sequence[Port], Shapes], AbstractContextManager[Samples]]

_FEEDS, _FEEDS_IF_WORK_VARIES = 8, 128
_SAMPLES_COMPARED = 5
_BATCHES_SORTED = 16
_FEEDS_BY_MILLISECONDS = ((5, 32), (60, 8), (250, 4), (float("inf"), 2))
"""Pairs of milliseconds and a count: a model quicker than that is timed on so many feeds."""
_DATA_DEPENDENT = {
    *("if", "loop", "while", "scan", "tensoriterator"),
    *("nonzero", "compress", "unique", "nonmaxsuppression"),
}


def timing_feeds(
    ports: Sequence[Port],
    shapes: Shapes,
    batch: int | None,
    opener: SampleOpener | None,
    work_varies: bool = False,
) -> list[Feed]:
    """Return a few inputs of one shape, in the types that the model stores."""
    if opener is None:
        return [generate_inputs(ports, complete_shapes(ports, shapes, batch))]
    batch = batch or batch_size(ports, shapes) or next((s[0] for s in shapes.values() if s), None)
    with opener(ports, shapes) as samples:
        feeds = batches(samples, ports, batch, _FEEDS_IF_WORK_VARIES if work_varies else _FEEDS)
    return [as_stored(ports, feed) for feed in feeds]


def batches(
    samples: Samples, ports: Sequence[Port], batch: int | None = None, wanted: int = _FEEDS
) -> list[Feed]:
    """Stack a few random samples. Those of another shape than the very first are left out."""
    if not len(samples):
        raise DataError("The data holds no samples. Check the path.")
    axes = batch_axes(ports)
    fixed = (port.shape[0] for port in ports if port.shape and not axes.get(port.name))
    size = batch or next(fixed, None) or 1
    rows = [sample.inputs for sample in samples.read(_some(len(samples), max(size, wanted)))]
    rows = [row for row in rows if shapes_of(row) == shapes_of(rows[0])]
    endless = cycle(rows)
    return [_stacked(list(islice(endless, size)), axes) for _ in range(max(1, len(rows) // size))]


def _some(count: int, most: int) -> list[int]:
    """Choose the first position and others at random, since data is often sorted or interleaved."""
    return [0, *sorted(random.Random(0).sample(range(1, count), min(count, most) - 1))]


def shapes_of(feed: Mapping[str, Array]) -> Shapes:
    """Return the shape of each input."""
    return {name: array.shape for name, array in feed.items()}


def _stacked(rows: Sequence[Mapping[str, Array]], axes: Mapping[str, int]) -> Feed:
    feed = dict(rows[0])
    for name, first in rows[0].items():
        axis = axes.get(name, 0)
        if first.shape[axis : axis + 1] == (1,):
            feed[name] = np.concatenate([row[name] for row in rows], axis)
    return feed


def of_middling_length(samples: Samples, batch: int) -> Samples:
    """Return the middle batch of some texts that are sorted by their length in characters."""
    positions = spread_positions(len(samples), _BATCHES_SORTED * batch)
    lengths = [len(sample.details.get("text", "")) for sample in samples.read(positions)]
    by_length = [position for _, position in sorted(zip(lengths, positions, strict=True))]
    return Subset(samples, by_length[max(0, (len(by_length) - batch) // 2) :][:batch])


def work_depends_on_data(operator_types: Iterable[str]) -> bool:
    """Say whether a model with these operators may do more work for one input than another."""
    return any(name.lower() in _DATA_DEPENDENT for name in operator_types)


def feeds_to_time(
    session: Runnable,
    samples: Samples,
    shapes: Mapping[str, tuple[int, ...]],
    texts_at_once: int | None = None,
    keeps_padding: bool = False,
    depends_on_data: bool = False,
) -> list[Feed]:
    """Return real inputs whose mean time stands for the data's, from the smallest to the largest.

    One is enough where every sample takes the same work. Unless `shapes` or `keeps_padding` say
    otherwise, each has its own length.
    """
    typical, axes = (
        inputs_to_time(session, samples, shapes, texts_at_once),
        open_axes(session.inputs),
    )
    mask = attention_mask(typical)
    is_batch_of_texts = mask is not None and len(mask) > 1
    if is_batch_of_texts or not (depends_on_data or mask is not None or (axes and not shapes)):
        return [typical]
    positions = random.Random(0).sample(range(len(samples)), min(len(samples), 32))
    feeds = [_at_shapes(session, sample.inputs, shapes) for sample in samples.read(positions)]
    if not (shapes or keeps_padding):
        shortened = [dict(unpadded(feed, axes)) for feed in feeds]
        if mask is not None and takes(session, min(shortened, key=_size_of)):
            feeds = shortened
    feeds.sort(key=_work_of)
    middle = feeds[len(feeds) // 2]
    if not depends_on_data and _work_of(feeds[0]) == _work_of(feeds[-1]):
        return [middle]
    milliseconds = time_once(lambda: session.run(middle))
    count = min(len(feeds), next(n for most, n in _FEEDS_BY_MILLISECONDS if milliseconds < most))
    return [feeds[int((stratum + 0.5) * len(feeds) / count)] for stratum in range(count)]


def _size_of(feed: Mapping[str, Array]) -> int:
    return sum(array.size for array in feed.values())


def _work_of(feed: Mapping[str, Array]) -> tuple[int, int]:
    """Rank an input by its size, and then by its real tokens, since a model may skip padding."""
    mask = attention_mask(feed)
    return _size_of(feed), 0 if mask is None else int(np.count_nonzero(mask))


def inputs_to_time(
    session: Runnable,
    samples: Samples,
    shapes: Mapping[str, tuple[int, ...]],
    texts_at_once: int | None = None,
) -> dict[str, Array]:
    """Return a real sample of middling size, repeated or cut to the deployed shapes.

    A batch of texts is of different ones, padded to the longest, since padding may cost less.
    """
    inputs = _middling(session, samples, shapes)
    if (mask := attention_mask(inputs)) is None:
        return inputs
    is_open = not shapes and fixed_batch(session.inputs) is None
    count = (is_open and texts_at_once) or len(mask)
    places = np.linspace(0, len(samples), count, endpoint=False).astype(int).tolist()
    rows = [sample.inputs for sample in samples.read(places)] if count > 1 else []
    texts = {tuple({array.shape[:2] for array in row.values()}) for row in rows}
    if not rows or any(len(text) > 1 or text[0][:-1] != (1,) for text in texts):
        return inputs
    length = max(text[0][1] for text in texts) if is_open else mask.shape[1]

    def padded(text: Array) -> Array:
        return np.pad(text, [(0, length if axis == 1 else 0) for axis in range(text.ndim)])[
            :, :length
        ]

    batch = {name: np.concatenate([padded(row[name]) for row in rows]) for name in inputs}
    tried = [dict(unpadded(batch, open_axes(session.inputs))), batch] if is_open else [batch]
    return next((feed for feed in tried if takes(session, feed)), inputs)


def _middling(
    session: Runnable, samples: Samples, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    spread = range(0, len(samples), -(-len(samples) // _SAMPLES_COMPARED))
    sizes = [sum(array.size for array in sample.inputs.values()) for sample in samples.read(spread)]
    middling = sorted(zip(sizes, spread, strict=True))[len(sizes) // 2][1]
    return _at_shapes(session, next(samples.read([middling])).inputs, shapes)


def _at_shapes(
    session: Runnable, sample_inputs: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]]
) -> Feed:
    """Repeat or cut a sample's inputs to the deployed shapes."""
    inputs = dict(sample_inputs)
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
