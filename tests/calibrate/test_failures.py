"""The ways in which quantizers are known to fail, each in the smallest model that shows it."""

import numpy as np
import onnx
import pytest

from narrowgauge import ModelError
from narrowgauge.device.worker import Worker
from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from tests.calibrate import support
from tests.calibrate.support import calibrated, decibels, kernel, normal, outputs, sqnr, write

IMAGES, FRESH = normal(300, 16, 8, 8), normal(200, 16, 8, 8, seed=9)


def depthwise_network(folder, activation):
    """Its channels differ a thousandfold in size, which one scale for a tensor cannot hold."""
    text = f"""net (float[N, 16, 8, 8] x) => (float[N, 10] y) {{
        [stem] s = Conv <pads = [1, 1, 1, 1]> (x, w0)  t = Relu (s)
        [expand] a = Conv (t, w1)  b = {activation} (a)
        [depthwise] c = Conv <group = 32, pads = [1, 1, 1, 1]> (b, w2)  d = {activation} (c)
        [project] e = Conv <pads = [1, 1, 1, 1]> (d, w3)
        f = Flatten (e)  [head] y = Gemm <transB = 1> (f, w4) }}"""
    sizes = np.geomspace(1, 1000, 32, dtype=np.float32)[:, None, None, None]
    weights = {
        "w0": kernel(64, 16, 3, 3),
        "w1": kernel(32, 64, 1, 1) * sizes,
        "w2": kernel(32, 1, 3, 3) / sizes,
        "w3": kernel(16, 32, 3, 3),
        "w4": kernel(10, 1024) * 10,
    }
    return write(folder, text, weights)


@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_a_network_that_collapses_under_plain_quantization_is_recovered(tmp_path, activation):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rows = iter(IMAGES[:32, None])

        def get_next(self):
            return next(({"x": row} for row in self.rows), None)

    path, plain = depthwise_network(tmp_path, activation), tmp_path / "plain.onnx"
    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(path, plain, Reader(), per_channel=True, activation_type=unsigned)
    assert sqnr(path, plain, FRESH) < 10

    result = calibrated(path, IMAGES, metric="relative-error", threshold=8)
    assert result.verdict in ("met", "inconclusive")
    assert result.integer_share > 0.5
    assert sqnr(path, result.output, FRESH) > 21


def test_no_search_leaves_a_ruinous_layer_in_float_with_the_one_that_feeds_it(tmp_path):
    path = depthwise_network(tmp_path, "LeakyRelu")
    result = calibrated(path, IMAGES, search=False)
    floats = [each.name for each in result.layers if each.has_weights and each.executed != "int8"]
    assert floats == ["expand", "depthwise"]
    assert sqnr(path, result.output, FRESH) > 25


def test_an_outlier_after_a_gelu_is_smoothed_away(tmp_path):
    text = """net (float[N, 8, 64] x) => (float[N, 8, 64] y) {
        a = Mul (x, spike)  b = Gelu (a)  y = MatMul (b, w) }"""
    spike = np.float32([100] + [1] * 63)
    path = write(tmp_path, text, {"spike": spike, "w": (kernel(64, 64) / spike).T}, opset=20)
    result = calibrated(path, normal(64, 8, 64), search=False)
    assert result.integer_share == pytest.approx(1)
    assert sqnr(path, result.output, normal(20, 8, 64, seed=9)) > 30


def test_a_channel_of_near_zero_weights_keeps_its_bias(tmp_path):
    weights = {"w": kernel(8, 16, 1, 1), "b": np.full(8, 3, np.float32)}
    weights["w"][0] *= 1e-12
    weights["w"][1] = 0
    text = "net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) { y = Conv (x, w, b) }"
    result = calibrated(write(tmp_path, text, weights), IMAGES, search=False)
    assert "QLinearConv" in support.executed(result.output)
    np.testing.assert_allclose(outputs(result.output, FRESH[:4])[0][:, :2], 3, atol=0.05)


