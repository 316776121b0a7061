"""Own error, accumulated error and clipping, against NumPy and known faults."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import narrowgauge
from tests.compare.support import (
    CHAIN,
    by_name,
    chain,
    chain_weights,
    images,
    quantized_by_onnxruntime,
    with_scaled_initializer,
)
from tests.conformance import classifier
from tests.support.tiny_models import write_onnx

X, WEIGHTS = images(), chain_weights()


def convolved(x, weights, at):
    windows = sliding_window_view(x, (3, 3), (2, 3))
    sums = np.einsum("nchwij,ocij->nohw", windows, weights[f"w{at}"])
    return np.maximum(sums + weights[f"b{at}"][:, None, None], 0)


def percent(found, expected):
    return 100 * np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture
def original(tmp_path):
    return chain(tmp_path / "float.onnx")


@pytest.fixture
def quantized(original, tmp_path):
    feeds = [{"x": each[None]} for each in X]
    return quantized_by_onnxruntime(original, tmp_path / "int8.onnx", feeds)


def test_a_model_has_no_error_against_itself(original):
    result = narrowgauge.compare(original, original, X)
    assert max(each.accumulated_error for each in result.layers) < 1e-3
    assert result.unmatched.float_model == result.unmatched.other_model == ()
    assert (result.verdict, result.drop) == ("unchecked", 0)


def test_errors_are_those_that_numpy_finds(original, tmp_path):
    noise = np.random.default_rng(2).standard_normal((16, 16, 3, 3), np.float32) / 100
    changed = WEIGHTS | {"w2": WEIGHTS["w2"] + noise}
    layers = by_name(narrowgauge.compare(original, chain(tmp_path / "b.onnx", **changed), X))
    first = convolved(X, WEIGHTS, 1)
    right, wrong = convolved(first, WEIGHTS, 2), convolved(first, changed, 2)
    later = percent(convolved(wrong, WEIGHTS, 3), convolved(right, WEIGHTS, 3))
    assert layers["second"].own_error == pytest.approx(percent(wrong, right), rel=1e-3)
    assert layers["third"].accumulated_error == pytest.approx(later, rel=1e-3)
    assert max(layers[name].own_error for name in ("first", "third", "last")) < 1e-3


def test_the_clipped_share_is_the_one_that_numpy_counts(original, quantized, tmp_path):
    broken = with_scaled_initializer(quantized, tmp_path / "bad.onnx", "b_scale", 0.2)
    result = narrowgauge.compare(original, broken, X)
    first = by_name(result)["first"]
    assert first.clipped == pytest.approx(np.mean(convolved(X, WEIGHTS, 1) > first.range[1]), 0.03)
    assert first.clipped > 0.05
    assert first.rank == 1
    assert (result.diagnosis[0].kind, result.diagnosis[0].layers[0]) == ("clipping", "first")


@pytest.mark.parametrize(
    ("scale", "factor"), [("d_scale", 100), ("w2_scale", 3), ("w2_scale", 0.3)]
)
def test_a_bad_scale_is_blamed_on_its_layer(original, quantized, tmp_path, scale, factor):
    broken = with_scaled_initializer(quantized, tmp_path / "bad.onnx", scale, factor)
    assert narrowgauge.compare(original, broken, X).worst_layers[0] == "second"


def test_gains_that_the_next_layer_undoes_are_no_error(original, tmp_path):
    gains = np.geomspace(0.1, 30, 16, dtype=np.float32)
    gained = {"w2": WEIGHTS["w2"] * gains[:, None, None, None], "b2": WEIGHTS["b2"] * gains}
    undone = {"w3": WEIGHTS["w3"] / gains[:, None, None]}
    result = narrowgauge.compare(original, chain(tmp_path / "a.onnx", **gained, **undone), X)
    assert [each.name for each in result.layers if each.rescaled] == ["second"]
    assert max(max(each.own_error, each.accumulated_error) for each in result.layers) < 0.01

    result = narrowgauge.compare(original, chain(tmp_path / "b.onnx", **gained), X)
    assert not any(each.rescaled for each in result.layers)
    assert result.worst_layers[0] == "second"


def test_padded_channels_are_no_error(original, tmp_path):
    padded = {
        "w1": np.pad(WEIGHTS["w1"], [(0, 8), (0, 0), (0, 0), (0, 0)]),
        "b1": np.pad(WEIGHTS["b1"], (0, 8)),
        "w2": np.pad(WEIGHTS["w2"], [(0, 0), (0, 8), (0, 0), (0, 0)]),
    }
    first = by_name(narrowgauge.compare(original, chain(tmp_path / "b.onnx", **padded), X))["first"]
    assert first.accumulated_error < 1e-3


@pytest.mark.parametrize("token", [0, -1])
def test_layers_that_compute_one_token_are_matched(tmp_path, token):
    text = f"""net (float[N, T, 32] x) => (float[N, 32] y) {{
        at = Constant <value = int64 {{{token}}}> ()
        [up] a = MatMul (x, u)
        b = Tanh (a)
        [down] c = MatMul (b, v)
        y = Gather <axis = 1> (c, at)
    }}"""
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((32, 32), np.float32) / 6 for name in "uv"}
    model, x = write_onnx(tmp_path / "a.onnx", text, weights), random.standard_normal((16, 5, 32))
    x = x.astype(np.float32)
    output = narrowgauge.calibrate(model, x, search=False, output=tmp_path / "b.onnx").output
    layers = by_name(narrowgauge.compare(model, output, x))
    assert "token" in layers["down"].other_tensor
    assert all(0 < layers[name].own_error < 5 for name in ("up", "down"))


def test_the_layer_that_first_gives_nan_is_named(original, tmp_path):
    broken = chain(tmp_path / "b.onnx", b4=np.full(10, np.nan, np.float32))
    result = narrowgauge.compare(original, broken, X, threshold=1, report=tmp_path / "r.md")
    assert (result.diagnosis[0].kind, result.diagnosis[0].layers) == ("not-finite", ("last",))
    assert result.verdict == "keep-float"


def test_what_has_no_counterpart_is_listed(original, tmp_path):
    text = CHAIN.replace("h = Flatten (g)", "p = Neg (g)\n q = Neg (p)\n h = Flatten (q)")
    result = narrowgauge.compare(original, chain(tmp_path / "b.onnx", text), X)
    assert "p" in result.unmatched.other_model
    assert "p" in narrowgauge.compare(tmp_path / "b.onnx", original, X).unmatched.float_model


@pytest.mark.parametrize(
    ("first", "second"),
    [("as_onnx", "as_tflite"), ("as_tflite", "as_ir"), ("as_ir", "as_onnx")],
)
def test_a_fault_is_found_across_formats(tmp_path, first, second):
    values = classifier.weights()
    noise = np.random.default_rng(3).standard_normal(values["second_w"].shape, np.float32) / 30
    original = getattr(classifier, first)(tmp_path, values)
    other = getattr(classifier, second)(tmp_path, values | {"second_w": values["second_w"] + noise})
    result = narrowgauge.compare(original, other, classifier.images(8))
    layers = by_name(result)
    assert result.worst_layers[0] == "second"
    assert layers["second"].matched_by == "structure"
    assert layers["second"].own_error > 10
    assert max(layers[name].own_error for name in ("first", "y")) < 0.01
