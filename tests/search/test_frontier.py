"""What other thresholds would buy."""

from types import SimpleNamespace

import pytest

from narrowgauge.search.frontier import Point, points_of
from narrowgauge.search.path import Proposal


def test_a_walk_whose_cheapest_models_were_never_scored_still_has_a_frontier():
    walk = [Proposal("base", 0.3, 8.0), Proposal("guess", 0.4, 4.0), Proposal("winner", 0.5, 2.0)]
    search = SimpleNamespace(walks={"base": walk}, candidates=SimpleNamespace(tried=list))
    points = points_of(search, {"winner": Point("winner", 0.55, (1.0,))})
    assert points == [Point("guess", pytest.approx(0.4), (2.0,)), Point("winner", 0.55, (1.0,))]
