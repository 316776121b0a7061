"""Choosing integer regions by measured time, conversions included, as a minimum cut."""

from collections import defaultdict

import numpy as np

from narrowgauge.quantize.network import Network
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.statistics import Statistics
from narrowgauge.quantize.work import converted_tensors
from narrowgauge.search.trials import LayerTimes

_INTEGER, _FLOAT = 0, 1
_MILLISECONDS_PER_ELEMENT = (5e-7, 3e-6)
"""Bounds on a conversion's cost, since a profile may hold few conversions to learn it from."""
_MILLISECONDS_PER_CONVERSION = 0.005
_WORTH_DIVIDING = 0.97
"""A smaller saving is what a profile's noise would promise anyway."""


def faster_in_float(
    network: Network,
    placement: Placement,
    statistics: Statistics,
    in_float: LayerTimes,
    in_integers: LayerTimes,
) -> frozenset[str]:
    """The layers that the cheapest division of the network puts back in float."""
    from scipy.sparse import csgraph, csr_array  # slow to import

    movable = [name for name, each in placement.precisions.items() if each.computes_in_integers]
    node = {name: index for index, name in enumerate(movable, start=2)}
    converted = sum(statistics[name].size for name in converted_tensors(network, placement))
    rate = np.clip(in_integers.conversions / max(converted, 1), *_MILLISECONDS_PER_ELEMENT)

    # An edge is paid for when its tail runs in integers and its head in float.
    edges: dict[tuple[int, int], float] = defaultdict(float)
    for name, index in node.items():
        edges[_INTEGER, index] += in_float.layers.get(name, 0.0)
        edges[index, _FLOAT] += in_integers.layers.get(name, 0.0)
    for tensor in set(placement.scaled_tensors(network)) - network.constants.keys():
        producer = network.producers.get(tensor)
        maker = node[producer.name] if producer and placement.gives_integers(producer) else _FLOAT
        readers = [
            node[each.name] if placement.is_static(each) else _FLOAT
            for each in network.consumers(tensor)
        ] + [_FLOAT] * (tensor in network.outputs)
        cost = rate * statistics[tensor].size + _MILLISECONDS_PER_CONVERSION
        for reader in readers:
            if reader != maker:
                edges[maker, reader] += cost / len(readers)
                edges[reader, maker] += cost / len(readers)

    unit = max(sum(edges.values()), 1e-9) / 2**30
    capacities = np.array([round(cost / unit) for cost in edges.values()], np.int32)
    size = len(node) + 2
    graph = csr_array((capacities, tuple(np.array(list(edges)).T)), shape=(size, size))
    cheapest = csgraph.maximum_flow(graph, _INTEGER, _FLOAT)
    undivided = sum(cost for (_, head), cost in edges.items() if head == _FLOAT)
    if cheapest.flow_value * unit > _WORTH_DIVIDING * undivided:
        return frozenset()
    spare = graph - cheapest.flow
    reached = set(csgraph.breadth_first_order(spare > 0, _INTEGER, return_predecessors=False))
    return frozenset(name for name, index in node.items() if index not in reached)
