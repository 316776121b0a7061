"""Choosing a cascade's stages and gates, in a world where the true drops are known."""

import numpy as np
import pytest
from scipy.special import softmax

from narrowgauge.calibration.moves.cascade import _AIMS
from narrowgauge.search import cascading
from narrowgauge.search.cascading import StageRun, exits_of, frontier, gaps_of, scale_to_labels

NOISE_BY_COST = {1.0: 0.0, 0.5: 0.5, 0.25: 1.0}


def world(count=20_000):
    """Models whose logits are those of a calibrated one, with more noise the cheaper they are."""
    rng = np.random.default_rng(0)
    truth = 3 * rng.normal(size=(count, 10))
    beliefs = 100 * softmax(truth, axis=1)
    runs = []
    for cost, noise in NOISE_BY_COST.items():
        logits = truth + noise * rng.normal(size=truth.shape)
        losses = beliefs.max(axis=1) - beliefs[np.arange(count), logits.argmax(axis=1)]
        runs.append(StageRun(cost, gaps_of(logits), losses))
    return runs


def true_drop(cascade, runs):
    own = [runs[number] for number in cascade.stages]
    exits = exits_of([run.gaps for run in own], cascade.least_gaps)
    return np.choose(exits, [run.losses for run in own]).mean()


def test_a_sample_leaves_at_the_first_stage_that_is_sure_and_nan_never_is():
    gaps = np.array([[3, 1, 1, np.nan], [0, 2, 1, 2], [0, 0, 0, 0]])
    assert exits_of(list(gaps), [2, 2]).tolist() == [0, 1, 2, 1]


def test_the_frontier_trades_cost_for_drop_within_the_slowest_path():
    runs = world(2000)
    cascades = frontier(runs, [0], plain_cost=1)
    assert all(np.diff([cascade.cautious_drop for cascade in cascades]) < 0)
    assert cascades[0].cost < 0.3 < cascades[-1].cost
    for cascade in cascades:
        assert sum(runs[number].cost for number in cascade.stages) <= cascading.SLOWEST_PATH
        assert cascade.drop.value == pytest.approx(true_drop(cascade, runs))


def test_the_choice_from_few_samples_seldom_overshoots_and_still_spends_the_limit():
    runs, drops = world(), []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        some = rng.choice(len(runs[0].gaps), 250)
        seen = [StageRun(run.cost, run.gaps[some], run.losses[some]) for run in runs]
        cascades, luck = frontier(seen, [0], 1), rng.normal(0, 0.8)  # that of a holdout of 300
        finalists = (next(c for c in cascades if c.cautious_drop <= aim) for aim in _AIMS)
        true_drops = (true_drop(finalist, runs) for finalist in finalists)
        drops.append(next((drop for drop in true_drops if drop + luck <= 1), 0))
    assert np.mean(np.array(drops) > 1) <= 1 / 12
    assert np.mean(drops) > 0.3


@pytest.mark.parametrize(("count", "low", "high"), [(30, 0.7, 1.3), (20_000, 1.9, 2.05)])
def test_labels_move_the_scale_as_far_as_their_number_warrants(count, low, high):
    rng = np.random.default_rng(0)
    predicted = np.full((1, count), 5.0)
    shown = 100.0 * (rng.permutation(count) < count / 10)[None]
    assert low < scale_to_labels(predicted, shown) < high


def test_a_stage_that_goes_on_from_an_exit_costs_only_the_rest():
    whole, other, early = world(2000)
    runs = [whole, other, early._replace(hands_over_to=frozenset([0]))]
    cascades = frontier(runs, [0], plain_cost=1, only_exits=True)
    assert {cascade.stages for cascade in cascades} == {(2, 0)}
    for cascade in cascades:
        passed_on = np.mean(early.gaps < cascade.least_gaps[0])
        assert cascade.cost == pytest.approx(0.25 + 0.75 * passed_on)
