"""A generative model's finalist, loaded from the files that would be delivered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from narrowgauge.calibration.contract import Coverage, Job, ScoredSetting
from narrowgauge.calibration.generative.workbench import SECONDS_EACH, BuiltFolder, FolderWorkbench
from narrowgauge.calibration.stopwatch import CANDIDATE, DEFAULT, Speed
from narrowgauge.data.passages import Passage
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.generation.checks import GenerationChecks, run_checks
from narrowgauge.generation.made_up_clips import HeardClip, first_ruined
from narrowgauge.measure import divergence
from narrowgauge.measure.checks import Check
from narrowgauge.measure.generation import TimedRequest
from narrowgauge.measure.language import LanguageGate
from narrowgauge.measure.scores import Scores
from narrowgauge.platforms.encodings import BY_NAME
from narrowgauge.report.generation import Reply

TIMING_SHARE = 0.12
"""The most of a time budget that a finalist's timing may take."""


@dataclass(frozen=True)
class FolderChecks:
    """What every finalist of a generative model is put through."""

    job: Job
    workbench: FolderWorkbench
    gate: LanguageGate
    limits: tuple[float, ...]
    request: TimedRequest
    searched: Sequence[Passage]
    """The checks are made from these, so that the search may learn of their outcome."""
    holdout: Sequence[Passage]
    effort_on_checks: float
    made_up_clips: Sequence[HeardClip] = ()
    """A finalist that trims its audio must transcribe these much as the float model does."""


@dataclass
class FolderFinalist:
    """The Finalist of a folder. It keeps its generation checks and replies for the result."""

    examination: FolderChecks
    candidate: BuiltFolder
    generation_checks: GenerationChecks | None = None
    replies: Sequence[Reply] = field(default_factory=list)

    def speed(self) -> Speed:
        job, workbench, request = (
            self.examination.job,
            self.examination.workbench,
            self.examination.request,
        )
        timer = workbench.timer({CANDIDATE: self.candidate}, request)
        cache = self.candidate.cache.within("final", request, job.options.timing_iterations)
        with job.progress.step("Timing the finalist beside the float model"):
            most_seconds = job.budget.share(TIMING_SHARE)
            return workbench.stopwatch.final_speed(cache, timer, SECONDS_EACH, most_seconds)

    def checks(self) -> Sequence[Check]:
        examination, workbench = self.examination, self.examination.workbench
        routes = range(len(workbench.model.source.layout.routes))
        self.generation_checks = run_checks(
            workbench.runner,
            [partial(self._beside_float, route) for route in routes],
            self.candidate.cache,
            examination.searched,
            examination.job.options.batch_size,
            examination.effort_on_checks,
        )
        checks = self.generation_checks.as_checks(examination.limits)
        return [*checks, *self._ruined_transcripts()]

    def _ruined_transcripts(self) -> list[Check]:
        clips = self.examination.made_up_clips if self.candidate.plan.trim else ()
        runner, candidate = self.examination.workbench.runner, self.candidate
        ruined = first_ruined(runner, lambda: [candidate.load()], candidate.cache, clips)
        failure = "its transcript repeats, or strays far from the float model's"
        return (
            [Check(f"on {ruined.passage.name}", math.inf, 0, 0, failure=failure)] if ruined else []
        )

    def settings(self) -> list[ScoredSetting]:
        if DEFAULT in self.examination.workbench.stopwatch.rivals:  # as on a CPU without that type
            return [ScoredSetting(), ScoredSetting(in_f32=True)]
        return [ScoredSetting()]

    def score(self, setting: ScoredSetting, is_enough: Callable[[int], bool]) -> Scores:
        runner, holdout = self.examination.workbench.runner, self.examination.holdout
        pair, cache = (
            partial(self._beside_float, 0, setting.in_f32),
            self.candidate.cache.within(setting),
        )
        title = "Checking on held-out samples" + (", in f32" if setting.in_f32 else "")
        divergences = runner.for_each(
            title, divergence.paired, pair, cache, holdout, stop=is_enough
        )
        if self.examination.job.options.shows_samples and not self.replies:
            self.replies = runner.replies(pair, cache, holdout, divergences)
        return self.examination.gate.scores(holdout, divergences)

    def coverage(self, setting: ScoredSetting, scores: Scores) -> Coverage:
        assert self.generation_checks is not None
        encodings = (BY_NAME[layer.encoding] for layer in self.candidate.plan.layers.values())
        return Coverage(
            self.generation_checks.holds_for(
                self.examination.holdout[: scores.count],
                self.examination.workbench.model.is_speech,
                any_batch=not self.candidate.plan.trim
                and all(encoding.activations != "tensor" for encoding in encodings),
            )
        )

    def _beside_float(self, route: int, in_f32: bool = False) -> list[WorkerGenerator]:
        return [self.examination.workbench.reference, self.candidate.load(route, in_f32=in_f32)]
