"""The path of proposals, against every Recipe that the offers can make."""

from itertools import pairwise, product

import numpy as np
import pytest

from narrowgauge.search.path import Path, Proposal
from narrowgauge.search.recipes import Choice, Offer, Recipe
from tests.search.simulation import SCHEME

BASE = Proposal(Recipe(SCHEME), 0.5, 1.0)


def chain(costs, errors, border):
    sites = "abcdefgh"[: len(costs)]
    borders = [
        {e: border for e in sites[max(at - 1, 0) : at + 2] if e != s} for at, s in enumerate(sites)
    ]
    rows = zip(sites, costs, errors, borders, strict=True)
    return [Offer(Choice("move", site, 1), *rest) for site, *rest in rows]


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ((-0.1, 0.05, 0.05, 0.05, 0.05), "a"),
        ((0.05, 0.05, -0.015, 0.05, 0.05), ""),  # two more conversions cost more than it saves
        ((0.05, 0.05, -0.1, 0.05, 0.05), "c"),
        ((-0.05, -0.05, 0.01, -0.05, -0.05), "abcde"),
    ],
)
def test_the_cheapest_division_counts_conversions(costs, expected):
    cheapest = Path(BASE, chain(costs, [0] * 5, 0.01)).cheapest()
    assert "".join(cheapest.recipe.of("move")) == expected


@pytest.mark.parametrize("seed", range(10))
def test_for_each_price_of_error_the_path_holds_the_best(seed):
    random = np.random.default_rng(seed)
    costs, errors = random.uniform(-0.02, 0.1, 8), -random.dirichlet(np.ones(8))
    taken = np.array(list(product((0, 1), repeat=8)))
    all_costs = BASE.cost + taken @ costs + 0.01 * np.abs(np.diff(taken)).sum(axis=1)
    proposals = Path(BASE, chain(costs, errors, 0.01)).proposals
    assert all(a.cost < b.cost and a.error > b.error for a, b in pairwise(proposals))
    for price in np.geomspace(0.01, 100, 20):
        least = np.min(all_costs + price * (BASE.error + taken @ errors))
        assert min(e.cost + price * e.error for e in proposals) == pytest.approx(least, abs=1e-6)


def test_a_site_takes_one_of_its_offers():
    shares = {0.75: (-0.1, 0.1), 0.5: (-0.2, 0.5), 0.25: (-0.3, 2)}
    offers = [Offer(Choice("prune", "block", kept), *change) for kept, change in shares.items()]
    chosen = [each.recipe.of("prune").get("block") for each in Path(BASE, offers).proposals]
    assert chosen == [0.25, 0.5, 0.75, None]
