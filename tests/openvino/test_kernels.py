"""What the CPU plug-in executes for the IR that we write, read from its own runtime model."""

import numpy as np
import pytest

from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.plan import read_plan
from tests.calibrate.support import kernel, normal, write
from tests.openvino import support
from tests.openvino.support import decibels, heavy_steps, images, quantize, save, sentences, steps
from tests.support import needs
from tests.support.bare_runtimes import run_bare

INTEGERS = {"u8", "i8"}

BETWEEN = """
net (float[1, 16, 8, 8] x) => (float[1, 16, H, W] y) {{
    [first] a = Conv (x, first_w, first_b)
    {}
    [second] y = Conv (b, second_w)
}}
"""
SETTINGS = {
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "twice": np.array([1, 1, 2, 2], np.float32),
    "flat": np.array([1, 16, 4, 16]),
    "dealt": np.array([1, 2, 8, 8, 8]),
    "back": np.array([1, 16, 8, 8]),
    "rows": np.array([0, 2, 5]),
    **{name: np.array([value]) for name, value in (("one", 1), ("two", 2), ("five", 5))},
    "slope": np.full((16, 1, 1), 0.2, np.float32),
}
MIDDLES = {
    "max pool": "b = MaxPool <kernel_shape = [2, 2]> (a)",
    "average pool": "b = AveragePool <kernel_shape = [2, 2]> (a)",
    "padding": 'b = Pad <mode = "reflect"> (a, pads)',
    "zero padding": "b = Pad (a, pads)",
    "transposing": "b = Transpose <perm = [0, 1, 3, 2]> (a)",
    "nearest resizing": "b = Resize (a, , twice)",
    "linear resizing": 'b = Resize <mode = "linear"> (a, , twice)',
    "reshaping": "b = Reshape (a, flat)",
    "slicing": "b = Slice (a, one, five, two)",
    "gathering": "b = Gather <axis = 2> (a, rows)",
    "splitting": "l, r = Split <axis = 1> (a)  b = Concat <axis = 1> (r, l)",
    "joining two scales": "s = Sigmoid (a)  b = Concat <axis = 2> (a, s)",
    "joining the input": "b = Concat <axis = 2> (a, x)",
    "depth to space": "c = Concat <axis = 1> (a, a, a, a)  b = DepthToSpace <blocksize = 2> (c)",
    "shuffling": "d = Reshape (a, dealt)  t = Transpose <perm = [0, 2, 1, 3, 4]> (d) "
    "b = Reshape (t, back)",
    "swish": "s = Sigmoid (a)  b = Mul (a, s)",
    "hard swish": "b = HardSwish (a)",
    "prelu": "b = PRelu (a, slope)",
    "excitation": "g = GlobalAveragePool (a)  s = Sigmoid (g)  b = Mul (a, s)",
    "softmax": "b = Softmax <axis = 1> (a)",
}
PAIR = {"first_w": (16, 16, 1, 1), "first_b": (16,), "second_w": (16, 16, 1, 1), **SETTINGS}


def test_a_residual_network_runs_in_integers_from_its_first_layer_to_its_last(tmp_path):
    model = save(tmp_path / "m.onnx", support.RESIDUAL, support.RESIDUAL_WEIGHTS)
    result = quantize(model, images())
    assert len(heavy_steps(result.output)) == 6
    assert set(heavy_steps(result.output)) <= INTEGERS
    alone = [type for type, _ in steps(result.output) if type in ("fakequantize", "eltwise")]
    assert len(alone) <= 1  # rounding the input; the sums and clamps are inside the kernels
    assert result.integer_share == pytest.approx(1)
    assert decibels(result.output, model, images(5, seed=1)) > 30


@pytest.mark.parametrize("middle", MIDDLES)
def test_the_layer_after_a_weightless_one_still_runs_in_integers(tmp_path, middle):
    model = save(tmp_path / "m.onnx", BETWEEN.format(MIDDLES[middle]), PAIR)
    result = quantize(model, images(24, (16, 8, 8)))
    assert [each in INTEGERS for each in heavy_steps(result.output)] == [True, True]
    assert decibels(result.output, model, images(1, (16, 8, 8), seed=1)) > 28


@pytest.mark.parametrize(
    ("layer", "shape", "weights"),
    [
        ("ConvTranspose <strides = [2, 2]>", (16, 6, 6), (16, 32, 2, 2)),
        ("Conv", (16, 20), (32, 16, 3)),
        ("Conv", (16, 4, 4, 4), (32, 16, 2, 2, 2)),
        ("Conv <group = 16>", (16, 6, 6), (32, 1, 3, 3)),
    ],
)
def test_other_convolutions_stay_close_to_float(tmp_path, layer, shape, weights):
    sizes, open_sizes = ", ".join(map(str, shape)), ", ".join("?" * len(shape))
    text = f"net (float[1, {sizes}] x) => (float[1, {open_sizes}] y) {{ y = {layer} (x, w, b) }}"
    model = save(tmp_path / "m.onnx", text, {"w": weights, "b": (32,)})
    result = quantize(model, images(24, shape))
    assert 30 < decibels(result.output, model, images(1, shape, seed=1)) < 60
    in_integers = heavy_steps(result.output)[0] in INTEGERS
    assert result.integer_share == in_integers


