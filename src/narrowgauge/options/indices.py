"""Indices and ranges as users write them: `3-7,9`."""

import operator
import re
from collections.abc import Iterable
from pathlib import Path

from narrowgauge.errors import OptionError
from narrowgauge.graph import Graph, Subgraph
from narrowgauge.options.groups import Indices

_DASH = re.compile(r"[ \t]*(?:[-–—−]|\.\.)[ \t]*")
_SPAN = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")
_SEPARATORS = re.compile(r"""[\s,;\[\]"'\ufeff]+""")


def parse_indices(indices: Indices, what: str, count: int, place: str) -> list[int]:
    """Return the distinct indices in order. Each must be one of the `count` that `place` has."""
    spans = _spans(indices, what)
    for index in (end for span in spans for end in span):
        if not 0 <= index < count:
            has = f"{what}s 0 to {count - 1}" if count else f"no {what}s"
            raise OptionError(f"{what.capitalize()} {index} is out of range: {place} has {has}.")
    return sorted({index for first, last in spans for index in range(first, last + 1)})


def read_list(path: Path) -> str:
    """Read a file of indices, without its # comments."""
    from narrowgauge.data.text_files import read_text  # `inspect` has no use for its imports

    return re.sub(r"#.*", "", read_text(path))


def choose_subgraph(graph: Graph, index: int) -> Subgraph:
    """Return the subgraph at this index, or raise an OptionError that gives the model's range."""
    return graph.subgraphs[parse_indices(index, "subgraph", len(graph.subgraphs), "the model")[0]]


def _spans(indices: Indices, what: str) -> list[tuple[int, int]]:
    if not isinstance(indices, str):
        try:
            listed = indices if isinstance(indices, Iterable) else [indices]
            return [(index, index) for index in map(operator.index, listed)]
        except TypeError as cause:
            raise OptionError(f"Give {what}s as whole numbers, or as text like '3-7,9'.") from cause
    spans = []
    for word in filter(None, _SEPARATORS.split(_DASH.sub("-", indices))):
        match = _SPAN.fullmatch(word)
        if not match:
            raise OptionError(
                f"{word[:40]!r} is not an index or a range. Write {what}s like 3-7,9, from 0 up."
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise OptionError(f"The range {word} runs backwards. Write it as {last}-{first}.")
        spans.append((first, last))
    return spans
