"""Choosing integer regions from measured times."""

import numpy as np
import pytest

from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.statistics import describe
from narrowgauge.search.regions import faster_in_float
from narrowgauge.search.trials import LayerTimes

NAMES = "abcde"
CHAIN = Network(
    tuple(
        Layer(name, "Conv", Role.WEIGHTED, (f"t{at}",), (f"t{at + 1}",))
        for at, name in enumerate(NAMES)
    ),
    ("t0",),
    ("t5",),
)


@pytest.mark.parametrize(
    ("integer_times", "expected"),
    [
        ((2, 0.5, 0.5, 0.5, 0.5), "a"),
        ((0.5, 0.5, 1.15, 0.5, 0.5), ""),  # two more conversions would cost more than it saves
        ((0.5, 0.5, 2, 0.5, 0.5), "c"),
        ((1.02, 0.5, 0.5, 0.5, 0.5), ""),  # within a profile's noise
        ((1.5, 1.5, 0.9, 1.5, 1.5), "abcde"),
    ],
)
def test_the_cheapest_division_counts_conversions(integer_times, expected):
    placement = Placement(dict.fromkeys(NAMES, Precision.INT8), frozenset(), {})
    statistics = {f"t{at}": describe(np.ones(100_000)) for at in range(6)}
    in_float = LayerTimes(dict.fromkeys(NAMES, 1.0), 0)
    in_integers = LayerTimes(dict(zip(NAMES, integer_times, strict=True)), conversions=0.2)
    assert faster_in_float(CHAIN, placement, statistics, in_float, in_integers) == set(expected)
