"""Telling whether two pictures show the same view: saved again, shifted, or a frame later."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from narrowgauge.graph.tensor import Array

_OUTLINE_SIDE = 8
_SMALLEST_SIDE = 24
"""Below this, different samples can be as alike as copies are."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_LEAST_LIKENESS = 0.7
_MOST_LOCAL_CHANGE = 0.1
_MOST_OVERALL_CHANGE = 0.35
_LEAST_FINE_DETAIL = 0.12


@dataclass(frozen=True, eq=False)
class Thumbnail:
    """A grey picture of 4,096 pixels."""

    pixels: Array
    is_photograph: bool
    """If not, as with text or a digit on a plain ground, one stroke makes it another sample."""

    @classmethod
    def of(cls, picture: Array) -> Self | None:
        """From height, width and channels. None if only an exact copy can be told."""
        height, width, channels = picture.shape
        if min(height, width) < _SMALLEST_SIDE or channels > 4:
            return None
        picture = picture.astype(np.float32, copy=False)
        grey = picture[..., :3] @ _LUMA if channels >= 3 else picture.mean(2)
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
        """A short unit vector, by which likely copies are found among many."""
        coarse = cv2.resize(self.pixels, (_OUTLINE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
        return _unit(
            _unit(coarse - coarse.mean()) + 1.5 * _unit(coarse - _blurred(coarse, 1))
        ).ravel()

    @cached_property
    def _detail(self) -> Array:
        """Edges, all about equally strong, so that a frame or a horizon cannot decide alone."""
        edges = _blurred(self.pixels, 0.8) - _blurred(self.pixels, 2.5)
        strength = np.sqrt(_blurred(edges**2, 2.5))
        return np.asarray(edges / (strength + 0.3 * strength.mean() + 1e-20), np.float32)

    def is_near(self, other: "Thumbnail") -> bool:
        """Whether they match, once shifted by up to an eighth of their size."""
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
    """Neither marks on a plain ground, nor noise."""
    step = max(1, min(grey.shape) // 64)
    values, beside = grey[::step, :-1:step], grey[::step, 1::step]
    low, middle, high = np.percentile(values, (0.2, 50, 99.8))
    ground = np.abs(values - middle) <= 0.1 * (high - low)
    at_one_end = min(middle - low, high - middle) <= 0.2 * (high - low)
    smooth = np.mean((values - beside) ** 2) < values.var()
    return bool(smooth and not (at_one_end and ground.mean() > 0.35))


def _peak(values: Array, at: int) -> float:
    """The place of a maximum, to a fraction of a step."""
    if not 0 < at < len(values) - 1:
        return at
    before, top, after = map(float, values[at - 1 : at + 2])
    return at + (after - before) / (2 * (2 * top - before - after) + 1e-12)


def _blurred(pixels: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def _unit(values: Array) -> Array:
    return np.asarray(values / (np.linalg.norm(values) + 1e-20))
