"""Runs the calibration samples through the float model, and collects statistics."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.data.samples import Sample, Samples
from narrowgauge.errors import ModelError
from narrowgauge.execution.agreement import agreement_db
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.spreading import spread
from narrowgauge.execution.tasks import Control, Observation, bare, in_groups
from narrowgauge.graph import Kind
from narrowgauge.measure.inference import Runnable
from narrowgauge.progress import Progress
from narrowgauge.quantize.network import QUANTIZED
from narrowgauge.quantize.source import Source
from narrowgauge.quantize.statistics import Observer, Statistics, TensorStatistics
from narrowgauge.runtimes.failures import our_fault, own_copy

GROUP = 16
"""Sums are taken within groups and then across them, so a cluster gives the very same bits."""

_SAME_DB = 25
"""The prepared model must agree with the original to this SQNR. Rewrites are exact, but a float16
model's own rounding can be this large.
"""
_SAME_DB_IF_ROUNDED = 10
"""A partly quantized model must agree to this SQNR, since a probe moves where its kernels round."""
_COPY = "prepared copy"
_SECONDS_BETWEEN_SAVES = 20
_LARGE_SAMPLE = 500_000
"""With this many activations to a sample, ranges and means settle in two groups, and the
covariances that a search may want in three."""
_IMAGE_VALUES, _MOST_STAGES = 3 * 224 * 224, 4
"""An input with _IMAGE_VALUES values has activations that outweigh the model, so its tensors are
observed in stages.

Each stage runs the model again.
"""


@dataclass
class Collector:
    """Collects the statistics of tensors, in stages that fit in memory, and saves its progress."""

    workbench: Workbench
    samples: Samples
    progress: Progress
    search_follows: bool
    changed: Source | None = None
    """A copy with another structure, to observe in place of the model."""
    _control: Control | None = None

    def collect(
        self,
        observers: Mapping[str, Observer],
        indices: Sequence[int],
        cache: Cache,
        has_spent: Callable[[float, int], bool],
    ) -> tuple[int, Statistics]:
        """Return the count of samples seen, and their statistics.

        `has_spent` is the time budget's test.
        """
        first, *later = stages = self._stages(observers)

        def is_enough(samples: int, seen: Statistics) -> bool:
            """Stop early for large samples, such as images or texts, with many values in each
            channel.
            """
            is_large = (
                len(stages) * sum(tensor_statistics.size for tensor_statistics in seen.values())
                >= _LARGE_SAMPLE
            )
            return is_large and samples >= (3 if self.search_follows else 2) * GROUP

        out_of_time = partial(has_spent, 1 / len(stages))
        done, total = self._stage(first, indices, cache.within(first), is_enough, out_of_time)
        for stage in later:
            total |= self._stage(stage, indices[:done], cache.within(stage, done))[1]
        return done, {name: total[name] for name in observers}

    def _stages(self, observers: Mapping[str, Observer]) -> list[dict[str, Observer]]:
        """Divide the tensors into the sets that are observed at one time."""
        kinds = [layer.kind for layer in self.workbench.source.network.layers if layer.weights]
        images = sum(array.size for array in self.workbench.timed_inputs.values()) / _IMAGE_VALUES
        # A search will hold two models at once, so it has more room.
        wanted = images if self.search_follows else images * _MOST_STAGES
        is_convolutional = 2 * kinds.count(Kind.MATMUL) < len(kinds)
        count = max(1, min(int(wanted), _MOST_STAGES, len(observers))) if is_convolutional else 1
        # Dealt in turn, each stage gets its share of the large early tensors.
        return [dict(list(observers.items())[first::count]) for first in range(count)]

    def _stage(
        self,
        observers: Mapping[str, Observer],
        indices: Sequence[int],
        cache: Cache,
        is_enough: Callable[[int, Statistics], bool] = lambda *_: False,
        out_of_time: Callable[[int], bool] = lambda _: False,
    ) -> tuple[int, Statistics]:
        """Observe one set of tensors, going on from whatever an earlier run saved."""
        kept: tuple[int, Statistics] = cache.get("statistics") or (0, {})
        done, total = kept
        if done == len(indices) or is_enough(done, total):
            return done, total
        saved_at, remaining = time.monotonic(), indices[done:]
        with (
            self.progress.step("Collecting statistics", len(remaining)) as advance,
            closing(self._groups(observers, remaining, advance)) as groups,
        ):
            for group in groups:
                done = min(done + GROUP, len(indices))
                for name in list(group):
                    total.setdefault(name, TensorStatistics()).merge(group.pop(name))
                if done == len(indices) or is_enough(done, total) or out_of_time(done):
                    break
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    cache.put("statistics", (done, total))
                    saved_at = time.monotonic()
        cache.put("statistics", (done, total))
        return done, total

    def _groups(
        self, observers: Mapping[str, Observer], indices: Sequence[int], advance: Callable[[], None]
    ) -> Generator[Statistics, None, None]:
        """Yield the statistics of each group of samples, from this machine or from the cluster."""
        workbench = self.workbench
        expected = self._control or Control.of(
            workbench.reference, next(self.samples.read(indices[:1]))
        )
        self._control = expected
        workbench.set_reference_aside(for_good=True)
        with workbench.probe(observers, self.changed) as (probe, ports):
            if self.changed is None:
                self._confirm(probe, expected)
            work = Observation(ports, observers)
            samples = map(bare, _counted(self.samples.read(indices), advance))
            if workbench.cluster is None:
                for group in in_groups(indices, GROUP):
                    yield probe.client.apply(probe, work, islice(samples, len(group)))
                return
            remote = spread(workbench.cluster, probe, list(expected.outputs))
            yield from (statistics for _, statistics in remote.map(work, in_groups(samples, GROUP)))

    def _confirm(self, probe: Runnable, expected: Control) -> None:
        """Stop unless the prepared model gives what the user's file gives."""
        model, names = self.workbench.model, list(expected.outputs)
        with own_copy(model, _COPY):
            control = Control.of(probe, expected.sample, names)
        network = self.workbench.source.network
        rounds = network.rounded or any(layer.obstacle == QUANTIZED for layer in network.layers)
        if agreement_db(control, expected) >= (_SAME_DB_IF_ROUNDED if rounds else _SAME_DB):
            return
        if agreement_db(Control.of(probe, expected.sample, names), control) >= _SAME_DB:
            raise our_fault(model, _COPY, "it gives other outputs, before any quantization.")
        raise ModelError(
            f"{model} gave different outputs for one sample on two runs, before any quantization. "
            "If it has random operators (dropout, say), export it in evaluation mode."
        )


def _counted(samples: Iterable[Sample], advance: Callable[[], None]) -> Iterator[Sample]:
    for sample in samples:
        yield sample
        advance()
