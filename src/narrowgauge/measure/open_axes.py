"""The batch sizes and lengths at which a model is scored, and so those that a verdict holds for.

Dynamic scales span the whole batch and the whole text, and static ones were fitted to the sizes
that were seen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from narrowgauge.data.samples import Sample, Samples
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.measure.inference import Runnable, has_open_batch, infer
from narrowgauge.measure.output_error import powers, sqnr
from narrowgauge.measure.outputs import attention_mask, token_mask

LARGE_BATCH = 16
PROBED = 4
"""This many samples suffice to see whether a size matters."""

SAME_DB = 60.0
"""Outputs that agree to this SQNR are the same. Float kernels only add in another order."""


def depends_on_batch(session: Runnable, samples: Sequence[Sample]) -> bool | None:
    """Say whether a sample's outputs change with its neighbours. Return None if no batch runs."""
    rows = all(value.shape[:1] in ((), (1,)) for value in samples[0].inputs.values())
    if not (has_open_batch(session.inputs) and rows and samples[1:]) or samples[0].stream:
        return None
    samples = cropped_alike(samples)
    try:
        together = list(infer(session, samples, len(samples)))
    except ModelError:
        return None
    pairs = zip(together, infer(session, samples), strict=True)
    return any(
        sqnr(*powers(sample, batched, alone)) < SAME_DB for (sample, batched), (_, alone) in pairs
    )


def differ_in_size(samples: Sequence[Sample]) -> bool:
    """Say whether the samples' inputs have more than one set of shapes."""
    return len({tuple(value.shape for value in sample.inputs.values()) for sample in samples}) > 1


def cropped_alike(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Crop the samples to the smallest size on each axis, so that they fit one batch."""
    if not differ_in_size(samples):
        return samples
    parts = {
        name: tuple(map(slice, np.min([sample.inputs[name].shape for sample in samples], axis=0)))
        for name in samples[0].inputs
    }
    inputs = (
        {name: sample.inputs[name][part] for name, part in parts.items()} for sample in samples
    )
    return [Sample(sample.name, own, None) for sample, own in zip(samples, inputs, strict=True)]


@dataclass(frozen=True)
class Batching:
    """The batch sizes at which a model is to be scored, as far as the float model takes them."""

    samples: Sequence[Sample]
    sizes: tuple[int, ...]
    """The sizes in rising order. There are none where the batch is not open."""

    @classmethod
    def of(
        cls, reference: Runnable, samples: Sequence[Sample], asked: int | None, timed: int
    ) -> Self:
        """Choose the sizes.

        `asked` is the user's --batch-size, and `timed` is the batch of --shape.
        """
        if depends_on_batch(reference, samples[:PROBED]) is not False:
            return cls((), ())
        if differ_in_size(samples):  # only the user knows how a batch would be padded
            return cls(samples[:PROBED], (1,))
        sizes = {asked or 1, asked or LARGE_BATCH}
        if timed > 1:
            sizes.add(timed)
        return cls(samples[:PROBED], tuple(sorted({min(sizes), max(sizes)})))

    def sizes_for(self, model: Runnable) -> tuple[int, ...]:
        """Return the batch sizes at which it must be scored: none if they make no difference."""
        depends = depends_on_batch(model, self.samples) if self.sizes else False
        if depends is None:
            return (1,)
        return self.sizes if depends else ()

    def holds_for(self, scored_at: Sequence[int]) -> tuple[str, ...]:
        """Return the phrase for the batches that a verdict holds for, if the batch is open."""
        if not self.sizes:
            return ()
        return (f"batches of {' and '.join(map(str, scored_at)) or 'any size'}",)


def batch_notes(scored_at: Sequence[int], worst: int) -> list[str]:
    """Explain the figures of a model that had to be scored at several batch sizes."""
    if len(scored_at) < 2:
        return []
    return [
        "A sample's outputs depend on the others in its batch, so the model was checked in "
        f"batches of {' and '.join(map(str, scored_at))}. The figures are for {worst}, the worse. "
        "--batch-size checks your own size instead."
    ]


def timed_batch(inputs: Mapping[str, Array]) -> int:
    """Return the batch size of the inputs that a model is timed on."""
    return next((len(value) for value in inputs.values() if value.ndim), 1)


def open_axes(ports: Sequence[Port]) -> dict[str, list[int]]:
    """Return the open axes other than the batch, for each input that has any."""
    by_input = {
        port.name: [axis for axis, size in enumerate(port.shape or ()) if axis and size is None]
        for port in ports
    }
    return {name: axes for name, axes in by_input.items() if axes}


def growing_axes(ports: Sequence[Port], sample: Sample) -> dict[str, list[int]]:
    """Return each input's open axes. The first is among them if the sample shows it is no batch."""
    axes = open_axes(ports)
    for port in ports:
        if port.shape and port.shape[0] is None and len(sample.inputs[port.name]) > 1:
            axes[port.name] = [0, *axes.get(port.name, ())]
    return axes


def takes(session: Runnable, inputs: Mapping[str, Array]) -> bool:
    """Say whether the model runs on these inputs, since an axis may be open in name only."""
    try:
        session.run(inputs)
    except ModelError:
        return False
    return True


def unpadded(inputs: Mapping[str, Array], open_in: Mapping[str, list[int]]) -> Mapping[str, Array]:
    """Cut a batch of texts to the longest one's length, if the model takes any length."""
    mask = attention_mask(inputs)
    if mask is None or not mask.any():
        return inputs
    along = [name for name, array in inputs.items() if array.shape[:2] == mask.shape]
    if not all(1 in open_in.get(name, ()) for name in along):
        return inputs
    length = np.flatnonzero(mask.any(axis=0))[-1] + 1
    return {name: array[:, :length] if name in along else array for name, array in inputs.items()}


def sample_length(sample: Sample) -> int:
    """Return a stream's steps, a text's real tokens, or else the values in all the inputs."""
    if sample.stream:
        return 1 + len(sample.stream.steps)
    if (mask := token_mask(sample)) is not None:
        return int(np.count_nonzero(mask))
    return sum(value.size for value in sample.inputs.values())


def longest_sample(ports: Sequence[Port], samples: Samples) -> int | None:
    """Return the position of the longest sample, or None if all are of one length."""
    first = next(samples.read([0]))
    if not (first.stream or growing_axes(ports, first)):
        return None
    lengths = [sample_length(sample) for sample in samples.read(range(len(samples)))]
    return int(np.argmax(lengths)) if len(set(lengths)) > 1 else None


def size_phrase(ports: Sequence[Port], sample: Sample, with_padding: bool = True) -> str | None:
    """Name the size of a stream, or of the sample's largest input with an open axis."""
    if sample.stream:
        return f"streams of up to {sample_length(sample):,} steps"
    if not (axes := growing_axes(ports, sample)):
        return None
    name = max(axes, key=lambda name: sample.inputs[name].size)
    shape = sample.inputs[name].shape[0 if 0 in axes[name] else 1 :]
    if token_mask(sample) is not None and len(shape) == 1:
        unit = "values" if sample.inputs[name].dtype.kind == "f" else "tokens"
        length = shape[0] if with_padding else sample_length(sample)
        return f"{'texts' if unit == 'tokens' else name} of up to {length} {unit}"
    return f"{name} of up to {'×'.join(map(str, shape))}"
