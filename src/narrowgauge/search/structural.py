"""Uses what a quantized model leaves of its limits for structural moves, such as pruning.

This aims at the limits, so it keeps a margin: a drop that is within them only by luck would be
the usual outcome otherwise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.measure.metric import Estimate
from narrowgauge.search.candidates import (
    TIE,
    Candidate,
    Candidates,
    budget_used,
    is_clearly_over,
    suspicion,
)
from narrowgauge.search.path import Path, Proposal
from narrowgauge.search.recipes import Offer
from narrowgauge.search.trials import Assessment

FINALISTS = 2
"""The second finalist has half the first one's added error. Unpruned finalists come after them."""

_MARGIN = 0.25
"""This many standard errors are added to each drop.

In simulation a delivered model is then over its limit in 1 run of 12. With no margin it is up to 1
of 6, for hardly more speed.
"""
_AIM = 0.9
"""The walk aims at this share of the limits.

Speed grows slowly with error, so a miss costs more than an unused tenth does.
"""
_LEAST_BUDGET_USED = 0.2
"""A trial that uses less of the limits than this tells little about how far they are."""
_REACH, _MISFIT = 8, 0.2
"""Trials whose errors are within a factor of _REACH inform each other.

Each factor of e between them adds _MISFIT of a limit to the uncertainty.
"""
_TRIALS = 4
"""Each finalist gets this many trials. A trial takes a refit and new statistics, so is slow."""


def budget_with_margin(candidate: Candidate, limits: Sequence[float]) -> float:
    """Return the share of the limits that the candidate uses, with the safety margin."""
    if (assessment := candidate.assessment) is None:
        return math.inf
    return max(
        budget_used(assessment, limits, _MARGIN),
        suspicion(assessment, limits, does_less_work=True),
        assessment.excess,
    )


def pooled(one: Assessment, trials: Sequence[Assessment], limits: Sequence[float]) -> Assessment:
    """Estimate one trial's drops from all the trials, itself included.

    On a few hundred samples a drop is mostly noise, and the output error hardly any. A drop grows
    about as that error does, so each trial is scaled to this one's error.
    """
    if not 0 < one.error < math.inf:
        return one
    near = [trial for trial in trials if 1 / _REACH < trial.error / one.error < _REACH]
    scales = np.array([[one.error / assessment.error] for assessment in near])
    values, errors = np.array([trial.estimates for trial in near]).transpose(2, 0, 1) * scales
    doubts = errors**2 + (_MISFIT * np.log(scales) * limits) ** 2
    weights = 1 / np.maximum(doubts, 1e-12)
    # They were scored on the same samples, so their errors do not cancel.
    means = (np.average(column, axis=0, weights=weights).tolist() for column in (values, errors))
    return replace(one, estimates=tuple(map(Estimate, *means)))


def _smaller_steps(
    start: Proposal, offers: Sequence[Offer], path: list[Proposal]
) -> list[Proposal]:
    """List single offers that are gentler than the path's first step.

    Where any change at a site brings most of its error, the best trade is a large first step, and a
    tight threshold would otherwise have nothing to try.
    """
    sites = (
        {choice[:2] for choice in path[0].recipe.choices - start.recipe.choices} if path else set()
    )
    steps = (
        Proposal(
            start.recipe.choosing([offer.choice]),
            start.cost + offer.cost,
            start.error + offer.error,
        )
        for offer in sorted(offers, key=lambda candidate_offer: candidate_offer.error)
        if sites == {offer.choice[:2]}
    )
    return [step for step in steps if path[0].cost < step.cost < start.cost]


def proposals_from(base: Candidate, offers: Sequence[Offer]) -> list[Proposal]:
    """List the base, and then ever cheaper proposals with ever more error."""
    start = Proposal(base.recipe, base.cost.value, base.error)
    path = [step for step in reversed(Path(start, offers).proposals) if step.cost < start.cost]
    # Savings compound: a narrower layer has less to gain from fewer tokens.
    cheaper = (
        proposal._replace(cost=start.cost * math.exp(proposal.cost / start.cost - 1))
        for proposal in (*_smaller_steps(start, offers, path), *path)
    )
    return [start, *cheaper]


class Walk:
    """Walks along the structural moves' proposals, steered by the measured drops."""

    def __init__(
        self, proposals: list[Proposal], candidates: Candidates, limits: Sequence[float]
    ) -> None:
        self.proposals, self._candidates, self._limits = proposals, candidates, limits
        self._tried = [0]

    def finalists(self, ceiling: float) -> Iterator[Candidate]:
        """Yield the finalists that are measured to cost clearly less than the ceiling."""
        most_error = math.inf
        for _ in range(FINALISTS):
            if not (position := self._furthest(ceiling, most_error)):
                return
            (candidate,) = self._candidates.price([self.proposals[position].recipe])
            if not candidate.cost.beats_float or candidate.cost.value * TIE >= ceiling:
                return
            yield candidate
            most_error = (candidate.error + self._candidate(0).error) / 2

    def _furthest(self, ceiling: float, most_error: float) -> int:
        """Run trials, and return the position of the cheapest proposal that is seen to pass."""
        costs = [proposal.cost for proposal in self.proposals]
        for left in range(_TRIALS, -1, -1):
            budgets_used = {
                position: self._budget_used(position, most_error) for position in self._tried
            }
            low = max(
                position for position in budgets_used if budgets_used[position] <= 1 or not position
            )
            high = min(
                (position for position in budgets_used if position > low), default=len(costs)
            )
            worth = min(ceiling, costs[low]) / TIE**2
            between = [position for position in range(low + 1, high) if costs[position] < worth]
            if not (left and between) or (low and budgets_used[low] > _AIM**2):
                break
            wanted = self._error_to_try(low, high, budgets_used)
            within = [position for position in between if self.proposals[position].error <= wanted]
            if not within and low:
                break
            self._tried.append(max(within, default=between[0]))
            self._candidates.assess(self.proposals[self._tried[-1]].recipe, fully=True)
        return low

    def _error_to_try(self, low: int, high: int, budgets_used: dict[int, float]) -> float:
        """Return the predicted error at which the share of the limits used should reach the aim."""
        error = self.proposals[low].error
        if high not in budgets_used:
            # The margin is most of a small share and grows more slowly, so this guess falls short.
            return (
                error * _AIM / max(budgets_used[low], _LEAST_BUDGET_USED)
                if low
                else self._halfway(low)
            )
        if budgets_used[high] == math.inf:
            return self._halfway(low, high)
        errors = error, self.proposals[high].error
        return float(np.interp(_AIM, (budgets_used[low], budgets_used[high]), errors))

    def _halfway(self, low: int, high: int = -1) -> float:
        """Return the error of the proposal whose cost lies halfway between these two."""
        middle = (self.proposals[low].cost + self.proposals[high].cost) / 2
        return next(proposal.error for proposal in self.proposals if proposal.cost <= middle)

    def _budget_used(self, position: int, most_error: float) -> float:
        """Return the share of the limits that a tried proposal uses, pooled with other trials."""
        candidate = self._candidate(position)
        if candidate.assessment and not is_clearly_over(candidate.assessment, self._limits):
            others = [
                assessment
                for position in self._tried
                if (assessment := self._candidate(position).assessment)
            ]
            assessment = pooled(candidate.assessment, others, self._limits)
            candidate = replace(candidate, assessment=assessment)
        return max(
            budget_with_margin(candidate, self._limits), candidate.error / (most_error or math.inf)
        )

    def _candidate(self, position: int) -> Candidate:
        return self._candidates[self.proposals[position].recipe]
