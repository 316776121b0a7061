"""Finds a minimum cut, by which layers are divided between two precisions."""

import numpy as np

from narrowgauge.graph.tensor import Array


def source_side(tails: Array, heads: Array, capacities: Array, source: int, sink: int) -> Array:
    """Return the nodes on the source's side of a minimum cut. A tie goes to the sink's side."""
    from scipy.sparse import csgraph, csr_array  # slow to import

    count = 1 + max(source, sink, tails.max(initial=0), heads.max(initial=0))
    graph = csr_array((capacities.astype(np.int32), (tails, heads)), shape=(count, count))
    spare = graph - csgraph.maximum_flow(graph, source, sink).flow
    return np.asarray(csgraph.breadth_first_order(spare > 0, source, return_predecessors=False))
