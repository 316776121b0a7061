"""Models on an emulated Haswell, which lacks VNNI, so that every machine tests the same thing."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import narrowgauge
from tests.calibrate.support import decibels
from tests.conformance.onnx_models import Model
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.cpus import ICE_LAKE, NEOVERSE, pretend_to_have
from tests.support.tiny_models import write_ir

STORED_DECODER = Path(__file__).parents[1] / "promises/stored/3/decoder"


def heavy(*shape):
    """Weights of nearly one size and of one sign, so that every pair saturates unless bounded."""
    return np.random.default_rng(0).uniform(0.8, 1, shape).astype(np.float32) / 128


def one_layer(operator, shape, *weight_shape):
    ports = f"(float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y)"
    text = f"net {ports} {{ sums = {operator} (x, w)  y = Neg (sums) }}"
    return Model(text, {"w": heavy(*weight_shape)}, shape)


MODELS = {
    "convolution": one_layer("Conv", (1, 8, 6, 6), 32, 8, 3, 3),
    "3d-convolution": one_layer("Conv", (1, 5, 4, 4, 4), 32, 5, 3, 3, 3),
    "transposed-convolution": one_layer("ConvTranspose", (1, 16, 4, 4), 16, 32, 2, 2),
    "matmul": one_layer("MatMul", (1, 6, 64), 64, 64),
    "attention": Model(
        """net (float[1, 6, 64] x) => (float[1, 6, 64] y) {
            y = com.microsoft.Attention <num_heads = 4> (x, w, b) }""",
        {"w": heavy(64, 192), "b": np.zeros(192, np.float32)},
    ),
    # Its input weights alternate in sign, so that only the recurrent ones can saturate.
    "lstm": Model(
        """net (float[6, 1, 32] x) => (float[6, 1, 1, 128] y) {
            y = LSTM <hidden_size = 128> (x, w, r, b) }""",
        {
            "w": heavy(1, 512, 32) * np.tile(np.float32([1, -1]), 16),
            "r": heavy(1, 512, 128),
            "b": np.full((1, 1024), 0.2, np.float32),
        },
        (6, 1, 32),
    ),
}
ON_BOTH_RUNTIMES = [
    f"{name}{suffix}" for name in ("convolution", "matmul") for suffix in (".onnx", ".xml")
]
FILES = [
    *ON_BOTH_RUNTIMES,
    *("3d-convolution.onnx", "3d-convolution.xml", "transposed-convolution.xml"),
    *("attention.onnx", "lstm.onnx"),
]
# Each way to make a model: the CPU that calibrates it, --platform, and the files that are made so.
BUILDS = {
    "default": (ICE_LAKE, None, FILES),
    "default-on-arm": (NEOVERSE, None, ON_BOTH_RUNTIMES),
    "x86-avx2": (ICE_LAKE, "x86-avx2", ["convolution.onnx", "convolution.xml"]),
    "arm64": (ICE_LAKE, "arm64", ["convolution.onnx", "convolution.xml"]),
    "tensorrt": (ICE_LAKE, "tensorrt", ["matmul.onnx"]),
    "x86-vnni": (ICE_LAKE, "x86-vnni", FILES),
}


def write_build(folder, build, file):
    """Return the quantized model's path, and the float model's output for the inputs beside it."""
    (cpu, platform_name, _), model = BUILDS[build], MODELS[Path(file).stem]
    images = np.random.default_rng(1).uniform(0.6, 1, (9, *model.shape)).astype(np.float32)
    fresh, *samples = ({"x": image} for image in images)
    folder = folder / f"{build}-{file}"  # a plan is named after its model's stem alone
    folder.mkdir()
    source, output = model.write(folder), folder / f"{build}-{file}"
    if output.suffix == ".xml":  # calibrate would start a process to convert it
        source = write_ir(source.with_suffix(".xml"), source)
    with pytest.MonkeyPatch.context() as monkeypatch:
        pretend_to_have(monkeypatch, cpu)
        narrowgauge.calibrate(
            source, samples, platform=platform_name, output=output, search=False, threads=1
        )
    np.savez(f"{output}.npz", **fresh)
    return output, run_bare(source, fresh)["y"]


def write_decoder(folder):
    """Return the quantized decoder's path, and the logits that were recorded for its inputs."""
    plan = f"{STORED_DECODER}.plan.json"
    output = narrowgauge.apply(STORED_DECODER, plan, folder / "decoder").output / "model.onnx"
    inputs = dict(np.load(f"{STORED_DECODER}.npz"))
    logits = inputs.pop("logits")
    np.savez(f"{output}.npz", **inputs)
    return output, logits


@pytest.fixture(scope="module")
def sqnr_on_haswell(tmp_path_factory):
    """By build and file. One process runs them all, since starting it is the slow part."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the emulator runs this Python, which must be for x86-64 Linux")
    emulator = shutil.which("qemu-x86_64") or needs.lacking("qemu-user is not installed")
    needs.module("openvino")
    folder = tmp_path_factory.mktemp("haswell")
    written = {
        (build, file): write_build(folder, build, file)
        for build, (_, _, files) in BUILDS.items()
        for file in files
    }
    written["decoder"] = write_decoder(folder)
    program = Path(__file__).with_name("without_vnni.py")
    paths = [path for path, _ in written.values()]
    command = [emulator, "-cpu", "Haswell", sys.executable, program, *paths]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert "AVX2" in seen["features"]
    assert not any("VNNI" in name or "512" in name for name in seen["features"])
    return {
        key: decibels(expected, np.array(seen["outputs"][str(path)]))
        for key, (path, expected) in written.items()
    }


@pytest.mark.parametrize(
    ("build", "file"),
    [(build, file) for build in BUILDS if build != "x86-vnni" for file in BUILDS[build][2]],
)
def test_a_model_keeps_its_accuracy_wherever_it_was_made(sqnr_on_haswell, build, file):
    assert sqnr_on_haswell[build, file] > 35


@pytest.mark.parametrize("file", FILES)
def test_a_model_for_vnni_loses_it_there(sqnr_on_haswell, file):
    assert sqnr_on_haswell["x86-vnni", file] < 20


def test_a_decoder_in_every_encoding_gives_its_recorded_logits(sqnr_on_haswell):
    assert sqnr_on_haswell["decoder"] > 50
