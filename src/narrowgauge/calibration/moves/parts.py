"""Runs the float model one block at a time, while the activations wait on disk.

Each part runs from one block's result to the inputs of the next one's last layer. That layer is
left to the caller, with whatever weights it likes, so the same parts serve every candidate.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.data.samples import Sample
from narrowgauge.data.spool import Spool
from narrowgauge.execution.tasks import in_groups
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import fixed_batch
from narrowgauge.measure.open_axes import PROBED, depends_on_batch, open_axes, takes, unpadded
from narrowgauge.passes.blocks import Block

_BATCH = 32
_LARGEST_BATCH = 2**20
"""The most input values in one batch."""


class Spooled:
    """Named arrays in a spool on disk, which take no memory until they are read."""

    def __init__(self, spool: Spool, arrays: Mapping[str, Array]) -> None:
        self._spool, self._slots = spool, {name: spool.put(array) for name, array in arrays.items()}

    def read(self) -> dict[str, Array]:
        return {name: self._spool.get(slot) for name, slot in self._slots.items()}


class Batch(NamedTuple):
    """One batch on its way through the parts."""

    inputs: Spooled
    carried: Spooled | None = None
    """The last block's result, and the residual stream that it joins."""

    def carrying(self, spool: Spool, tensors: Mapping[str, Array]) -> "Batch":
        return Batch(self.inputs, Spooled(spool, tensors))


class Parts:
    """The model cut into one part for each block, and a last one that ends in its float outputs."""

    def __init__(self, workbench: Workbench, blocks: Sequence[Block]) -> None:
        self._workbench = workbench
        floats = {
            output.name
            for output in workbench.reference.outputs
            if np.dtype(output.dtype).kind == "f"
        }
        self.outputs = {
            port: tensor for port, tensor in workbench.output_tensors().items() if port in floats
        }
        """The tensor behind each float output port."""
        streams = [[block.stream] if block.stream else [] for block in blocks]
        starts = [
            [],
            *([block.last.outputs[0], *more] for block, more in zip(blocks, streams, strict=True)),
        ]
        ends = [[block.last.inputs[0], *more] for block, more in zip(blocks, streams, strict=True)]
        self._ends = [*ends, list(self.outputs.values())]
        self._files = [
            workbench.part(f"part{position}", given, made) if made else None
            for position, (given, wanted) in enumerate(zip(starts, self._ends, strict=True))
            for made in [[name for name in dict.fromkeys(wanted) if name not in given]]
        ]

    def batches(self, samples: Iterable[Sample], spool: Spool) -> list[Batch]:
        return in_batches(self._workbench, samples, spool)

    def run(self, position: int, batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
        """Run one part, and yield for each batch the tensors in which it ends."""
        with closing(Spool()) as spool:
            # All batches run before the caller gets any: the runtime's threads and BLAS's would
            # spin on each other's cores if they took turns.
            with threadpool_limits(1, "blas"):
                made = [Spooled(spool, tensors) for tensors in self._made(position, batches)]
            yield from (held.read() for held in made)

    def _made(self, position: int, batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
        carried = (batch.carried.read() if batch.carried else {} for batch in batches)
        if (file := self._files[position]) is None:
            yield from (
                {name: tensors[name] for name in self._ends[position]} for tensors in carried
            )
            return
        path, ports = file
        with self._workbench.written(path, self._workbench.reference) as session:
            for batch, given in zip(batches, carried, strict=True):
                outputs = session.run(
                    batch.inputs.read() | {ports[name]: given[name] for name in given}
                )
                yield {
                    name: given[name] if name in given else outputs[ports[name]]
                    for name in self._ends[position]
                }


def in_batches(workbench: Workbench, samples: Iterable[Sample], spool: Spool) -> list[Batch]:
    """Stack samples by shape, without their padding if the model takes any length."""
    model, first = workbench.reference, list[Sample]()
    lengths, alike = open_axes(model.inputs), defaultdict(list)
    for sample in samples:
        if len(first) < PROBED:
            first.append(sample)
            if lengths and not takes(model, unpadded(sample.inputs, lengths)):
                lengths = {}
        for text in filter(None, (sample, sample.second)):
            inputs = unpadded(text.inputs, lengths)
            alike[tuple(array.shape for array in inputs.values())].append(Spooled(spool, inputs))
    fixed, batches = fixed_batch(model.inputs), []
    is_open = depends_on_batch(model, first) is False
    for shapes, rows in alike.items():
        values = sum(int(np.prod(shape)) for shape in shapes)
        size = max(1, min(_BATCH, _LARGEST_BATCH // values)) if is_open else 1
        if fixed and all(shape[:1] == (1,) for shape in shapes):
            size, rows = fixed, rows + rows[:1] * (-len(rows) % fixed)
        batches += [Batch(Spooled(spool, _stacked(helds))) for helds in in_groups(rows, size)]
    workbench.set_reference_aside()
    return batches


def _stacked(group: Sequence[Spooled]) -> dict[str, Array]:
    rows = [held.read() for held in group]
    return {
        name: np.concatenate([row[name] for row in rows]) if array.ndim else array
        for name, array in rows[0].items()
    }
