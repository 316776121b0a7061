"""The float rewrites change no output, and are made only where that is so."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.platforms import openvino
from tests.openvino import support
from tests.openvino.support import decibels, images, quantize, save, sentences, steps
from tests.support import needs

EXACT_DB = 100

DEALING = """
net (float[N, 24, 6, 6] x) => (float[N, C, 6, 6] kept, float[N, 8, 6, 6] y) {
    a = Conv (x, first_w)
    r = Reshape (a, rows)
    t = Transpose <perm = [1, 0, 2]> (r)
    h = Reshape (t, hands)
    kept = Gather (h, zero)
    last = Gather (h, minus_one)
    y = Conv (last, second_w)
}
"""


def rewritten(model):
    needs.module("openvino")
    source = open_source(model, None, "openvino", openvino.CPU.rewrites)
    source.write_probe((), path := model.with_name("rewritten.xml"))
    return source.rewrites, path


def dealing(path, hands):
    weights = {
        "first_w": (24, 24, 1, 1),
        "second_w": (8, 24 // hands, 1, 1),
        "rows": np.array([-1, hands, 36]),
        "hands": np.array([hands, -1, 24 // hands, 6, 6]),
        "zero": np.array(0),
        "minus_one": np.array(-1),
    }
    return save(path, DEALING, weights)


@pytest.mark.parametrize("token", [0, -1])
def test_the_last_block_runs_for_the_one_token_that_is_used(tmp_path, token):
    text = support.ENCODER.replace("int64 {0}", f"int64 {{{token}}}")
    model = save(tmp_path / "m.onnx", text, support.ENCODER_WEIGHTS)
    rewrites, path = rewritten(model)
    assert rewrites == ("select-token-early",)
    assert decibels(path, model, sentences(3)) > EXACT_DB
    written = needs.module("openvino").Core().read_model(path)
    written.reshape([1, 12])
    shapes = {each.friendly_name: each for each in written.get_ops()}
    assert [shapes[name].output(0).shape[1] for name in ("query", "up", "down")] == [12, 1, 1]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float[N, 8] y", "float[N, 8] y, float[N, T, 64] out"),
        ("out = Add (d, n)", "out = Softmax <axis = 1> (d)"),
        ("int64 {0}", "int64 {3}"),
    ],
)
def test_tokens_that_may_matter_are_all_computed(tmp_path, old, new):
    model = save(tmp_path / "m.onnx", support.ENCODER.replace(old, new), support.ENCODER_WEIGHTS)
    assert rewritten(model)[0] == ()


@pytest.mark.parametrize("hands", [2, 3])
def test_dealing_channels_out_becomes_a_shuffle_and_a_split(tmp_path, hands):
    model = dealing(tmp_path / "m.onnx", hands)
    rewrites, path = rewritten(model)
    assert rewrites == ("fuse-shuffles",)
    assert decibels(path, model, images(3, (24, 6, 6))) > EXACT_DB
    assert [port.name for port in narrowgauge.load(path).outputs] == ["kept", "y"]


def test_the_shuffle_moves_integers(tmp_path):
    model = dealing(tmp_path / "m.onnx", 2)
    result = quantize(model, images(24, (24, 6, 6)))
    assert ("shufflechannels", "u8") in steps(result.output)
    assert decibels(result.output, model, images(2, (24, 6, 6), seed=1)) > 30


@pytest.mark.parametrize(("stop", "made"), [(2**62, ("fold-focus",)), (8, ())])
def test_a_focus_layer_joins_its_convolution_unless_it_also_crops(tmp_path, stop, made):
    text = """
    net (float[N, 3, 12, 16] x) => (float[N, 8, H, W] y) {
        even = Slice (x, zero, stop, two, two)
        odd = Slice (x, one, stop, two, two)
        a = Slice (even, zero, stop, three, two)
        b = Slice (odd, zero, stop, three, two)
        c = Slice (even, one, stop, three, two)
        d = Slice (odd, one, stop, three, two)
        stacked = Concat <axis = 1> (a, b, c, d)
        y = Conv <pads = [1, 0, 1, 2], strides = [1, 2]> (stacked, w)
    }"""
    numbers = {"zero": 0, "one": 1, "two": 2, "three": 3, "stop": stop}
    settings = {name: np.array([value]) for name, value in numbers.items()}
    model = save(tmp_path / "m.onnx", text, {"w": (8, 12, 3, 2), **settings})
    rewrites, path = rewritten(model)
    assert rewrites == made
    assert decibels(path, model, images(2, (3, 12, 16))) > EXACT_DB
