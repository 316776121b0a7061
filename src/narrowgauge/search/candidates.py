"""What is known of each Recipe that has been tried, so that nothing is measured twice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from narrowgauge.graph import Kind
from narrowgauge.measure.timing import Ratio
from narrowgauge.platforms.table import Objective
from narrowgauge.quantize.planner import Planner, Recipe, Recovery
from narrowgauge.quantize.work import counted_cost, work_shares
from narrowgauge.search.trials import Assessment, TrialFailedError, Trials

PROXY_SAMPLES = 24
"""Samples enough to compare output errors, which vary little from one sample to the next."""

_TIE = 1.02
_PRICE_OF_SAFETY, _SAFER = 1.04, 0.5
"""Unless the drop is clearly small, this much more cost is paid for this share of the error."""
_ENOUGH_TO_BE_SAFE = 300
"""In fewer samples, a model that changes one answer in a hundred often changes none."""
_MATMUL_SHARE = 0.05


@dataclass(frozen=True)
class Cost:
    value: float
    """On the objective, as a share of the float model's."""
    beats_float: bool
    speedup: Ratio | None = None
    size: int | None = None


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    cost: Cost
    assessment: Assessment | None = None
    failure: str | None = None
    is_safe: bool = False
    """Whether its drop is clearly small."""

    @property
    def error(self) -> float:
        return self.assessment.error if self.assessment else math.inf

    def may_beat(self, other: "Candidate | None") -> bool:
        return other is None or self.cost.value <= other.cost.value * _TIE

    def may_replace(self, other: "Candidate | None") -> bool:
        """By its cost alone, before its error is known."""
        if other is None or other.is_safe:
            return self.may_beat(other)
        return self.cost.value <= other.cost.value * _PRICE_OF_SAFETY

    def _is_safer(self, other: "Candidate") -> bool:
        return not other.is_safe and self.may_replace(other) and self.error < _SAFER * other.error

    def beats(self, other: "Candidate | None") -> bool:
        """By the objective; on a tie by speed, and then by error."""
        if other is None or self._is_safer(other):
            return True
        if other._is_safer(self):
            return False
        if not other.may_beat(self):
            return True
        if not self.may_beat(other):
            return False
        mine, theirs = self.cost.speedup, other.cost.speedup
        if (
            self.cost.size
            and mine
            and theirs
            and (mine.low > theirs.high or theirs.low > mine.high)
        ):
            return mine.value > theirs.value
        return self.error < other.error


_UNUSABLE = Cost(math.inf, beats_float=False)


def first_recipes(planner: Planner, objective: Objective) -> list[Recipe]:
    """The platform's starts that suit this model, without those that come to the same."""
    shares = work_shares(planner.network, planner.statistics)
    in_matmuls = sum(
        shares[each.name] for each in planner.network.layers if each.kind is Kind.MATMUL
    )
    distinct: dict[object, Recipe] = {}
    for scheme in planner.platform.schemes[objective]:
        if in_matmuls >= _MATMUL_SHARE or not scheme.needs_matmuls:
            placement = planner.place(Recipe(scheme))
            if placement.precisions:
                scheme_key = (*placement.precisions.items(), placement.float_outputs, scheme.smooth)
                distinct.setdefault(scheme_key, Recipe(scheme))
    return list(distinct.values())


def safeguarded(planner: Planner, recipe: Recipe) -> Recipe:
    """With the layers raised that the statistics alone show to be ruinous."""
    if planner.platform.integers_only:
        return recipe
    safer = replace(recipe, fallbacks=planner.fragile_layers(recipe.scheme))
    return safer if planner.place(safer).precisions else recipe


