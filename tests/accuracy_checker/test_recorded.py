"""Adapters, postprocessing and metrics against Accuracy Checker's own results."""

import json
from pathlib import Path

import numpy as np
import pytest

from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.scoring import Chain
from narrowgauge.data.samples import Boxes, Sample
from tests.accuracy_checker import cases
from tests.accuracy_checker.support import GEOMETRY, Passing, entry, score_scenes

RECORDED = json.loads(Path(__file__).with_name("recorded.json").read_text())


def summary(item):
    if not isinstance(item, Boxes):
        return cases.array_summary(item)
    scores = 1.0 if item.scores is None else item.scores
    difficult = False if item.difficult is None else item.difficult
    return cases.box_summary(item.xyxy, item.classes, scores, difficult)


def after(steps, truth, found):
    chain = Chain(Passing(), [entry(tables.POSTPROCESSING, step) for step in steps])
    sample = Sample("x", {}, truth, {"geometry": GEOMETRY})
    return summary(chain.annotation(sample)) + summary(chain.prediction(sample, {"found": found}))


def recorded(name, inputs):
    return pytest.mark.parametrize(
        ("case", "expected"), [*zip(inputs, RECORDED[name], strict=True)]
    )


@recorded("adapters", cases.ADAPTERS)
def test_adapter(case, expected):
    written, outputs = case
    before = {name: array.copy() for name, array in outputs.items()}
    found = entry(tables.ADAPTERS, written).adapt(outputs, GEOMETRY)
    assert summary(found) == pytest.approx(expected, rel=1e-4, abs=1e-4)
    np.testing.assert_equal(outputs, before)


@recorded("box_steps", cases.BOX_STEPS)
def test_box_steps(case, expected):
    (objects, classes, difficult), guesses = cases.scene(0)
    truth = Boxes(objects, classes, difficult=difficult)
    assert after(case, truth, Boxes(*guesses)) == pytest.approx(expected, rel=1e-6)


@recorded("mask_steps", cases.MASK_STEPS)
def test_mask_steps(case, expected):
    assert after(case, *cases.masks()) == pytest.approx(expected, abs=1e-5)


@recorded("box_metrics", cases.BOX_METRICS)
def test_map(case, expected):
    assert score_scenes(*case) == pytest.approx(expected, abs=1e-5)


def test_no_adapter_or_step_lacks_a_case():
    steps = {step["type"] for case in cases.BOX_STEPS + cases.MASK_STEPS for step in case}
    assert tables.POSTPROCESSING.keys() - steps == {"encode_segmentation_mask"}  # test_metrics.py
    assert {written["type"] for written, _ in cases.ADAPTERS} == tables.ADAPTERS.keys()


def test_raw_yolo_v2_takes_a_softmax_for_each_box():
    """Accuracy Checker takes one over the whole output, so this value is worked out here."""
    output = np.full((1, 2, 2, 7), -50.0)
    output[0, 1, 0] = [0, 0, np.log(2), 0, 0, 0, np.log(3)]
    written = {"type": "yolo_v2", "classes": 2, "num": 1, "anchors": "0.5,1", "raw_output": True}
    found = entry(tables.ADAPTERS, written).adapt({"out": output}, GEOMETRY)
    np.testing.assert_allclose(found.xyxy, [[0, 0.5, 0.5, 1]], atol=1e-9)
    assert (found.classes.tolist(), found.scores.tolist()) == ([1], [pytest.approx(0.5 * 0.75)])


def test_class_scores_may_come_last():
    scores = cases.normal(1, 16, 16, 21)
    adapter = entry(tables.ADAPTERS, {"type": "segmentation", "make_argmax": True})
    np.testing.assert_array_equal(adapter.adapt({"out": scores}, GEOMETRY), scores[0].argmax(-1))


def test_crop_or_pad_crops_the_centre():
    """Accuracy Checker's crop comes out too small, so this value is worked out here."""
    step = entry(tables.POSTPROCESSING, {"type": "crop_or_pad", "dst_height": 1, "dst_width": 3})
    assert step.apply(np.arange(6)[None], GEOMETRY).tolist() == [[1, 2, 3]]
