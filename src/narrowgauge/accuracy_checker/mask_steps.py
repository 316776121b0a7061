"""Postprocessing steps for segmentation. A mask's last two axes are its height and width."""

from typing import Literal

import numpy as np
from PIL import Image

from narrowgauge.accuracy_checker.entries import AlwaysSized, Sized
from narrowgauge.accuracy_checker.postprocessing import Postprocessor, Targeted
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import IGNORED
from narrowgauge.graph.tensor import Array


class MaskStep(Postprocessor):
    task = "segmentation"


def _resized_sides(geometry: Geometry) -> tuple[int, int]:
    (height, width), (down, across) = geometry.original, geometry.scale
    return round(height * down), round(width * across)


def _nearest(before: int, after: int) -> Array:
    """The positions that Pillow's nearest filter takes along one axis."""
    positions = Image.fromarray(np.arange(before, dtype=np.int32)[None])
    row: Array = np.asarray(positions.resize((after, 1), Image.Resampling.NEAREST))[0]
    return row


class ResizeMask(MaskStep, Targeted, Sized):
    to_dst_image_size: bool = False

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        picture = _resized_sides(geometry) if self.to_dst_image_size else geometry.original
        rows, columns = map(_nearest, subject.shape[-2:], self.target or picture)
        return subject[..., rows[:, None], columns]


class EncodeMask(MaskStep, Targeted):
    """Reading has turned colours into classes; this makes every other colour the background."""

    apply_to: Literal["annotation"]

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        return np.where(subject == IGNORED, 0, subject)


class CropOrPadMask(MaskStep, AlwaysSized):
    side = "annotation"

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        extra = np.subtract(subject.shape, self.sides)
        top, left = extra.clip(0) // 2
        cropped = subject[top : top + self.sides[0], left : left + self.sides[1]]
        return np.pad(cropped, [(lack // 2, lack - lack // 2) for lack in (-extra).clip(0)])


class CropPadding(MaskStep):
    def apply(self, subject: Array, geometry: Geometry) -> Array:
        zoom = np.divide(subject.shape[-2:], geometry.network)
        start = np.multiply(geometry.offset, zoom)
        top, left = np.rint(start).astype(int).clip(0)
        bottom, right = np.rint(start + zoom * _resized_sides(geometry)).astype(int)
        return subject[..., top:bottom, left:right]
