"""Finds at which stage a cascade answers each sample, and times it on samples of each exit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from narrowgauge.calibration import cache_keys
from narrowgauge.calibration.stopwatch import Timer
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.stages import mixed_timer
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.samples import Subset
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.run_folder import Cache
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, infer
from narrowgauge.measure.open_axes import timed_batch
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.quantize.plan import Plan
from narrowgauge.search.cascading import exits_of, gaps_of

_BATCHES_TIMED = 3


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
        """Return a Timer of a cascade's mean over these samples, with a phase for each exit."""
        workbench, positions = self.workbench, np.array(self.positions[: len(exits)])
        groups = [positions[exits == number] for number in np.unique(exits)]
        shares = [len(group) / len(exits) for group in groups]
        inputs = workbench.timed_inputs
        if attention_mask(inputs) is not None and timed_batch(inputs) > 1:
            # A real batch holds texts of all exits, and the unsure ones then form a smaller one.
            mixed = [group for group in np.array_split(positions, _BATCHES_TIMED) if len(group)]
            groups, shares = [*mixed, groups[-1]], [*[1 / len(mixed)] * len(mixed), 0]
        feeds = (workbench.feeds_for(Subset(self.samples, group.tolist())) for group in groups)
        return mixed_timer([workbench.timer(sessions, own) for own in feeds], shares)

    @cached_property
    def _cache(self) -> Cache:
        return cache_keys.statistics_cache(self.workbench.cache, self.samples, self.positions)


def class_scores(outputs: Sequence[Outputs], name: str) -> Array:
    """Return one output's values, with a row for each sample."""
    return np.array([own[name].ravel() for own in outputs], np.float32)
