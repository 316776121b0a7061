"""Values that no scale can hold: padding, infinities, and results that turn to NaN."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError
from tests.calibrate.support import calibrated, kernel, normal, sqnr, write
from tests.openvino import support as openvino
from tests.support.tiny_models import TfliteBuilder

IMAGES = normal(16, 8, 8, 8)
LOWEST = np.finfo(np.float32).min
WEIGHTS = {"w": kernel(8, 8, 1, 1), "v": kernel(8, 8, 1, 1, seed=3)}
NET = """net (float[1, 8, 8, 8] x) => (float[1, 8, ?, ?] y) {{ [first] a = Conv (x, w)  {} }}"""
POOLED = """[pad] p = Pad (a, sides, fill)
    [pool] m = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (p)  y = Conv (m, v)"""


@pytest.mark.parametrize("fill", [LOWEST, -np.inf])
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_max_pool_stays_in_integers_after_padding(tmp_path, runtime, fill):
    padding = {"sides": np.array([0, 0, 1, 1] * 2), "fill": np.float32(fill)}
    path = write(tmp_path, NET.format(POOLED), WEIGHTS | padding)
    if runtime == "openvino":
        result = openvino.quantize(path, IMAGES)
        decibels = openvino.decibels(result.output, path, {"x": IMAGES[:1]})
    else:
        result = calibrated(path, IMAGES, search=False)
        decibels = sqnr(path, result.output, IMAGES)
    assert {layer.precision for layer in result.layers} == {"int8"}
    assert result.integer_share == pytest.approx(1)
    assert decibels > 28


def test_a_microcontroller_takes_a_padded_max_pool(tmp_path):
    b = TfliteBuilder()
    x, padded = b.tensor("x", [1, 8, 8, 8]), b.tensor("padded", [1, 10, 10, 8])
    y, fill = b.tensor("y", [1, 5, 5, 8]), b.tensor("fill", [], data=LOWEST)
    b.operator(
        "PADV2", [x, b.tensor("sides", [4, 2], "INT32", [0, 0, 1, 1, 1, 1, 0, 0]), fill], [padded]
    )
    b.operator("MAX_POOL_2D", [padded], [y], b.schema.Pool2DOptionsT(1, 2, 2, 2, 2))
    b.ends([x], [y])
    path = b.write(tmp_path / "m.tflite")
    result = narrowgauge.calibrate(
        path, normal(48, 8, 8, 8), platform="tflite-micro", output_dir=tmp_path, isolate=False
    )
    assert result.sqnr_db > 30


def test_a_model_that_turns_infinite_is_not_written_and_the_advice_works(tmp_path):
    path = write(tmp_path, NET.format("s = Abs (a)  [log] y = Log (s)"), {"w": WEIGHTS["w"]})
    with pytest.raises(ModelError, match=r"infinity in 'y'.*Log 'log'.*--exclude 'first'"):
        calibrated(path, IMAGES, search=False)
    assert [each.name for each in tmp_path.iterdir()] == [path.name]
    assert (
        "Conv (first): excluded" in calibrated(path, IMAGES, search=False, exclude="first").summary
    )


def test_infinities_that_the_float_model_gives_too_are_no_fault(tmp_path):
    weights = {"w": WEIGHTS["w"], "mask": np.float32([0] * 7 + [-np.inf])}
    path = write(tmp_path, NET.format("y = Add (a, mask)"), weights)
    assert calibrated(path, IMAGES, search=False).output.exists()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("weight", "level", "reason"),
    [(-np.inf, 1, "has weights that"), (1e-30, 1e37, "carries values")],
)
def test_a_layer_that_would_overflow_stays_in_float(tmp_path, weight, level, reason):
    weights = WEIGHTS | {"w": np.full((8, 8, 1, 1), weight, np.float32)}
    path = write(tmp_path, NET.format("r = Relu (a)  y = Conv (r, v)"), weights)
    result = calibrated(path, (np.abs(IMAGES) + 1) * np.float32(level), search=False)
    assert result.layers[0].reason.startswith(reason)
    assert narrowgauge.apply(path, result.plan, output=tmp_path / "again.onnx").size == result.size
