"""Does box arithmetic by Accuracy Checker's conventions."""

from dataclasses import fields, replace

import numpy as np

from narrowgauge.data.samples import Boxes
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.boxes import overlaps


def taken(boxes: Boxes, index: Array) -> Boxes:
    """Return the boxes that these indices or this mask select, with all their columns."""
    columns = {field.name: getattr(boxes, field.name) for field in fields(boxes)}
    arrays = {
        name: column[index] for name, column in columns.items() if isinstance(column, np.ndarray)
    }
    return replace(boxes, **arrays)  # type: ignore[arg-type]


def scores_of(boxes: Boxes) -> Array:
    """Return each box's confidence, which is 1 for annotations."""
    return np.ones(len(boxes)) if boxes.scores is None else boxes.scores


def difficult(boxes: Boxes) -> Array:
    """Mark the boxes that do not count, which are none where the source has no such marks."""
    return np.zeros(len(boxes), bool) if boxes.difficult is None else boxes.difficult


def best_first(boxes: Boxes) -> Array:
    """Return the indices by falling score. Ties keep their order."""
    return np.argsort(-scores_of(boxes), kind="stable")


def _remoteness(box: Array, others: Array) -> Array:
    """Return Darknet's DIoU penalty: the centres' distance, relative to the box around both."""
    hull = np.maximum(box[2:], others[:, 2:]) - np.minimum(box[:2], others[:, :2])
    apart = (others[:, :2] + others[:, 2:] - box[:2] - box[2:]) / 2
    penalty: Array = ((apart**2).sum(1) / ((hull**2).sum(1) + 1e-16)) ** 0.6
    return penalty


def suppress(
    boxes: Boxes,
    limit: float,
    boundary: int,
    by_class: bool = False,
    by_distance: bool = False,
    candidates: int | None = None,
) -> Array:
    """Return the indices of the boxes that survive non-maximum suppression, best first.

    A boundary of 1 counts the pixels at both ends of a side.
    """
    waiting = best_first(boxes)[:candidates]
    whole = boxes.xyxy + np.array([0, 0, boundary, boundary])
    kept = []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        shared = overlaps(whole[best, None], whole[waiting])[0]
        if by_distance:
            shared -= _remoteness(boxes.xyxy[best], boxes.xyxy[waiting])
        rivals = boxes.classes[waiting] == boxes.classes[best] if by_class else True
        waiting = waiting[~((shared > limit) & rivals)]
    return np.array(kept, int)
