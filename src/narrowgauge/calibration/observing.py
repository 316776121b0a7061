"""Streaming the calibration samples through the float model."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np

from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.data.samples import Sample, Samples
from narrowgauge.errors import ModelError
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.spreading import spread
from narrowgauge.execution.tasks import Control, Observation, in_groups
from narrowgauge.measure.inference import Runnable
from narrowgauge.measure.output_error import powers, sqnr
from narrowgauge.progress import Progress
from narrowgauge.quantize.statistics import Observer, Statistics, TensorStatistics
from narrowgauge.runtimes.failures import our_fault, own_copy

GROUP = 16
"""Sums are taken within groups and then across them, so a cluster gives the very same bits."""

_SAME_DB = 25
"""Rewrites are exact, but a float16 model's own rounding is this loud at worst."""
_BLANK = 1e-6
"""A sigmoid near 0 is this coarse, and a detector that finds nothing gives nothing else."""
_COPY = "prepared copy"
_SECONDS_BETWEEN_SAVES = 20
_LARGE_SAMPLE, _FEWEST_LARGE_SAMPLES = 500_000, 2 * GROUP
"""With this many activations to a sample, ranges and means have settled after this many."""


@dataclass
class Collector:
    runner: TrialRunner
    samples: Samples
    observers: Mapping[str, Observer]
    cache: Cache
    progress: Progress
    search_follows: bool

    def collect(
        self, indices: Sequence[int], out_of_time: Callable[[int], bool]
    ) -> tuple[int, Statistics]:
        """The number of samples that were seen, and their statistics."""
        kept: tuple[int, Statistics] = self.cache.get("statistics") or (0, {})
        done, total = kept
        if done == len(indices) or self._is_enough(done, total):
            return done, total
        saved_at, remaining = time.monotonic(), indices[done:]
        with (
            self.progress.step("Collecting statistics", len(remaining)) as advance,
            closing(self._groups(remaining, advance)) as groups,
        ):
            for found in groups:
                done = min(done + GROUP, len(indices))
                for name in list(found):
                    total.setdefault(name, TensorStatistics()).merge(found.pop(name))
                if done == len(indices) or self._is_enough(done, total) or out_of_time(done):
                    break
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    self.cache.put("statistics", (done, total))
                    saved_at = time.monotonic()
        self.cache.put("statistics", (done, total))
        return done, total

    def _is_enough(self, samples: int, statistics: Statistics) -> bool:
        """A picture or a text holds many values of each channel; a row of a table holds one."""
        if self.search_follows or samples < _FEWEST_LARGE_SAMPLES:
            return False
        return sum(each.size for each in statistics.values()) >= _LARGE_SAMPLE

    def _groups(
        self, indices: Sequence[int], advance: Callable[[], None]
    ) -> Generator[Statistics, None, None]:
        runner = self.runner
        expected = Control.of(runner.reference, next(self.samples.read(indices[:1])))
        runner.set_reference_aside(for_good=not self.search_follows)
        with runner.probe(self.observers) as (probe, ports):
            self._confirm(probe, expected)
            work, samples = Observation(ports, self.observers), self.samples.read(indices)
            if runner.cluster is None:
                for group in in_groups(indices, GROUP):
                    yield work(probe, _counted(islice(samples, len(group)), advance))
                return
            remote = spread(runner.cluster, probe, list(expected.outputs))
            for _, found in remote.map(work, in_groups(_counted(samples, advance), GROUP)):
                yield found

    def _confirm(self, probe: Runnable, expected: Control) -> None:
        """Stop unless the prepared model gives what the user's file gives."""
        model, names = self.runner.model, list(expected.outputs)
        with own_copy(model, _COPY):
            found = Control.of(probe, expected.sample, names)
        if _agree(found, expected):
            return
        if _agree(Control.of(probe, expected.sample, names), found):
            raise our_fault(model, _COPY, "it gives other outputs, before any quantization.")
        raise ModelError(
            f"{model} gave different outputs for one sample on two runs, before any quantization. "
            "If it has random operators (dropout, say), export it in evaluation mode."
        )


def _agree(found: Control, expected: Control) -> bool:
    if sqnr(*powers(expected.sample, found.outputs, expected.outputs)) >= _SAME_DB:
        return True
    pairs = ((found.outputs[name], array) for name, array in expected.outputs.items())
    return all(
        ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=_BLANK)
        for ours, theirs in pairs
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf"
    )


def _counted(samples: Iterable[Sample], advance: Callable[[], None]) -> Iterator[Sample]:
    for sample in samples:
        yield sample
        advance()
