"""A normalization applies a gain itself, unless something else needs its plain output."""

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
