"""The exact rewrites that work on a Source's blocks, by the names that Plans store."""

from collections.abc import Callable, Collection
from functools import partial

from narrowgauge.graph.editor import Editor
from narrowgauge.passes.padding import inputs_to_trim, packing_sites, skip_padding, trim_padding
from narrowgauge.passes.queries import narrow_queries, single_query_sites
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.source import Source

TRIM_PADDING, SKIP_PADDING = "trim-padding", "skip-padding"

_Pass = Callable[[Editor, Network], object]

# Stored Plans name these and rely on their results: change one only under a new name.
_REWRITES: dict[str, tuple[_Pass, _Pass]] = {
    "select-query-early": (single_query_sites, narrow_queries),
    TRIM_PADDING: (inputs_to_trim, trim_padding),
    SKIP_PADDING: (packing_sites, skip_padding),
}
"""For each rewrite, the function that finds its places and the one that makes it."""


def rewritten(source: Source, names: Collection[str]) -> Source:
    """Apply those of these rewrites that have a place in the model."""
    for name, (find, make) in _REWRITES.items():
        if name in names and find(source.view(), source.network):
            source = source.edited(partial(_made, make, source.network), name)
    return source


def ignores_padding(names: Collection[str]) -> bool:
    """Say whether one of these rewrites spares the model its padding."""
    return TRIM_PADDING in names or SKIP_PADDING in names


def _made(make: _Pass, network: Network, editor: Editor) -> None:
    make(editor, network)
