"""Placement on a software Vulkan driver, which a process must be told of before it starts."""

import json

import pytest

from tests.runtimes.models import (
    assert_as_on_the_bare_cpu,
    onnx_network,
    tflite_network,
    write_samples,
)
from tests.support.command import run, run_json

HINTS = """format_version: 1
target: NEON
layers:
  - {from: b, target: OPENCL}
  - {layer: rb, target: cpu}
"""


@pytest.mark.parametrize(("make", "gpu"), [(onnx_network, "webgpu"), (tflite_network, "gpu")])
def test_a_model_split_between_cpu_and_gpu_matches_the_cpu(tmp_path, vulkan, make, gpu):
    model, saved = make(tmp_path), tmp_path / "y.npz"
    (hints := tmp_path / "hints.yaml").write_text(HINTS)
    samples = write_samples(model)
    arguments = ("--data", samples, "--output", saved, "--hints", hints, "--strict")
    done = run("run", model, *arguments, "--json", env=vulkan)
    assert done.returncode == 0, done.stderr
    assert "WARNING" not in done.stderr
    result = json.loads(done.stdout)
    assert {each["layer"]: each["actual"] for each in result["hints"]} == {
        **dict.fromkeys(("a", "ra", "rb"), "cpu"),
        **dict.fromkeys(("b", "c", "y"), gpu),
    }
    assert_as_on_the_bare_cpu(model, samples, saved)


def test_a_layer_without_a_hint_runs_on_the_device(tmp_path, vulkan):
    (hints := tmp_path / "hints.yaml").write_text("layers: [{layer: a, target: cpu}]")
    arguments = ("-d", "GPU", "--hints", hints, "-niter", "2", "-pc")
    (timed,) = run_json("benchmark", onnx_network(tmp_path), *arguments, env=vulkan)["models"]
    devices = {layer: each["device"] for each in timed["profile"] for layer in each["layers"]}
    assert (devices["a"], devices["b"], timed["device"]) == ("cpu", "webgpu", "cpu+webgpu")


def test_doctor_finds_the_gpus(vulkan):
    runtimes = {
        each["name"]: each["devices"] for each in run_json("doctor", env=vulkan)["runtimes"]
    }
    gpus = [each for each in runtimes["onnxruntime"] if each["kind"] == "gpu"]
    assert [(each["name"], each["is_emulated"]) for each in gpus] == [("webgpu", True)]
    assert "llvmpipe" in runtimes["litert"][1]["description"]
