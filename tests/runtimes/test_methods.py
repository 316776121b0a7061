import numpy as np
import pytest

import narrowgauge
from narrowgauge import GraphContext, GraphHints
from narrowgauge.execution.machine import HERE
from narrowgauge.options.groups import RuntimeOptions
from narrowgauge.platforms.cpu import this_cpu
from tests.runtimes.models import (
    assert_as_on_the_bare_cpu,
    ir_network,
    onnx_network,
    tflite_network,
    write_samples,
)
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import write_onnx

on_x86 = pytest.mark.skipif(this_cpu().architecture != "x86_64", reason="names x86 kernels")


def convolutions(model):
    operators = narrowgauge.load(model).operators
    return [each.name for each in operators if each.kind == "convolution"]


@on_x86
@pytest.mark.parametrize(
    ("make", "runtime", "gemm"),
    [
        (ir_network, "openvino", "gemm"),
        (onnx_network, "openvino", "gemm"),
        (tflite_network, "openvino", "gemm"),
        (onnx_network, "onnxruntime", "MatMul"),
        (tflite_network, "litert", "built-in"),
    ],
)
def test_gemm_and_direct_run_other_kernels_and_give_the_same_outputs(tmp_path, make, runtime, gemm):
    needs.module(runtime.replace("litert", "ai_edge_litert"))
    model = make(tmp_path)
    first, second, third = convolutions(model)
    hints = GraphContext(GraphHints(convolution_method="gemm"))
    hints.hint_from(second, convolution_method="direct")
    samples, saved = write_samples(model), tmp_path / "y.npz"
    result = narrowgauge.run(model, samples, saved, hints=hints, runtime=runtime, strict=True)
    ran = {each.layer: each.actual for each in result.hints}
    assert list(ran) == [first, second, third]
    assert gemm in ran[first]
    assert ran[first] != ran[second] == ran[third]
    assert_as_on_the_bare_cpu(model, samples, saved)


@on_x86
def test_openvinos_own_runtime_model_shows_the_two_kernels(tmp_path):
    from narrowgauge.benchmarking.hinting import deploy

    model = ir_network(tmp_path)
    first, second, _ = convolutions(model)
    hints = GraphContext().override(first, convolution_method="gemm")
    hints.override(second, convolution_method="direct")
    graph, shapes = narrowgauge.load(model), {"x": (1, 16, 12, 12)}
    hinted = deploy(model, graph, hints, RuntimeOptions(), HERE, tmp_path, shapes)
    nodes = hinted.deployment.load().compiled.get_runtime_model().get_ordered_ops()
    infos = [{key: value.astype(str) for key, value in each.rt_info.items()} for each in nodes]
    kernels = [each["primitiveType"] for each in infos if each["layerType"] == "Convolution"]
    assert ["gemm" in each for each in kernels] == [True, False, False]


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize(
    ("options", "weights", "sizes"),
    [
        ("strides = [2, 1], pads = [0, 1, 2, 1]", (6, 4, 3, 2), (9, 8)),
        ('strides = [2, 2], auto_pad = "SAME_LOWER"', (6, 4, 3, 3), (8, 7)),
        ("dilations = [2, 3], group = 2", (6, 2, 2, 3), (9, 11)),
        ("group = 4, pads = [1, 1, 1, 1]", (4, 1, 3, 3), (5, 5)),
        ("strides = [3]", (6, 4, 4), (17,)),
        ("group = 2", (6, 2, 2, 2, 2), (4, 3, 5)),
    ],
)
def test_a_convolution_as_a_matrix_product(tmp_path, opset, options, weights, sizes):
    shape = [2, 4, *sizes]
    output = ", ".join("?" * len(shape))
    text = f"g (float{shape} x) => (float[{output}] y) {{ y = Conv <{options}> (x, w, b) }}"
    model = write_onnx(tmp_path / "m.onnx", text, {"w": weights, "b": weights[:1]}, opset)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    np.savez(samples := tmp_path / "x.npz", x=x)
    result = narrowgauge.run(model, samples, tmp_path / "y.npz", convolution_method="gemm")
    assert [(each.actual[-4:] != "Conv", each.status) for each in result.hints] == [
        (True, "applied")
    ]
    expected = run_bare(model, {"x": x})["y"]
    np.testing.assert_allclose(np.load(result.output)["y"], expected, atol=1e-4)


@on_x86
@pytest.mark.parametrize(
    ("make", "status"),
    [(onnx_network, "unsupported"), (ir_network, "fell-back"), (tflite_network, "unsupported")],
)
def test_a_missing_method_leaves_the_usual_kernel_and_fails_under_strict(
    cli, tmp_path, make, status
):
    model = make(tmp_path)
    command = ("run", model, "--data", write_samples(model), "--convolution-method", "winograd")
    assert "asked for winograd, got" in cli.refusal(*command, "-o", "y.npz", "--strict")
    assert not (tmp_path / "y.npz").exists()
    hints = cli.json(*command, "-o", "y.npz")["hints"]
    assert [each["status"] for each in hints] == [status] * 3
    assert not any("gemm" in each["actual"] for each in hints)
