"""The anchor decoder, against what MediaPipe 0.10.14 found in one image with each of its models.

To keep the record small, keypoints are zero, and so are anchors that scored under 0.05.
"""

from pathlib import Path

import numpy as np
import pytest

from narrowgauge import OptionError
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import Boxes
from narrowgauge.measure.box_decoders import mediapipe, recognise
from tests.measure.helpers import chosen, drop, records, sample

SIDES = {"short-range": 128, "full-range": 192, "palm": 192, "pose": 224}

with np.load(Path(__file__).with_name("mediapipe_detections.npz")) as file:
    RECORDED = dict(file)


def outputs_of(model):
    return {name: RECORDED[f"{model}/{name}"].copy() for name in ("offsets", "logits")}


def images(outputs, label=None):
    inputs = {"x": np.zeros((1, 128, 128, 3), np.float32)}
    return [
        (sample(label, inputs, details={"geometry": Geometry((128, 128), (128, 128))}), outputs)
    ] * 20


@pytest.mark.parametrize(("model", "side"), SIDES.items())
def test_mediapipes_boxes_are_found(model, side):
    for outputs in (outputs_of(model), dict(reversed(outputs_of(model).items()))):
        found = mediapipe(outputs, (side, side))
        cut_off = 0.6 if model == "full-range" else 0.5
        sure = np.column_stack([found.corners, found.scores])[found.scores >= cut_off]
        np.testing.assert_allclose(sure, RECORDED[f"{model}/expected"], atol=0.001)
        assert recognise(outputs, (side, side)) == "mediapipe"


@pytest.mark.filterwarnings("error")
def test_huge_logits_and_nan_make_no_false_box():
    outputs = outputs_of("short-range")
    outputs["logits"][0, :3, 0] = 30_000, 30_000, np.nan
    outputs["offsets"][0, :3, :4] = [1, 1, 4, 4], [np.nan] * 4, [0, 0, 9, 9]
    found = mediapipe(outputs, (128, 128))
    assert [*found.corners[0], found.scores[0]] == [3, 3, 7, 7, 1]
    assert np.count_nonzero(found.scores >= 0.5) == 1 + len(RECORDED["short-range/expected"])


def test_boxes_are_guarded_with_no_flag():
    reference, moved = images(outputs_of("short-range")), outputs_of("short-range")
    moved["offsets"][..., 0] += 40
    metric = chosen(reference)
    assert metric.name == "box-agreement"
    assert drop(metric, reference, reference).value == 0
    assert drop(metric, reference, images(moved)).value > 50


def test_labels_give_ap_with_no_flag():
    faces = RECORDED["short-range/expected"][:, :4]
    seen = images(outputs_of("short-range"), Boxes(faces, np.zeros(len(faces), int)))
    metric = chosen(seen)
    assert (metric.name, metric.score(records(metric, seen))) == ("ap", pytest.approx(100))


def test_another_number_of_anchors_is_refused():
    fewer = {name: value[:, :800] for name, value in outputs_of("short-range").items()}
    assert recognise(fewer, (128, 128)) is None
    with pytest.raises(OptionError, match="800 rows are not the anchors of a 128×128 input"):
        chosen(images(fewer), decoder="mediapipe")
