"""A walk with few trials, as a generative model's is, whose predictions lag behind the truth."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from narrowgauge.calibration.moves.encodings import ENCODINGS, Encodings, EncodingTable
from narrowgauge.measure.metric import Estimate
from narrowgauge.platforms.encodings import INT8_BLOCKS, INT8_DYNAMIC
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.trials import Assessment, Cost

SITES, DYNAMIC, BLOCKS = 60, ENCODINGS.index(INT8_DYNAMIC), ENCODINGS.index(INT8_BLOCKS)


@pytest.mark.parametrize("unforeseen", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("seed", range(3))
def test_near_misses_do_not_end_in_float(seed, unforeseen):
    """Blocks cost a tenth more than the dynamic kernel and would pass. Float costs three times."""
    cost = np.full((SITES, len(ENCODINGS)), 1 / SITES)
    cost[:, DYNAMIC], cost[:, BLOCKS] = 0.3 / SITES, 0.33 / SITES
    error = np.full_like(cost, math.inf)
    shares = np.random.default_rng(seed).dirichlet(np.ones(SITES))
    error[:, 0], error[:, DYNAMIC], error[:, BLOCKS] = 0, 0.02 * shares, 0.001 * shares
    move = Encodings(EncodingTable(cost, error, np.zeros_like(cost)), first_guess=0.01)

    def assess(recipe, is_clear):
        kl = move.error(recipe) + 0.01 * unforeseen * np.mean(np.array(move.picks(recipe)) > 0)
        return Assessment(kl, (Estimate(100 * kl, 0.0),), 100)

    trials = SimpleNamespace(
        costs=lambda recipes: [Cost(move.cost(recipe), beats_float=True) for recipe in recipes],
        error=lambda recipe, samples: move.error(recipe),
        assess=assess,
        note=lambda text: None,
    )
    settings = SearchSettings((1,), ceiling=math.inf, most_steps=4)
    finalist = next(Search([move.start], [move], trials, settings).finalists())
    assert finalist.assessment.estimates[0].value <= 1
    assert finalist.cost.value <= 0.33
