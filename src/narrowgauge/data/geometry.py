"""Tracks where the original image lies in the network's input."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np

from narrowgauge.data.samples import IGNORED
from narrowgauge.graph.tensor import Array

Size: TypeAlias = tuple[int, int]
"""A height and a width."""


@dataclass(frozen=True)
class Geometry:
    """Maps pixels as network = original × scale + offset. Each pair is (vertical, horizontal)."""

    original: Size
    network: Size
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)

    def resized(self, size: Size) -> Self:
        """Return the geometry after a resize to `size`."""
        down, across = size[0] / self.network[0], size[1] / self.network[1]
        return replace(
            self,
            network=size,
            scale=(self.scale[0] * down, self.scale[1] * across),
            offset=(self.offset[0] * down, self.offset[1] * across),
        )

    def framed(self, size: Size, top: int, left: int) -> Self:
        """Return the geometry after a pad or a crop to `size`, with the image at (top, left)."""
        return replace(self, network=size, offset=(self.offset[0] + top, self.offset[1] + left))

    def boxes_to_original(self, xyxy: Array, clip: bool = False) -> Array:
        """Convert boxes from the network's pixels to the original image's."""
        shifted = np.asarray(xyxy, np.float64) - np.tile(self.offset[::-1], 2)
        boxes: Array = shifted / np.tile(self.scale[::-1], 2)
        return np.clip(boxes, 0, np.tile(self.original[::-1], 2)) if clip else boxes

    def mask_to_network(self, mask: Array, size: Size | None = None, fill: int = IGNORED) -> Array:
        """Map the original's mask onto an output of this `size`, with `fill` for any padding."""
        size = size or self.network
        centres = [np.arange(side) + 0.5 for side in size]
        rows, columns = (
            (centres[axis] * (self.network[axis] / size[axis]) - self.offset[axis])
            * (mask.shape[axis] / self.original[axis] / self.scale[axis])
            for axis in (0, 1)
        )
        return _nearest(mask, rows, columns, fill)


def _nearest(mask: Array, rows: Array, columns: Array, fill: int) -> Array:
    """Sample a mask at these rows and columns, with `fill` for those outside it."""
    height, width = mask.shape
    taken: Array = mask[np.clip(rows, 0, height - 1).astype(int)]
    taken = taken[:, np.clip(columns, 0, width - 1).astype(int)]
    taken = taken.astype(np.promote_types(taken.dtype, np.min_scalar_type(fill)), copy=False)
    taken[(rows < 0) | (rows >= height)] = fill
    taken[:, (columns < 0) | (columns >= width)] = fill
    return taken
