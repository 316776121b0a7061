"""Places a graph's nodes in rows, with few crossing edges."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

NODE_WIDTH, NODE_HEIGHT = 148, 28

_MOST_NODES = 4000
_COLUMN, _ROW, _MARGIN = 164, 46, 16

Point = tuple[int, int]


def laid_out(inputs: Sequence[Sequence[int]]) -> dict[str, Any] | None:
    """Return each node's centre and each edge's points in pixels, or None to draw no graph."""
    if len(inputs) > _MOST_NODES or find_spec("fast_sugiyama") is None:
        return None
    from fast_sugiyama import from_edges

    edges = sorted(
        {(source, position) for position, sources in enumerate(inputs) for source in sources}
    )
    linked = {node for edge in edges for node in edge}
    # The library numbers its bends from the count of linked nodes, so nodes go by name.
    named = [(f"n{source}", f"n{target}") for source, target in edges]
    nodes: dict[int, Point] = {}
    paths: list[list[Point]] = []
    top = _MARGIN + NODE_HEIGHT // 2
    parts = (
        from_edges(named, vertex_spacing=100, dummy_vertices=True, dummy_size=0.1) if named else []
    )
    for positions, _, _, links in parts:
        points = _in_pixels(dict(positions), top)
        nodes |= {
            int(node[1:]): position for node, position in points.items() if isinstance(node, str)
        }
        paths += _paths(list(links or ()), points)
        top = max(y for _, y in points.values()) + _ROW
    for node in sorted(set(range(len(inputs))) - linked):
        nodes[node] = (_MARGIN + NODE_WIDTH // 2, top)
        top += _ROW
    right = max(x for x, _ in (*nodes.values(), *(point for path in paths for point in path)))
    return {
        "nodes": [nodes[position] for position in range(len(inputs))],
        "edges": paths,
        "node": (NODE_WIDTH, NODE_HEIGHT),
        "size": (right + NODE_WIDTH // 2 + _MARGIN, top - _ROW + NODE_HEIGHT // 2 + _MARGIN),
    }


def _in_pixels(positions: dict[Any, tuple[float, float]], top: int) -> dict[Any, Point]:
    """Convert the layout library's coordinates into pixels."""
    left = min(x for x, _ in positions.values())
    rows = {
        y: row for row, y in enumerate(sorted({y for _, y in positions.values()}, reverse=True))
    }
    start = _MARGIN + NODE_WIDTH // 2
    return {
        node: (start + round((x - left) * _COLUMN / 100), top + rows[y] * _ROW)
        for node, (x, y) in positions.items()
    }


def _paths(links: Sequence[tuple[Any, Any]], points: dict[Any, Point]) -> list[list[Point]]:
    """Join the library's links, which stop at each bend, into one path for each edge."""
    following = defaultdict(list)
    for source, target in links:
        following[source].append(target)
    paths = []
    for source, target in links:
        if isinstance(source, str):
            path = [source, target]
            while not isinstance(path[-1], str):
                path.append(following[path[-1]][0])
            paths.append([points[node] for node in path])
    return paths
