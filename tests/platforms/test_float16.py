"""Float16 for a GPU: what stays in float32, the casts, and scoring that hides no overflow."""

import os

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.formats.onnx.exact_float16 import write_rounded
from narrowgauge.platforms import onnxruntime
from tests.calibrate.support import kernel, normal
from tests.support.bare_runtimes import run_bare
from tests.support.command import refusal, run, run_json
from tests.support.tiny_models import write_onnx

PORTS = "g (float[1, 256] x) => (float[1, 256] y)"
MATRICES = {name: kernel(256, 256, seed=seed) for seed, name in enumerate("uvw")}
OVERFLOWING = """[first] a = MatMul(x, u)  [louder] b = Mul(a, gain)  [square] c = Mul(b, b)
    [mean] d = ReduceMean <axes = [1]> (c)  [root] e = Sqrt(d)  [norm] f = Div(b, e)
    [last] y = MatMul(f, v)"""
CANCELLING = """[first] a = MatMul(x, u)  [up] b = Add(a, shift)  [down] c = Sub(b, shift)
    [relu] d = Relu(c)  [second] e = MatMul(d, v)  [last] y = MatMul(e, w)"""


def written(folder, body, **constants):
    constants = {name: np.float32(value) for name, value in constants.items()}
    return write_onnx(folder / "float.onnx", f"{PORTS} {{ {body} }}", MATRICES | constants)


def precisions(layers):
    return {layer["name"]: layer["precision"] for layer in layers}


def for_webgpu(model, vulkan, *flags):
    np.save(data := model.with_name("x.npy"), normal(200, 256))
    flags = ["--platform", "webgpu", "--output", model.with_name("out.onnx"), *flags]
    return run_json("calibrate", model, "--data", data, *flags, env=vulkan)


def test_the_cpu_copy_overflows_where_a_gpu_would(tmp_path):
    body = """a = Cast <to = 10> (x)  b = Mul(a, a)  c = Sqrt(b)  y = Cast <to = 1> (c)"""
    model = write_onnx(tmp_path / "m.onnx", f"g (float[2] x) => (float[2] y) {{ {body} }}", {})
    write_rounded(model, rounded := tmp_path / "rounded.onnx")
    x = np.array([1.2345, 300], np.float32)
    with np.errstate(over="ignore"):
        expected = np.sqrt(x.astype(np.float16) ** 2)
    assert run_bare(rounded, {"x": x})["y"].tolist() == expected.tolist()


def test_what_could_overflow_stays_in_float32_behind_few_casts(tmp_path, vulkan):
    result = for_webgpu(written(tmp_path, OVERFLOWING, gain=400), vulkan)
    chosen = precisions(result["layers"])
    assert result["verdict"] == "met"
    assert {chosen[name] for name in ("square", "mean", "root")} == {"float"}
    assert result["float16_share"] == pytest.approx(1)
    casts = [node for node in onnx.load(result["output"]).graph.node if node.op_type == "Cast"]
    assert len(casts) == 4  # one at each port, and one on each side of the norm


def test_the_metric_finds_weightless_layers_that_lose_precision(tmp_path, vulkan):
    model = written(tmp_path, CANCELLING, shift=4000)
    result = for_webgpu(model, vulkan, "--metric", "relative-error", "--threshold", 1)
    chosen = precisions(result["layers"])
    assert result["verdict"] == "met"
    assert chosen["up"] == chosen["down"] == "float"
    assert chosen["second"] == chosen["last"] == "float16"


@pytest.mark.parametrize(("threshold", "stored"), [(30, "int4-weights"), (2, "int8-weights")])
def test_weights_climb_the_ladder_and_run_on_the_gpus_kernel(tmp_path, vulkan, threshold, stored):
    model = written(tmp_path, CANCELLING, shift=1)
    flags = ["--objective", "size", "--metric", "relative-error", "--threshold", threshold]
    result = for_webgpu(model, vulkan, *flags)
    assert precisions(result["layers"])["last"] == stored
    assert result["runtime_operators"] == ["MatMulNBits"]
    assert "samples on WebGPU" in result["ran_on"]


