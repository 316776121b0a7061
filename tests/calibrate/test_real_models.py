"""Pretrained models, scored on the bare runtime with preprocessing of the test's own."""

import numpy as np
from PIL import Image

import narrowgauge
from narrowgauge.api import demo
from tests.calibrate.support import decibels, executed, outputs
from tests.support import needs
from tests.support.resnet18 import DEVIATION, MEAN, write_resnet18


def test_resnet18_keeps_its_answers_on_integer_kernels(tmp_path):
    images, model = needs.shared("imagenet/images"), write_resnet18(tmp_path / "resnet18.onnx")
    rows = needs.shared("imagenet/val.txt").read_text().splitlines()
    (tmp_path / "even.txt").write_text("\n".join(rows[::2][:100]))
    result = narrowgauge.calibrate(
        model,
        images,
        labels=tmp_path / "even.txt",
        preprocess="imagenet,resize=none",
        platform="x86-avx2",
        threshold=10,
        output=tmp_path / "out.onnx",
    )
    assert result.verdict in ("met", "inconclusive")
    assert result.size < 0.26 * result.float_size
    kernels = executed(result.output)
    assert (kernels.count("QLinearConv"), kernels.count("DequantizeLinear")) == (20, 0)

    images = [Image.open(images / row.split()[0]).convert("RGB") for row in rows[1::2][:40]]
    pixels = np.stack([np.asarray(each)[1:225, 1:225] for each in images]) / 255
    unseen = ((pixels - MEAN) / DEVIATION).transpose(0, 3, 1, 2).astype(np.float32)
    expected, found = (outputs(each, unseen)[0] for each in (model, result.output))
    assert decibels(expected, found) > 27
    assert np.mean(expected.argmax(axis=1) == found.argmax(axis=1)) >= 0.9


def test_the_demo_has_enough_distinct_sentences():
    sentences = demo._sentences()
    assert len(set(sentences)) >= 400
    assert all(each[0].isupper() and each.endswith(".") for each in sentences)
