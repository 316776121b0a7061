"""Checks finalists: each is loaded from its files, timed, tried out, and scored on the holdout.

Whatever is found wrong with a finalist turns it down, and the next one gets its turn.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from narrowgauge.calibration.contract import (
    Calibrator,
    Checked,
    Decision,
    Finalist,
    Job,
)
from narrowgauge.calibration.stopwatch import Speed
from narrowgauge.measure.checks import Check
from narrowgauge.measure.gate import badness, judge
from narrowgauge.measure.scores import Scores
from narrowgauge.report.calibration import Verdict
from narrowgauge.search.candidates import Candidate, suspicion
from narrowgauge.search.search import Search
from narrowgauge.search.trials import TrialFailedError

_FEWEST_SCORED, _FEWEST_WHEN_LATE = 32, 4
"""The samples that a time budget leaves of the holdout: within its grace, and beyond it."""
_MOST_FAILED_CHECKS = 6
"""A failed check uses no alpha, but after so many the search is not learning from them."""


class Holdout:
    """Reaches the verdict on a search's finalists."""

    def __init__(self, job: Job, calibrator: Calibrator, search: Search) -> None:
        self._job, self._calibrator, self._search = job, calibrator, search
        self._gate, self._strict = calibrator.gate, job.options.strict
        self._checked: list[Checked] = []
        self._ran_out_of_time = False

    def decide(self, finalists: Iterable[Candidate]) -> Decision:
        """Return the first finalist that passes, or else the attempt that came closest."""
        chosen = self._first_to_pass(finalists) or self._closest()
        failed: Verdict = (
            "missed" if chosen and self._calibrator.runs_only_integers else "keep-float"
        )
        late = (
            self._search.ran_out_of_time or self._ran_out_of_time or self._job.budget.has_cut_work
        )
        return Decision((chosen and chosen.verdict) or failed, chosen, self._checked, None, late)

    def interrupted(self) -> Decision | None:
        """Return the best candidate so far, unchecked, unless the holdout has turned it down."""
        rejected = [checked.candidate.recipe for checked in self._checked if not checked.verdict]
        best = self._search.best_so_far(rejected)
        if best is None:
            return None
        return Decision("unchecked", Checked(best), self._checked, interrupted=True)

    def _first_to_pass(self, finalists: Iterable[Candidate]) -> Checked | None:
        """Check finalists until one passes.

        Each that is turned down by its scores or speed uses an alpha.
        """
        alphas = list(self._search.alphas)
        for candidate in finalists:
            checked = self._check(candidate, alphas[0])
            if checked and checked.verdict:
                return checked
            if checked and (checked.scores or not checked.objection):
                del alphas[0]
                if not alphas or self._is_hopeless(checked, alphas[0]):
                    break
            if sum(not own.scores for own in self._checked) >= _MOST_FAILED_CHECKS:
                break
            if checked and self._job.budget.left_to_check < 0:
                self._ran_out_of_time = True
                break
        return None

    def _closest(self) -> Checked | None:
        """Return the best that failed. If there was no finalist, the closest gets a turn."""
        if not self._checked and (closest := self._search.closest()):
            # The search's estimate errs high for some models, so the holdout has the last word.
            # So has the last timing, where the first one left a lead in doubt.
            is_timed = self._job.options.objective == "latency" and closest.cost.speedup
            may_win = closest.cost.beats_float or is_timed
            self._check(closest, self._search.alphas[0] if may_win else None)
        return min(self._checked, key=self._badness, default=None)

    def _check(self, candidate: Candidate, alpha: float | None) -> Checked | None:
        """Check one finalist, or only time it if `alpha` is None.

        Return None if it crashes or hangs.
        """
        try:
            with self._calibrator.finalist(candidate.recipe) as finalist:
                checked = self._examine(candidate, finalist, alpha)
        except TrialFailedError as failure:
            self._search.note_failure(candidate.recipe, failure)
            return None
        self._checked.append(checked)
        if checked.objection:
            self._job.progress.note(f"Turned down. {checked.objection}")
        return checked

    def _examine(self, candidate: Candidate, finalist: Finalist, alpha: float | None) -> Checked:
        """Time the finalist, run its checks, and score it in each setting.

        Return its worst result.
        """
        checked = Checked(candidate, finalist.speed())
        if alpha is None or self._is_too_slow(checked.speed):
            return checked
        checks = finalist.checks()
        estimates = candidate.assessment.estimates if candidate.assessment else ()
        drops = [estimate.value for estimate in estimates]
        if objection := self._gate.failed_check(checks, drops, self._limits_of(checked)):
            # No held-out sample has a part in this, so the search may learn of it for free.
            self._search.note_failure(candidate.recipe, TrialFailedError(objection))
            return replace(checked, objection=objection)
        if record := self._calibrator.holdout_record:
            record.note_use()
        settings, results = finalist.settings(), list[Checked]()
        first_count = None
        for setting in settings:
            scores = finalist.score(setting, self._stop_rule(len(settings), first_count))
            first_count = first_count or scores.count
            coverage = finalist.coverage(setting, scores)
            results.append(self._judged(replace(checked, coverage=coverage), scores, checks, alpha))
        return max(results, key=self._badness)

    def _stop_rule(self, settings: int, first_count: int | None) -> Callable[[int], bool]:
        """Return the rule by which a time budget ends the scoring.

        It looks at the clock and never at the scores, so it does not bias the bound.
        """
        budget = self._job.budget
        # The first setting runs the float model too, and must leave time for the others.
        kept_back = 0.0 if first_count else (settings - 1) / (settings + 1) * budget.left_to_check
        kept_back = kept_back if math.isfinite(kept_back) else 0.0

        def is_enough(scored: int) -> bool:
            if first_count and scored >= first_count:
                return True
            fewest = _FEWEST_WHEN_LATE if budget.is_past_its_grace else _FEWEST_SCORED
            return scored >= fewest and budget.left_to_check < kept_back

        return is_enough

    def _judged(
        self, checked: Checked, scores: Scores, checks: Sequence[Check], alpha: float
    ) -> Checked:
        """Bound the drops, and give a verdict unless a rule objects or the pass may be luck."""
        limits = self._limits_of(checked)
        self._gate.check_missable([records for _, records, _ in scores.pairs()], limits)
        drops = scores.drops(alpha)
        checked = replace(checked, scores=scores, drops=drops)
        if not (verdict := judge(drops, limits, self._strict)):
            return checked
        if objection := self._gate.objection(scores, drops, checks, limits):
            return replace(checked, objection=objection)
        assert checked.assessment is not None
        does_less = self._calibrator.does_less_work(checked.candidate.recipe)
        is_shown = verdict == "met" or checked.assessment.rules_out_luck
        may_be_luck = not is_shown and suspicion(checked.assessment, limits, does_less) > 1
        return checked if may_be_luck else replace(checked, verdict=verdict)

    def _limits_of(self, checked: Checked) -> tuple[float, ...]:
        return self._calibrator.limits_for(checked.candidate.recipe)

    def _is_too_slow(self, speed: Speed | None) -> bool:
        """Say whether the timing favours float, which also wins a tie."""
        is_race = self._job.options.objective == "latency" and not self._calibrator.needs_integers
        return is_race and speed is not None and not speed.ratio.favoured

    def _is_hopeless(self, checked: Checked, next_alpha: float) -> bool:
        """Say whether every later finalist would fail as this one did."""
        if self._calibrator.does_less_work(checked.candidate.recipe):
            return False  # its failure says nothing of the whole model
        if self._is_too_slow(checked.speed):
            return True  # a later one was measured as slower still
        if not self._strict or checked.scores is None:
            return False
        # With too few samples, --strict would turn down even the float model itself.
        groups, pairs = checked.scores.groups, checked.scores.pairs()
        perfect = [metric.drop(own, own, next_alpha, groups) for metric, own, _ in pairs]
        return judge(perfect, self._limits_of(checked), strict=True) is None

    def _badness(self, checked: Checked) -> tuple[bool, float, float]:
        """Return a sort key that puts the best outcome first."""
        if not checked.drops:
            return True, math.inf, 0.0 if checked.objection else math.inf
        return not checked.verdict, *badness(checked.drops, self._limits_of(checked), self._strict)