def test_a_real_gpu_is_timed(tmp_path, monkeypatch):
    """The CPU plays the GPU here, under a table that says it is at hand."""
    monkeypatch.setitem(onnxruntime.ACCELERATORS, "cpu", onnxruntime.GPU_WITH_BLOCKS)
    model, options = written(tmp_path, CANCELLING, shift=1), {"timing_iterations": 2}
    result = narrowgauge.calibrate(model, normal(100, 256), output=tmp_path / "out.onnx", **options)
    timed = {attempt.description for attempt in result.attempts if attempt.speedup}
    assert {"float16", "float16, with 8-bit weights", "float16, with 4-bit weights"} <= timed


def test_for_tensorrt_float16_lies_between_the_integer_layers(tmp_path):
    model = written(tmp_path, OVERFLOWING, gain=400)
    options = {"platform": "tensorrt", "output": tmp_path / "out.onnx", "exclude": "first"}
    result = narrowgauge.calibrate(model, normal(200, 256), **options)
    chosen = {layer.name: layer.precision for layer in result.layers}
    assert (chosen["first"], chosen["square"], chosen["last"]) == ("float", "float", "int8")
    assert "not run on tensorrt" in result.ran_on
    types = {tensor.data_type for tensor in onnx.load(result.output).graph.initializer}
    assert onnx.TensorProto.FLOAT16 in types


def test_without_a_driver_it_stops_with_the_install_command(tmp_path):
    model = written(tmp_path, CANCELLING, shift=1)
    np.save(data := tmp_path / "x.npy", normal(8, 256))
    hidden = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "none.json")}
    message = refusal("calibrate", model, "--data", data, "--platform", "webgpu", env=hidden)
    assert "[webgpu]" in message


def test_a_sum_that_would_overflow_inside_its_operator_stays_in_float32(tmp_path, vulkan):
    body = """[first] a = MatMul(x, u)  b = Mul(a, gain)  [norm] c = ReduceL2 <axes = [1]> (b)
        d = Div(b, c)  [last] y = MatMul(d, v)"""
    result = for_webgpu(written(tmp_path, body, gain=100), vulkan)
    chosen = precisions(result["layers"])
    assert result["verdict"] == "met"
    assert (chosen["norm"], chosen["last"]) == ("float", "float16")
    assert not any(attempt["failure"] for attempt in result["attempts"])


def test_compare_shows_an_overflow_that_the_cpu_would_hide(tmp_path):
    ports = "g (float[1, 256] x) => (float[1, 256] y)"
    wide = write_onnx(tmp_path / "a.onnx", f"{ports} {{ b = Mul(x, x)  y = Sqrt(b) }}", {})
    body = "a = Cast <to = 10> (x)  b = Mul(a, a)  c = Sqrt(b)  y = Cast <to = 1> (c)"
    narrow = write_onnx(tmp_path / "b.onnx", f"{ports} {{ {body} }}", {})
    options = {"metric": "relative-error", "threshold": 1}
    quiet, loud = (
        narrowgauge.compare(wide, narrow, gain * normal(40, 256), **options) for gain in (1, 300)
    )
    assert quiet.drop < 0.1
    assert loud.verdict == "keep-float"


def test_a_model_with_float16_ports_is_taken(tmp_path, vulkan):
    text = "g (float16[1, 256] x) => (float16[1, 256] y) { a = Relu(x)  y = MatMul(a, u) }"
    model = write_onnx(tmp_path / "half.onnx", text, {"u": MATRICES["u"].astype(np.float16)})
    assert for_webgpu(model, vulkan, "--objective", "size")["verdict"] in ("met", "inconclusive")


def test_an_emulated_device_is_named_however_it_was_asked_for(tmp_path, vulkan):
    model = written(tmp_path, CANCELLING, shift=1)
    np.save(data := tmp_path / "x.npy", normal(40, 256))
    flags = ["--data", data, "--device", "gpu", "--no-search", "--output", tmp_path / "out.onnx"]
    assert "software driver" in run_json("calibrate", model, *flags, env=vulkan)["ran_on"]
    timed = run("benchmark", model, "--device", "webgpu", "--iterations", 2, env=vulkan)
    assert "emulates webgpu" in timed.stderr


def test_a_platform_refuses_another_kind_of_device(tmp_path):
    model = written(tmp_path, CANCELLING, shift=1)
    with pytest.raises(narrowgauge.OptionError, match="sets --device itself"):
        narrowgauge.calibrate(model, normal(8, 256), platform="web", device="gpu")