class Candidates:
    def __init__(
        self, planner: Planner, trials: Trials, objective: Objective, limits: Sequence[float]
    ) -> None:
        self._planner = planner
        self._trials = trials
        self._objective = objective
        self._limits = limits
        self._costs: dict[Recipe, Cost] = {}
        self._assessments: dict[Recipe, Assessment] = {}
        self._errors: dict[tuple[Recipe, int], float] = {}
        self._failures: dict[Recipe, str] = {}

    def __getitem__(self, recipe: Recipe) -> Candidate:
        failure = self._failures.get(recipe)
        cost = _UNUSABLE if failure else self._costs.get(_without_recovery(recipe), _UNUSABLE)
        assessment = self._assessments.get(recipe)
        enough = assessment is not None and assessment.samples >= _ENOUGH_TO_BE_SAFE
        return Candidate(recipe, cost, assessment, failure, enough and self.seems_safe(assessment))

    def tried(self) -> list[Candidate]:
        return [self[each] for each in {**self._costs, **self._assessments, **self._failures}]

    def price(self, recipes: Sequence[Recipe]) -> list[Candidate]:
        """Recovery costs nothing, so a layout is priced once."""
        new = {
            _without_recovery(each): each
            for each in recipes
            if _without_recovery(each) not in self._costs
        }
        speedups: Sequence[Ratio | TrialFailedError | None] = [None] * len(new)
        if new and self._planner.platform.is_this_machine:
            speedups = self._trials.speedups([partial(self._planner.plan, r) for r in new.values()])
        for (scheme_key, recipe), speedup in zip(new.items(), speedups, strict=True):
            try:
                if isinstance(speedup, TrialFailedError):
                    raise speedup
                self._costs[scheme_key] = self._cost(recipe, speedup)
            except TrialFailedError as failure:
                self._costs[scheme_key], self._failures[recipe] = _UNUSABLE, str(failure)
        return [self[recipe] for recipe in recipes]

    def assess(self, recipe: Recipe) -> Candidate:
        if recipe not in self._assessments and recipe not in self._failures:
            try:
                plan = self._planner.plan(recipe)
                self._assessments[recipe] = self._trials.assess(plan, self._is_clear)
            except TrialFailedError as failure:
                self._failures[recipe] = str(failure)
        return self[recipe]

    def proxy_error(self, recipe: Recipe, samples: int = PROXY_SAMPLES) -> float:
        """The output error on a few samples."""
        if (key := (recipe, samples)) not in self._errors:
            try:
                self._errors[key] = self._trials.error(self._planner.plan(recipe), samples)
            except TrialFailedError:
                self._errors[key] = math.inf
        return self._errors[key]

    def within(self, assessment: Assessment | None, share: float, errors: float) -> bool:
        """Whether each drop, plus that many standard errors, is within that share of its limit."""
        return assessment is not None and all(
            estimate.value + errors * estimate.standard_error <= share * limit
            for estimate, limit in zip(assessment.estimates, self._limits, strict=True)
        )

    def seems_safe(self, assessment: Assessment | None) -> bool:
        return self.within(assessment, 0.5, 2)

    def _is_clear(self, assessment: Assessment) -> bool:
        # A few samples in which no answer changed say little, so a pass takes more than a failure.
        passes = assessment.samples >= 4 * PROXY_SAMPLES and self.within(assessment, 0.5, 3)
        return passes or not self.within(assessment, 1.5, -2.5)

    def _cost(self, recipe: Recipe, speedup: Ratio | None) -> Cost:
        planner = self._planner
        compulsory = planner.platform.integers_only
        if self._objective == "size":
            size = self._trials.size(planner.plan(recipe))
            share = size / self._trials.size(None)
            return Cost(share, compulsory or share * _TIE < 1, speedup, size)
        if speedup is not None:
            return Cost(1 / speedup.value, compulsory or speedup.faster, speedup)
        share = counted_cost(planner.network, planner.place(recipe), planner.statistics)
        return Cost(share, compulsory or share * _TIE < 1)


def _without_recovery(recipe: Recipe) -> Recipe:
    return replace(recipe, recovery=Recovery())
