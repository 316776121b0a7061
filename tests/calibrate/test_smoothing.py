"""Gains before a matrix product: where they cost nothing, and where they would do harm."""

import numpy as np
import onnx
import pytest

from tests.calibrate.support import calibrated, kernel, normal, sqnr, write

NORMS = {
    "layer": "n = LayerNormalization (x, gain, shift)",
    "no shift": "n = LayerNormalization (x, gain)",
    "spelled out": "t = Tanh (x)  g = Mul (gain, t)  n = Add (g, shift)",
    "scale alone": "t = Tanh (x)  n = Mul (t, gain)",
}
TOKENS = normal(60, 6, 64)


def smoothing_nodes(folder, norm, residual):
    text = f"""net (float[N, T, 64] x) => (float[N, T, 64] y) {{ {NORMS[norm]}
        size = Shape (n)  a = MatMul (n, w)  b = Reshape (a, size)  y = Add (b, {residual}) }}"""
    gain = np.float32([40] + [1] * 63)
    weights = {"gain": gain, "shift": normal(64), "w": (10 * kernel(64, 64) / gain).T}
    path = write(folder, text, weights)
    result = calibrated(path, TOKENS[:40], search=False)
    assert sqnr(path, result.output, TOKENS[40:]) > 32
    return [node for node in onnx.load(result.output).graph.node if "smoothed" in node.name]


@pytest.mark.parametrize("norm", NORMS)
def test_smoothing_after_a_norm_adds_no_operator(tmp_path, norm):
    assert not smoothing_nodes(tmp_path, norm, residual="x")


@pytest.mark.parametrize("norm", NORMS)
def test_a_residual_keeps_the_plain_values(tmp_path, norm):
    assert len(smoothing_nodes(tmp_path, norm, residual="n")) == 1


def test_features_that_seldom_fire_are_not_amplified_into_clipping(tmp_path):
    """A few rows show most channels only at rest, as they do for a transformer's class token."""
    text = "net (float[N, 1024] x) => (float[N, 32] y) { y = MatMul (x, w) }"
    path = write(tmp_path, text, {"w": kernel(32, 1024).T})
    fires = np.random.default_rng(0).random((400, 1024)) < 0.01
    rows = np.where(fires, 3 + np.abs(normal(400, 1024)), -0.05 + 0.01 * normal(400, 1024, seed=3))
    rows = rows.astype(np.float32)
    result = calibrated(path, rows[:32], search=False, platform="tensorrt")
    assert sqnr(path, result.output, rows[32:]) > 25


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rare", [1, 6])
@pytest.mark.parametrize("idle", [1e-3, 1e-40])
def test_a_tables_rare_features_leave_the_others_their_gains(tmp_path, idle, rare):
    units = np.geomspace(0.02, 8, 32, dtype=np.float32)
    text = "net (float[N, 32] x) => (float[N, 64] y) { y = MatMul (x, w) }"
    path = write(tmp_path, text, {"w": kernel(64, 32).T / units[:, None]})
    rows = np.abs(normal(300, 32)) * units
    rows[1:, 3 : 3 + rare] = idle * units[3 : 3 + rare]
    result = calibrated(path, rows[:64], search=False, platform="tensorrt")
    assert sqnr(path, result.output, rows[64:]) > 28
