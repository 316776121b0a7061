"""A residual network runs in integer kernels on every runtime, by the runtime's own account."""

from dataclasses import replace

import numpy as np
import pytest

import narrowgauge
from narrowgauge.graph import Kind
from narrowgauge.platforms import openvino
from narrowgauge.platforms.table import Precision
from tests.calibrate.support import decibels, executed, kernel, normal
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import TfliteBuilder, write_onnx

WIDTH = 32
WEIGHTS = {
    "stem": kernel(WIDTH, 8, 3, 3),
    **{name: kernel(WIDTH, WIDTH, 1, 1, seed=at) for at, name in enumerate(("in", "out", "last"))},
}
BIAS = normal(WIDTH) / 4
BLOCK = """net (float[1, 8, 13, 13] x) => (float[1, 32, 1, 1] y) {
    [stem] a = Conv <strides = [2, 2]> (x, stem, bias)  skip = Relu (a)
    [in] b = Conv (skip, in, bias)  gate = Sigmoid (b)  c = Mul (b, gate)
    [out] d = Conv (c, out, bias)  e = Add (d, skip)
    smooth = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1], count_include_pad = 1> (e)
    [last] f = Conv (smooth, last, bias)  y = GlobalAveragePool (f)
}"""


def as_onnx(folder):
    return write_onnx(folder / "float.onnx", BLOCK, WEIGHTS | {"bias": BIAS})


def as_tflite(folder):
    b, shape = TfliteBuilder(), [1, 6, 6, WIDTH]
    x, bias = b.tensor("x", [1, 13, 13, 8]), b.tensor("bias", [WIDTH], data=BIAS)

    def apply(type, name, inputs, options=None):
        b.operator(type, inputs, [result := b.tensor(name, shape)], options)
        return result

    def convolve(name, source, stride=1, relu=0):
        values = np.ascontiguousarray(np.moveaxis(WEIGHTS[name], 1, 3))
        inputs = [source, b.tensor(f"{name}/w", values.shape, data=values), bias]
        return apply("CONV_2D", name, inputs, b.schema.Conv2DOptionsT(1, stride, stride, relu))

    skip = convolve("stem", x, stride=2, relu=1)
    inner = convolve("in", skip)
    gated = apply("MUL", "c", [inner, apply("LOGISTIC", "gate", [inner])], b.schema.MulOptionsT())
    added = apply("ADD", "e", [convolve("out", gated), skip], b.schema.AddOptionsT())
    last, y = convolve("last", added), b.tensor("y", [1, WIDTH])
    b.operator(
        "MEAN", [last, b.tensor("axes", [2], "INT32", [1, 2])], [y], b.schema.ReducerOptionsT()
    )
    b.ends([x], [y])
    return b.write(folder / "float.tflite")


def on_onnxruntime(model):
    return [each == "QLinearConv" for each in executed(model) if "Conv" in each]


def on_openvino(model):
    compiled = needs.module("openvino").Core().compile_model(model, "CPU")
    steps = (each.rt_info for each in compiled.get_runtime_model().get_ordered_ops())
    kernels = (e["primitiveType"].astype(str) for e in steps if e["layerType"] == "Convolution")
    return [each.lower().endswith("i8") and "ref" not in each for each in kernels]


def on_litert(model):
    """With no node fusion, a delegated convolution is a node of its own."""
    litert = needs.module("ai_edge_litert.interpreter")
    loaded = litert.Interpreter(str(model), experimental_disable_delegate_node_fusion=True)
    loaded.allocate_tensors()
    types = {each["index"]: each["dtype"] for each in loaded.get_tensor_details()}
    nodes = loaded._get_ops_details()
    delegated = {at for each in nodes if each["op_name"] == "DELEGATE" for at in each["outputs"]}
    results = (each["outputs"][0] for each in nodes if each["op_name"] == "CONV_2D")
    return [each in delegated and types[each] == np.int8 for each in results]


@pytest.mark.parametrize(
    ("make", "suffix", "in_integers"),
    [
        (as_onnx, ".onnx", on_onnxruntime),
        (as_onnx, ".xml", on_openvino),
        (as_tflite, ".tflite", on_litert),
    ],
)
def test_every_convolution_has_an_integer_kernel(tmp_path, make, suffix, in_integers):
    needs.module({".xml": "openvino", ".tflite": "ai_edge_litert"}.get(suffix, "onnxruntime"))
    model = make(tmp_path)
    shape = narrowgauge.load(model).inputs[0].shape
    options = {"search": False, "output": tmp_path / f"out{suffix}", "threads": 1}
    result = narrowgauge.calibrate(model, normal(32, *shape[1:]), **options)
    assert in_integers(result.output) == [True] * 4
    assert [each.executed for each in result.layers if each.has_weights] == ["int8"] * 4
    x = {"x": normal(*shape, seed=7)}
    assert decibels(run_bare(model, x)["y"], run_bare(result.output, x)["y"]) > 25


@pytest.mark.parametrize("head", ["int8", "int8-weights"])
def test_an_ir_classifier_is_right_where_its_batch_is_free(tmp_path, monkeypatch, head):
    """OpenVINO on Arm drops the scales of a product whose channels each have their own."""
    needs.module("openvino")
    text = """net (float[N, 8, 3, 3] x) => (float[N, 10] y) {
        a = Conv (x, stem, bias)  b = Relu (a)  c = Flatten (b)  [head] y = MatMul (c, head) }"""
    matrix = normal(WIDTH, 10) * np.linspace(0.5, 1, 10, dtype=np.float32)
    weights = {"stem": WEIGHTS["stem"], "bias": BIAS, "head": matrix}
    model = write_onnx(tmp_path / "float.onnx", text, weights)
    scheme = openvino.ARM.schemes["latency"][0]
    scheme = replace(scheme, weighted={**scheme.weighted, Kind.MATMUL: Precision(head)})
    monkeypatch.setitem(openvino.ARM.schemes, "latency", (scheme,))
    options = {"search": False, "output": tmp_path / "out.xml", "platform": "arm64"}
    result = narrowgauge.calibrate(model, normal(64, 8, 3, 3), **options)
    assert {each.name: each.precision for each in result.layers}["head"] == head
    x = {"x": normal(3, 8, 3, 3, seed=7)}
    assert decibels(run_bare(model, x)["y"], run_bare(result.output, x)["y"]) > 25
