"""Groups samples that are not independent evidence, such as copies or a video's frames."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from narrowgauge.data.spool import Slot, Spool
from narrowgauge.graph.tensor import Array

if TYPE_CHECKING:
    from narrowgauge.data.dataset import Dataset

_NEIGHBOURS = 4
_LEAST_OUTLINE_LIKENESS = 0.6
_BLOCK = 256

_OUTLINE_SIDE = 8
_SMALLEST_SIDE = 24
"""Below this, different samples can be as alike as copies are."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LEAST_LIKENESS = 0.7
_MOST_LOCAL_CHANGE = 0.1
_MOST_OVERALL_CHANGE = 0.35
_LEAST_FINE_DETAIL = 0.12


def joint_groups(*datasets: "Dataset") -> list[list[int]]:
    """Number the group of each sample of each data set, from 0 across all of them."""
    starts = np.cumsum([0, *map(len, datasets)]).tolist()
    sets = DisjointSet(range(starts[-1]))
    firsts: dict[Hashable, int] = {}
    images: dict[Hashable, list[tuple[int, Slot, bool, Array]]] = defaultdict(list)
    with closing(Spool()) as spool:
        for start, samples in zip(starts, datasets, strict=False):
            for index, (content, image) in enumerate(samples.likenesses()):
                position = start + index
                if (first := firsts.setdefault(("content", content), position)) != position:
                    sets.merge(first, position)
                elif image and (small := Thumbnail.of(image.pixels)):
                    kept = position, spool.put(small.pixels), small.is_photograph, small.outline()
                    images[image.rest].append(kept)
            for names in samples.group_names():
                for position, name in enumerate(names, start):
                    if name:
                        sets.merge(firsts.setdefault(("name", name), position), position)
        for comparable in images.values():
            _join_near_copies(comparable, spool, sets)
    numbers: dict[int, int] = {}
    groups = [numbers.setdefault(sets[position], len(numbers)) for position in range(starts[-1])]
    return [groups[start:end] for start, end in pairwise(starts)]


def _join_near_copies(
    images: Sequence[tuple[int, Slot, bool, Array]], spool: Spool, sets: "DisjointSet[int]"
) -> None:
    """Merge the groups of images that are near copies of each other."""
    places, slots, photographs, outlines = zip(*images, strict=True)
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
        pairs = _nearest(stacked, searching, np.array([sets[position] for position in places]))
        searching = sorted({a for a, b in pairs if join(a, b)})


def _nearest(outlines: Array, rows: list[int], group: Array) -> Iterator[tuple[int, int]]:
    """Pair each of these rows with the few most like it that lie in other groups."""
    for start in range(0, len(rows), _BLOCK):
        block = np.array(rows[start : start + _BLOCK])
        likeness = outlines[block] @ outlines.T
        likeness[group[block, None] == group] = -1
        for _ in range(_NEIGHBOURS):
            best = np.arange(len(block)), likeness.argmax(1)
            close = likeness[best] >= _LEAST_OUTLINE_LIKENESS
            yield from zip(block[close].tolist(), best[1][close].tolist(), strict=True)
            likeness[best] = -1


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """A grey version of an image, of 4,096 pixels."""

    pixels: Array
    is_photograph: bool
    """If it is not, as with text or a digit on a plain ground, one stroke makes another sample."""

    @classmethod
    def of(cls, image: Array) -> Self | None:
        """Shrink an image of height, width and channels. Return None if only exact copies count."""
        height, width, channels = image.shape
        if min(height, width) < _SMALLEST_SIDE or channels > 4:
            return None
        image = image.astype(np.float32, copy=False)
        grey = image[..., :3] @ _LUMA if channels >= 3 else image.mean(2)
        shape = (256, 16) if width > 8 * height else (128, 32) if width > 2.5 * height else (64, 64)
        shrinks = width >= shape[0] and height >= shape[1]
        small = cv2.resize(
            grey, shape, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
        )
        if not 0 < small.std() < np.inf:
            return None
        detailed = (small - _blurred(small, 1)).std() >= _LEAST_FINE_DETAIL * small.std()
        return cls(small, bool(detailed) and width <= 4 * height and _is_photograph(grey))

    def outline(self) -> Array:
        """Return a short unit vector, by which likely copies are found among many."""
        coarse = cv2.resize(self.pixels, (_OUTLINE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        return _unit(
            _unit(coarse - coarse.mean()) + 1.5 * _unit(coarse - _blurred(coarse, 1))
        ).ravel()

    @cached_property
    def _detail(self) -> Array:
        """Return the edges, about equally strong, so that a frame or a horizon cannot decide."""
        edges = _blurred(self.pixels, 0.8) - _blurred(self.pixels, 2.5)
        strength = np.sqrt(_blurred(edges**2, 2.5))
        return np.asarray(edges / (strength + 0.3 * strength.mean() + 1e-20), np.float32)

    def is_near(self, other: "Thumbnail") -> bool:
        """Say whether two images match, once shifted by up to an eighth of their size."""
        if self.pixels.shape != other.pixels.shape:
            return False
        top, left = (side // 8 for side in self.pixels.shape)
        inner = np.s_[top:-top, left:-left]
        likeness = cv2.matchTemplate(other._detail, self._detail[inner], cv2.TM_CCOEFF_NORMED)
        _, best, _, (x, y) = cv2.minMaxLoc(likeness)
        if best < _LEAST_LIKENESS:
            return False
        shift = [[1, 0, left - _peak(likeness[y], x)], [0, 1, top - _peak(likeness[:, x], y)]]
        aligned = cv2.warpAffine(
            other.pixels,
            np.array(shift, np.float32),
            self.pixels.shape[::-1],
            flags=cv2.INTER_CUBIC,
            borderMode=cv2.BORDER_REPLICATE,
        )
        own = _blurred(self.pixels, 1)
        change = _blurred(aligned, 1) - own
        if self.is_photograph and other.is_photograph:
            return bool(change[inner].std() <= _MOST_OVERALL_CHANGE * own[inner].std())
        rows, columns = (abs(round(row[2])) for row in shift[::-1])
        seen = change[rows : len(own) - rows, columns : own.shape[1] - columns]
        return bool(np.abs(seen).max() <= _MOST_LOCAL_CHANGE * np.ptp(own))


def _is_photograph(grey: Array) -> bool:
    """Say whether an image is neither marks on a plain ground nor noise."""
    step = max(1, min(grey.shape) // 64)
    values, beside = grey[::step, :-1:step], grey[::step, 1::step]
    low, middle, high = np.percentile(values, (0.2, 50, 99.8))
    ground = np.abs(values - middle) <= 0.1 * (high - low)
    at_one_end = min(middle - low, high - middle) <= 0.2 * (high - low)
    smooth = np.mean((values - beside) ** 2) < values.var()
    return bool(smooth and not (at_one_end and ground.mean() > 0.35))


def _peak(values: Array, index: int) -> float:
    """Locate the maximum near an index, to a fraction of a step."""
    if not 0 < index < len(values) - 1:
        return index
    before, top, after = map(float, values[index - 1 : index + 2])
    return index + (after - before) / (2 * (2 * top - before - after) + 1e-12)


def _blurred(pixels: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _unit(values: Array) -> Array:
    return np.asarray(values / (np.linalg.norm(values) + 1e-20))
