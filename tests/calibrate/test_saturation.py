"""When pairs of weights are bounded. `conformance/test_without_vnni.py` shows what that is for."""

from dataclasses import replace

import numpy as np
import pytest

from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.graph import Kind
from narrowgauge.platforms import openvino
from narrowgauge.platforms.choice import choose_platform
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.integers import integer_weights
from narrowgauge.quantize.network import Layer, Network, Role, Weights
from narrowgauge.quantize.plan import read_plan
from narrowgauge.quantize.saturation import layers_meeting_integer_kernels, needs_vnni
from narrowgauge.quantize.weights import PAIR_LIMIT, within_pair_limit
from tests.calibrate.support import calibrated, normal, write
from tests.conformance.test_without_vnni import MODELS
from tests.support.cpus import HASWELL, ICE_LAKE, NEOVERSE, pretend_to_have

CPUS = pytest.mark.parametrize("cpu", [HASWELL, ICE_LAKE, NEOVERSE], ids=lambda cpu: cpu.name)
DEVICE = "ssh://board"


@CPUS
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "litert"])
@pytest.mark.parametrize("name", [None, "x86-avx2", "x86-vnni", "arm64"])
def test_only_x86_vnni_lifts_the_bound_whatever_the_host(cpu, runtime, name):
    is_bounded = runtime != "litert" and name != "x86-vnni"
    assert choose_platform(name, runtime, cpu).saturates is is_bounded


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("cpu", "name", "is_bounded"),
    [
        (HASWELL, None, True),
        (ICE_LAKE, None, False),
        (ICE_LAKE, "x86-avx2", True),
        (NEOVERSE, None, False),
    ],
)
def test_a_device_gets_the_bound_if_it_needs_it_or_is_asked_to(runtime, cpu, name, is_bounded):
    assert choose_platform(name, runtime, cpu, address=DEVICE).saturates is is_bounded


@CPUS
def test_x86_vnni_is_timed_on_a_cpu_that_has_it_and_x86_avx2_never(cpu):
    table = choose_platform("x86-vnni", "onnxruntime", cpu)
    assert (table.name, table.is_this_machine) == ("x86-vnni", cpu is ICE_LAKE)
    assert not choose_platform("x86-avx2", "onnxruntime", cpu).is_this_machine


def network_and_plan(path, samples, **options):
    plan = read_plan(calibrated(path, samples, search=False, **options).plan)
    return open_source(path, None, "onnx", plan.rewrites).network, plan


@pytest.mark.parametrize("name", ["convolution", "matmul", "attention", "lstm"])
@pytest.mark.parametrize("platform", ["x86-vnni", "x86-avx2"])
def test_needs_vnni_reads_every_weight_of_an_integer_kernel(tmp_path, name, platform):
    model = MODELS[name]
    network, plan = network_and_plan(model.write(tmp_path), model.samples(8), platform=platform)
    unbounded = choose_platform("x86-vnni", "onnxruntime", ICE_LAKE)
    assert needs_vnni(network, plan, unbounded) is (platform == "x86-vnni")


def test_signed_activations_need_vnni_too_but_not_on_litert(tmp_path):
    model = MODELS["convolution"]
    network, plan = network_and_plan(model.write(tmp_path), model.samples(8), platform="x86-vnni")
    plan = plan.model_copy(update={"activation_type": "int8"})
    on_arm = choose_platform(None, "onnxruntime", NEOVERSE, address=DEVICE)
    assert needs_vnni(network, plan, on_arm)
    assert not needs_vnni(network, plan, choose_platform(None, "litert", NEOVERSE))


def test_the_default_model_does_not_need_vnni_where_it_is_made_with_it(tmp_path, monkeypatch):
    pretend_to_have(monkeypatch, ICE_LAKE)
    result = calibrated(write(tmp_path), normal(16, 16, 8, 8), search=False, platform=None)
    assert (result.setting.platform, result.needs_vnni) == ("host", False)


def largest_sum_down_the_columns(integers, side):
    by_columns = integers.reshape(-1, side, side).swapaxes(1, 2).reshape(len(integers), -1)
    return np.abs(by_columns[:, :-1].astype(int) + by_columns[:, 1:]).max()


def test_a_convolution_over_one_channel_is_bounded_down_its_columns_too(tmp_path):
    """OpenVINO pairs those with AVX-512 VBMI and no VNNI, which the emulator does not offer."""
    vertical_line = np.zeros((32, 1, 5, 5), np.float32)
    vertical_line[..., 2] = 1
    text = "net (float[N, 1, 8, 8] x) => (float[N, 32, 4, 4] y) { [line] y = Conv (x, w) }"
    path = write(tmp_path, text, {"w": vertical_line})
    network, plan = network_and_plan(path, normal(8, 1, 8, 8))
    integers = integer_weights(network.by_name["line"], plan)
    assert PAIR_LIMIT - 2 <= largest_sum_down_the_columns(integers, 5) <= PAIR_LIMIT


def test_compensated_weights_are_shrunk_down_the_columns_too():
    integers = np.random.default_rng(0).integers(-127, 128, (20, 25, 1)).astype(np.int8)
    assert largest_sum_down_the_columns(within_pair_limit(integers, (5, 5)), 5) == PAIR_LIMIT


@pytest.mark.parametrize(
    ("table", "other_precision", "expected"),
    [
        (openvino.CPU, Precision.INT8, True),
        (openvino.CPU, Precision.INT8_WEIGHTS, False),
        (openvino.ARM, Precision.INT8, False),
    ],
)
def test_a_matmul_that_only_stores_integers_may_be_promoted(table, other_precision, expected):
    weights = Weights("w", (8, 8), 0, 1, lambda: normal(8, 8))
    stored = Layer("stored", "MatMul", Role.WEIGHTED, ("h",), ("y",), Kind.MATMUL, weights=weights)
    other = replace(stored, name="other", inputs=("x",), outputs=("h",))
    network = Network((other, stored), ("x",), ("y",))
    precisions = {"other": other_precision, "stored": Precision.INT8_WEIGHTS}
    assert ("stored" in layers_meeting_integer_kernels(network, precisions, table)) is expected


def test_a_result_for_x86_vnni_made_on_such_a_cpu(tmp_path, monkeypatch):
    pretend_to_have(monkeypatch, ICE_LAKE)
    model = MODELS["lstm"]
    result = calibrated(model.write(tmp_path), model.samples(8), search=False, platform="x86-vnni")
    assert result.needs_vnni
    assert not any("is not this machine" in note for note in result.notes)
