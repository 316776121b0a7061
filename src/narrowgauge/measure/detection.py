"""Average precision of detections, against labels or against the float model's own boxes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from narrowgauge.data.samples import Boxes, Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure import boxes
from narrowgauge.measure.boxes import Detections
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Estimate, Hits, Records, Scorer, SetMetric, mean_of

Detect: TypeAlias = Callable[[Sample, Outputs], Detections]

COCO_OVERLAPS = tuple(np.linspace(0.5, 0.95, 10).tolist())
COCO_RECALLS = np.linspace(0, 1, 101)
_HIT, _MISS, _IGNORED = 1, 0, -1


def coco_average_precision(
    images: Sequence[tuple[Detections, Boxes]], overlaps: Sequence[float], most: int
) -> float:
    """Return AP in percent by COCO's own evaluation, with at most `most` boxes an image."""
    from faster_coco_eval import COCO, COCOeval_faster

    detected: list[dict[str, Any]] = []
    wanted: list[dict[str, Any]] = []
    for image, (detections, truth) in enumerate(images):
        crowd = np.zeros(len(truth), int) if truth.crowd is None else truth.crowd.astype(int)
        wanted += _entries(image, truth.xyxy, truth.classes, "iscrowd", crowd)
        detected += _entries(
            image, detections.corners, detections.classes, "score", detections.scores
        )
    if not detected or not wanted:
        return 0.0
    shared = {
        "images": [{"id": image} for image in range(len(images))],
        "categories": [{"id": kind} for kind in {entry["category_id"] for entry in wanted}],
    }
    truths, results = (
        COCO(
            {
                **shared,
                "annotations": [
                    {**entry, "id": position} for position, entry in enumerate(entries, 1)
                ],
            }
        )
        for entries in (wanted, detected)
    )
    evaluation = COCOeval_faster(truths, results, "bbox", print_function=lambda *_: None)
    settings = evaluation.params
    settings.iouThrs, settings.maxDets = np.array(overlaps), [most]
    settings.areaRng, settings.areaRngLbl = [[-np.inf, np.inf]], ["all"]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"]
    return 100 * float(precision[precision >= 0].mean()) if precision.max() >= 0 else 0.0


def _entries(
    image: int, corners: Array, classes: Array, key: str, values: Array
) -> list[dict[str, Any]]:
    rows = zip(corners.tolist(), classes.tolist(), values.tolist(), strict=True)
    return [
        {
            "image_id": image,
            "category_id": kind,
            "bbox": [left, top, right - left, bottom - top],
            "area": (right - left) * (bottom - top),
            key: value,
        }
        for (left, top, right, bottom), kind, value in rows
    ]


class Matched(NamedTuple):
    """One image's detections, matched to its objects."""

    detections: Detections
    outcomes: Array
    """Hit, miss or ignored, with a row for each IoU threshold and a column for each detection."""
    wanted: Array
    """The class of each object that should be found."""
    truth: Boxes


class AveragePrecision(SetMetric):
    """The area under the precision-recall curve of detections that were matched to objects."""

    caveat = "It judges the order of the boxes' scores, not their level."
    _recalls: Array | None = None
    """The recalls at which precision is read off. None takes the whole area."""
    _pooled = False

    def __init__(self, decode: Detect) -> None:
        self._decode = decode

    def _match(self, detections: Detections, truth: Boxes) -> Matched:
        return match_greedily(detections, truth, _flags(truth.crowd, truth), COCO_OVERLAPS)

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        if not isinstance(sample.label, Boxes):
            raise DataError(
                f"{self.name} needs boxes as labels, and {sample.name} has none. "
                "Give COCO JSON, YOLO text or VOC XML with --labels."
            )
        return self._match(self._decode(sample, outputs).best_first(), sample.label)

    def _scorer(self, records: Records) -> Scorer:
        return _ranking(records, self._recalls, self._pooled)

    def quick_score(self, records: Records) -> float:
        """Return the same figure as `score`, from the matches that the records already hold."""
        return super()._score(records)

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        # A class with one or two objects makes the mean over classes jump. One ranking of all
        # classes loses about the same share of its area, and does so steadily.
        before, after = (_ranking(side, None, pooled=True) for side in (reference, records))
        scale = self.quick_score(reference) / (before(np.ones(len(records), bool)) or 1.0)
        return mean_of(scale * self._jackknife(before, after, np.arange(len(records)), 20))

    def headroom(self, reference_records: Records) -> float:
        return self.quick_score(reference_records)

    def hits(self, record: Matched) -> Hits:
        return Hits(
            record.wanted.tolist(), record.detections.classes[record.outcomes[0] == _HIT].tolist()
        )

    def doubt(self, reference_records: Records) -> str | None:
        objects = sum(len(record.wanted) for record in reference_records)
        if not objects:
            return "The labels hold no objects for these samples. Check --labels."
        if objects < 20 or (score := self.quick_score(reference_records)) >= 1:
            return None
        return (
            f"The model's {self.name} is {score:.2f} on {objects} objects, which is near chance. "
            "The labels, the preprocessing or the decoder look wrong: check the class numbers, "
            "the channel order, the pixel scale and the letterboxing."
        )


