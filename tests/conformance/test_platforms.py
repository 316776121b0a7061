"""What holds on the web, on WebGPU and on QNN alike, checked against NumPy and the bare runtime."""

import os

import numpy as np
import pytest

import narrowgauge
from tests.conformance import classifier
from tests.support import needs, transformer
from tests.support.bare_runtimes import run_bare
from tests.support.command import run_json


def _classifier(folder):
    values = classifier.weights()
    model = classifier.as_onnx(folder, values)
    return model, classifier.images(160), lambda x: classifier.reference(x, values)


def _transformer(folder):
    values = transformer.weights()
    model = transformer.as_onnx(folder, values)
    return (
        model,
        transformer.samples(160),
        lambda xs: np.stack([transformer.reference(x, values) for x in xs]),
    )


@pytest.fixture(params=["web", "webgpu", "qnn"])
def platform(request):
    """Its name, and the environment in which its runtime is found."""
    if request.param == "qnn":
        needs.module("onnxruntime_qnn")
    if request.param == "web":
        request.getfixturevalue("web")
    return request.param, request.getfixturevalue(
        "vulkan"
    ) if request.param == "webgpu" else os.environ


@pytest.mark.parametrize("build", [_classifier, _transformer])
def test_a_search_gives_a_right_model_and_says_where_it_ran(platform, build, tmp_path):
    (name, environment), (model, samples, reference) = platform, build(tmp_path)
    np.save(data := tmp_path / "x.npy", samples)
    flags = ["--objective", "size", "--metric", "relative-error", "-ic", 2]
    flags += ["--output", output := tmp_path / "out.onnx", "--threshold", 5]

    result = run_json(
        "calibrate", model, "--data", data, "--platform", name, *flags, env=environment
    )

    assert result["verdict"] == "met"
    assert result["setting"]["platform"] == name
    assert {"web": "under Node", "webgpu": "software driver", "qnn": "emulator, wholly"}[name] in (
        result["ran_on"]
    )
    assert (result["speedup"] is None) == (name != "web")
    assert result["size"] < 0.9 * result["float_size"]
    expected = reference(samples[:4])
    found = [next(iter(run_bare(output, {"x": sample[None]}).values())) for sample in samples[:4]]
    assert found[0].dtype == np.float32
    assert np.linalg.norm(np.concatenate(found) - expected) < 0.08 * np.linalg.norm(expected)
    again = narrowgauge.apply(model, result["plan"], tmp_path / "again.onnx").output
    assert again.read_bytes() == output.read_bytes()
