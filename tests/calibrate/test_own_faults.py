"""Where the runtime accepts the user's model and not our copy, the model is not to blame."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import InternalError, ModelError
from narrowgauge.formats.onnx.quantizing import source
from tests.calibrate.support import calibrated, kernel, normal, outputs, write

IMAGES = normal(8, 16, 8, 8)

# As in Optimum's merged decoders, the branches give one name to tensors of different sizes.
MERGED = """net (float[N, 4, 8] x, bool[N] cached) => (float[N, 4, 8] y) {
    a = MatMul (x, w)
    y = If (cached) <
        else_branch = first () => (float[N, 4, 8] out) {
            sizes = Shape (a)  rank = Shape (sizes)
            ones = ConstantOfShape <value = int64[1] {1}> (rank)
            same = Mul (ones, sizes)  out = Reshape (a, same) },
        then_branch = later () => (float[N, 4, 8] out) {
            rank = Shape (a)  sizes = Shape (rank)  ones = ConstantOfShape (rank)
            out = Sub (ones, a) }> }"""


def test_branches_that_use_the_same_names(tmp_path):
    path = write(tmp_path, MERGED, {"w": kernel(8, 8)})
    data = {"x": normal(8, 4, 8), "cached": np.arange(8) % 2 == 0}
    shapes = [
        {tensor.tensor_name: tensor.shape for tensor in body.tensors}["ones"]
        for body in narrowgauge.load(path).subgraphs[1:]
    ]
    assert shapes == [(3,), (None, 4, 8)]
    narrowgauge.extract(path, ops="0-1", output=tmp_path / "cut.onnx")
    np.testing.assert_array_equal(outputs(tmp_path / "cut.onnx", data), outputs(path, data))
    result = calibrated(path, data, search=False)
    assert narrowgauge.compare(path, result.output, data).layers


def unloadable(model):
    model.graph[1].op_type = "Add"


def different(model):
    model.graph[1].op_type = "Neg"


def crashing(model):
    raise KeyError("w")


@pytest.mark.parametrize("rewrite", [unloadable, different, crashing])
def test_a_faulty_rewrite_is_our_fault(tmp_path, monkeypatch, rewrite):
    monkeypatch.setitem(source._REWRITES, "faulty", rewrite)
    with pytest.raises(
        InternalError, match=r"model\.onnx is sound.*fault in narrowgauge"
    ) as caught:
        calibrated(write(tmp_path), IMAGES, search=False)
    assert isinstance(caught.value, ModelError)
    assert "Check the" not in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("s = Sigmoid (x)  a = Bernoulli (s)  y = Conv (a, w)", "random operators"),
        ("y = Conv (x)", "truncated or corrupt"),
    ],
)
def test_a_faulty_model_is_not(tmp_path, body, message):
    text = f"net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) {{ {body} }}"
    with pytest.raises(ModelError, match=message) as caught:
        calibrated(write(tmp_path, text, {"w": kernel(8, 16, 1, 1)}), normal(64, 16, 8, 8))
    assert not isinstance(caught.value, InternalError)


def test_rounding_in_a_blank_output_is_nobodys_fault(tmp_path, monkeypatch):
    def nudge(model):
        model.graph[-1].op_type = "Sum"
        model.graph[-1].replace_input_with(1, model.graph.initializers["speck"])

    text = """net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, w)  b = Mul (a, speck)  y = Max (b, b) }"""
    monkeypatch.setitem(source._REWRITES, "nudge", nudge)
    path = write(tmp_path, text, {"w": kernel(8, 16, 1, 1), "speck": np.float32(6e-8)})
    assert "calibration samples its output error" in calibrated(path, IMAGES, search=False).summary
