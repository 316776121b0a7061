"""Checking finalists: each is loaded afresh from its file, timed, and scored on the holdout."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from narrowgauge.calibration.runner import TrialRunner, rival_in, time_until_clear
from narrowgauge.calibration.trials import as_a_trial
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.process import RuntimeLostError
from narrowgauge.measure.gate import badness, judge
from narrowgauge.measure.metric import Drop, Estimate
from narrowgauge.measure.open_axes import Coverage, larger_size_notes
from narrowgauge.measure.paired import PairedSet, Scores
from narrowgauge.measure.timing import Timings
from narrowgauge.progress import Progress
from narrowgauge.quantize.plan import Plan
from narrowgauge.search.candidates import Candidate, suspicion
from narrowgauge.search.moves import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Settings
from narrowgauge.search.trials import Assessment, TrialFailedError

CANDIDATE = "candidate"

_FEWEST_UNDER_A_BUDGET = 32


@dataclass(frozen=True)
class Checked:
    candidate: Candidate
    timings: Timings | None = None
    scores: Scores | None = None
    drops: Sequence[Drop] = ()
    verdict: Literal["met", "inconclusive"] | None = None
    holds_for: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def assessment(self) -> Assessment | None:
        """The holdout's figures, in the form of the search's."""
        measured = tuple(Estimate(each.value, each.standard_error) for each in self.drops)
        return Assessment(self.scores.error, measured, self.scores.count) if self.scores else None


@dataclass
class HoldoutValidator:
    runner: TrialRunner
    planning: Planning
    holdout: PairedSet
    coverage: Coverage
    settings: Settings
    deadline: float
    progress: Progress
    note_use: Callable[[], None]
    """Called before the holdout is read."""
    note_failure: Callable[[Recipe, TrialFailedError], None]
    """Tells the search of a crash or a hang, which is all that it may learn from here."""
    checked: list[Checked] = field(default_factory=list)
    _failures: dict[str, str] = field(default_factory=dict)

    @property
    def rejected(self) -> list[Recipe]:
        """Those that were too slow, or missed on the holdout."""
        return [each.candidate.recipe for each in self.checked if not each.verdict]

    def first_to_pass(
        self, finalists: Iterable[Candidate], alphas: Sequence[float]
    ) -> Checked | None:
        """Or else the one that came closest, without a verdict."""
        failed: list[Checked] = []
        for finalist in finalists:
            checked = self.check(finalist, alphas[len(failed)])
            if checked.verdict:
                return checked
            if not checked.candidate.failure:  # which gave no figure, and so spent no confidence
                failed.append(checked)
            if len(failed) == len(alphas):
                break
            if self.planning.spends(finalist.recipe):  # its failure says nothing of the whole model
                continue
            # A later finalist was measured as slower still, so it could pass only by luck.
            is_hopeless = self.is_too_slow(checked) or self._is_out_of_reach(checked, alphas[1])
            if is_hopeless or time.monotonic() > self.deadline:
                break
        return min(failed, key=self._badness, default=None)

    def check(self, candidate: Candidate, alpha: float | None) -> Checked:
        """Without `alpha` it is only timed."""
        if (digest := self.planning.plan(candidate.recipe).digest()) not in self._failures:
            try:
                with as_a_trial(self.runner, (RuntimeLostError,)):
                    self.checked.append(self._check(candidate, alpha))
                return self.checked[-1]
            except TrialFailedError as failure:
                self._failures[digest] = str(failure)
        self.note_failure(candidate.recipe, TrialFailedError(self._failures[digest]))
        return Checked(replace(candidate, failure=self._failures[digest]))

    def _check(self, candidate: Candidate, alpha: float | None) -> Checked:
        runner, plan = self.runner, self.planning.plan(candidate.recipe)
        digest, session = plan.digest(), cache(lambda: self._loaded(plan))
        checked = Checked(candidate)
        if self.planning.planner.platform.is_this_machine:
            timings = runner.recorded_timings(("final", digest), lambda: self._timed(session()))
            checked = replace(checked, timings=timings)
        if alpha is None or self.is_too_slow(checked):
            return checked
        self.note_use()
        sizes = runner.deployed_cache.within(digest, self.coverage.batches, self.coverage.size)
        probed = sizes.within([each.inputs for each in self.coverage.probes])
        batches, holds_for = probed.once("batches", lambda: self.coverage.of_candidate(session()))
        passes = [self._scored(checked, digest, session, size, alpha) for size in batches or [None]]
        worst = max(passes, key=self._badness)
        assert worst.scores is not None
        notes = self.holdout.gate.sample_notes(worst.scores.pairs())
        notes += self.coverage.batch_notes(batches, worst.scores.batch_size)
        if worst.verdict and self.coverage.size:
            error = self.holdout.gate.error
            notes += probed.within(self.holdout.gate.error.names).once(
                "sizes",
                lambda: larger_size_notes(runner.deployed, session(), self.coverage.probes, error),
            )
        return replace(worst, holds_for=holds_for, notes=tuple(notes))

    def _loaded(self, plan: Plan) -> WorkerSession:
        """A device may refuse what the search scored on this machine."""
        with as_a_trial(self.runner):
            session = self.runner.load(plan)
            if session.client.is_remote:
                session.client.load(session)
            return session

    def _scored(
        self,
        checked: Checked,
        digest: str,
        session: Callable[[], WorkerSession],
        batch_size: int | None,
        alpha: float,
    ) -> Checked:
        holdout, scores = self.holdout, self.holdout.new_scores(digest, batch_size)
        title = "Checking on held-out samples" + f", {batch_size} at a time" * bool(batch_size)
        with self.progress.step(title, len(holdout)) as advance:
            holdout.extend(
                scores,
                lambda: self.runner.for_samples(session()),
                len(holdout),
                advance,
                self._is_late,
            )
        holdout.gate.check_missable([own for _, own, _ in scores.pairs()], self.settings.limits)
        drops = scores.drops(alpha)
        verdict = judge(drops, self.settings.limits, self.settings.strict)
        checked = replace(checked, scores=scores, drops=drops, verdict=verdict)
        found, spends = checked.assessment, self.planning.spends(checked.candidate.recipe)
        is_suspect = found and suspicion(found, self.settings.limits, spends) > 1
        return replace(checked, verdict=None) if is_suspect and verdict != "met" else checked

    def _timed(self, session: WorkerSession) -> Timings:
        with self.progress.step("Timing the finalist beside the float model"):
            return time_until_clear(self.runner, {CANDIDATE: session}, effort=2)

    def _is_late(self, scored: int) -> bool:
        """The clock, unlike the scores, may cut the holdout short without biasing the bound."""
        return scored >= _FEWEST_UNDER_A_BUDGET and time.monotonic() > self.deadline

    def is_too_slow(self, checked: Checked) -> bool:
        """Float wins a tie."""
        timings, platform = checked.timings, self.planning.planner.platform
        if timings is None or self.planning.objective != "latency" or platform.needs_integers:
            return False
        return not timings.ratio(CANDIDATE, rival_in(timings)).faster

    def _is_out_of_reach(self, checked: Checked, alpha: float) -> bool:
        """Whether --strict would turn down even the float model itself, for want of samples."""
        if not self.settings.strict or checked.scores is None:
            return False
        pairs, groups = checked.scores.pairs(), checked.scores.groups
        perfect = [metric.drop(own, own, alpha, groups) for metric, own, _ in pairs]
        return judge(perfect, self.settings.limits, strict=True) is None

    def _badness(self, checked: Checked) -> tuple[float, float]:
        if not checked.drops:
            return math.inf, math.inf
        return badness(checked.drops, self.settings.limits, self.settings.strict)
