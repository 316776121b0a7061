"""Counting operations, for platforms that cannot be timed."""

from itertools import pairwise

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import Layer, Network, Role, Weights
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.statistics import describe
from narrowgauge.quantize.work import counted_cost

INT8, IN_INT16 = Precision.INT8, Precision.INT16_ACTIVATIONS


def cost(width, *precisions):
    """Of a chain of square matrix products."""
    names = [f"t{index}" for index in range(len(precisions) + 1)]
    weights = Weights("w", (width, width), 0, 1, lambda: np.eye(width))
    layers = tuple(
        Layer(after, "MatMul", Role.WEIGHTED, (before,), (after,), Kind.MATMUL, weights=weights)
        for before, after in pairwise(names)
    )
    placement = Placement(dict(zip(names[1:], precisions, strict=True)), frozenset(), {})
    statistics = {name: describe(np.ones((1, width), np.float32)) for name in names}
    return counted_cost(Network(layers, (names[0],), (names[-1],)), placement, statistics)


def test_dynamic_layers_pay_for_converting_their_inputs():
    assert cost(4, Precision.DYNAMIC) > 1
    assert cost(256, *[INT8] * 4) < cost(256, *[Precision.DYNAMIC] * 4) < 1


def test_16_bits_cost_more_and_so_does_each_change_of_width():
    together, apart = (
        cost(64, IN_INT16, IN_INT16, INT8, INT8),
        cost(64, IN_INT16, INT8, IN_INT16, INT8),
    )
    assert cost(64, *[INT8] * 4) < together < apart
