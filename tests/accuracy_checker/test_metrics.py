"""The metrics that test_recorded.py leaves out, and reference checks."""

import numpy as np
import pytest

from narrowgauge import OptionError
from narrowgauge.accuracy_checker import tables
from narrowgauge.data.samples import Boxes, Mask
from tests.accuracy_checker import cases
from tests.accuracy_checker.support import entry, score, score_scenes
from tests.support.needs import module


def pycocotools_ap(overlaps=None, most=100, border=0, crowds=False):
    objects, guesses = [], []
    for image, ((boxes, classes, difficult), found) in enumerate(map(cases.scene, range(12))):
        for (x, y, right, bottom), kind, crowd in zip(boxes, classes, difficult, strict=True):
            objects.append(
                {"id": len(objects) + 1, "image_id": image, "category_id": int(kind), "area": 1}
                | {"bbox": [x, y, right - x, bottom - y], "iscrowd": int(crowd and crowds)}
            )
        for (x, y, right, bottom), kind, value in zip(*found, strict=True):
            box = [x, y, right - x + border, bottom - y + border]
            guesses.append(
                {"image_id": image, "category_id": int(kind), "bbox": box, "score": value}
            )
    truth = module("pycocotools.coco").COCO()
    ids = [{"id": number} for number in range(12)]
    truth.dataset = {"info": {}, "images": ids, "categories": ids[:3], "annotations": objects}
    truth.createIndex()
    run = module("pycocotools.cocoeval").COCOeval(truth, truth.loadRes(guesses), "bbox")
    run.params.maxDets = [most]
    run.params.iouThrs = np.array(overlaps) if overlaps else run.params.iouThrs
    run.evaluate()
    run.accumulate()
    return 100 * run.eval["precision"][:, :, :, 0, 0].mean()


@pytest.mark.parametrize(
    ("written", "settings"),
    [
        ({"type": "coco_precision"}, {"most": 20, "crowds": True}),
        (
            {"type": "coco_precision", "threshold": 0.5, "max_detections": 4},
            {"overlaps": [0.5], "most": 4, "crowds": True},
        ),
        ({"type": "coco_orig_precision", "threshold": "0.5:0.05:0.95"}, {"border": 1}),
        ({"type": "coco_orig_precision", "include_boundaries": False}, {}),
    ],
)
def test_coco_metrics_equal_pycocotools(written, settings):
    assert score_scenes(written, []) == pytest.approx(pycocotools_ap(**settings), abs=1e-6)


def test_only_coco_orig_precision_ignores_changes_to_the_annotations():
    pairs = [(Boxes([[0, 0, 80, 80]], [1]), Boxes([[0, 0, 40, 40]], [1], [0.9]))]
    steps = [{"type": "clip_boxes", "size": 40, "apply_to": "annotation"}]
    assert score({"type": "coco_precision"}, steps, pairs) == pytest.approx(100)
    assert score({"type": "coco_orig_precision"}, steps, pairs) == 0


def test_accuracy():
    pairs = [(label, np.array([0.1, 0.5, 0.3, 0.0])) for label in (0, 1, 2, 2)]
    assert score({"type": "accuracy"}, [], pairs) == 25
    assert score({"type": "accuracy", "top_k": 2}, [], pairs) == 75


def test_mask_metrics():
    pairs = [(Mask(lambda: np.array([[0, 0, 1], [1, 1, 255]])), np.array([[0, 1, 1], [1, 0, 0]]))]
    encode = [{"type": "encode_segmentation_mask", "apply_to": "annotation"}]
    assert score({"type": "mean_iou"}, [], pairs) == pytest.approx(50 * (1 / 3 + 2 / 4))
    assert score({"type": "mean_iou"}, encode, pairs) == pytest.approx(50 * (2 / 4 + 2 / 4))
    assert score({"type": "segmentation_accuracy"}, [], pairs) == pytest.approx(60)


def test_masks_of_different_sizes_are_not_stretched_unasked():
    with pytest.raises(OptionError, match="resize_segmentation_mask"):
        score({"type": "mean_iou"}, [], [cases.masks()])


@pytest.mark.parametrize(
    ("written", "inside", "outside"),
    [
        ({"reference": 0.6975}, 69.7, 69.9),
        ({"reference": 0.7, "abs_threshold": 0.02}, 68, 72.1),
        ({"reference": 70, "threshold": 0.5}, 70.5, 69.4),
        ({"reference": {"mean": 0.5}, "rel_threshold": 0.1}, 54, 44),
        ({"reference": 0.5, "rel_threshold": 0.1, "abs_threshold": 0.01}, 51, 52),
    ],
)
def test_references(written, inside, outside):
    metric = entry(tables.METRICS, {"type": "accuracy"} | written)
    assert metric.check("a", inside).met
    assert not metric.check("a", outside).met
