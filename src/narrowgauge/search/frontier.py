"""What other thresholds would buy, from the candidates and proposals of a finished search."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from narrowgauge.search.candidates import TIE, trusted_drops
from narrowgauge.search.path import Proposal
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search


class Point(NamedTuple):
    recipe: Recipe
    cost: float
    drops: tuple[float, ...]
    """In each guarded metric."""


def points_of(search: Search, checked: Mapping[Recipe, Point]) -> list[Point]:
    """A figure from the holdout replaces the search's, which replaces a prediction."""
    measured = {
        candidate.recipe: Point(
            candidate.recipe, candidate.cost.value, trusted_drops(candidate.assessment)
        )
        for candidate in search.candidates.tried()
        if candidate.assessment
    } | dict(checked)
    predicted = {}
    for base, *proposals in search.walks.values():
        anchors = [each for each in (base, *proposals) if each.recipe in measured and each.error]
        shifts = {
            each.cost: measured[each.recipe].cost - each.cost
            for each in (base, *proposals)
            if each.recipe in measured and measured[each.recipe].cost < math.inf
        }
        # A promise of both less cost and less error counts only once it has been timed.
        for proposal in proposals if anchors else ():
            if proposal.cost > base.cost or proposal.error > base.error:
                # It gains no more than the dearest timed one before it turned out to.
                shift = shifts[
                    max((cost for cost in shifts if cost <= proposal.cost), default=base.cost)
                ]
                predicted[proposal.recipe] = _predicted(proposal, shift, anchors, measured)
    timed = {recipe: point for recipe, point in measured.items() if point.cost < math.inf}
    # What recovery has replaced differs from its successor only by the luck of its samples.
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
    """Drops are taken to grow with the output error, from the nearest that were measured."""
    anchor = min(anchors, key=lambda each: abs(each.cost - proposal.cost))
    growth = proposal.error / anchor.error
    drops = (drop * growth if growth else 0.0 for drop in measured[anchor.recipe].drops)
    return Point(proposal.recipe, proposal.cost + shift, tuple(drops))


def cheapest_within(
    points: Sequence[Point], limits: Sequence[float], ceiling: float
) -> Point | None:
    """None where nothing within the limits is clearly cheaper than the ceiling."""
    within = [
        point
        for point in points
        if 0 < point.cost * TIE < ceiling
        and all(drop <= limit for drop, limit in zip(point.drops, limits, strict=True))
    ]
    return min(within, key=lambda point: point.cost, default=None)
