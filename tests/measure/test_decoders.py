"""The decoders against their makers' results, which benchmarks/decoders.py recorded."""

from pathlib import Path

import numpy as np
import pytest

from narrowgauge import OptionError
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import Boxes
from narrowgauge.measure.box_decoders import BOX_DECODERS, recognise
from narrowgauge.measure.detector import COCO_IDS
from tests.measure.helpers import chosen, drop, records, sample, seen

SIZE = (64, 96)
IMAGE = {"geometry": Geometry(SIZE, SIZE)}

with np.load(Path(__file__).with_name("makers_detections.npz")) as file:
    RECORDED = dict(file)
CASES = [key.removesuffix(":expected") for key in RECORDED if key.endswith(":expected")]


@pytest.mark.parametrize("case", CASES)
def test_the_makers_boxes_are_found(case):
    outputs = {key.split("/")[1]: RECORDED[key] for key in RECORDED if key.startswith(f"{case}/")}
    name, expected = case.split(".")[0], RECORDED[f"{case}:expected"]
    found = np.column_stack(BOX_DECODERS[name](outputs, SIZE)[:3])
    assert len(found) == len(expected) > 10
    assert np.abs(found[:, None] - expected).max(axis=2).min(axis=0).max() < 0.01
    assert recognise(outputs, SIZE) == name


def test_every_decoder_has_a_reference():
    """YOLOX's is its score on real images, in test_real_models.py; see test_mediapipe.py."""
    assert {case.split(".")[0] for case in CASES} | {"yolox", "mediapipe"} == BOX_DECODERS.keys()


@pytest.mark.parametrize(
    "outputs",
    [
        {"out": [[[[0, 3, 0.75, 0.25, 0.5, 0.5, 1], [-1, 0, 0.5, 0, 0, 1, 1]]]]},
        {
            "boxes": [[[0.5, 0.25, 1, 0.5], [0, 0, 1, 1]]],
            "1": [[3, 0]],
            "2": [[0.75, 0.5]],
            "count": [1],
        },
    ],
    ids=["detection-output", "tensorflow"],
)
def test_ssd_lists_end_where_they_say(outputs):
    outputs = {name: np.float32(value) for name, value in outputs.items()}
    assert np.column_stack(BOX_DECODERS["ssd"](outputs, SIZE)[:3]).tolist() == [
        [24, 32, 48, 64, 0.75, 3]
    ]
    assert recognise(outputs, SIZE) == "ssd"


def detector(labelled=True, number=lambda kind: kind, classes=80):
    """A YOLOv8 that finds the one object in each image."""
    pairs = []
    for kind in range(0, 80, 4):
        output = np.zeros((1, 4 + classes, 126), np.float32)
        output[0, :4], output[0, 4 + number(kind), kind] = [[40], [30], [20], [20]], 0.9
        label = Boxes([[30, 20, 50, 40]], [kind]) if labelled else None
        pairs.append((sample(label, details=IMAGE), {"output0": output}))
    return pairs


@pytest.mark.parametrize("number", [lambda kind: kind, lambda kind: kind + 1, COCO_IDS.__getitem__])
def test_labels_pick_the_decoder_and_the_numbering(number):
    pairs = detector(number=number, classes=91)
    metric = chosen(pairs)
    assert (metric.name, metric.score(records(metric, pairs))) == ("ap", pytest.approx(100))


@pytest.mark.parametrize(
    ("labelled", "asked", "name"),
    [(True, None, "ap"), (False, None, "box-agreement"), (False, *["relative-error"] * 2)],
)
def test_scores_that_round_to_zero_beside_boxes_are_a_total_loss(labelled, asked, name):
    pairs, step = detector(labelled), 640 / 255
    rounded = [(each, {"output0": np.rint(out["output0"] / step) * step}) for each, out in pairs]
    metric = chosen(pairs, metric=asked)
    assert (metric.name, drop(metric, pairs, rounded).value) == (name, pytest.approx(100))


BOX = Boxes([[0, 0, 9, 9]], [0])


@pytest.mark.parametrize(
    ("shape", "label", "name"),
    [
        ((85, 4, 6), BOX, "relative-error"),
        ((10,), BOX, "expected-drop"),
        ((5, 8, 8), 1, "relative-error"),
        ((384,), 1, "cosine"),
    ],
)
def test_labels_that_nobody_named_give_way_where_they_do_not_suit(caplog, shape, label, name):
    values = np.random.default_rng(0).normal(size=(8, *shape))
    assert chosen(seen(values, [label] * 8, details=IMAGE), unasked=True).name == name
    assert "do not suit the model's outputs" in caplog.text


def test_named_labels_and_labels_of_the_right_kind_never_give_way():
    values = np.random.default_rng(0).normal(size=(8, 128))
    assert chosen(seen(values, values.argmax(axis=1)), unasked=True).name == "top1"
    misplaced = [(sample(BOX, details=IMAGE), outputs) for _, outputs in detector()]
    for pairs, unasked in ((misplaced, True), (seen(values, [BOX] * 8, details=IMAGE), False)):
        with pytest.raises(OptionError, match="No built-in decoder finds the labelled boxes"):
            chosen(pairs, unasked=unasked)