def _ranking(records: Sequence[Matched], recalls: Array | None, pooled: bool) -> Scorer:
    """Return a scorer that has sorted the boxes once, so that any subset of the images is quick."""
    images = np.arange(len(records))
    image = np.repeat(images, [len(record.detections.scores) for record in records])
    wanted_in = np.repeat(images, [len(record.wanted) for record in records])
    classes = np.concatenate([record.detections.classes for record in records])
    wanted = np.concatenate([record.wanted for record in records])
    if pooled:
        classes, wanted = np.zeros_like(classes), np.zeros_like(wanted)
    outcomes = np.concatenate([record.outcomes for record in records], axis=1)
    order = np.argsort(
        -np.concatenate([record.detections.scores for record in records]), kind="stable"
    )
    by_class = []
    for kind in np.unique(wanted):
        ranked = order[classes[order] == kind]
        useful = np.flatnonzero((outcomes[:, ranked] == _HIT).any(axis=0))
        ranked = ranked[: useful[-1] + 1 if len(useful) else 0]
        by_class.append((wanted_in[wanted == kind], image[ranked], outcomes[:, ranked]))

    def score(keep: Array) -> float:
        areas = [
            _area(rows[:, keep[sources]], objects, recalls)
            for homes, sources, rows in by_class
            if (objects := int(keep[homes].sum()))
        ]
        return 100 * float(np.mean(areas)) if areas else 0.0

    return score