def test_an_excluded_layer_really_runs_in_float(tmp_path):
    model = save(tmp_path / "m.onnx", support.RESIDUAL, support.RESIDUAL_WEIGHTS)
    result = quantize(model, images(), exclude="shortcut")
    assert heavy_steps(result.output).count("f32") == 1
    executed = {layer.name: layer.executed for layer in result.layers if layer.has_weights}
    assert executed.pop("shortcut") == "float32"
    assert executed == dict.fromkeys(("stem", "depthwise", "grouped", "wide", "dense"), "int8")


def test_a_layer_that_only_stores_integers_computes_in_float_beside_an_integer_one(tmp_path):
    """Its weights are not bounded for CPUs without VNNI, so an integer kernel could saturate."""
    middle = "p = MaxPool <kernel_shape = [2, 2]> (a)  c = Conv (p, third_w)  b = Add (c, p)"
    text = BETWEEN.format(middle).replace(
        "b = Add (c, p)", "[stored] s = Conv (p, w) b = Add (c, s)"
    )
    model = save(
        tmp_path / "m.onnx", text, {**PAIR, "third_w": (16, 16, 1, 1), "w": (16, 16, 1, 1)}
    )
    plan = read_plan(quantize(model, images(24, (16, 8, 8))).plan)
    stored = plan.layers["stored"].model_copy(update={"precision": Precision.INT8_WEIGHTS})
    gains = {name: gain for name, gain in plan.equalizations.items() if name != "s"}
    plan = plan.model_copy(update={"layers": plan.layers | {"stored": stored}, "gains": gains})
    open_source(model, None, "openvino", plan.rewrites).write(plan, tmp_path / "mixed.xml")
    assert heavy_steps(tmp_path / "mixed.xml").count("f32") == 1
    assert decibels(tmp_path / "mixed.xml", model, images(1, (16, 8, 8), seed=1)) > 28


def test_an_encoders_weighted_products_run_in_integers_at_any_length(tmp_path):
    model = save(tmp_path / "m.onnx", support.ENCODER, support.ENCODER_WEIGHTS)
    result = quantize(model, sentences(200))
    assert [each in INTEGERS for each in heavy_steps(result.output)] == [True] * 5
    longer = {"ids": np.random.default_rng(1).integers(0, 500, (7, 20))}
    assert decibels(result.output, model, longer) > 27


def test_smoothing_saves_a_product_from_one_loud_channel(tmp_path):
    text = "net (float[N, 4, 64] x) => (float[N, 4, 32] y) { y = MatMul (x, w) }"
    loudness = np.array([60] + [1] * 63, np.float32)
    weights = np.random.default_rng(0).standard_normal((64, 32), np.float32) / loudness[:, None]
    model = save(tmp_path / "m.onnx", text, {"w": weights})
    seen, unseen = ({"x": images(40, (4, 64), seed)["x"] * loudness} for seed in (0, 1))
    result = quantize(model, seen)
    assert heavy_steps(result.output)[0] in INTEGERS
    assert decibels(result.output, model, unseen) > 32  # one scale for all channels gives 13


@pytest.mark.parametrize("middle", ["swish", "hard swish", "prelu"])
def test_channels_are_evened_out_past_an_activation_inside_the_kernel(tmp_path, middle):
    loudness = np.float32([12] + [1] * 15)
    random = np.random.default_rng(0)
    first, second = (random.standard_normal((16, 16, 1, 1), np.float32) / 4 for _ in range(2))
    weights = PAIR | {
        "first_w": first * loudness[:, None, None, None],
        "second_w": second / loudness[:, None, None],
    }
    model = save(tmp_path / "m.onnx", BETWEEN.format(MIDDLES[middle]), weights)
    result = quantize(model, images(48, (16, 8, 8)))
    assert [each in INTEGERS for each in heavy_steps(result.output)] == [True, True]
    alone = [type for type, _ in steps(result.output) if type in ("fakequantize", "eltwise")]
    assert len(alone) <= 1
    assert decibels(result.output, model, images(1, (16, 8, 8), seed=1)) > 35


@pytest.mark.parametrize("rows", [1, 8])
def test_a_small_perceptron_is_right_on_any_thread_count(tmp_path, rows):
    """With at least as many rows as threads, the runtime would fuse it into a faulty kernel."""
    text = f"""g (float[{rows}, 30] x) => (float[{rows}, 2] y) {{
        a = MatMul(x, u)  b = Relu(a)  c = MatMul(b, v)  d = Relu(c)  y = MatMul(d, w) }}"""
    weights = {"u": kernel(30, 64), "v": kernel(64, 64), "w": kernel(64, 2)}
    model, x = write(tmp_path, text, weights), normal(64, 30)
    result = quantize(model, x)
    assert result.integer_share == pytest.approx(1)
    expected = run_bare(model, {"x": x[:rows]})["y"]
    for threads in (1, 2):
        core = needs.module("openvino").Core()
        loaded = core.compile_model(result.output, "CPU", {"INFERENCE_NUM_THREADS": threads})
        np.testing.assert_allclose(loaded(x[:rows])[0], expected, atol=0.1)
