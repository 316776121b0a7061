"""What holds for every format on its runtime, checked against NumPy and the bare runtimes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError, OptionError
from narrowgauge.platforms.cpu import this_cpu
from tests.conformance import classifier
from tests.conformance.classifier import LAYERS, images, reference, weights
from tests.support import needs
from tests.support.bare_runtimes import run_bare

ROUTES = {
    "onnx": (classifier.as_onnx, ".onnx", "onnxruntime", "onnxruntime"),
    "tflite": (classifier.as_tflite, ".tflite", "litert", "ai_edge_litert"),
    "ir": (classifier.as_ir, ".xml", "openvino", "openvino"),
    "onnx-to-ir": (classifier.as_onnx, ".xml", "openvino", "openvino"),
}
VALUES, SEEN, UNSEEN = weights(), images(64), images(4, seed=1)


@dataclass
class Route:
    name: str
    folder: Path

    def __post_init__(self):
        self._build, suffix, self.runtime, package = ROUTES[self.name]
        needs.module(package)
        self.output = self.folder / "out" / f"quantized{suffix}"
        self.model = self.build(VALUES)
        # On Arm, OpenVINO keeps small 3×3 convolutions in float. `test_residual` has other kinds.
        is_winograd = self.runtime == "openvino" and this_cpu().architecture == "aarch64"
        self.convolutions = "float32" if is_winograd else "int8"

    def build(self, values):
        return self._build(self.folder, values)

    def calibrate(self, data=SEEN, **options):
        options = {"search": False, "output": self.output, "threads": 1} | options
        return narrowgauge.calibrate(self.model, data, **options)

    def search(self, **options):
        x = images(240)
        data = {"x": x, "labels": reference(x, VALUES).argmax(axis=1)}
        return self.calibrate(data, search=True, objective="size", timing_iterations=8, **options)

    def decibels(self, values=VALUES):
        got = np.concatenate([run_bare(self.output, {"x": each[None]})["y"] for each in UNSEEN])
        right = reference(UNSEEN, values)
        return 10 * np.log10(np.sum(right**2) / np.sum((got - right) ** 2))


@pytest.fixture(params=ROUTES)
def route(request, tmp_path):
    return Route(request.param, tmp_path)


def files_of(model):
    return [each.read_bytes() for each in (model, model.with_suffix(".bin")) if each.exists()]


def test_the_graph_shows_the_same_layers_and_ports(route):
    graph = narrowgauge.load(route.model)
    kinds = [each.kind.value for each in graph.operators if each.name in LAYERS]
    assert kinds == ["convolution", "convolution", "matmul"]
    assert [(port.name, port.shape) for port in (*graph.inputs, *graph.outputs)] == [
        ("x", (1, 10, 10, 4)),
        ("y", (1, 10)),
    ]


def test_the_float_model_gives_what_numpy_gives(route):
    archive = route.folder / "outputs.npz"
    narrowgauge.run(route.model, UNSEEN, output=archive, runtime=route.runtime)
    got = np.load(archive)["y"].reshape(len(UNSEEN), -1)
    np.testing.assert_allclose(got, reference(UNSEEN, VALUES), atol=1e-4)


def test_the_result_runs_in_integers_on_the_bare_runtime_and_stays_close(route):
    result = route.calibrate()
    assert (result.verdict, result.setting.runtime) == ("unchecked", route.runtime)
    executed = [each.executed for each in result.layers if each.has_weights]
    assert executed == [route.convolutions, route.convolutions, "int8"]
    assert (result.integer_share == pytest.approx(1)) is (route.convolutions == "int8")
    assert result.size == sum(map(len, files_of(route.output))) < 0.55 * result.float_size
    assert 30 < route.decibels() < 70


def test_the_same_call_and_the_plan_give_the_same_bytes(route):
    result = route.calibrate()
    repeated, applied = (route.output.with_stem(stem) for stem in ("repeated", "applied"))
    route.calibrate(output=repeated)
    narrowgauge.apply(route.model, result.plan, applied)
    assert files_of(repeated) == files_of(applied) == files_of(route.output)
    with pytest.raises(OptionError, match="another model"):
        narrowgauge.apply(route.build(weights(seed=1)), result.plan, applied)


def test_an_excluded_layer_is_executed_in_float(route):
    result = route.calibrate(exclude="second")
    executed = {each.name: each.executed for each in result.layers if each.has_weights}
    assert executed == {"first": route.convolutions, "second": "float32", "y": "int8"}
    assert route.decibels() > 30


def test_a_search_writes_a_model_that_evaluate_and_benchmark_take(route):
    result = route.search(threshold=5)
    assert result.verdict in ("met", "inconclusive")
    assert result.drop <= min(5, result.drop_bound)
    x = images(60, seed=2)
    answers = np.array([run_bare(route.output, {"x": each[None]})["y"].argmax() for each in x[:8]])
    assert (answers == reference(x[:8], VALUES).argmax(axis=1)).sum() >= 7
    answers[:2] = (answers[:2] + 1) % 10
    scores = narrowgauge.evaluate(route.output, {"x": x[:8], "labels": answers}).metrics
    assert scores[result.metric] == pytest.approx(75)
    assert narrowgauge.benchmark(route.output, seconds=0.1).models[0].latency_ms.median > 0


def test_a_threshold_that_cannot_be_proved_keeps_float_and_writes_nothing(route):
    result = route.search(threshold=0.01, strict=True)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert not list(route.folder.glob("out/*"))


def test_another_platform_is_served_without_timing(route):
    result = route.search(threshold=5, platform="arm64")
    assert result.speedup is None
    assert any("not measured" in note for note in result.notes)
    assert route.decibels() > 15


def test_dead_and_faint_channels_get_valid_scales(route):
    values = weights()
    values["first_w"][0] = values["first_b"][0] = 0
    values["second_w"][1] *= 1e-9
    values["second_b"][1] = 3  # beyond int32, at the scale of those weights
    route.build(values)
    route.calibrate()
    assert route.decibels(values) > 30


def test_a_quantized_model_is_refused(route):
    quantized = route.calibrate().output
    with pytest.raises(ModelError, match="already quantized"):
        narrowgauge.calibrate(quantized, SEEN, output=quantized.with_stem("twice"))


def test_the_input_is_never_overwritten(route):
    before = files_of(route.model)
    with pytest.raises(OptionError, match="also an input"):
        route.calibrate(output=route.model)
    assert files_of(route.model) == before
