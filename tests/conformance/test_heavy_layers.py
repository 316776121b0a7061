"""No heavy layer is left behind, in any format that has it. The bare runtimes are the judges."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.platforms.cpu import this_cpu
from tests.calibrate.support import executed
from tests.conformance import onnx_models, tflite_models
from tests.conformance.test_formats_alike import files_of
from tests.support import needs
from tests.support.bare_runtimes import run_bare

SUFFIXES = {"onnx": ".onnx", "onnx-to-ir": ".xml", "tflite": ".tflite"}
CASES = {
    f"{route}: {name}": (route, model)
    for route, models in (
        ("onnx", onnx_models.MODELS | onnx_models.FUSED),
        ("onnx-to-ir", onnx_models.MODELS),
        ("tflite", tflite_models.MODELS),
    )
    for name, model in models.items()
}


def calibrated(route, model, folder, samples=None, **options):
    needs.module({"onnx-to-ir": "openvino", "tflite": "ai_edge_litert"}.get(route, "onnxruntime"))
    options = {"search": False, "output": folder / f"out{SUFFIXES[route]}", "threads": 1} | options
    return narrowgauge.calibrate(model.write(folder), samples or model.samples(24), **options)


def decibels(result, samples):
    expected, found = (
        np.concatenate([run_bare(path, each)["y"].ravel() for each in samples])
        for path in (result.output.parent / result.model, result.output)
    )
    return 10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2))


def weight_bytes(result):
    """Without the graph, which in models this small is much of the file."""
    graph = narrowgauge.load(result.output)
    tensors = (each for subgraph in graph.subgraphs for each in subgraph.tensors)
    return sum({e.buffer_index: e.memory_size for e in tensors if e.is_constant}.values())


def weight_count(result):
    graph = narrowgauge.load(result.model)
    tensors = (each for subgraph in graph.subgraphs for each in subgraph.tensors)
    distinct = {each.buffer.tobytes() for each in tensors if each.is_constant}
    return sum(map(len, distinct)) / 4


def precisions(result):
    return {each.name: each.precision for each in result.layers if each.has_weights}


def with_first(value, model, count=24, seed=0):
    """Samples that all take one branch."""
    samples = model.samples(count, seed)
    for each in samples:
        each["x"].flat[0] = value
    return samples


@pytest.mark.parametrize("objective", ["latency", "size"])
@pytest.mark.parametrize("case", CASES)
def test_every_weight_is_stored_once_in_8_bits_and_the_outputs_stay_close(
    case, objective, tmp_path
):
    route, model = CASES[case]
    result = calibrated(route, model, tmp_path, objective=objective)
    assert "float" not in precisions(result).values()
    assert weight_bytes(result) < 1.45 * weight_count(result)
    assert 24 < decibels(result, model.samples(6, seed=1)) < 70
    ran = {each.name: each.executed for each in result.layers}
    has_kernel = (case, this_cpu().architecture) != ("onnx-to-ir: 3d convolution", "aarch64")
    wanted = "int8" if has_kernel else "float32"
    assert {ran[name] for name in model.integer.get(route, ())} <= {wanted}
    assert not result.unreached
    again = result.output.with_stem("again")
    narrowgauge.apply(result.model, result.plan, again)
    assert files_of(again) == files_of(result.output)


@pytest.mark.parametrize(
    "case", [e for e in CASES if e.endswith((": if", "lstm", "tied", "while"))]
)
def test_a_search_takes_them_with_every_move(case, tmp_path):
    route, model = CASES[case]
    options = {"search": True, "objective": "size", "allow": "all", "timing_iterations": 2}
    options |= {"metric": "relative-error", "threshold": 8, "isolate": False}
    result = calibrated(route, model, tmp_path, model.samples(60), **options)
    assert result.verdict in ("met", "inconclusive")
    assert decibels(result, model.samples(6, seed=1)) > 20


@pytest.mark.parametrize("route", SUFFIXES)
def test_a_body_is_observed_and_counted_as_often_as_it_runs(route, tmp_path):
    model = CASES[f"{route}: {'while' if route == 'tflite' else 'loop that grows, with an if'}"][1]
    result = calibrated(route, model, tmp_path, with_first(1, model))
    shares = [each.work_share for each in result.layers if each.has_weights]
    assert shares == pytest.approx([0.5, 0.5])
    assert set(precisions(result).values()) == {"int8-dynamic" if route == "onnx" else "int8"}


def test_the_profile_shows_the_kernels_in_the_branch_that_ran(tmp_path):
    model = onnx_models.MODELS["if"]
    result = calibrated("onnx", model, tmp_path, with_first(1, model))
    ran = [each.executed for each in result.layers if each.has_weights]
    assert sorted(ran, key=str) == [None, "int8", "int8", "int8"]
    assert result.integer_share == pytest.approx(1)


@pytest.mark.parametrize("route", ["onnx", "tflite"])
@pytest.mark.parametrize(
    ("excluded", "in_float"),
    [("own", {"own"}), ("shared", {"shared", "shared#2"}), (None, {"own", "shared", "shared#2"})],
)
def test_a_layer_in_a_body_is_excluded_by_its_name_or_its_callers(
    route, excluded, in_float, tmp_path
):
    name = excluded or {"onnx": "branch", "tflite": "y"}[route]
    found = precisions(calibrated(route, CASES[f"{route}: if"][1], tmp_path, exclude=name))
    assert {name for name in found if found[name] == "float"} == in_float


def test_an_einsum_is_excluded_by_its_name_and_by_its_type(tmp_path):
    model = onnx_models.MODELS["einsum"]
    found = precisions(calibrated("onnx", model, tmp_path, exclude="split"))
    assert found == {"split#matmul": "float", "join#matmul": "int8-dynamic"}
    result = calibrated("onnx", model, tmp_path, exclude_types="Einsum")
    assert result.verdict == "keep-float"


@pytest.mark.parametrize(
    ("model", "operator"),
    [
        (onnx_models.MODELS["lstm"], "DynamicQuantizeLSTM"),
        (onnx_models.FUSED["transformer"], "QAttention"),
        (onnx_models.MODELS["einsum"], None),
    ],
)
def test_a_runtimes_own_operator_is_named_and_can_be_forbidden(model, operator, tmp_path):
    def added(result):
        before, after = (onnx.load(each).graph.node for each in (result.model, result.output))
        return {e.op_type for e in after if e.domain} - {e.op_type for e in before}

    result = calibrated("onnx", model, tmp_path)
    assert added(result) == set(result.runtime_operators) == {operator} - {None}
    assert any("--standard-operators" in each for each in result.notes) == bool(operator)
    result = calibrated("onnx", model, tmp_path, standard_operators=True)
    assert added(result) == set(result.runtime_operators) == set()
    assert weight_bytes(result) < 1.45 * weight_count(result)


@pytest.mark.parametrize("route", SUFFIXES)
def test_a_partly_quantized_model_keeps_what_it_has(route, tmp_path):
    model = tflite_models.AWARE if route == "tflite" else onnx_models.AWARE
    result = calibrated(route, model, tmp_path)
    first, second = precisions(result).values()
    assert (first, second[:4]) == ("kept", "int8")
    assert decibels(result, model.samples(6, seed=1)) > 30
    if route == "onnx":
        stored = [onnx.numpy_helper.to_array(e) for e in onnx.load(result.output).graph.initializer]
        trained = np.rint(onnx_models.A / np.float32(0.01))
        assert any(each.dtype == np.int8 and np.array_equal(each, trained) for each in stored)
        assert result.size < 0.35 * result.float_size


def test_a_fourier_basis_is_not_padded_to_four_channels(tmp_path):
    text = "net (float[1, 1, 512] x) => (float[1, 64, 2] y) { y = Conv <strides = [256]> (x, a) }"
    model = onnx_models.Model(text, {"a": onnx_models.kernel(64, 1, 256)}, (1, 1, 512))
    result = calibrated("onnx", model, tmp_path)
    assert result.size < 0.35 * result.float_size


def test_a_vocabularys_scales_take_a_byte_each(tmp_path):
    weights = {"table": onnx_models.kernel(9000, 16), "a": onnx_models.kernel(16, 64)}
    model = replace(onnx_models.MODELS["table"], weights=weights)
    result = calibrated("onnx", model, tmp_path)
    assert weight_bytes(result) < 9000 * 17.3
    assert decibels(result, model.samples(6, seed=1)) > 35


def test_a_flag_for_the_whole_run_keeps_samples_out_of_batches(tmp_path):
    text = """net (float[N, 64] x, bool[1] flag) => (float[N, 64] y) { y = If (flag) <
        then_branch = yes () => (float[N, 64] p) { p = MatMul (x, a) },
        else_branch = no () => (float[N, 64] q) { q = MatMul (x, b) }> }"""
    weights, flag = {"a": onnx_models.A, "b": onnx_models.B}, {"flag": np.array([True])}
    model = onnx_models.Model(text, weights, (1, 64), more_inputs=flag)
    options = {"search": True, "objective": "size", "timing_iterations": 2, "batch_size": 4}
    result = calibrated("onnx", model, tmp_path, model.samples(60), isolate=False, **options)
    assert result.verdict in ("met", "inconclusive")
    assert not any("batches" in each for each in result.holds_for)


def test_an_ir_loop_that_may_run_no_step_only_stores_its_weights(tmp_path):
    text = """net (float[1, 64] x, int64[1] trips) => (float[1, 64] y) { p = MatMul (x, b)
        y = Loop (trips, yes, p) <body = step (int64 at, bool go, float[1, 64] h)
            => (bool on, float[1, 64] new) { on = Identity (go)  new = MatMul (h, a) }> }"""
    weights = {"a": onnx_models.A, "b": onnx_models.B, "yes": np.array(True)}
    model = onnx_models.Model(text, weights, (1, 64))
    samples = [each | {"trips": np.array([at % 3])} for at, each in enumerate(model.samples(12))]
    result = calibrated("onnx-to-ir", model, tmp_path, samples)
    assert list(precisions(result).values()) == ["int8", "int8-weights"]
    assert decibels(result, samples) > 24


def test_float16_layers_in_a_branch_are_widened(tmp_path):
    text = """net (float16[1, 64] x, bool flag) => (float16[1, 64] y) { y = If (flag) <
        then_branch = yes () => (float16[1, 64] p) { p = MatMul (x, a) },
        else_branch = no () => (float16[1, 64] q) { q = Neg (x) }> }"""
    model = onnx_models.Model(text, {"a": onnx_models.A.astype(np.float16)}, (1, 64))
    samples = [{"x": e["x"].astype(np.float16), "flag": np.array(True)} for e in model.samples(8)]
    result = calibrated("onnx", model, tmp_path, samples)
    assert list(precisions(result).values()) == ["int8-dynamic"]
    assert decibels(result, samples) > 24


def test_a_gemms_four_bit_weights_are_unpacked_once(tmp_path):
    text = "net (float[1, 64] x) => (float[1, 256] y) { y = Gemm <transB = 1> (x, a) }"
    model = onnx_models.Model(text, {"a": onnx_models.TABLE}, (1, 64))
    options = {"search": True, "objective": "size", "timing_iterations": 2, "isolate": False}
    options |= {"metric": "relative-error", "threshold": 20}
    result = calibrated("onnx", model, tmp_path, model.samples(60), **options)
    assert precisions(result) == {"Gemm_0": "int4-weights"}
    assert executed(result.output) == ["Gemm"]
    assert decibels(result, model.samples(6, seed=1)) > 17