@pytest.mark.parametrize("level", [-np.inf, -3e38, -1e4])
@pytest.mark.parametrize("padded_in_calibration", [True, False])
def test_a_mask_sets_no_range(tmp_path, level, padded_in_calibration):
    text = """net (float[N, 16, 8, 8] x, bool[N, 1, 1, 8] keep) => (float[N, 8, 8, 8] y) {
        scores = Conv (x, w1)
        mask = Where (keep, zero, level)
        masked = Add (scores, mask)
        shares = Softmax <axis = -1> (masked)
        y = Conv (shares, w2) }"""
    weights = {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1)}
    path = write(tmp_path, text, weights | {"zero": np.float32(0), "level": np.float32(level)})
    keep = np.arange(8) < np.random.default_rng(0).integers(3, 9, (64, 1, 1, 1))
    seen = keep if padded_in_calibration else np.ones_like(keep)
    result = calibrated(path, {"x": IMAGES[:64], "keep": seen}, search=False)
    assert sqnr(path, result.output, {"x": FRESH[:64], "keep": keep}) > 22


def test_tensors_that_never_vary_get_valid_scales(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, nothing, below)  dead = Relu (a)  constant = Conv (dead, w2, b)
        live = Conv (x, w1)  sum = Add (live, constant)  y = Conv (sum, w2) }"""
    weights = {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1), "b": normal(8)}
    weights |= {"nothing": np.zeros((8, 16, 1, 1), np.float32), "below": -np.ones(8, np.float32)}
    path = write(tmp_path, text, weights)
    result = calibrated(path, IMAGES, search=False)
    graph = onnx.load(result.output).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    scales = [constants[n.input[1]] for n in graph.node if n.op_type.endswith("uantizeLinear")]
    assert len(scales) > 8
    assert all((np.isfinite(each) & (each > 0)).all() for each in scales)
    assert sqnr(path, result.output, FRESH[:8]) > 25


def test_scores_survive_beside_boxes_with_no_search(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, w1)  boxes = Mul (a, side)
        b = Conv (x, w2)  scores = Sigmoid (b)
        y = Concat <axis = 1> (boxes, scores) }"""
    weights = {"w1": kernel(4, 16, 1, 1), "w2": kernel(4, 16, 1, 1, seed=5)}
    path = write(tmp_path, text, weights | {"side": np.float32(640)})
    result = calibrated(path, IMAGES, search=False)
    expected, found = (outputs(each, FRESH[:8])[0][:, 4:] for each in (path, result.output))
    assert decibels(expected, found) > 30


def test_an_excluded_layer_really_runs_in_float(tmp_path):
    path = write(tmp_path)
    result = calibrated(path, IMAGES, search=False, exclude="bo*", exclude_types="gemm")
    kernels = support.executed(result.output)
    assert kernels.count("QLinearConv") == 1
    assert "QGemm" not in kernels
    layers = {layer.name: layer for layer in result.layers}
    assert [layers[name].executed for name in ("stem", "body", "head")] == [
        "int8",
        "float32",
        "float32",
    ]
    assert layers["body"].reason == "excluded"
    assert result.integer_share == pytest.approx(1 / 3, abs=0.01)


def test_the_result_says_when_it_needs_vnni(tmp_path):
    path = write(tmp_path)
    fast = calibrated(path, IMAGES, search=False, platform="x86-vnni")
    assert fast.needs_vnni
    assert any("VNNI" in note for note in fast.notes)
    assert calibrated(path, IMAGES, search=False, platform="x86-avx2").needs_vnni is False


def test_a_model_that_does_not_load_is_refused_and_replaces_nothing(tmp_path, monkeypatch):
    def write_unloadable(self, plan, path):
        model = onnx.load(tmp_path / "model.onnx")
        model.graph.node[1].op_type = "Unheard"
        onnx.save(model, path)

    monkeypatch.setattr(OnnxSource, "write", write_unloadable)
    path = write(tmp_path)
    (tmp_path / "out.onnx").write_text("earlier")
    with pytest.raises(ModelError, match=r"(?s)nothing was written.*Unheard"):
        calibrated(path, IMAGES, search=False, force=True)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "out.onnx"]
    assert (tmp_path / "out.onnx").read_text() == "earlier"


def test_a_model_that_only_cannot_be_profiled_is_written(tmp_path, monkeypatch):
    def refuse(*_):
        raise ModelError("no profile")

    monkeypatch.setattr(Worker, "profile", refuse)
    path = write(tmp_path)
    result = calibrated(path, IMAGES, search=False)
    assert (result.verdict, result.integer_share) == ("unchecked", None)
    assert sqnr(path, result.output, FRESH) > 20
