"""Patterns that ONNX Runtime would run in float, run wrongly or refuse, if written plainly."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from narrowgauge.platforms.onnxruntime import CPU
from narrowgauge.quantize.planner import Config, Planner, observers_for
from narrowgauge.quantize.statistics import accumulate
from tests.calibrate.support import calibrated, executed, kernel, normal, session, sqnr, write

MATRICES = {"w": kernel(32, 32), "v": kernel(32, 32, seed=4), "b": normal(32), "row": normal(1, 32)}
MATRICES |= {"zero": np.float32(0), "half": np.float32(0.5), "one": np.float32(1)}
FILTERS = {"w": kernel(8, 8, 1, 1), "v": kernel(8, 8, 1, 1, seed=5)}
IMAGE = "net (float[N, 8, 8, 8] x) => (float[A, B, C, D] y)"


def with_static_scales(path, samples):
    """The layout that only a search would come to, checked against the float model."""
    source, probe, output = OnnxSource(path, ()), path.with_name("p.onnx"), path.with_name("o.onnx")
    platform = replace(CPU, saturates=True)
    scheme = next(each for each in platform.schemes["latency"] if each.name == "static")
    observers, statistics = observers_for(source.network, [scheme], platform, covariance=False), {}
    ports = source.write_probe(observers, probe)
    for sample in np.split(samples, len(samples)):
        tensors = session(probe).run(list(ports.values()), {"x": sample})
        accumulate(statistics, dict(zip(ports, zip(tensors), strict=True)), observers)
    source.write(Planner(source, "", platform, statistics, {}).plan(Config(scheme)), output)
    onnx.checker.check_model(output, full_check=True)
    assert sqnr(path, output, samples) > 25
    return executed(output)


@pytest.mark.parametrize("shape", ["N, 32", "1, 4, 32", "N, T, 32"])
@pytest.mark.parametrize("addend", ["b", "row", "x"])
def test_a_product_and_an_addition_run_in_integers(tmp_path, shape, addend):
    text = f"""net (float[{shape}] x) => (float[{shape}] y) {{
        a = MatMul (x, w)  c = Add (a, {addend})  d = Tanh (c)
        e = MatMul (d, v)  y = Add (b, e) }}"""
    samples = normal(8, 32) if shape == "N, 32" else normal(8, 4, 32)
    kernels = with_static_scales(write(tmp_path, text, MATRICES), samples)
    assert kernels.count("QGemm") + kernels.count("MatMulIntegerToFloat") == 2


@pytest.mark.parametrize(
    "body",
    [
        "a = Gemm (x, w, b)  c = Clip (a, half, one)",
        "a = Gemm (x, w, b)  c = Clip (a, zero, one)",
        "a = MatMul (x, w)  c = Clip (a, half, one)",
        "c = Gemm <beta = 0.0> (x, w)",
    ],
)
def test_clamped_and_unbiased_products_run_in_integers(tmp_path, body):
    text = f"net (float[N, 32] x) => (float[N, 32] y) {{ {body}  y = Gemm (c, v, b) }}"
    kernels = with_static_scales(write(tmp_path, text, MATRICES), normal(8, 32))
    assert kernels.count("QGemm") + kernels.count("MatMulIntegerToFloat") == 2


@pytest.mark.parametrize(
    ("options", "kernel_type"),
    [
        ("dilations = [1, 1]", "QLinearAveragePool"),
        ("dilations = [2, 2]", "AveragePool"),
        ("strides = [2, 2], ceil_mode = 1", "QLinearAveragePool"),
        ("strides = [2, 2], ceil_mode = 1, count_include_pad = 1", "AveragePool"),
    ],
)
def test_average_pools(tmp_path, options, kernel_type):
    text = f"""{IMAGE} {{
        a = Conv (x, w)  p = AveragePool <kernel_shape = [3, 3], {options}> (a)
        y = Conv (p, v) }}"""
    assert kernel_type in with_static_scales(write(tmp_path, text, FILTERS, 19), normal(8, 8, 8, 8))


def test_a_shape_read_before_the_relu(tmp_path):
    text = f"""{IMAGE} {{
        a = Conv (x, w)  s = Shape (a)  r = Relu (a)  c = Conv (r, v)  y = Reshape (c, s) }}"""
    kernels = with_static_scales(write(tmp_path, text, FILTERS), normal(8, 8, 8, 8))
    assert kernels.count("QLinearConv") == 2


def test_shrinking_in_opset_10(tmp_path):
    text = f"{IMAGE} {{ a = Conv (x, w)  r = Resize (a, scales)  y = Conv (r, v) }}"
    path = write(tmp_path, text, FILTERS | {"scales": np.float32([1, 1, 0.7, 0.7])}, 10)
    assert with_static_scales(path, normal(8, 8, 8, 8)).count("QLinearConv") == 2


def test_a_constant_node_ahead_of_the_selected_token(tmp_path):
    text = """net (float[N, 4, 32] x) => (float[N, 32] y) {
        c = Constant <value = float[1, 4, 1] {1, 2, 3, 4}> ()
        a = MatMul (x, w)  e = Add (a, c)  y = Gather <axis = 1> (e, at) }"""
    path = write(tmp_path, text, MATRICES | {"at": np.int64(-1)})
    assert "MatMulIntegerToFloat" in with_static_scales(path, normal(8, 4, 32))


@pytest.mark.parametrize("options", [{"search": False}, {"objective": "size"}])
def test_features_in_their_own_units_stay_in_float(tmp_path, options):
    units = np.geomspace(1e-2, 1e5, 32, dtype=np.float32)
    text = """net (float[N, 32] x) => (float[N, 32] y) {
        [first] a = Gemm (x, w, b)  r = Relu (a)  [second] y = Gemm (r, v, b) }"""
    path = write(tmp_path, text, MATRICES | {"w": MATRICES["w"] / units[:, None]})
    result = calibrated(path, normal(64, 32) * units, **options)
    precisions = {layer.name: layer.precision for layer in result.layers}
    assert precisions["first"] == "float" != precisions["second"]
    assert sqnr(path, result.output, normal(8, 32, seed=9) * units) > 18


@pytest.mark.parametrize(
    ("body", "is_gated"),
    [
        ("c = HardSwish (a)", True),
        ("s = Add (a, three)  t = Clip (s, zero, six)  u = Mul (a, t)  c = Div (u, six)", True),
        ("s = Add (three, a)  t = Clip (s, zero, six)  u = Mul (t, sixth)  c = Mul (u, a)", True),
        ("t = HardSigmoid <alpha = 0.3, beta = 0.4> (a)  c = Mul (a, t)", True),
        ("s = Add (a, six)  t = Clip (s, zero, six)  u = Mul (a, t)  c = Div (u, six)", False),
        ("s = Add (a, three)  t = Clip (s, zero, six)  u = Mul (a, t)  c = Div (u, three)", False),
    ],
)
def test_hard_swish_runs_in_integers(tmp_path, body, is_gated):
    numbers = {"zero": 0, "three": [3], "six": 6, "sixth": 1 / 6}
    weights = {name: np.float32(each) for name, each in numbers.items()} | FILTERS
    path = write(tmp_path, f"{IMAGE} {{ a = Conv (x, w)  {body}  y = Conv (c, v) }}", weights)
    kernels = with_static_scales(path, 2 * normal(8, 8, 8, 8))
    assert (kernels.count("DequantizeLinear") == 1) == is_gated
    assert sqnr(path, path.with_name("p.onnx"), 2 * normal(2, 8, 8, 8)) > 100
