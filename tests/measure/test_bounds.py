"""`met` is honest and useful, by the search's own rule and its own shares of the error rate."""

from functools import cache

import numpy as np
import pytest
from scipy import stats

from narrowgauge.measure.bounds import pseudo_values, upper_bound
from narrowgauge.measure.classification import TopK
from narrowgauge.measure.embeddings import Cosine
from narrowgauge.measure.gate import judge
from narrowgauge.measure.metric import MeanMetric
from narrowgauge.search.search import Search, SearchSettings
from tests.measure import worlds

RUNS = 1000
SLACK = 2 * np.sqrt(0.05 * 0.95 / RUNS)


class Accuracy(TopK):
    """Top-1, whose records are simply 0 and 100."""

    _values = MeanMetric._values


@cache
def paired_drop(count, worse, better, alpha):
    reference, candidate = np.full((2, count), 100.0)
    candidate[:worse], reference[worse : worse + better] = 0, 0
    return Accuracy(None).drop(reference.tolist(), candidate.tolist(), alpha)


def simulated(rng, count, true_drop, disagreeing, alpha):
    shares = np.array([disagreeing + true_drop, disagreeing - true_drop]) / 200
    worse, better, _ = rng.multinomial(count, [*shares, 1 - shares.sum()])
    return paired_drop(count, worse, better, alpha)


def verdict_is_met(rng, count, true_drop, disagreeing, strict):
    for alpha in Search([], [], None, SearchSettings((1,))).alphas:
        drop = simulated(rng, count, true_drop, disagreeing, alpha)
        if verdict := judge([drop], [1], strict):
            return verdict == "met"
    return False


@pytest.mark.parametrize(
    ("count", "disagreeing"), [(50, 1.01), (50, 5), (500, 1.01), (500, 5), (5000, 1.01), (5000, 2)]
)
def test_met_is_rare_just_past_the_threshold(count, disagreeing):
    """The worst case: under --strict every finalist gets its turn, and each errs on its own."""
    rng = np.random.default_rng(count)
    said = [verdict_is_met(rng, count, 1.01, disagreeing, strict=True) for _ in range(RUNS)]
    assert np.mean(said) <= 0.05 + SLACK


def test_met_is_usual_well_within_the_threshold():
    rng = np.random.default_rng(0)
    assert np.mean([verdict_is_met(rng, 5000, 0.3, 2, strict=False) for _ in range(RUNS)]) >= 0.9


@pytest.mark.parametrize(("count", "worse"), [(50, 0), (500, 0), (500, 3), (5000, 40)])
@pytest.mark.parametrize("alpha", [0.04, 0.005])
def test_it_is_clopper_pearson_when_no_pair_improves(count, worse, alpha):
    exact = 100 * stats.beta.ppf(1 - alpha, worse + 1, count - worse)
    assert paired_drop(count, worse, 0, alpha).bound == pytest.approx(exact, rel=0.03)


def test_a_skewed_continuous_metric_is_covered_and_can_be_met_with_200_samples():
    rng, cosine = np.random.default_rng(0), Cosine([])
    losses = rng.lognormal(-0.5, 1, (100, 200))  # with a mean of 1
    bounds = np.array([cosine.drop([100.0] * 200, list(100 - each)).bound for each in losses])
    assert np.mean(bounds < 1) <= 0.05
    assert np.median(bounds) < 1.35


@pytest.mark.parametrize("name", worlds.WORLDS)
def test_the_bound_of_a_whole_set_covers_the_true_drop(name):
    missed, true_drop, mean_bound = worlds.coverage(name, count=30, runs=60, size=1200)
    assert 0 < true_drop < mean_bound
    assert missed <= 0.05 + 2 * np.sqrt(0.05 * 0.95 / 60)


def test_grouping_close_values_keeps_the_bound():
    rng = np.random.default_rng(0)
    values = rng.exponential(size=300)
    plain = np.quantile(rng.dirichlet(np.ones(301), 20_000) @ np.append(values, 9), 0.96)
    assert upper_bound(values, 9, 0.04) == pytest.approx(plain, abs=0.005)


def test_the_pseudo_values_of_a_mean_are_its_terms():
    values = np.random.default_rng(0).normal(size=30)
    found = pseudo_values(lambda keep: values[keep].mean(), np.arange(30), 200)
    assert np.sort(found) == pytest.approx(np.sort(values))


@pytest.mark.parametrize(("worse", "better"), [(0, 0), (3, 2), (5, 4)])
def test_the_samples_said_to_settle_it_do_so_narrowly(worse, better):
    needed = Accuracy(None).samples_to_settle(paired_drop(200, worse, better, 0.04), 200, 1)
    times = needed / 200
    bound = paired_drop(needed, round(worse * times), round(better * times), 0.04).bound
    assert 0.85 < bound < 1.08


def test_no_number_of_samples_settles_a_drop_past_the_threshold():
    assert Accuracy(None).samples_to_settle(paired_drop(200, 3, 0, 0.04), 200, 1) is None
