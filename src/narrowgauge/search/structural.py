"""Spending what a model leaves of its limits on doing less work.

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
    is_clearly_over,
    load,
    suspicion,
)
from narrowgauge.search.moves import Move
from narrowgauge.search.path import Path, Proposal
from narrowgauge.search.recipes import Offer
from narrowgauge.search.trials import Assessment

FINALISTS = 2
"""The second has half the first one's error. After them come those that do all the work."""

_MARGIN = 0.25
"""Standard errors. In simulation a delivered model is then over its limit in 1 run of 12; with no
margin it is up to 1 of 6, for hardly more speed."""
_AIM = 0.9
"""Of the limits. Speed grows slowly with error, so a miss costs more than a tenth unspent."""
_LEAST_LOAD = 0.2
"""A smaller one tells little of how far the limits are."""
_REACH, _MISFIT = 8, 0.2
"""Trials tell of each other within this ratio of error, and then to about this share of a limit
for each factor of e."""
_TRIALS = 4
"""For each finalist. Each takes a refit and new statistics, and seldom are more of use."""


def spent(candidate: Candidate, limits: Sequence[float]) -> float:
    """The share of the limits that it takes, with the margin."""
    if (assessment := candidate.assessment) is None:
        return math.inf
    return max(
        load(assessment, limits, _MARGIN),
        suspicion(assessment, limits, does_less_work=True),
        assessment.excess,
    )


def pooled(one: Assessment, trials: Sequence[Assessment], limits: Sequence[float]) -> Assessment:
    """Its drops as all the trials, itself among them, tell of them.

    On a few hundred samples a drop is mostly noise, and the output error hardly any. A drop grows
    about as that error does, so each trial is scaled to this one's error.
    """
    if not 0 < one.error < math.inf:
        return one
    near = [trial for trial in trials if 1 / _REACH < trial.error / one.error < _REACH]
    scales = np.array([[one.error / assessment.error] for assessment in near])
    values, errors = np.array([each.estimates for each in near]).transpose(2, 0, 1) * scales
    doubts = errors**2 + (_MISFIT * np.log(scales) * limits) ** 2
    weights = 1 / np.maximum(doubts, 1e-12)
    # They were scored on the same samples, so their errors do not cancel.
    means = (np.average(each, axis=0, weights=weights).tolist() for each in (values, errors))
    return replace(one, estimates=tuple(map(Estimate, *means)))


def _smaller_steps(
    start: Proposal, offers: Sequence[Offer], path: list[Proposal]
) -> list[Proposal]:
    """Where any change at a site brings most of its error, the best trade is a large first step."""
    sites = {each[:2] for each in path[0].recipe.choices - start.recipe.choices} if path else set()
    steps = (
        Proposal(
            start.recipe.choosing([offer.choice]),
            start.cost + offer.cost,
            start.error + offer.error,
        )
        for offer in sorted(offers, key=lambda each: each.error)
        if sites == {offer.choice[:2]}
    )
    return [step for step in steps if path[0].cost < step.cost < start.cost]


class Walk:
    """Along the moves' proposals, steered by the measured drops."""

    def __init__(
        self,
        base: Candidate,
        moves: Sequence[Move],
        candidates: Candidates,
        limits: Sequence[float],
    ) -> None:
        self._candidates, self._limits = candidates, limits
        offers = [offer for move in moves for offer in move.offers(base, candidates, False)]
        start = Proposal(base.recipe, base.cost.value, base.error)
        path = [
            proposal
            for proposal in reversed(Path(start, offers).proposals)
            if proposal.cost < start.cost
        ]
        # Savings compound: a narrower layer has less to gain from fewer tokens.
        self.proposals = [
            start,
            *(
                proposal._replace(cost=start.cost * math.exp(proposal.cost / start.cost - 1))
                for proposal in (*_smaller_steps(start, offers, path), *path)
            ),
        ]
        """The base, and then ever cheaper ones with ever more error."""
        self._tried = [0]

    def finalists(self, ceiling: float) -> Iterator[Candidate]:
        """Those that are measured to cost clearly less than the ceiling."""
        most_error = math.inf
        for _ in range(FINALISTS):
            if not (place := self._furthest(ceiling, most_error)):
                return
            (candidate,) = self._candidates.price([self.proposals[place].recipe])
            if not candidate.cost.beats_float or candidate.cost.value * TIE >= ceiling:
                return
            yield candidate
            most_error = (candidate.error + self._candidate(0).error) / 2

    def _furthest(self, ceiling: float, most_error: float) -> int:
        """The place of the cheapest that is seen to pass."""
        costs = [proposal.cost for proposal in self.proposals]
        for left in range(_TRIALS, -1, -1):
            loads = {position: self._load(position, most_error) for position in self._tried}
            low = max(position for position in loads if loads[position] <= 1 or not position)
            high = min((position for position in loads if position > low), default=len(costs))
            worth = min(ceiling, costs[low]) / TIE**2
            between = [position for position in range(low + 1, high) if costs[position] < worth]
            if not (left and between) or (low and loads[low] > _AIM**2):
                break
            wanted = self._error_to_try(low, high, loads)
            within = [position for position in between if self.proposals[position].error <= wanted]
            if not within and low:
                break
            self._tried.append(max(within, default=between[0]))
            self._candidates.assess(self.proposals[self._tried[-1]].recipe, fully=True)
        return low

    def _error_to_try(self, low: int, high: int, loads: dict[int, float]) -> float:
        """The predicted error at which the load should come to the aim."""
        error = self.proposals[low].error
        if high not in loads:
            # The margin is most of a small load and grows more slowly, so this falls short.
            return error * _AIM / max(loads[low], _LEAST_LOAD) if low else self._halfway(low)
        if loads[high] == math.inf:
            return self._halfway(low, high)
        errors = error, self.proposals[high].error
        return float(np.interp(_AIM, (loads[low], loads[high]), errors))

    def _halfway(self, low: int, high: int = -1) -> float:
        middle = (self.proposals[low].cost + self.proposals[high].cost) / 2
        return next(proposal.error for proposal in self.proposals if proposal.cost <= middle)

    def _load(self, place: int, most_error: float) -> float:
        candidate = self._candidate(place)
        if candidate.assessment and not is_clearly_over(candidate.assessment, self._limits):
            others = [
                assessment
                for position in self._tried
                if (assessment := self._candidate(position).assessment)
            ]
            assessment = pooled(candidate.assessment, others, self._limits)
            candidate = replace(candidate, assessment=assessment)
        return max(spent(candidate, self._limits), candidate.error / (most_error or math.inf))

    def _candidate(self, place: int) -> Candidate:
        return self._candidates[self.proposals[place].recipe]
