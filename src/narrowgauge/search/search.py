"""The search for the best model within the threshold. It has no way to reach the holdout."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from narrowgauge.platforms.table import Objective, Precision
from narrowgauge.quantize.planner import Planner, Recipe, Recovery
from narrowgauge.quantize.ranges import METHODS, RangeMethod
from narrowgauge.search.candidates import Candidate, Candidates, first_recipes, safeguarded
from narrowgauge.search.fallback import Goal, PrecisionFallback
from narrowgauge.search.regions import faster_in_float
from narrowgauge.search.trials import OutOfTimeError, TrialFailedError, Trials

ALPHAS = (0.04, 0.005, 0.005)
"""Each finalist's share of the 5% chance that a bound is wrong."""

_LESS_ERROR = (0.8, 0.4)
_LESS_ERROR_IF_STRICT = (0.4, 0.25)
"""The error that the second and third finalists may have, against the one before."""
_HELPS = 0.98
_CLEARLY_HELPS = 0.85
"""Leaving the usual ranges or corrections must gain more than a few samples' luck."""
_WORTH_PROFILING = 0.4
"""Below this share of the float model's time, no region of any size can be losing to float."""


@dataclass(frozen=True)
class Settings:
    objective: Objective
    limits: tuple[float, ...]
    """The drop allowed in each guarded metric."""
    strict: bool = False
    ranges: tuple[RangeMethod, ...] = METHODS


