"""Groups of samples that are no evidence apart from each other: copies, frames, one patient."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from narrowgauge.data.near_copies import Thumbnail
from narrowgauge.data.spool import Slot, Spool
from narrowgauge.graph.tensor import Array

if TYPE_CHECKING:
    from narrowgauge.data.dataset import Dataset

_NEIGHBOURS = 4
_LEAST_OUTLINE_LIKENESS = 0.6
_BLOCK = 256


def joint_groups(*datasets: "Dataset") -> list[list[int]]:
    """A group for each sample of each data set, numbered from 0 across all of them."""
    starts = np.cumsum([0, *map(len, datasets)]).tolist()
    sets = DisjointSet(range(starts[-1]))
    firsts: dict[Hashable, int] = {}
    pictures: dict[Hashable, list[tuple[int, Slot, bool, Array]]] = defaultdict(list)
    with closing(Spool()) as spool:
        for start, samples in zip(starts, datasets, strict=False):
            for index, (content, picture) in enumerate(samples.likenesses()):
                at = start + index
                if (first := firsts.setdefault(("content", content), at)) != at:
                    sets.merge(first, at)
                elif picture and (small := Thumbnail.of(picture.pixels)):
                    kept = at, spool.put(small.pixels), small.is_photograph, small.outline()
                    pictures[picture.rest].append(kept)
            for names in samples.group_names():
                for at, name in enumerate(names, start):
                    if name:
                        sets.merge(firsts.setdefault(("name", name), at), at)
        for comparable in pictures.values():
            _join_near_copies(comparable, spool, sets)
    numbers: dict[int, int] = {}
    groups = [numbers.setdefault(sets[at], len(numbers)) for at in range(starts[-1])]
    return [groups[start:end] for start, end in pairwise(starts)]


def _join_near_copies(
    pictures: Sequence[tuple[int, Slot, bool, Array]], spool: Spool, sets: "DisjointSet[int]"
) -> None:
    places, slots, photographs, outlines = zip(*pictures, strict=True)
    stacked = np.array(outlines, np.float32)
    thumbnail = lru_cache(1024)(lambda n: Thumbnail(spool.get(slots[n]), photographs[n]))

    def join(a: int, b: int) -> bool:
        if sets.connected(places[a], places[b]) or not thumbnail(a).is_near(thumbnail(b)):
            return False
        return sets.merge(places[a], places[b])

    # Frames come in order, and may have moved further than outlines allow for.
    for n in np.flatnonzero((stacked[:-1] * stacked[1:]).sum(1) > 0):
        join(int(n), int(n) + 1)
    # Copies crowd each other out of the nearest few, so whatever found one looks again.
    searching = list(range(len(places)))
    while searching:
        pairs = _nearest(stacked, searching, np.array([sets[at] for at in places]))
        searching = sorted({a for a, b in pairs if join(a, b)})


def _nearest(outlines: Array, rows: list[int], group: Array) -> Iterator[tuple[int, int]]:
    """For each of these rows, the few most like it that lie in other groups."""
    for start in range(0, len(rows), _BLOCK):
        block = np.array(rows[start : start + _BLOCK])
        likeness = outlines[block] @ outlines.T
        likeness[group[block, None] == group] = -1
        for _ in range(_NEIGHBOURS):
            best = np.arange(len(block)), likeness.argmax(1)
            close = likeness[best] >= _LEAST_OUTLINE_LIKENESS
            yield from zip(block[close].tolist(), best[1][close].tolist(), strict=True)
            likeness[best] = -1
