"""The whole search, on models whose true costs and drops are known."""

from dataclasses import replace

import numpy as np
import pytest

from narrowgauge.search.frontier import cheapest_within, points_of
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.trials import LayerTimes, OutOfTimeError
from tests.search import simulation
from tests.search.simulation import LIMIT, SCHEME, Simulation


@pytest.mark.parametrize("layers", [14, 40])
def test_it_ends_within_three_percent_of_the_best_in_nine_runs_of_ten(layers):
    close = []
    for model in (Simulation(seed, layers) for seed in range(30)):
        found = next(model.search().finalists()).recipe
        assert model.true_drop(found) <= 1.15 * LIMIT  # three standard errors
        close.append(model.true_cost(found) <= 1.03 * model.best_cost())
    assert np.mean(close) >= 0.9


@pytest.mark.parametrize("seed", range(3))
def test_each_finalist_has_less_error_than_the_one_before(seed):
    model = Simulation(seed)
    drops = [model.true_drop(each.recipe) for each in model.search().finalists()]
    assert len(drops) == 3
    assert drops[1] < 0.85 * drops[0]
    assert drops[2] < 0.45 * drops[1]


def test_strict_leaves_room_for_the_bound():
    model = Simulation(0)
    assert model.true_drop(next(model.search(strict=True).finalists()).recipe) < 0.6 * LIMIT


def test_a_model_that_is_clearly_within_takes_one_short_trial():
    model = Simulation(0)
    model.errors, model.in_integers = model.errors / 100, 0.3 * model.in_float
    assert not next(model.search().finalists()).recipe.choices
    assert model.scored <= 24 + 48 + 96


def test_a_layer_that_is_faster_in_float_is_left_there():
    model = Simulation(0)
    model.errors, model.in_integers = model.errors / 100, 0.5 * model.in_float
    model.in_integers[3] = model.in_float[3] + 2
    assert next(model.search().finalists()).recipe.of("fallback") == {"layer3": "speed"}


def test_when_time_runs_out_nothing_that_misses_is_offered():
    model = Simulation(0)
    model.errors *= 10

    def too_late(*_):
        raise OutOfTimeError

    model.layer_times, search = too_late, model.search()
    assert list(search.finalists()) == []
    assert search.ran_out_of_time


def test_the_frontier_tells_what_other_limits_would_buy():
    misses = []
    for model in map(Simulation, range(10)):
        next((search := model.search()).finalists())
        for limit in (0.5, 2, 3):
            point = cheapest_within(points_of(search, {}), [limit], 1)
            assert model.true_drop(point.recipe) < 1.5 * limit
            misses.append(abs(point.cost / model.true_cost(point.recipe) - 1))
    assert np.mean(misses) < 0.04


def test_a_profile_that_is_far_off_still_ends():
    model = Simulation(0)
    times = model.layer_times

    def busy(recipe):
        found = times(recipe)
        return LayerTimes({name: ms * (9 if recipe else 1) for name, ms in found.layers.items()}, 0)

    model.layer_times = busy
    assert all(model.true_drop(each.recipe) <= 1.15 * LIMIT for each in model.search().finalists())


def test_a_noisier_scheme_gets_its_turn_where_the_exact_one_gains_too_little():
    exact = replace(SCHEME, name="exact")

    class TwoSchemes(Simulation):
        def true_cost(self, recipe):
            cost = super().true_cost(recipe)
            return 0.9 + 0.15 * cost if recipe.scheme == exact else cost

        def true_drop(self, recipe):
            return super().true_drop(recipe) * (0.9 if recipe.scheme == exact else 1)

    model = TwoSchemes(0)
    model.in_integers, model.errors = (
        0.3 * model.in_float,
        5 * model.in_float / model.in_float.sum(),
    )
    search = Search(
        [Recipe(exact), Recipe(SCHEME)], model.planning.moves, model, SearchSettings((LIMIT,))
    )
    assert model.true_cost(next(search.finalists()).recipe) < 0.9


def test_an_interrupted_search_never_offers_what_the_holdout_turned_down():
    first = next((search := Simulation(0).search()).finalists())
    assert search.best_so_far([]) == first
    assert search.best_so_far([first.recipe]) != first


@pytest.mark.parametrize(("share", "winner"), [(0.99, "static"), (0.95, "other")])
def test_another_scheme_must_clearly_beat_the_platforms_first(monkeypatch, share, winner):
    monkeypatch.setattr(simulation, "CLOCK_NOISE", 0)

    class TwoSchemes(Simulation):
        def true_cost(self, recipe):
            return super().true_cost(recipe) * (1 if recipe.scheme == SCHEME else share)

    model = TwoSchemes(0)
    model.errors, model.in_integers = model.errors / 100, 0.3 * model.in_float
    starts = [Recipe(SCHEME), Recipe(replace(SCHEME, name="other"))]
    search = Search(starts, model.planning.moves, model, SearchSettings((LIMIT,)))
    assert next(search.finalists()).recipe.scheme.name == winner