class Search:
    def __init__(
        self, planner: Planner, trials: Trials, settings: Settings, note: Callable[[str], None]
    ) -> None:
        self.candidates = Candidates(planner, trials, settings.objective, settings.limits)
        self.ran_out_of_time = False
        self._planner = planner
        self._trials = trials
        self._settings = settings
        self._note = note
        self._fallback = PrecisionFallback(
            planner, trials, self.candidates, settings.objective, note
        )

    def finalists(self) -> Iterator[Candidate]:
        """Up to three, best first, each with less error than the one before.

        A later one is worked out only when it is asked for. That is the same as fixing all three
        first, since nothing learned from the holdout can come back in.
        """
        shrink = iter(_LESS_ERROR_IF_STRICT if self._settings.strict else _LESS_ERROR)
        most_error = math.inf
        schemes: list[Candidate] = []
        for _ in ALPHAS:
            try:
                schemes = schemes or self._schemes()
                found = self._best(schemes, self._goal(most_error))
            except OutOfTimeError:
                self.ran_out_of_time, found = True, None
            found = found or self.best_so_far(most_error)
            if found is None:
                return
            yield found
            most_error = found.error * next(shrink, 0)
            if most_error == 0 or found.assessment is None:
                return

    def best_so_far(self, most_error: float = math.inf) -> Candidate | None:
        """The best that seems within the limits, or else the likeliest that still may be."""
        tried = [each for each in self.candidates.tried() if each.cost.beats_float]
        best = None
        for candidate in filter(self._goal(most_error), tried):
            best = candidate if candidate.beats(best) else best
        possible = [
            each
            for each in tried
            if each.error <= most_error and self.candidates.within(each.assessment, 1, -1.5)
        ]
        return best or min(possible, key=lambda each: each.error, default=None)

    def closest(self) -> Candidate | None:
        """For when nothing will do: the most accurate that beats float, or else the cheapest."""
        tried = [each for each in self.candidates.tried() if each.cost.value < math.inf]
        better = [each for each in tried if each.cost.beats_float]
        if better:
            return min(better, key=lambda each: (each.error, each.cost.value))
        cheapest = min(tried, key=lambda each: each.cost.value, default=None)
        with suppress(OutOfTimeError):
            return cheapest and self.candidates.assess(cheapest.recipe)
        return cheapest

    def _goal(self, most_error: float) -> Goal:
        share = 0.5 if self._settings.strict else 1.0
        return lambda each: (
            each.error <= most_error and self.candidates.within(each.assessment, share, 0)
        )

    def _schemes(self) -> list[Candidate]:
        self._note("Comparing ways to lay out the integer layers")
        plain = first_recipes(self._planner, self._settings.objective)
        safer = [safeguarded(self._planner, each) for each in plain]
        found = self.candidates.price(list(dict.fromkeys([*plain, *safer])))
        usable = [each for each in found if each.cost.value < math.inf]
        platform = self._planner.platform
        if usable and self._settings.objective == "latency" and platform.is_this_machine:
            quickest = min(usable, key=lambda each: each.cost.value)
            modest = quickest.cost.value > _WORTH_PROFILING
            if modest and (trimmed := self._without_slow_layers(quickest.recipe)):
                found += self.candidates.price([trimmed])
        return sorted(
            (each for each in found if each.cost.beats_float), key=lambda each: each.cost.value
        )

    def _without_slow_layers(self, recipe: Recipe) -> Recipe | None:
        planner = self._planner
        try:
            times = self._trials.layer_times(None), self._trials.layer_times(planner.plan(recipe))
        except TrialFailedError:
            return None
        slow = faster_in_float(planner.network, planner.place(recipe), planner.statistics, *times)
        trimmed = replace(recipe, slow=slow)
        return trimmed if slow and planner.place(trimmed).precisions else None

    def _best(self, schemes: Sequence[Candidate], goal: Goal) -> Candidate | None:
        best, missed = None, []
        for scheme in schemes:
            if not scheme.may_replace(best):
                break
            candidate = self.candidates.assess(scheme.recipe)
            clear = goal(candidate) and self.candidates.seems_safe(candidate.assessment)
            if not clear and not candidate.failure and not self._is_hopeless(candidate, schemes):
                candidate = self._recovered(candidate, best)
            if goal(candidate):
                best = candidate if candidate.beats(best) else best
            elif not candidate.failure:
                missed.append(candidate)
        if self._planner.platform.integers_only:
            missed = [each for each in missed if each.recipe.scheme.fallback.computes_in_integers]
        missed.sort(key=lambda each: each.error)
        if missed and (best is None or not best.may_beat(missed[0])):
            best = self._better_by_fallback(missed[0], goal, best)
        # A layer that even the fallback's 8-bit weights ruin needs a scheme that ends in float.
        to_float = next((m for m in missed if m.recipe.scheme.fallback is Precision.FLOAT), None)
        if best is None and to_float is not None and to_float is not missed[0]:
            best = self._better_by_fallback(to_float, goal, None)
        return best

    def _better_by_fallback(
        self, base: Candidate, goal: Goal, best: Candidate | None
    ) -> Candidate | None:
        fallbacks = self._fallback.fallbacks(base, goal, best)
        return (
            fallbacks
            if fallbacks and fallbacks.cost.beats_float and fallbacks.beats(best)
            else best
        )

    def _is_hopeless(self, candidate: Candidate, schemes: Sequence[Candidate]) -> bool:
        """Recovery gains a few decibels, so it is wasted on a scheme that is far behind another."""
        if self.candidates.within(candidate.assessment, 1.5, -2.5):
            return False
        rivals = [each for each in schemes if each.cost.value < 1.15 * candidate.cost.value]
        least = min(self.candidates.proxy_error(each.recipe) for each in rivals)
        is_ruined = not self.candidates.within(candidate.assessment, 8, -2)
        return self.candidates.proxy_error(candidate.recipe) > (1.5 if is_ruined else 4) * least

    def _recovered(self, candidate: Candidate, leader: Candidate | None) -> Candidate:
        """Try each change that costs no latency in turn, and keep those that help."""
        self._note(f"Recovering accuracy ({candidate.recipe.scheme.name})")
        best = candidate.recipe
        changes: list[Callable[[Recovery], Recovery]] = [
            *(_setting(ranges=method) for method in self._settings.ranges),
            _setting(equalize=False),
            _setting(correct_bias=False),
            _setting(compensate=True),
        ]
        if leader is not None:  # what suited one scheme will suit its neighbour
            changes = [_setting(**vars(leader.recipe.recovery))]
        for change in changes:
            trial = replace(best, recovery=change(best.recovery))
            bar = _HELPS if trial.recovery.compensate else _CLEARLY_HELPS
            if self.candidates.proxy_error(trial) < bar * self.candidates.proxy_error(best):
                best = trial
        recovered = self.candidates.assess(best)
        return candidate if recovered.failure else recovered


def _setting(**values: object) -> Callable[[Recovery], Recovery]:
    return lambda recovery: replace(recovery, **values)  # type: ignore[arg-type]
