"""Running the float model a block at a time, while the activations wait on disk.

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
"""Input values."""


class Held:
    """Arrays by name, which take no memory until they are read."""

    def __init__(self, spool: Spool, arrays: Mapping[str, Array]) -> None:
        self._spool, self._slots = spool, {name: spool.put(array) for name, array in arrays.items()}

    def read(self) -> dict[str, Array]:
        return {name: self._spool.get(slot) for name, slot in self._slots.items()}


class Batch(NamedTuple):
    inputs: Held
    carried: Held | None = None
    """The last block's result, and the stream that it joins."""

    def carrying(self, spool: Spool, tensors: Mapping[str, Array]) -> "Batch":
        return Batch(self.inputs, Held(spool, tensors))


class Parts:
    """There is one for each block, and then one that ends in the model's float outputs."""

    def __init__(self, runner: Workbench, blocks: Sequence[Block]) -> None:
        self._runner = runner
        floats = {
            output.name for output in runner.reference.outputs if np.dtype(output.dtype).kind == "f"
        }
        self.outputs = {port: e for port, e in runner.output_tensors().items() if port in floats}
        """The tensor of each port."""
        streams = [[block.stream] if block.stream else [] for block in blocks]
        starts = [
            [],
            *([block.last.outputs[0], *more] for block, more in zip(blocks, streams, strict=True)),
        ]
        ends = [[block.last.inputs[0], *more] for block, more in zip(blocks, streams, strict=True)]
        self._ends = [*ends, list(self.outputs.values())]
        self._files = [
            runner.part(f"part{position}", given, made) if made else None
            for position, (given, wanted) in enumerate(zip(starts, self._ends, strict=True))
            for made in [[each for each in dict.fromkeys(wanted) if each not in given]]
        ]

    def batches(self, samples: Iterable[Sample], spool: Spool) -> list[Batch]:
        """Texts without their padding, where the model takes any length, and stacked by shape."""
        model, first = self._runner.reference, list[Sample]()
        lengths, alike = open_axes(model.inputs), defaultdict(list)
        for sample in samples:
            if len(first) < PROBED:
                first.append(sample)
                if lengths and not takes(model, unpadded(sample.inputs, lengths)):
                    lengths = {}
            for text in filter(None, (sample, sample.second)):
                inputs = unpadded(text.inputs, lengths)
                alike[tuple(each.shape for each in inputs.values())].append(Held(spool, inputs))
        fixed, found = fixed_batch(model.inputs), []
        is_open = depends_on_batch(model, first) is False
        for shapes, rows in alike.items():
            values = sum(int(np.prod(shape)) for shape in shapes)
            size = max(1, min(_BATCH, _LARGEST_BATCH // values)) if is_open else 1
            if fixed and all(shape[:1] == (1,) for shape in shapes):
                size, rows = fixed, rows + rows[:1] * (-len(rows) % fixed)
            found += [Batch(Held(spool, _stacked(helds))) for helds in in_groups(rows, size)]
        self._runner.set_reference_aside()
        return found

    def run(self, at: int, batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
        """For each batch, the tensors in which this part ends."""
        with closing(Spool()) as spool:
            # All at once: two pools of threads that took turns would spin on each other's cores.
            with threadpool_limits(1, "blas"):
                made = [Held(spool, each) for each in self._made(at, batches)]
            yield from (held.read() for held in made)

    def _made(self, at: int, batches: Sequence[Batch]) -> Iterator[dict[str, Array]]:
        carried = (each.carried.read() if each.carried else {} for each in batches)
        if (file := self._files[at]) is None:
            yield from ({name: each[name] for name in self._ends[at]} for each in carried)
            return
        path, ports = file
        with self._runner.written(path, self._runner.reference) as session:
            for batch, given in zip(batches, carried, strict=True):
                found = session.run(batch.inputs.read() | {ports[e]: given[e] for e in given})
                yield {e: given[e] if e in given else found[ports[e]] for e in self._ends[at]}


def _stacked(group: Sequence[Held]) -> dict[str, Array]:
    rows = [held.read() for held in group]
    return {
        name: np.concatenate([row[name] for row in rows]) if each.ndim else each
        for name, each in rows[0].items()
    }
