"""Sizes of an open axis beyond those of the samples, on which a quantized model may do worse.

Scales that are found on each run span the whole batch and the whole text, and fixed ones were
fitted to the sizes that were seen.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Self

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.measure.inference import Runnable, has_open_batch, infer
from narrowgauge.measure.output_error import OutputError, mean_error, powers, sqnr
from narrowgauge.measure.outputs import attention_mask, token_mask

LARGE_BATCH = 16
PROBED = 4
"""Samples enough to see whether a size matters."""

SAME_DB = 60.0
"""Float kernels add in another order at another size, which changes far less than this."""
_WORSE = 1.5
"""In amplitude. Less than this, a few samples' errors differ by chance."""


def depends_on_batch(session: Runnable, samples: Sequence[Sample]) -> bool | None:
    """Whether a sample's outputs change with its neighbours. None where it takes no batch."""
    rows = all(value.shape[:1] in ((), (1,)) for value in samples[0].inputs.values())
    if not (has_open_batch(session.inputs) and rows and samples[1:]) or samples[0].stream:
        return None
    samples = _cropped_alike(samples)
    try:
        together = list(infer(session, samples, len(samples)))
    except ModelError:
        return None
    pairs = zip(together, infer(session, samples), strict=True)
    return any(sqnr(*powers(each, found, alone)) < SAME_DB for (each, found), (_, alone) in pairs)


def _differ_in_size(samples: Sequence[Sample]) -> bool:
    return len({tuple(value.shape for value in each.inputs.values()) for each in samples}) > 1


def _cropped_alike(samples: Sequence[Sample]) -> Sequence[Sample]:
    """So that they fit one batch."""
    if not _differ_in_size(samples):
        return samples
    parts = {
        name: tuple(map(slice, np.min([each.inputs[name].shape for each in samples], axis=0)))
        for name in samples[0].inputs
    }
    inputs = ({name: each.inputs[name][part] for name, part in parts.items()} for each in samples)
    return [Sample(each.name, own, None) for each, own in zip(samples, inputs, strict=True)]


@dataclass(frozen=True)
class Coverage:
    """The sizes at which a model is to be checked, as far as the float model takes them."""

    probes: Sequence[Sample]
    batches: tuple[int, ...]
    """In rising order. Empty where the batch is not open."""
    size: str | None
    is_ragged: bool
    """The samples differ in size, and only the user knows how a batch would be padded."""

    @classmethod
    def of(
        cls, reference: Runnable, samples: Sequence[Sample], asked: int | None, timed: int
    ) -> Self:
        """The user who names a batch size has said what it will be. `timed` is that of --shape."""
        is_batch = depends_on_batch(reference, samples[:PROBED]) is False
        sizes = sorted({asked or 1, asked or LARGE_BATCH, *[timed] * (timed > 1)})
        is_ragged = _differ_in_size(samples)
        batches = (1,) if is_ragged else tuple(dict.fromkeys((sizes[0], sizes[-1])))
        size = sizes_seen(reference.inputs, samples)
        return cls(samples[: 2 * PROBED], batches if is_batch else (), size, is_ragged)

    def of_candidate(self, candidate: Runnable) -> tuple[tuple[int, ...], tuple[str, ...]]:
        """The batch sizes at which it must be scored, if any, and what the verdict holds for."""
        size = (self.size,) if self.size else ()
        if not self.batches:
            return (), size
        depends = depends_on_batch(candidate, self.probes[:PROBED])
        if depends is False:
            return (), ("batches of any size", *size)
        batches = self.batches if depends else (1,)
        return batches, (f"batches of {' and '.join(map(str, batches))}", *size)

    def batch_notes(self, batches: Sequence[int], worst: int) -> list[str]:
        """For a model that had to be scored at these batch sizes."""
        cause = "A sample's outputs depend on the others in its batch"
        if batches and self.is_ragged:
            return [
                f"{cause}, and these samples differ in size, so they were checked one by one. "
                "If you use batches, pad the samples to one size as you would there."
            ]
        note = (
            f"{cause}, so the model was checked in batches of {' and '.join(map(str, batches))}. "
            f"The figures are for {worst}, the worse. --batch-size checks your own size instead."
        )
        return [note] * (len(batches) > 1)


def timed_batch(inputs: Mapping[str, Array]) -> int:
    """The batch size of the inputs that a model is timed on."""
    return next((len(value) for value in inputs.values() if value.ndim), 1)


