"""Turns offers into proposals: for each λ, the Recipe with the least cost + λ·error."""

from collections.abc import Container, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.minimum_cut import source_side
from narrowgauge.search.candidates import TIE
from narrowgauge.search.recipes import Choice, Offer, Recipe

_NONE = -1
"""This index picks no offer, so that the site stays as it is."""


class Proposal(NamedTuple):
    """A Recipe, with the cost and error that the offers predict for it."""

    recipe: Recipe
    cost: float
    error: float


class Path:
    """Finds the best trades of cost against error, by Lagrangian relaxation.

    Internally a Recipe is an array of picks, which holds the index of an offer for each site.
    """

    def __init__(self, base: Proposal, offers: Sequence[Offer], resolution: float = 0.0) -> None:
        """Between two proposals whose costs differ by less than `resolution`, none is sought.

        A site's borders are those of its last offer.
        """
        self.base, self._offers, self._resolution = base, offers, resolution
        by_site = {offer.choice[:2]: offer for offer in offers}
        sites = {site: index for index, site in enumerate(by_site)}
        self._sites = np.array([sites[offer.choice[:2]] for offer in offers], int)
        self._costs = np.array([*(offer.cost for offer in offers), 0.0])
        self._errors = np.array([*(offer.error for offer in offers), 0.0])
        # Sites with no offer never change. One more, which comes last, stands for them all.
        self._count = len(sites) + 1
        borders = [
            (sites[move, site], sites.get((move, other), len(sites)), cost)
            for (move, site), offer in by_site.items()
            for other, cost in offer.borders.items()
        ]
        tails, heads, self._border_costs = np.array(borders).reshape(-1, 3).T
        self._tails, self._heads = tails.astype(int), heads.astype(int)

    def cheapest(self) -> Proposal:
        """Return the proposal with the least cost, whatever its error."""
        return self._proposal(self._least(1, 0))

    @cached_property
    def proposals(self) -> list[Proposal]:
        """List the proposals from the cheapest to the most accurate, each with less error."""
        first, last = self._least(1, 0), self._least(0, 1)
        hull = [first, *self._between(first, last), last]
        # One costly site can open a gap in the hull that no λ fills. Mixtures with that site held
        # fixed fill it.
        filling = [
            np.where(low != high, end, picks)
            for low, high in pairwise(hull)
            if self._cost(high) > self._cost(low) * TIE
            for end in (low, high)
            for picks in hull
        ]
        improving: list[Array] = []
        for picks in sorted(
            [*hull, *filling], key=lambda mixture: (self._cost(mixture), self._error(mixture))
        ):
            if not improving or self._error(picks) < self._error(improving[-1]):
                improving.append(picks)
        return list(map(self._proposal, improving))

    def cheapest_without_one(self, recipe: Recipe, needed: Container[Choice]) -> Proposal | None:
        """Return the cheapest Recipe that undoes one offer of this one, unless that is needed."""
        taken = [
            position
            for position, offer in enumerate(self._offers)
            if offer.choice in recipe.choices
        ]
        picks = np.full(self._count, _NONE)
        picks[self._sites[taken]] = taken
        spare = (position for position in taken if self._offers[position].choice not in needed)
        fewer = min(
            (np.where(picks == position, _NONE, picks) for position in spare),
            key=self._cost,
            default=None,
        )
        return None if fewer is None else self._proposal(fewer)

    def _between(self, low: Array, high: Array) -> list[Array]:
        """List the corners of the convex hull between two others.

        At the λ for which those two tie, any corner between them beats both.
        """
        added_cost, removed_error = (
            self._cost(high) - self._cost(low),
            self._error(low) - self._error(high),
        )
        if added_cost <= self._resolution or removed_error <= 0:
            return []
        middle = self._least(removed_error, added_cost)
        if not self._cost(low) < self._cost(middle) < self._cost(high):
            return []
        return [*self._between(low, middle), middle, *self._between(middle, high)]

    def _least(self, per_cost: float, per_error: float) -> Array:
        """Return the picks that minimize this weighted sum of cost and error."""
        values = per_cost * self._costs + per_error * self._errors
        best = np.full(self._count, _NONE)
        best_last = np.argsort(-values[:-1], kind="stable")
        best[self._sites[best_last]] = best_last  # of a site's offers, the last one written stays
        changed = values[best] < 0
        if per_cost and self._border_costs.any():
            changed = _minimum_cut(
                values[best], self._tails, self._heads, per_cost * self._border_costs
            )
        return np.where(changed, best, _NONE)

    def _cost(self, picks: Array) -> float:
        crossed = (picks[self._tails] != _NONE) & (picks[self._heads] == _NONE)
        return self.base.cost + float(self._costs[picks].sum() + self._border_costs[crossed].sum())

    def _error(self, picks: Array) -> float:
        return max(self.base.error + float(self._errors[picks].sum()), 0.0)

    def _proposal(self, picks: Array) -> Proposal:
        choices = (self._offers[index].choice for index in picks[picks != _NONE])
        return Proposal(self.base.recipe.choosing(choices), self._cost(picks), self._error(picks))


def _minimum_cut(values: Array, tails: Array, heads: Array, costs: Array) -> Array:
    """Choose the sites to change by a minimum cut, counting each border between changed and not."""
    # The changed sites are those on the source's side. The last site never is, so it is the sink.
    source, sink, sites = len(values), len(values) - 1, np.arange(len(values))
    tails = np.concatenate([tails, np.where(values < 0, source, sites)])
    heads = np.concatenate([heads, np.where(values < 0, sites, sink)])
    costs = np.concatenate([costs, np.abs(values)])
    capacities = costs / costs.sum() * np.iinfo(np.int32).max
    return np.isin(sites, source_side(tails, heads, capacities, source, sink))
