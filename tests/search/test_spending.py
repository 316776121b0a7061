"""A search that aims at the threshold, on classifiers whose true drops are known."""

from functools import cache

import numpy as np
import pytest

from narrowgauge.measure.classification import mean_with_unseen
from narrowgauge.measure.gate import judge
from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Ratio
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.planning import ConfigMove
from narrowgauge.search.recipes import Choice, Offer, Recipe
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.structural import pooled, proposals_from
from narrowgauge.search.trials import Assessment, Cost
from tests.measure.test_bounds import Accuracy
from tests.search.simulation import SCHEME

SITES, LEVELS, BASE_COST = 5, 8, 0.4
CHANGED = 3
"""Answers that change, for each one that is lost on balance."""


def _drop_of(harm):
    """Errors that meet do more than add up."""
    return np.minimum(0.05 + harm * (1 + harm / 5), 30)


class Cut(ConfigMove):
    name, is_structural = "cut", True

    def offers(self, base, candidates, missed):
        model = candidates.trials
        return [
            Offer(
                Choice(self.name, str(site), level),
                -model.savings[site] * level / LEVELS,
                model.guessed[site] * (level / LEVELS) ** 3 / 100,
            )
            for site in range(SITES)
            for level in range(1, LEVELS + 1)
        ]

    def apply(self, config, choices):
        return config

    def describe(self, config, choices):
        return ""


class Classifier:
    """The search's `Trials`. A sample that one candidate gets wrong, so does any noisier one."""

    def __init__(self, seed, searched):
        self.random = random = np.random.default_rng(seed)
        self.savings = 0.8 * BASE_COST * random.dirichlet(np.full(SITES, 5))
        self.harm = random.lognormal(0, 1, SITES) * random.lognormal(0.5, 0.7)
        self.guessed = self.harm * random.lognormal(0, 0.5, SITES) * random.lognormal(0, 1)
        self.searched, self.trials = random.random(searched), 0

    def true_cost(self, recipe):
        cuts = recipe.of("cut").items()
        return BASE_COST - sum(self.savings[int(site)] * level / LEVELS for site, level in cuts)

    def true_drop(self, recipe):
        cuts = recipe.of("cut").items()
        return float(_drop_of(sum(self.harm[int(at)] * (n / LEVELS) ** 3 for at, n in cuts)))

    def best_cost(self, limit):
        """Of all the models within the limit."""
        shares = np.indices([LEVELS + 1] * SITES).reshape(SITES, -1) / LEVELS
        is_within = _drop_of(self.harm @ shares**3) <= limit
        return BASE_COST - (self.savings @ shares)[is_within].max()

    def losses(self, recipe, samples):
        share = self.true_drop(recipe) / 200
        return 100.0 * (samples < (CHANGED + 1) * share) - 100.0 * (
            samples > 1 - (CHANGED - 1) * share
        )

    def costs(self, recipes):
        seen = [self.true_cost(each) * self.random.lognormal(0, 0.01) for each in recipes]
        return [Cost(each, True, Ratio(1 / each, 0.97 / each, 1.03 / each)) for each in seen]

    def assess(self, recipe, is_clear):
        self.trials, count = self.trials + 1, 24
        while True:
            losses = self.losses(recipe, self.searched[:count])
            drop = mean_with_unseen(losses, 100)
            found = Assessment(self.true_drop(recipe) / 300, (drop,), len(losses))
            if count >= len(self.searched) or is_clear(found):
                return found
            count *= 2

    def note(self, text):
        pass


@cache
def outcomes(limit, searched, held_out):
    """For each delivered model: its true drop, its speed ÷ the best one's, and if it is met."""
    found = []
    for model in (Classifier(seed, searched) for seed in range(60)):
        search = Search([Recipe(SCHEME)], [Cut(None)], model, SearchSettings((limit,)))
        holdout = model.random.random(held_out)
        for finalist, alpha in zip(search.finalists(), search.alphas, strict=False):
            losses = model.losses(finalist.recipe, holdout)
            before, after = (100.0 * each for each in (losses >= 0, losses <= 0))
            drop = Accuracy(None).drop(before.tolist(), after.tolist(), alpha)
            if verdict := judge([drop], [limit], strict=False):
                speed = model.best_cost(limit) / model.true_cost(finalist.recipe)
                found.append((model.true_drop(finalist.recipe), speed, verdict == "met"))
                break
    return np.array(found).T


SETTINGS = [(1, 200, 470), (1, 500, 2000), (3, 100, 230)]


@pytest.mark.parametrize(("limit", "searched", "held_out"), SETTINGS)
def test_it_seldom_overshoots_and_hardly_ever_with_met(limit, searched, held_out):
    drops, _, is_met = outcomes(limit, searched, held_out)
    assert len(drops) >= 57
    assert np.mean(drops > limit) <= 1 / 5
    assert np.mean((drops > limit) * is_met) <= 1 / 20
    assert drops.mean() <= limit


def test_with_enough_samples_it_comes_near_the_best():
    drops, speeds, _ = outcomes(1, 500, 2000)
    assert np.median(drops) > 0.3
    assert np.median(speeds) > 0.82


def test_the_finalists_share_five_percent_with_or_without_it():
    for moves in ([], [Cut(None)]):
        alphas = Search([Recipe(SCHEME)], moves, Classifier(0, 9), SearchSettings((1,))).alphas
        assert sum(alphas) == pytest.approx(0.05)


def test_a_noisy_drop_is_put_right_by_a_trial_with_more_error():
    unlucky = Assessment(0.01, (Estimate(3.3, 1.5),), 100)
    louder = Assessment(0.05, (Estimate(2.0, 2.0),), 100)
    assert pooled(unlucky, [unlucky, louder], [3]).estimates[0].value < 1.5
    assert pooled(louder, [unlucky, louder], [3]).estimates[0].value >= 2


def test_a_sure_drop_stays_as_it_was_measured():
    sure = Assessment(0.05, (Estimate(2.0, 0.01),), 100)
    quieter = Assessment(0.02, (Estimate(0.1, 0.001),), 100)
    assert pooled(sure, [sure, quieter], [1]).estimates[0].value == pytest.approx(2, abs=0.01)


def test_smaller_steps_come_before_the_best_trade():
    class Shrink(Cut):
        def offers(self, base, candidates, missed):
            steps = enumerate([(-0.04, 0.15), (-0.1, 0.2), (-0.18, 0.25)], 1)
            return [Offer(Choice(self.name, "0", level), *each) for level, each in steps]

    base = Candidate(Recipe(SCHEME), Cost(BASE_COST, True), Assessment(0.01, (), 100))
    proposals = proposals_from(base, Shrink(None).offers(base, None, False))
    assert [each.recipe.of("cut").get("0") for each in proposals] == [None, 1, 2, 3]
