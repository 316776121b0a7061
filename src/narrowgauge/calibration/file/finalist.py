"""A model file's finalist, loaded afresh from the file that would be delivered."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from narrowgauge.calibration.contract import Coverage, Job, ScoredSetting
from narrowgauge.calibration.file.emulation import Emulation
from narrowgauge.calibration.stopwatch import CANDIDATE, Speed
from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.calibration.workbench.exits import StageRunner
from narrowgauge.calibration.workbench.trials import as_a_trial
from narrowgauge.execution.client import WorkerSession
from narrowgauge.measure.checks import Check
from narrowgauge.measure.open_axes import Batching, batch_notes
from narrowgauge.measure.paired import PairedSet
from narrowgauge.measure.probes import Probes
from narrowgauge.measure.scores import Scores
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.quantize.plan import Plan

TIMING_SHARE = 0.12
"""The most of a time budget that a finalist's timing may take."""


@dataclass(frozen=True)
class FileChecks:
    """What every finalist of a model file is put through."""

    job: Job
    workbench: Workbench
    holdout: PairedSet
    batching: Batching
    probes: Probes
    is_timed: bool
    holds_for: tuple[str, ...]
    """The lengths and the state that are checked, as phrases."""
    stage_runner: StageRunner
    """Finds a cascade's exits on the held-out samples. It reads no label."""
    emulation: Emulation | None = None


@dataclass
class FileFinalist:
    """The Finalist of a model file. It is loaded only for work that the run folder lacks."""

    examination: FileChecks
    plan: Plan
    _sessions: dict[bool, WorkerSession] = field(default_factory=dict)

    def speed(self) -> Speed | None:
        job, workbench = self.examination.job, self.examination.workbench
        if not self.examination.is_timed:
            return None

        def timer(names: Sequence[str], method: TimingMethod) -> Timings:
            session = self._session()
            with job.progress.step("Timing the finalist beside the float model"):
                if not self.plan.stages:
                    return workbench.timer({CANDIDATE: session})(names, method)
                runner = self.examination.stage_runner
                return runner.timer(runner.exits(self.plan), {CANDIDATE: session})(names, method)

        cache, most = workbench.timing_cache("final", self._digest), job.budget.share(TIMING_SHARE)
        if self.plan.stages:  # its speed depends on the samples
            cache = cache.within(self.examination.stage_runner.exits(self.plan))
        return workbench.stopwatch.final_speed(cache, timer, 2 * SECONDS_EACH, most)

    def checks(self) -> Sequence[Check]:
        workbench, probes = self.examination.workbench, self.examination.probes
        cache = workbench.deployed_cache.within(self._digest, probes.key)
        checks = cache.once("checks", lambda: probes.checks(self._session))
        emulation = self.examination.emulation
        return [*checks, emulation.check(self.plan, self._session)] if emulation else checks

    def settings(self) -> list[ScoredSetting]:
        settings = [ScoredSetting(size) for size in self._batch_sizes or [None]]
        if self.examination.workbench.has_default_precision:  # as on a CPU without that type
            settings.append(settings[-1]._replace(in_f32=True))
        return settings

    def score(self, setting: ScoredSetting, is_enough: Callable[[int], bool]) -> Scores:
        workbench, holdout = self.examination.workbench, self.examination.holdout
        name = f"{self._digest} in f32" if setting.in_f32 else self._digest
        scores, title = holdout.new_scores(name, setting.batch_size), "Checking on held-out samples"
        if setting.batch_size:
            title += f", {setting.batch_size} at a time"
        if setting.in_f32:
            title += ", in f32"
        with self.examination.job.progress.step(title, len(holdout)) as advance:
            holdout.extend(
                scores,
                lambda: workbench.for_samples(self._session(setting.in_f32)),
                len(holdout),
                advance,
                is_enough,
            )
        return scores

    def coverage(self, setting: ScoredSetting, scores: Scores) -> Coverage:
        batches = self.examination.batching.holds_for(self._batch_sizes)
        notes = batch_notes(self._batch_sizes, setting.batch_size or 1)
        return Coverage((*batches, *self.examination.holds_for), tuple(notes))

    @cached_property
    def _digest(self) -> str:
        return self.plan.digest()

    @cached_property
    def _batch_sizes(self) -> tuple[int, ...]:
        """Return the batch sizes to score at, among those that the finalist can run."""
        workbench, batching = self.examination.workbench, self.examination.batching
        inputs = [sample.inputs for sample in batching.samples]
        cache = workbench.deployed_cache.within(self._digest, batching.sizes, inputs)
        return cache.once("batches", lambda: batching.sizes_for(self._session()))

    def _session(self, in_f32: bool = False) -> WorkerSession:
        if in_f32 not in self._sessions:
            self._sessions.clear()
            with as_a_trial(self.examination.workbench):
                session = self.examination.workbench.load(self.plan, in_f32=in_f32)
                # A device may refuse what this machine took.
                if self.examination.workbench.target.replica_runtime:
                    session.client.load(session)
            self._sessions[in_f32] = session
        return self._sessions[in_f32]
