"""What is known of each Recipe that has been tried, and the one order in which they are chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from narrowgauge.measure.timing import RESOLUTION
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, TrialFailedError, Trials

TIE = 1 + RESOLUTION
"""Costs that are closer than this cannot be told apart."""
PROXY_SAMPLES = 24
"""Enough to compare output errors, which vary little from one sample to the next."""
_FEWEST_TO_PASS = 96
"""In fewer samples, a model that changes three answers in a hundred may well change none."""
_CLEAR = 2.5
"""Standard errors. A race looks at its scores several times, so the usual two would be too few."""
_INAUDIBLE = 1e-4
"""At 40 dB hardly an answer changes, so still less error is worth no time."""
_LOUD = 0.1
"""At 10 dB a model is seldom still right, so a small drop on few samples is more likely luck."""
_MEANT = 1.0
"""Standard errors enough for one that does less work: a smaller picture is always that loud."""

_UNKNOWN = Cost(math.inf, beats_float=False)


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    cost: Cost = _UNKNOWN
    assessment: Assessment | None = None
    failure: str | None = None

    @property
    def error(self) -> float:
        return self.assessment.error if self.assessment else math.inf

    @property
    def rank(self) -> float:
        """Lower is better. A tie in time is worth 10 dB, and one in size is worth half the time."""
        if self.cost.size and self.cost.speedup:
            return float(self.cost.value / TIE ** math.log2(self.cost.speedup.value))
        return float(self.cost.value * TIE ** math.log10(max(self.error, _INAUDIBLE)))


def load(assessment: Assessment | None, limits: Sequence[float], errors: float = 0) -> float:
    """The largest share of its limit that a drop takes, with that many standard errors added."""
    if assessment is None:
        return math.inf
    drops = (estimate.value + errors * estimate.standard_error for estimate in assessment.estimates)
    return max(
        drop / limit if limit else math.inf if drop > 0 else 0.0
        for drop, limit in zip(drops, limits, strict=True)
    )


def suspicion(
    assessment: Assessment, limits: Sequence[float], does_less_work: bool = False
) -> float:
    """Above 1 where the outputs are very noisy, and no drop is clearly within to clear them."""
    return min(
        assessment.error / _LOUD, load(assessment, limits, _MEANT if does_less_work else _CLEAR)
    )


def trusted_drops(assessment: Assessment) -> tuple[float, ...]:
    """The least limits that it would pass: its drops, with a margin where it is very noisy."""
    if assessment.excess > 1:
        return (math.inf,) * len(assessment.estimates)
    errors = _CLEAR if assessment.error > _LOUD else 0
    return tuple(
        estimate.value + errors * estimate.standard_error for estimate in assessment.estimates
    )


def is_clearly_within(assessment: Assessment | None, limits: Sequence[float]) -> bool:
    """Whether more samples would be unlikely to show a drop over its limit."""
    enough = assessment is not None and assessment.samples >= _FEWEST_TO_PASS
    return enough and load(assessment, limits, _CLEAR) <= 1


def is_clearly_over(assessment: Assessment | None, limits: Sequence[float]) -> bool:
    """Whether more samples would be unlikely to bring every drop within its limit."""
    return load(assessment, limits, -_CLEAR) > 1


class Candidates:
    """Measures each thing once."""

    def __init__(self, trials: Trials, limits: Sequence[float]) -> None:
        self.trials = trials
        self._limits = limits
        self._known: dict[Recipe, Candidate] = {}
        self._errors: dict[tuple[Recipe, int], float] = {}

    def __getitem__(self, recipe: Recipe) -> Candidate:
        return self._known.get(recipe) or Candidate(recipe)

    def tried(self) -> list[Candidate]:
        """In the order of their first trials."""
        return list(self._known.values())

    def price(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Measure the costs that are not yet known."""
        new = [r for r in dict.fromkeys(recipes) if self[r].cost is _UNKNOWN]
        new = [each for each in new if not self[each].failure]
        for recipe, found in zip(new, self.trials.costs(new) if new else (), strict=True):
            self._record(recipe, found)
        return [self[each] for each in recipes]

    def assess(self, recipe: Recipe, cost: Cost | None = None, fully: bool = False) -> Candidate:
        """Score it until its drop is clearly within or over. `cost` spares it a timing.

        `fully` goes on where it is clearly within, to tell how much room is left.
        """
        if self[recipe].assessment is None and not self[recipe].failure:
            try:
                self._record(recipe, self.trials.assess(recipe, partial(self._is_clear, fully)))
            except TrialFailedError as failure:
                self._record(recipe, failure)
        if cost and self[recipe].cost is _UNKNOWN and not self[recipe].failure:
            self._record(recipe, cost)
        return self[recipe]

    def proxy_error(self, recipe: Recipe, samples: int = PROXY_SAMPLES) -> float:
        """The output error on a few samples; infinite if it does not run."""
        if (key := (recipe, samples)) not in self._errors:
            try:
                self._errors[key] = self.trials.error(recipe, samples)
            except TrialFailedError:
                self._errors[key] = math.inf
        return self._errors[key]

    def note_failure(self, recipe: Recipe, failure: TrialFailedError) -> None:
        """Of a finalist that crashed or hung after its trials."""
        self._record(recipe, failure)

    def _record(self, recipe: Recipe, found: Cost | Assessment | TrialFailedError) -> None:
        if isinstance(found, Cost):
            self._known[recipe] = replace(self[recipe], cost=found)
        elif isinstance(found, Assessment):
            self._known[recipe] = replace(self[recipe], assessment=found)
        else:
            self._known[recipe] = Candidate(recipe, failure=str(found))

    def _is_clear(self, fully: bool, found: Assessment) -> bool:
        is_within = not fully and is_clearly_within(found, self._limits)
        return is_within or is_clearly_over(found, self._limits)