def _area(outcomes: Array, objects: int, recalls: Array | None) -> float:
    """Return the area under one class's precision-recall curve, as a mean over the overlaps."""
    hits = outcomes == _HIT
    true_positives = hits.cumsum(axis=1)
    precision = true_positives / np.maximum((outcomes != _IGNORED).cumsum(axis=1), 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    if recalls is None:
        return float(envelope[hits].sum() / objects / len(outcomes))
    # Each hit stands for the recall levels that it is the first to reach.
    reached = np.searchsorted(recalls, np.arange(objects + 1) / objects, side="right")
    reached[0] = 0
    return float(
        envelope[hits] @ np.diff(reached)[true_positives[hits] - 1] / len(recalls) / len(outcomes)
    )


def match_greedily(
    detections: Detections,
    truth: Boxes,
    ignored: Array,
    required: Sequence[float],
    overlap: Array | None = None,
) -> Matched:
    """Match by COCO's rule: best score first, each box takes its best overlapping free object.

    `overlap` has a row for each detection, and is by default the IoU of the boxes.
    """
    crowd = _flags(truth.crowd, truth)
    if overlap is None:
        overlap = boxes.overlaps(detections.corners, truth.xyxy, crowd)
    overlap[detections.classes[:, None] != truth.classes] = -1
    needed = np.array(required)[:, None]
    outcomes = np.full((len(needed), len(overlap)), _MISS, np.int8)
    free = np.ones((len(needed), len(truth)), bool)
    for index in np.flatnonzero((overlap >= needed.min()).any(axis=1)):
        merit = np.where(free & (overlap[index] >= needed), overlap[index] + 2 * ~ignored, -1)
        levels = np.flatnonzero(merit.max(axis=1) >= 0)
        taken = len(truth) - 1 - merit[levels, ::-1].argmax(axis=1)
        free[levels, taken] = crowd[taken]
        outcomes[levels, index] = np.where(ignored[taken], _IGNORED, _HIT)
    bare = replace(truth, outlines=None, keypoints=None)  # records are kept, so they stay small
    return Matched(detections._replace(extras=None), outcomes, truth.classes[~ignored], bare)


def _flags(flags: Array | None, truth: Boxes) -> Array:
    return np.zeros(len(truth), bool) if flags is None else flags


class CocoAP(AveragePrecision):
    """COCO's average precision."""

    name = "ap"
    _recalls = COCO_RECALLS

    def __init__(
        self, decode: Detect, overlaps: Sequence[float] = COCO_OVERLAPS, max_detections: int = 100
    ) -> None:
        super().__init__(decode)
        self._overlaps, self._most = overlaps, max_detections

    def _match(self, detections: Detections, truth: Boxes) -> Matched:
        keep = np.ones(len(detections.scores), bool)
        for kind in np.unique(detections.classes):
            keep[np.flatnonzero(detections.classes == kind)[self._most :]] = False
        return match_greedily(
            detections.take(keep), truth, _flags(truth.crowd, truth), self._overlaps
        )

    def _score(self, records: Records) -> float:
        images = [(record.detections, record.truth) for record in records]
        return coco_average_precision(images, self._overlaps, self._most)


class VocAP(AveragePrecision):
    """Pascal VOC's mAP, in which a box may take only the object that it overlaps most."""

    name = "map"

    def __init__(
        self,
        decode: Detect,
        overlap: float = 0.5,
        eleven_point: bool = False,
        inclusive: bool = True,
        ignore_difficult: bool = True,
    ) -> None:
        super().__init__(decode)
        self._overlap, self._ignore_difficult = overlap, ignore_difficult
        self._recalls = np.linspace(0, 1, 11) if eleven_point else None
        self._border = np.array([0, 0, 1, 1]) * inclusive  # VOC's boxes hold their last pixel

    def _match(self, detections: Detections, truth: Boxes) -> Matched:
        difficult = _flags(truth.difficult, truth) & self._ignore_difficult
        ignored = difficult | _flags(truth.crowd, truth)
        overlap = boxes.overlaps(detections.corners + self._border, truth.xyxy + self._border)
        overlap[detections.classes[:, None] != truth.classes] = -1
        outcomes = np.full((1, len(overlap)), _MISS, np.int8)
        if len(truth):
            near = np.flatnonzero(overlap.max(axis=1) >= self._overlap)
            nearest = overlap[near].argmax(axis=1)
            outcomes[0, near[np.unique(nearest, return_index=True)[1]]] = _HIT
            outcomes[0, near[ignored[nearest]]] = _IGNORED
        return Matched(detections, outcomes, truth.classes[~ignored], truth)


class BoxAgreement(AveragePrecision):
    """AP50 against the boxes that the float model is sure of, in one ranking of all classes."""

    name = "box-agreement"
    needs_labels = False
    default_threshold = 5.0
    caveat = (
        "It takes the float model's confident boxes for the truth. "
        "It does not show AP on true labels, which mostly falls by less."
    )
    _pooled = True

    def __init__(self, decode: Detect, sure: float) -> None:
        super().__init__(decode)
        self._sure = sure

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        own = self._decode(sample, reference)
        detections = own if outputs is reference else self._decode(sample, outputs)
        own = own.take((own.corners[:, 2:] - own.corners[:, :2]).min(axis=1) > 0)
        return self._match(detections.best_first(), Boxes(own.corners, own.classes, own.scores))

    def _match(self, detections: Detections, truth: Boxes) -> Matched:
        # Boxes just short of sure count neither way, so a small change in a score costs nothing.
        scores = np.asarray(truth.scores)
        near = scores >= self._sure / 2
        kept = Boxes(truth.xyxy[near], truth.classes[near])
        return match_greedily(detections, kept, scores[near] < self._sure, (0.5,))

    def doubt(self, reference_records: Records) -> str | None:
        if any(len(record.wanted) for record in reference_records):
            return None
        return (
            "The float model finds no confident box in these samples. "
            "The preprocessing or the decoder look wrong."
        )
