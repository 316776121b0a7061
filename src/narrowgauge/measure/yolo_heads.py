"""Decodes the heads that Ultralytics exports: boxes, with masks, keypoints or an angle."""

from dataclasses import dataclass

import numpy as np

from narrowgauge.data.geometry import Size
from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import instances
from narrowgauge.measure.boxes import Detections, from_centres, overlaps, suppress
from narrowgauge.measure.inference import Outputs

TASKS = ("detect", "segment", "pose", "obb")

_SCORE_FLOOR, _NMS_OVERLAP, _MOST_CANDIDATES, _MOST_BOXES = 0.001, 0.7, 30_000, 300
"""These are the settings of Ultralytics' `val`."""
_MOST_ROTATED = 3000
"""Rotated NMS compares every pair of boxes, so it takes only this many of the best."""
_LISTED_COLUMNS = 6
_ROWS_COMPARED = 10


@dataclass(frozen=True)
class YoloHead:
    """One export's head. Called with the outputs and the input's size, it is a box decoder."""

    task: str
    classes: int
    """The number of classes, or 0 if the metadata has no names."""
    is_listed: bool
    """Whether the output lists final boxes, as an end-to-end head or one with NMS does."""
    keypoints: tuple[int, int] = (0, 0)
    """The number of points, and of numbers for each."""

    def __str__(self) -> str:
        return f"Ultralytics {self.task}"

    def __call__(self, outputs: Outputs, size: Size) -> Detections:
        """Return boxes in the input's pixels. Their `extras` are what follows the class scores."""
        table = _table(outputs).astype(np.float32)
        if self.is_listed:
            rows = np.flatnonzero(table[:, 4] > _SCORE_FLOOR)
            boxes, extras = table[:, :4], table[:, _LISTED_COLUMNS:]
            scores, classes = table[rows, 4], np.rint(table[rows, 5]).astype(np.int64)
        else:
            end = len(table) - self._extra_columns(outputs)
            if end <= 4 or self.classes not in (0, end - 4):
                raise ValueError(f"{len(table)} rows do not fit the metadata's classes and task")
            boxes, extras = table[:4].T, table[end:].T
            # As in `val`, a box is a candidate for every class that passes the floor.
            classes, rows = np.nonzero(table[4:end] > _SCORE_FLOOR)
            best = np.argsort(-table[4 + classes, rows], kind="stable")[:_MOST_CANDIDATES]
            classes, rows = classes[best], rows[best]
            scores = table[4 + classes, rows]
        are_fractions = boxes.size and boxes.max() < 4  # as in TFLite
        boxes, extras = boxes[rows], extras[rows]
        if are_fractions:
            boxes *= np.tile(size[::-1], 2)
            if self.task == "pose":
                extras.reshape(len(extras), *self.keypoints)[..., :2] *= size[::-1]
        if self.task == "obb":
            return self._rotated(np.hstack([boxes, extras[:, :1]]), scores, classes)
        corners = boxes if self.is_listed else from_centres(boxes)
        detections = Detections(corners, scores, classes, extras)
        return detections if self.is_listed else suppress(detections, _NMS_OVERLAP, _MOST_BOXES)

    def _extra_columns(self, outputs: Outputs) -> int:
        if self.task == "segment":
            return len(_prototypes(outputs))
        return 1 if self.task == "obb" else self.keypoints[0] * self.keypoints[1]

    def _rotated(self, boxes: Array, scores: Array, classes: Array) -> Detections:
        """Decode rows of centre, size and angle. `corners` are the upright box around each."""
        points = instances.corners_of_rotated(boxes)
        upright = np.hstack([points.min(axis=1), points.max(axis=1)])
        ranked = Detections(upright, scores, classes, boxes).best_first()
        if self.is_listed:
            return ranked
        ranked = ranked.take(np.arange(min(len(scores), _MOST_ROTATED)))
        assert ranked.extras is not None
        is_kept = np.ones(len(ranked.scores), bool)
        for kind in np.unique(ranked.classes):
            members = np.flatnonzero(ranked.classes == kind)
            similar = instances.probiou(ranked.extras[members], ranked.extras[members])
            is_kept[members] = ~(np.triu(similar, 1) >= _NMS_OVERLAP).any(axis=0)
        return ranked.take(np.flatnonzero(is_kept)[:_MOST_BOXES])

    def shapes(self, detections: Detections, outputs: Outputs, size: Size) -> Array:
        """Return each detection's mask, keypoints or rotated box, in the input's coordinates."""
        assert detections.extras is not None
        if self.task == "pose":
            return detections.extras.reshape(len(detections.extras), *self.keypoints)
        if self.task == "obb":
            return detections.extras
        return instances.masks_from(
            detections.extras, _prototypes(outputs), detections.corners, size
        )

    def aligned(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[Outputs]:
        """Keep the float model's best rows of a listed head, and the other's that match them.

        Rows with nearly equal scores change places at any small error, which is no damage.
        """
        name = next(name for name in reference if reference[name].ndim == 3)
        own, expected = outputs[name][0], reference[name][0]
        expected = expected[np.argsort(-expected[:, 4], kind="stable")[:_ROWS_COMPARED]]
        expected = expected[expected[:, 4] >= expected[0, 4] / 10]
        upright = from_centres if self.task == "obb" else lambda rows: rows[:, :4]
        fit = overlaps(upright(expected), upright(own)) * (expected[:, 5:6] == own[:, 5])
        matched = own[np.argmax(fit - np.abs(expected[:, 4:5] - own[:, 4]), axis=1)]
        return [
            {**side, name: np.delete(rows, 5, axis=1)[None]}
            for side, rows in ((outputs, matched), (reference, expected))
        ]


def _table(outputs: Outputs) -> Array:
    tables = [value[0] for value in outputs.values() if value.ndim == 3]
    if not tables or min(tables[0].shape) < 1 or max(tables[0].shape) < 5:
        raise ValueError("no output is a table of boxes")
    return np.asarray(tables[0])


def _prototypes(outputs: Outputs) -> Array:
    """Return the mask prototypes with their channels first, which older TFLite files have last."""
    maps = [value[0] for value in outputs.values() if value.ndim == 4]
    if not maps:
        raise ValueError("no output holds mask prototypes")
    usual_channels = 32
    is_last = maps[0].shape[0] != usual_channels and maps[0].shape[2] == usual_channels
    return np.moveaxis(maps[0], -1, 0) if is_last else np.asarray(maps[0])
