"""Detected boxes, their overlaps, and non-maximum suppression."""

from typing import NamedTuple

import numpy as np

from narrowgauge.graph.tensor import Array


class Detections(NamedTuple):
    """The boxes that a detector found in one image."""

    corners: Array
    """Left, top, right and bottom, one row for each box."""
    scores: Array
    classes: Array
    extras: Array | None = None
    """A row for each box of whatever else the head predicts, such as keypoints."""

    def take(self, index: Array) -> "Detections":
        extras = None if self.extras is None else self.extras[index]
        return Detections(self.corners[index], self.scores[index], self.classes[index], extras)

    def best_first(self) -> "Detections":
        return self.take(np.argsort(-self.scores, kind="stable"))


def from_centres(boxes: Array) -> Array:
    """Convert centre x, centre y, width and height to corners."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def overlaps(first: Array, second: Array, crowd: Array | None = None) -> Array:
    """Return each pair's IoU. Against a crowd, the first box's own area stands for the union."""
    one, other = first[:, None], second[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = np.maximum(sides, 0).prod(axis=-1)
    own, theirs = ((corners[..., 2:] - corners[..., :2]).prod(axis=-1) for corners in (one, other))
    union = own + theirs - shared
    if crowd is not None:
        union = np.where(crowd, own, union)
    ratios: Array = shared / np.where(union > 0, union, 1)
    return ratios


def suppress(detections: Detections, overlap: float, most: int = 0) -> Detections:
    """Apply non-maximum suppression within each class, and return the boxes best first."""
    import cv2

    ranked = detections.best_first()
    if not len(ranked.scores):
        return ranked
    corners = ranked.corners.astype(np.float64)
    boxes = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    ranks = np.arange(len(boxes), 0, -1, dtype=np.float32)
    classes = np.unique(ranked.classes)
    kept = [
        members[cv2.dnn.NMSBoxes(boxes[members].tolist(), ranks[members].tolist(), 0, overlap)]
        for members in (np.flatnonzero(ranked.classes == kind) for kind in classes)
    ]
    return ranked.take(np.sort(np.concatenate(kept))[: most or None])
