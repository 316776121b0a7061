"""Readers and preprocessing against OpenCV and Pillow, called directly."""

import cv2
import numpy as np
import pytest
from PIL import Image

from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.preprocessing import chained
from narrowgauge.data.image_steps import StagedImage
from tests.accuracy_checker.support import entry

PIXELS = np.random.RandomState(0).randint(0, 256, (45, 70, 3)).astype(np.uint8)
FIT = {"type": "resize", "size": 32, "aspect_ratio_scale": "fit_to_window"}
FITTED = cv2.resize(PIXELS, (32, 20)).astype(np.float32)


def pillow(width, height, method=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(PIXELS).resize((width, height), method))


def resize(**more):
    return {"type": "resize", "size": 32} | more


def padded(pixels, above, below, value=0.0):
    return np.pad(pixels, [(above, below), (0, 0), (0, 0)], constant_values=value)


CASES = [
    ([{"type": "resize", "dst_width": 30, "dst_height": 20}], cv2.resize(PIXELS, (30, 20))),
    ([resize(interpolation="area")], cv2.resize(PIXELS, (32, 32), interpolation=cv2.INTER_AREA)),
    (
        [resize(interpolation="BICUBIC")],
        cv2.resize(PIXELS, (32, 32), interpolation=cv2.INTER_CUBIC),
    ),
    ([resize(use_pillow=True, aspect_ratio_scale="greater")], pillow(49, 32)),
    ([resize(use_pillow=True, interpolation="BICUBIC")], pillow(32, 32, Image.Resampling.BICUBIC)),
    (
        [resize(resize_realization="pillow", interpolation="ANTIALIAS")],
        pillow(32, 32, Image.Resampling.LANCZOS),
    ),
    ([resize(aspect_ratio_scale="height")], cv2.resize(PIXELS, (32, 20))),
    ([resize(aspect_ratio_scale="width")], cv2.resize(PIXELS, (49, 32))),
    ([resize(aspect_ratio_scale="frcnn_keep_aspect_ratio")], FITTED),
    ([{"type": "crop", "size": 38}], PIXELS[3:41, 16:54]),
    ([{"type": "crop", "size": 38, "use_pillow": True}], PIXELS[4:42, 16:54]),
    ([{"type": "crop", "central_fraction": 0.875}], PIXELS[3:42, 4:65]),
    ([{"type": "crop", "max_square": True}], PIXELS[:, 12:57]),
    ([{"type": "crop", "size": 90}], cv2.resize(PIXELS, (140, 90))[:, 25:115]),
    ([FIT, {"type": "padding", "pad_value": "127.5,127.5,127.5"}], padded(FITTED, 6, 6, 127.5)),
    ([FIT, {"type": "padding", "pad_type": "right_bottom"}], padded(FITTED, 0, 12)),
    (
        [FIT | {"use_pillow": True}, {"type": "padding", "size": 32, "pad_value": 127.5}],
        padded(pillow(32, 20), 6, 6, 128),
    ),
    ([{"type": "padding", "stride": 10, "pad_type": "left_top"}], padded(PIXELS, 5, 0)),
    ([{"type": "bgr_to_rgb"}], cv2.cvtColor(PIXELS, cv2.COLOR_BGR2RGB)),
    ([{"type": "rgb_to_bgr"}], cv2.cvtColor(PIXELS, cv2.COLOR_RGB2BGR)),
    ([{"type": "bgr_to_gray"}], cv2.cvtColor(PIXELS, cv2.COLOR_BGR2GRAY)[..., None]),
    ([{"type": "rgb_to_gray"}], cv2.cvtColor(PIXELS, cv2.COLOR_RGB2GRAY)[..., None]),
    ([{"type": "normalization", "mean": "(1, 2, 3)", "std": 4}], (PIXELS - [1.0, 2, 3]) / 4),
    ([{"type": "normalization", "std": [1, 2, 4]}], PIXELS / [1, 2, 4]),
]


@pytest.mark.parametrize(("steps", "expected"), CASES)
def test_steps(steps, expected):
    image = StagedImage.of(PIXELS)
    for step in chained(tuple(entry(tables.PREPROCESSING, each) for each in steps)):
        image = step(image)
    np.testing.assert_array_equal(image.pixels, expected)
    assert image.geometry.network == expected.shape[:2]


def test_no_step_lacks_a_case():
    assert {step["type"] for steps, _ in CASES for step in steps} == tables.PREPROCESSING.keys()


def test_readers(tmp_path):
    file = tmp_path / "a.jpg"
    Image.fromarray(PIXELS).save(file)
    expected = {"opencv_imread": cv2.imread(str(file)), "pillow_imread": Image.open(file)}
    for name in tables.READERS:
        decoded = entry(tables.READERS, {"type": name}).decode(file)
        np.testing.assert_array_equal(decoded, np.asarray(expected[name]))
