"""Works out what other thresholds would buy, from a finished search."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from narrowgauge.search.candidates import TIE, trusted_drops
from narrowgauge.search.path import Proposal
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search


class Point(NamedTuple):
    """A model on the frontier, with its measured or predicted cost and drops."""

    recipe: Recipe
    cost: float
    drops: tuple[float, ...]
    """The drop in each guarded metric."""


def points_of(search: Search, checked: Mapping[Recipe, Point]) -> list[Point]:
    """List the search's models.

    The holdout's figures come first, then the search's, then guesses.
    """
    measured = {
        candidate.recipe: Point(
            candidate.recipe, candidate.cost.value, trusted_drops(candidate.assessment)
        )
        for candidate in search.candidates.tried()
        if candidate.assessment
    } | dict(checked)
    predicted = {}
    for base, *proposals in search.walks.values():
        anchors = [
            proposal
            for proposal in (base, *proposals)
            if proposal.recipe in measured and proposal.error
        ]
        shifts = {
            proposal.cost: measured[proposal.recipe].cost - proposal.cost
            for proposal in (base, *proposals)
            if proposal.recipe in measured and measured[proposal.recipe].cost < math.inf
        }
        # A promise of both less cost and less error counts only once it has been timed.
        for proposal in proposals if anchors else ():
            if proposal.cost > base.cost or proposal.error > base.error:
                # Correct its predicted cost as the nearest cheaper timed proposal was.
                cheaper = [cost for cost in shifts if cost <= proposal.cost]
                shift = shifts.get(max(cheaper, default=base.cost), 0.0)
                predicted[proposal.recipe] = _predicted(proposal, shift, anchors, measured)
    timed = {recipe: point for recipe, point in measured.items() if point.cost < math.inf}
    # A candidate that recovery improved on has its successor's cost, and only luck can make its
    # drop lower.
    tried = search.candidates.tried()
    replaced = {a.recipe for a in tried for b in tried if a.cost is b.cost and a.error > b.error}
    return [
        point
        for point in (predicted | timed).values()
        if point.recipe not in replaced.intersection(timed).difference(checked)
    ]


def _predicted(
    proposal: Proposal, shift: float, anchors: Sequence[Proposal], measured: Mapping[Recipe, Point]
) -> Point:
    """Predict a proposal's drops from the nearest measured one, scaled by their output errors."""
    anchor = min(anchors, key=lambda known: abs(known.cost - proposal.cost))
    growth = proposal.error / anchor.error
    drops = (drop * growth if growth else 0.0 for drop in measured[anchor.recipe].drops)
    return Point(proposal.recipe, proposal.cost + shift, tuple(drops))


def cheapest_within(
    points: Sequence[Point], limits: Sequence[float], ceiling: float
) -> Point | None:
    """Return the cheapest point within the limits, if it is clearly cheaper than the ceiling."""
    within = [
        point
        for point in points
        if 0 < point.cost * TIE < ceiling
        and all(drop <= limit for drop, limit in zip(point.drops, limits, strict=True))
    ]
    return min(within, key=lambda point: point.cost, default=None)
