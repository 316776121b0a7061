"""Finds at which stage a cascade answers each sample, and times it on samples of each exit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle, islice

import numpy as np

from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.stopwatch import Timer
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.stages import mixed_timer
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.samples import Subset
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.run_folder import Cache
from narrowgauge.execution.timing_inputs import shapes_of
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, infer
from narrowgauge.measure.open_axes import timed_batch
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.quantize.plan import Plan
from narrowgauge.search.cascading import exits_of, gaps_of

_FEWEST_BATCHES, _ROWS_TIMED = 3, 48


@dataclass
class StageRunner:
    """Runs single stages on a fixed list of samples, and saves their outputs."""

    workbench: Workbench
    samples: Dataset
    positions: Sequence[int]
    _gaps: dict[str, Array] = field(default_factory=dict)

    def outputs(
        self, plan: Plan | None, advance: Callable[[], None] = lambda: None
    ) -> list[Outputs]:
        """Return each sample's outputs from a Plan's model, or for None from the float model."""
        workbench = self.workbench

        def run() -> list[Outputs]:
            session = workbench.load(plan, workbench.reference) if plan else workbench.reference
            results = []
            for _, outputs in infer(
                workbench.for_samples(session), self.samples.read(self.positions)
            ):
                results.append(outputs)
                advance()
            return results

        if not self.positions:
            return []
        return self._cache.within("stage", plan and plan.digest()).once("scores", run)

    def exits(self, cascade: Plan) -> Array:
        """Return for each sample the number of the stage that answers it."""
        for stage in cascade.stages:
            if (digest := stage.plan.digest()) not in self._gaps:
                self._gaps[digest] = gaps_of(class_scores(self.outputs(stage.plan), stage.output))
        gaps = [self._gaps[stage.plan.digest()] for stage in cascade.stages]
        return exits_of(gaps, [stage.least_gap for stage in cascade.stages])

    def timer(self, exits: Array, sessions: Mapping[str, WorkerSession]) -> Timer:
        """Return a Timer of a cascade's mean over these samples, which leave at these exits."""
        workbench, positions = self.workbench, np.array(self.positions[: len(exits)])
        if timed_batch(workbench.timed_inputs) > 1:
            # A real batch holds rows of all exits, and one unsure row may make all run again.
            return workbench.timer(sessions, self._real_batches(positions.tolist()))
        groups = [positions[exits == number] for number in np.unique(exits)]
        feeds = (workbench.feeds_for(Subset(self.samples, group.tolist())) for group in groups)
        shares = [len(group) / len(exits) for group in groups]
        return mixed_timer([workbench.timer(sessions, own) for own in feeds], shares)

    def _real_batches(self, positions: Sequence[int]) -> list[Mapping[str, Array]]:
        """Return batches of the timed size, in which each row is another sample."""
        workbench, size = self.workbench, timed_batch(self.workbench.timed_inputs)
        count = max(_FEWEST_BATCHES, _ROWS_TIMED // size)
        endless, feeds = cycle(positions), list[Mapping[str, Array]]()
        for rows in (list(islice(endless, size)) for _ in range(count)):
            if attention_mask(workbench.timed_inputs) is not None:  # these come mixed and padded
                feeds += workbench.feeds_for(Subset(self.samples, rows))
                continue
            repeated = [workbench.feeds_for(Subset(self.samples, [row]))[0] for row in rows]
            feeds.append(_one_row_of_each(repeated))
        return feeds

    @cached_property
    def _cache(self) -> Cache:
        return cache_keys.statistics_cache(self.workbench.cache, self.samples, self.positions)


def _one_row_of_each(batches: Sequence[Mapping[str, Array]]) -> Mapping[str, Array]:
    """Make one batch of several, each of which repeats one sample. The first gives its shapes."""
    alike = [batch for batch in batches if shapes_of(batch) == shapes_of(batches[0])]
    mixed = {name: array.copy() for name, array in batches[0].items()}
    for row, batch in zip(range(len(batches)), cycle(alike)):
        for name, array in mixed.items():
            if array.shape[:1] == (len(batches),):
                array[row] = batch[name][row]
    return mixed


def class_scores(outputs: Sequence[Outputs], name: str) -> Array:
    """Return one output's values, with a row for each sample."""
    return np.array([own[name].ravel() for own in outputs], np.float32)


def are_probabilities(scores: Array) -> bool:
    """Say whether each row of class scores sums to one, give or take its rounding."""
    return bool(scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.05))
