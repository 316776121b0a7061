"""Rewrites must be exact, by the bare runtime."""

import numpy as np
import onnx
import pytest

from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from tests.calibrate.support import kernel, normal, outputs, sqnr, write

NORM = {"g": normal(8), "b": normal(8, seed=3), "m": normal(8, seed=4), "v": normal(8) ** 2 + 0.1}
BLOCK = """net (float[N, T, 8] x, float[N, 1, 8] side) => (float[N, 8] y{more}) {{
    mixed = CumSum (x, one)
    a = MatMul (mixed, w)  c = Add (a, x)  d = LayerNormalization (c, g, b)
    e = MatMul (d, w)  f = Tanh (e)  h = Add (f, side)  i = Add (h, d)
    y = Gather <axis = 1> (i, at) }}"""
TOKENS = {"x": normal(3, 5, 8), "side": normal(3, 1, 8)}


def rewritten(path):
    source, other = OnnxSource(path, ()), path.with_name("rewritten.onnx")
    source.write_probe((), other)
    return source.rewrites, other


@pytest.mark.parametrize(
    ("body", "rewrite", "left"),
    [
        ("a = Conv (x, w)  y = BatchNormalization (a, g, b, m, v)", "fold-batch-norm", ["Conv"]),
        ("a = Conv (x, w, b)  c = Mul (k, a)  y = Add (c, k)", "fold-batch-norm", ["Conv"]),
        ("y = BatchNormalization (x, g, b, m, v)", "batch-norm-as-convolution", ["Conv"]),
        ("a = Pad (x, p)  y = Conv <pads = [1, 0, 0, 1]> (a, w)", "fold-padding", ["Conv"]),
        ("t = Transpose <perm = [1, 0, 3, 2]> (w)  y = Conv (x, t)", "fold-constants", ["Conv"]),
        (
            "n = ReduceL2 <axes = [1, 2, 3]> (w)  d = Div (w, n)  e = Mul (d, k)  y = Conv (x, e)",
            "fold-weight-norm",
            ["Conv"],
        ),
        ("a = Dropout (x)  c = Identity (a)  y = Conv (c, w)", "remove-no-ops", ["Conv"]),
        (
            "a = Flatten <axis = 3> (x)  y = Gemm <alpha = 2.0, beta = 0.5> (a, q, b)",
            "plain-gemm",
            ["Flatten", "Gemm"],
        ),
    ],
)
def test_fusions(tmp_path, body, rewrite, left):
    shape = "A, B" if "Gemm" in body else "N, C, H, W"
    weights = NORM | {"w": kernel(8, 8, 3, 3), "k": normal(8, 1, 1), "q": kernel(8, 8)}
    weights["p"] = np.int64([0, 0, 1, 2, 0, 0, 0, 1])
    path = write(tmp_path, f"net (float[N, 8, 8, 8] x) => (float[{shape}] y) {{ {body} }}", weights)
    names, other = rewritten(path)
    assert rewrite in names
    assert [node.op_type for node in onnx.load(other).graph.node] == left
    assert sqnr(path, other, normal(2, 8, 8, 8)) > 100


def block(folder, at, more=""):
    weights = NORM | {"w": kernel(8, 8), "one": np.int64(1), "at": np.int64(at)}
    return write(folder, BLOCK.format(more=more), weights)


@pytest.mark.parametrize("at", [0, -1])
def test_only_the_token_that_is_used_is_computed(tmp_path, at):
    path = block(tmp_path, at)
    assert sqnr(path, rewritten(path)[1], TOKENS) > 100
    source = OnnxSource(path, ())
    products = [layer.inputs[0] for layer in source.network.layers if layer.weights]
    source.write_probe(products, tmp_path / "probe.onnx")
    assert [each.shape[1] for each in outputs(tmp_path / "probe.onnx", TOKENS)[1:]] == [1, 1]


@pytest.mark.parametrize(("at", "more"), [(2, ""), (0, ", float[N, T, 8] e")])
def test_tokens_that_something_needs_are_kept(tmp_path, at, more):
    path = block(tmp_path, at, more)
    names, other = rewritten(path)
    assert "select-token-early" not in names
    assert sqnr(path, other, TOKENS) > 100


@pytest.mark.parametrize(("axis", "flattened"), [(3, False), (1, True)])
def test_an_old_softmax_is_flattened_only_where_that_matters(tmp_path, axis, flattened):
    text = f"""net (float[N, T, 8] x) => (float[N, T, 2, 4] y) {{
        s = Shape (x)  lead = Slice (s, zero, two)  sizes = Concat <axis = 0> (lead, heads)
        a = Reshape (x, sizes)  y = Softmax <axis = {axis}> (a) }}"""
    weights = {"zero": np.int64([0]), "two": np.int64([2]), "heads": np.int64([2, 4])}
    path = write(tmp_path, text, weights, opset=11)
    other = rewritten(path)[1]
    assert ("Flatten" in [node.op_type for node in onnx.load(other).graph.node]) == flattened
    assert sqnr(path, other, normal(3, 5, 8)) > 100
