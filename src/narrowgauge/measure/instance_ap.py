"""Average precision of masks, keypoints and rotated boxes, with labels or without."""

from collections.abc import Sequence

import numpy as np

from narrowgauge.data.samples import Boxes, Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import instances
from narrowgauge.measure.boxes import Detections, overlaps
from narrowgauge.measure.detection import (
    COCO_OVERLAPS,
    COCO_RECALLS,
    AveragePrecision,
    BoxAgreement,
    Detect,
    Matched,
    match_greedily,
)
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.reading import input_size
from narrowgauge.measure.yolo_heads import YoloHead

NAMES = {"segment": "mask-ap", "pose": "keypoint-ap", "obb": "obb-ap"}
"""The metric of each task's shapes."""

_MOST_SHAPES = 100
_VISIBLE = 0.5


def has_shapes(label: object, task: str) -> bool:
    """Say whether a label has what this task predicts beyond boxes."""
    if not isinstance(label, Boxes):
        return False
    return (label.keypoints if task == "pose" else label.outlines) is not None


def _in_network(sample: Sample, points: Array) -> Array:
    """Move points, whose x and y come first on the last axis, into the input's pixels."""
    if (geometry := sample.details.get("geometry")) is None:
        return points
    moved = points.astype(np.float64)
    moved[..., :2] = moved[..., :2] * geometry.scale[::-1] + geometry.offset[::-1]
    return moved


def _corners_in_network(sample: Sample, corners: Array) -> Array:
    return _in_network(sample, corners.reshape(-1, 2, 2)).reshape(-1, 4)


def _shapes(head: YoloHead, sample: Sample, outputs: Outputs, detections: Detections) -> Array:
    placed = detections._replace(corners=_corners_in_network(sample, detections.corners))
    return head.shapes(placed, outputs, input_size(sample))


def _similarity(task: str, predicted: Array, truth: Array, true_corners: Array) -> Array:
    """Return how alike each predicted shape is to each true one, from 0 to 1."""
    if task == "pose":
        return instances.keypoint_similarity(predicted, truth, true_corners)
    return (instances.probiou if task == "obb" else instances.mask_iou)(predicted, truth)


def _best(detections: Detections) -> Detections:
    return detections.best_first().take(np.arange(min(len(detections.scores), _MOST_SHAPES)))


class InstanceAP(AveragePrecision):
    """COCO's AP, with objects matched by mask IoU, by OKS or by ProbIoU."""

    _recalls = COCO_RECALLS

    def __init__(self, decode: Detect, head: YoloHead) -> None:
        super().__init__(decode)
        self.name, self._head = NAMES[head.task], head

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        truth, task = sample.label, self._head.task
        if not isinstance(truth, Boxes) or (len(truth) and not has_shapes(truth, task)):
            wanted = "keypoints" if task == "pose" else "an outline"
            raise DataError(
                f"{self.name} needs {wanted} for each object, and {sample.name} has none. "
                "Give YOLO labels that have them, or choose another --metric."
            )
        detections = _best(self._decode(sample, outputs))
        similarity = np.zeros((len(detections.scores), len(truth)))
        if similarity.size:
            predicted = _shapes(self._head, sample, outputs, detections)
            true_shapes = self._true_shapes(sample, truth, predicted.shape[1:])
            corners = _corners_in_network(sample, truth.xyxy)
            similarity = _similarity(task, predicted, true_shapes, corners)
        ignored = np.zeros(len(truth), bool)
        return match_greedily(detections, truth, ignored, COCO_OVERLAPS, similarity)

    def _true_shapes(self, sample: Sample, truth: Boxes, like: Sequence[int]) -> Array:
        if truth.keypoints is not None and self._head.task == "pose":
            if truth.keypoints.shape[1] != like[0]:
                raise DataError(
                    f"The model gives {like[0]} keypoints, and the labels of {sample.name} have "
                    f"{truth.keypoints.shape[1]}. Use the data that the model was trained for."
                )
            return _in_network(sample, truth.keypoints)
        assert truth.outlines is not None
        outlines = _in_network(sample, truth.outlines)
        if self._head.task == "obb":
            return instances.rotated_around(outlines)
        return instances.masks_of_outlines(outlines, input_size(sample), (like[0], like[1]))


class ShapeAgreement(BoxAgreement):
    """AP against the masks, keypoints or rotated boxes that the float model is sure of."""

    name = "shape-agreement"
    _REQUIRED = (0.5, 0.75)

    def __init__(self, decode: Detect, sure: float, head: YoloHead) -> None:
        super().__init__(decode, sure)
        self._head = head

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        head, own = self._head, _best(self._decode(sample, reference))
        detections = own if outputs is reference else _best(self._decode(sample, outputs))
        own = own.take(own.scores >= self._sure / 2)
        truth = _shapes(head, sample, reference, own)
        if head.task == "pose" and truth.shape[2] == 3:
            truth = np.dstack([truth[..., :2], truth[..., 2] > _VISIBLE])
        corners = _corners_in_network(sample, own.corners)
        # An empty mask, or a pose with no visible point, matches nothing, not even itself.
        is_empty = np.diag(_similarity(head.task, truth, truth, corners)) < max(self._REQUIRED)
        predicted = _shapes(head, sample, outputs, detections)
        similarity = _similarity(head.task, predicted, truth, corners)
        similarity[:, is_empty] = overlaps(detections.corners, own.corners[is_empty])
        ignored = is_empty | (own.scores < self._sure)
        objects = Boxes(own.corners, own.classes)
        return match_greedily(detections, objects, ignored, self._REQUIRED, similarity)