def open_axes(ports: Sequence[Port]) -> dict[str, list[int]]:
    """For each input that has any, beside the batch."""
    found = {
        port.name: [at for at, size in enumerate(port.shape or ()) if at and size is None]
        for port in ports
    }
    return {name: axes for name, axes in found.items() if axes}


def takes(session: Runnable, inputs: Mapping[str, Array]) -> bool:
    """An axis may be open in name only."""
    try:
        session.run(inputs)
    except ModelError:
        return False
    return True


def unpadded(inputs: Mapping[str, Array], open_in: Mapping[str, list[int]]) -> Mapping[str, Array]:
    """Texts cut to the longest one's length, where the model takes any length."""
    mask = attention_mask(inputs)
    if mask is None or not mask.any():
        return inputs
    along = [name for name, each in inputs.items() if each.shape[:2] == mask.shape]
    if not all(1 in open_in.get(name, ()) for name in along):
        return inputs
    length = np.flatnonzero(mask.any(axis=0))[-1] + 1
    return {name: each[:, :length] if name in along else each for name, each in inputs.items()}


def sizes_seen(ports: Sequence[Port], samples: Sequence[Sample]) -> str | None:
    """The size of the largest input with an open axis, as a phrase."""
    if steps := [1 + len(each.stream.steps) for each in samples if each.stream]:
        return f"streams of up to about {max(steps):,} steps, one at a time"
    if not (axes := open_axes(ports)):
        return None
    name = max(axes, key=lambda each: samples[0].inputs[each].size)
    shapes = sorted({sample.inputs[name].shape[1:] for sample in samples}, key=np.prod)
    if token_mask(samples[0]) is not None and len(shapes[-1]) == 1:
        return f"texts of up to {shapes[-1][0]} tokens"
    return f"{name} of {'about ' * (len(shapes) > 1)}{'×'.join(map(str, shapes[-1]))}"


def larger_size_notes(
    reference: Runnable, candidate: Runnable, samples: Sequence[Sample], error: OutputError
) -> list[str]:
    """Warns where the output error grows when the samples are joined into larger ones.

    Those have no labels and are like no real input, so they can raise a doubt but give no verdict.
    """
    if not (axes := open_axes(reference.inputs)) or samples[0].stream:
        return []

    def relative_error(chosen: Sequence[Sample]) -> float:
        ratios = []
        for sample, expected in infer(reference, chosen):
            _, signal, noise = error.measure(sample, next(infer(candidate, [sample]))[1], expected)
            ratios.append(noise / signal if signal else 0.0)
        return math.sqrt(mean_error(ratios))

    try:
        larger = [_joined([*samples[at:], *samples[:at]], axes) for at in _starts(samples)]
        next(infer(reference, larger))
    except (ModelError, ValueError):  # the axis is open in name only, or has reached its limit
        return []
    size = sizes_seen(reference.inputs, larger)
    try:
        before, after = relative_error(samples[: 2 * PROBED]), relative_error(larger)
    except ModelError:
        return [f"Unlike the float model, it does not run on {size}."]
    if after <= _WORSE * max(before, 1e-4):
        return []
    return [
        f"The verdict may not hold for {size}: there the output error is {100 * after:.3g}%, "
        f"against {100 * before:.3g}% on the samples. If you use such sizes, check on samples "
        "of that size."
    ]


def _starts(samples: Sequence[Sample]) -> range:
    return range(0, len(samples), max(1, len(samples) // PROBED))[:PROBED]


def _joined(samples: Sequence[Sample], axes: dict[str, list[int]]) -> Sample:
    """Twice as long on the last open axis of each input, with no padding."""
    first, inputs = samples[0], dict(samples[0].inputs)
    for name, (*_, axis) in axes.items():
        length = 2 * first.inputs[name].shape[axis]
        whole = np.concatenate(list(_enough(samples, name, axis, length)), axis)
        inputs[name] = whole.take(range(length), axis)
        if "position" in name.lower() and whole.ndim == 2:
            inputs[name] = np.arange(length, dtype=whole.dtype)[None]
    return replace(first, inputs=inputs, label=None, details={}, second=None)


def _enough(samples: Sequence[Sample], name: str, axis: int, length: int) -> Iterator[Array]:
    for sample in islice(cycle(samples), max(1, length)):
        value, mask = sample.inputs[name], token_mask(sample)
        if mask is not None and mask.shape == value.shape:
            value = value[:, mask[0] != 0]
        yield value
        if (length := length - value.shape[axis]) <= 0:
            return
    raise ValueError("the samples are empty on this axis")
