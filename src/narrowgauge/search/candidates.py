"""Keeps what is known of each Recipe that has been tried, and ranks the candidates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from narrowgauge.measure.timing import RESOLUTION
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, TrialFailedError, Trials

TIE = 1 + RESOLUTION
"""Two costs whose ratio is below this cannot be told apart."""
PROXY_SAMPLES = 24
"""This many samples suffice to compare output errors, which vary little between samples."""
_FEWEST_TO_PASS = 96
"""In fewer samples, a model that changes three answers in a hundred may well change none."""
_CLEAR = 2.5
"""A drop is clear of its limit at this many standard errors.

The usual two would be too few, because the search looks at the same scores several times.
"""
_NEGLIGIBLE_ERROR = 1e-4
"""At this output error (an SQNR of 40 dB) hardly an answer changes, so less is worth no time."""
_LOW_SQNR_ERROR = 0.1
"""At this output error (an SQNR of 10 dB) a model is seldom still right, so a small drop on few
samples is probably luck.
"""
_CLEAR_IF_STRUCTURAL = 1.0
"""This many standard errors clear a structural move, for which a low SQNR is normal."""

_UNKNOWN = Cost(math.inf, beats_float=False)


@dataclass(frozen=True)
class Candidate:
    """A Recipe with whatever has been measured of it."""

    recipe: Recipe
    cost: Cost = _UNKNOWN
    assessment: Assessment | None = None
    failure: str | None = None

    @property
    def error(self) -> float:
        """Return the output error, which is infinite until the candidate has been scored."""
        return self.assessment.error if self.assessment else math.inf

    @property
    def rank(self) -> float:
        """Return a sort key, lowest first, that breaks near ties in cost.

        For latency, a tenth of the output error makes up for one tie. For size, half the time does.
        """
        if self.cost.size and self.cost.speedup:
            return float(self.cost.value / TIE ** math.log2(self.cost.speedup.value))
        return float(self.cost.value * TIE ** math.log10(max(self.error, _NEGLIGIBLE_ERROR)))


def budget_used(assessment: Assessment | None, limits: Sequence[float], errors: float = 0) -> float:
    """Return the largest drop ÷ its limit, after adding `errors` standard errors to each drop."""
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
    """Return more than 1 where the SQNR is low and the drops are not clearly within limits."""
    return min(
        assessment.error / _LOW_SQNR_ERROR,
        budget_used(assessment, limits, _CLEAR_IF_STRUCTURAL if does_less_work else _CLEAR),
    )


def trusted_drops(assessment: Assessment) -> tuple[float, ...]:
    """Return the smallest limits that the candidate would pass, with a margin at a low SQNR."""
    if assessment.excess > 1:
        return (math.inf,) * len(assessment.estimates)
    errors = _CLEAR if assessment.error > _LOW_SQNR_ERROR and not assessment.rules_out_luck else 0
    return tuple(
        estimate.value + errors * estimate.standard_error for estimate in assessment.estimates
    )


def is_clearly_within(assessment: Assessment | None, limits: Sequence[float]) -> bool:
    """Say whether more samples would be unlikely to show a drop over its limit."""
    enough = assessment is not None and assessment.samples >= _FEWEST_TO_PASS
    return enough and budget_used(assessment, limits, _CLEAR) <= 1


def is_clearly_over(assessment: Assessment | None, limits: Sequence[float]) -> bool:
    """Say whether more samples would be unlikely to bring every drop within its limit."""
    return budget_used(assessment, limits, -_CLEAR) > 1


class Candidates:
    """Measures the cost and the accuracy of Recipes on demand, and each of them only once."""

    def __init__(self, trials: Trials, limits: Sequence[float]) -> None:
        self.trials = trials
        self._limits = limits
        self._known: dict[Recipe, Candidate] = {}
        self._errors: dict[tuple[Recipe, int], float] = {}

    def __getitem__(self, recipe: Recipe) -> Candidate:
        return self._known.get(recipe) or Candidate(recipe)

    def tried(self) -> list[Candidate]:
        """List the candidates in the order of their first trials."""
        return list(self._known.values())

    def price(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Measure the costs that are not yet known."""
        new = [r for r in dict.fromkeys(recipes) if self[r].cost is _UNKNOWN]
        new = [recipe for recipe in new if not self[recipe].failure]
        for recipe, cost in zip(new, self.trials.costs(new) if new else (), strict=True):
            self._record(recipe, cost)
        return [self[recipe] for recipe in recipes]

    def assess(self, recipe: Recipe, cost: Cost | None = None, fully: bool = False) -> Candidate:
        """Score a Recipe until its drop is clearly within its limit, or clearly over it.

        A given `cost` spares it a timing. With `fully`, scoring goes on when the drop is clearly
        within, to tell how much room is left.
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
        """Return the output error on a few samples, or infinity if the model does not run."""
        if (key := (recipe, samples)) not in self._errors:
            try:
                self._errors[key] = self.trials.error(recipe, samples)
            except TrialFailedError:
                self._errors[key] = math.inf
        return self._errors[key]

    def note(self, recipe: Recipe, cost: Cost, assessment: Assessment) -> Candidate:
        """Record a candidate that a move has measured in its own way."""
        self._known[recipe] = Candidate(recipe, cost, assessment)
        return self[recipe]

    def note_failure(self, recipe: Recipe, failure: TrialFailedError) -> None:
        """Record that a finalist failed after its trials, so that it is not proposed again."""
        self._record(recipe, failure)

    def _record(self, recipe: Recipe, measured: Cost | Assessment | TrialFailedError) -> None:
        if isinstance(measured, Cost):
            self._known[recipe] = replace(self[recipe], cost=measured)
        elif isinstance(measured, Assessment):
            self._known[recipe] = replace(self[recipe], assessment=measured)
        else:
            self._known[recipe] = Candidate(recipe, failure=str(measured))

    def _is_clear(self, fully: bool, assessment: Assessment) -> bool:
        is_within = not fully and is_clearly_within(assessment, self._limits)
        return is_within or is_clearly_over(assessment, self._limits)
