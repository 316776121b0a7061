"""Each shared pass is made in every format, and changes no output on the bare runtime."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.sources import open_source
from tests.calibrate.support import kernel, normal
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import TfliteBuilder, write_onnx

CORNERS = ((0, 0), (1, 0), (0, 1), (1, 1))
FORMATS = {".onnx": "onnx", ".xml": "openvino", ".tflite": "tflite"}


def rewritten(model, suffix, rewrite, x):
    """The types of operator that are left, and their outputs' shapes."""
    needs.module({".onnx": "onnxruntime", ".xml": "openvino", ".tflite": "ai_edge_litert"}[suffix])
    source = open_source(model, None, FORMATS[suffix], [rewrite])
    source.write_probe((), path := model.with_name(f"rewritten{suffix}"))
    found, expected = (run_bare(each, {"x": x})["y"] for each in (path, model))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert rewrite in source.rewrites
    graph = narrowgauge.load(path)
    return [(each.type.lower(), graph.tensors[each.outputs[0]].shape) for each in graph.operators]


def focus_onnx(folder):
    slices = " ".join(
        f"r{at} = Slice (x, n{row}, end, n2, n2)  p{at} = Slice (r{at}, n{column}, end, n3, n2)"
        for at, (row, column) in enumerate(CORNERS)
    )
    text = f"""net (float[1, 3, 8, 12] x) => (float[1, 8, 4, 6] y) {{ {slices}
        stacked = Concat <axis = 1> (p0, p1, p2, p3)
        y = Conv <pads = [1, 1, 1, 1], kernel_shape = [3, 3]> (stacked, w) }}"""
    numbers = {f"n{each}": np.int64([each]) for each in range(4)} | {"end": np.int64([2**40])}
    return write_onnx(folder / "m.onnx", text, {"w": kernel(8, 12, 3, 3), **numbers})


def focus_tflite(folder, channels_first):
    """With its channels first it has the padding and the transpose that converters leave."""
    b = TfliteBuilder()
    order = (0, 3, 1, 2) if channels_first else (0, 1, 2, 3)

    def laid(*sizes):
        return [sizes[axis] for axis in order]

    def integers(values):
        return b.tensor(f"c{len(b.current.tensors)}", np.shape(values), "INT32", values)

    x, parts = b.tensor("x", laid(1, 8, 12, 3)), []
    for row, column in CORNERS:
        bounds = (laid(0, row, column, 0), laid(1, 8, 12, 3), laid(1, 2, 2, 1))
        parts.append(b.tensor(f"part{row}{column}", laid(1, 4, 6, 3)))
        options = b.schema.StridedSliceOptionsT()
        b.operator("STRIDED_SLICE", [x, *map(integers, bounds)], parts[-1:], options)
    data = b.tensor("stacked", laid(1, 4, 6, 12))
    b.operator("CONCATENATION", parts, [data], b.schema.ConcatenationOptionsT(order.index(3)))
    if channels_first:
        padded, turned = b.tensor("padded", (1, 12, 6, 8)), b.tensor("turned", (1, 6, 8, 12))
        b.operator("PAD", [data, integers([[0, 0], [0, 0], [1, 1], [2, 0]])], [padded])
        b.operator("TRANSPOSE", [padded, integers([0, 2, 3, 1])], [data := turned])
    weights = b.tensor("w", (8, 3, 3, 12), data=kernel(8, 3, 3, 12))
    inputs, y = [data, weights, b.tensor("b", (8,), data=normal(8))], b.tensor("y", (1, 4, 6, 8))
    options = b.schema.Conv2DOptionsT(padding=int(channels_first), strideW=1, strideH=1)
    b.operator("CONV_2D", inputs, [y], options)
    b.ends([x], [y])
    return b.write(folder / "m.tflite")


@pytest.mark.parametrize(
    ("suffix", "channels_first"),
    [(".onnx", True), (".xml", True), (".tflite", True), (".tflite", False)],
)
def test_a_focus_layer_joins_its_convolution(tmp_path, suffix, channels_first):
    model = focus_tflite(tmp_path, channels_first) if suffix == ".tflite" else focus_onnx(tmp_path)
    x = normal(1, 3, 8, 12) if channels_first else normal(1, 8, 12, 3)
    left = rewritten(model, suffix, "fold-focus", x)
    assert not [type for type, _ in left if "slice" in type or "concat" in type]


def block_onnx(folder, token):
    text = """net (float[1, 5, 8] x) => (float[1, 8] y) {
        mixed = Softmax <axis = 1> (x)  a = MatMul (mixed, w)  b = Tanh (a)  c = Add (b, x)
        y = Gather <axis = 1> (c, token) }"""
    return write_onnx(folder / "m.onnx", text, {"w": kernel(8, 8), "token": np.array(token)})


def block_tflite(folder, token):
    b = TfliteBuilder()
    x, mixed, a, bent, c = (b.tensor(name, (1, 5, 8)) for name in ("x", "mixed", "a", "b", "c"))
    b.operator("SOFTMAX", [x], [mixed], b.schema.SoftmaxOptionsT(1.0))
    options = b.schema.FullyConnectedOptionsT(keepNumDims=True)
    weights, y = b.tensor("w", (8, 8), data=kernel(8, 8)), b.tensor("y", (1, 8))
    b.operator("FULLY_CONNECTED", [mixed, weights, -1], [a], options, 5)
    b.operator("TANH", [a], [bent])
    b.operator("ADD", [bent, x], [c], b.schema.AddOptionsT())
    bounds = {"begin": [0, token, 0], "end": [0, token + 1, 0], "step": [1, 1, 1]}
    inputs = [c, *(b.tensor(name, (3,), "INT32", each) for name, each in bounds.items())]
    options = b.schema.StridedSliceOptionsT(beginMask=5, endMask=5, shrinkAxisMask=2)
    b.operator("STRIDED_SLICE", inputs, [y], options)
    b.ends([x], [y])
    return b.write(folder / "m.tflite")


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("token", [0, -1])
def test_only_the_token_that_is_used_is_computed(tmp_path, suffix, token):
    model = (block_tflite if suffix == ".tflite" else block_onnx)(tmp_path, token)
    left = rewritten(model, suffix, "select-token-early", normal(1, 5, 8))
    assert [shape for type, shape in left if type in ("matmul", "fully_connected")] == [(1, 1, 8)]
