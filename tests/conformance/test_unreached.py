"""A layer that no calibration sample checked stays in float, exactly as it was."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError
from narrowgauge.quantize.placement import ALWAYS_EMPTY, SHARES_WITH_UNREACHED, UNREACHED
from tests.conformance import onnx_models, tflite_models
from tests.conformance.onnx_models import TABLE, A, B, C, Model, kernel
from tests.conformance.test_formats_alike import files_of
from tests.conformance.test_heavy_layers import CASES, SUFFIXES, calibrated, precisions, with_first
from tests.conformance.tflite_models import Built, constant, dense, operator
from tests.support.bare_runtimes import interpreter, run_bare

SEARCH = {"search": True, "timing_iterations": 2, "isolate": False, "allow": "all"}
SEARCH |= {"metric": "relative-error", "threshold": 20}
OBJECTIVES = ["latency", "size"]


def reasons(result):
    return {layer.name: layer.reason for layer in result.layers if layer.has_weights}


def float_constants(path):
    """Return each float constant's values in sorted order, which no change of layout affects."""
    tensors = (tensor for part in narrowgauge.load(path).subgraphs for tensor in part.tensors)
    floats = (tensor for tensor in tensors if tensor.is_constant and tensor.type_name == "FLOAT32")
    return {np.sort(tensor.buffer, axis=None).tobytes() for tensor in floats}


def keeps_in_float(result, *weights):
    return {np.sort(values, axis=None).tobytes() for values in weights} <= float_constants(
        result.output
    )


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("route", SUFFIXES)
def test_a_branch_that_no_sample_takes_stays_in_float(route, objective, search, tmp_path):
    model = CASES[f"{route}: if"][1]
    options = {"objective": objective, **(SEARCH if search else {})}
    if search and objective == "latency":
        options["platform"] = "x86-avx2"  # counted, so that no clock decides for float
    result = calibrated(route, model, tmp_path, with_first(-1, model, 60), **options)
    assert [reasons(result)[name] for name in result.unreached] == [UNREACHED] * 2
    assert [precisions(result)[name] for name in result.unreached] == ["float"] * 2
    assert keeps_in_float(result, A, B)
    assert any("The samples did not check 2 of the layers" in note for note in result.notes)
    again = result.output.with_stem("again")
    narrowgauge.apply(result.model, result.plan, again)
    assert files_of(again) == files_of(result.output)


@pytest.mark.parametrize("route", SUFFIXES)
def test_a_branch_that_no_held_out_sample_takes_stays_in_float(route, tmp_path):
    model = CASES[f"{route}: if"][1]
    options = SEARCH | {"objective": "size", "allow": None, "validation": with_first(-1, model, 60)}
    result = calibrated(route, model, tmp_path, model.samples(24, seed=3), **options)
    assert len(result.unreached) == 2
    assert keeps_in_float(result, A, B)


@pytest.mark.parametrize("route", ["onnx", "onnx-to-ir"])
def test_shared_weights_get_a_second_copy_only_for_speed(route, tmp_path):
    model = CASES[f"{route}: if"][1]
    fast, small = (
        calibrated(route, model, tmp_path, with_first(-1, model), objective=objective)
        for objective in OBJECTIVES
    )
    assert sum(precision.startswith("int8") for precision in precisions(fast).values()) == 2
    assert list(reasons(small).values()).count(SHARES_WITH_UNREACHED) == 1
    assert small.size < fast.size - 0.9 * A.size


def test_equal_weights_that_the_file_stores_twice_are_quantized_where_reached(tmp_path):
    model = tflite_models.MODELS["if"]
    result = calibrated("tflite", model, tmp_path, with_first(-1, model), objective="size")
    assert list(precisions(result).values()).count("float") == len(result.unreached) == 2


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_another_signature_gives_exactly_what_it_gave(objective, tmp_path):
    def build(b, x):
        main, hidden = b.current, dense(b, x, C, "hidden")
        y = tflite_models.with_signatures(b, hidden)
        b.model.signatureDefs[0].inputs[0].tensorIndex = x
        b.current = main
        return y

    result = calibrated("tflite", Built(build), tmp_path, objective=objective)
    assert [precisions(result)[name] for name in result.unreached] == ["float"] * 2
    assert reasons(result)["y"] == {"latency": None, "size": SHARES_WITH_UNREACHED}[objective]
    assert_second_signature_is_exact(result)


def assert_second_signature_is_exact(result):
    x = np.random.default_rng(0).standard_normal((1, 64), np.float32)
    before, after = (
        interpreter(path).get_signature_runner("second")(x=x)["y"]
        for path in (result.model, result.output)
    )
    np.testing.assert_array_equal(after, before)


def test_a_signature_without_heavy_layers_keeps_the_weights_that_it_reads(tmp_path):
    def build(b, x):
        y = dense(b, x, A, "y")
        shared = b.current.tensors[y - 1].buffer
        b.subgraph()
        given, weights = b.tensor("x", (1, 64)), b.tensor("w", A.shape, buffer=shared)
        total = operator(b, "ADD", [given, weights], "y", A.shape, b.schema.AddOptionsT())
        b.ends([given], [total])
        port = b.schema.TensorMapT
        b.model.signatureDefs = [
            b.schema.SignatureDefT([port("x", x)], [port("y", y)], "first", 0),
            b.schema.SignatureDefT([port("x", given)], [port("y", total)], "second", 1),
        ]
        return y

    result = calibrated("tflite", Built(build), tmp_path)
    assert_second_signature_is_exact(result)
    again = narrowgauge.apply(result.model, result.plan, tmp_path / "again.tflite")
    assert again.output.read_bytes() == result.output.read_bytes()


LOOP = """net (float[1, 64] x, int64[1] trips) => (float[1, 64] y) { p = MatMul (x, c)
    y = Loop (trips, yes, p) <body = step (int64 at, bool go, float[1, 64] h)
        => (bool on, float[1, 64] new) { on = Identity (go)  q = MatMul (h, a)
        late = Greater (at, five)  new = If (late) <
            then_branch = t () => (float[1, 64] out) { out = MatMul (q, b) },
            else_branch = e () => (float[1, 64] out) { out = Tanh (q) }> }> }"""


@pytest.mark.parametrize("route", ["onnx", "onnx-to-ir"])
@pytest.mark.parametrize(("most_trips", "unchecked"), [(0, [A, B]), (2, [B]), (8, [])])
def test_a_loop_is_checked_only_as_far_as_its_steps_go(route, most_trips, unchecked, tmp_path):
    weights = {"a": A, "b": B, "c": C, "yes": np.array(True), "five": np.array(5)}
    model = Model(LOOP, weights, (1, 64))
    samples = [
        sample | {"trips": np.array([most_trips if number % 2 else 0])}
        for number, sample in enumerate(model.samples(12))
    ]
    result = calibrated(route, model, tmp_path, samples, objective="size")
    assert len(result.unreached) == list(precisions(result).values()).count("float")
    assert len(result.unreached) == len(unchecked)
    assert keeps_in_float(result, *unchecked)


UP, DOWN = kernel(64, 128), kernel(128, 64)
EXPERT = Model(
    """net (float[6, 64] x) => (float[6, 64] y) {
        one = MatMul (x, a)  two = MatMul (one, b)  h = MatMul (two, c)
        peaks = ReduceMax <axes = [1], keepdims = 0> (x)  routed = Greater (peaks, high)
        found = NonZero (routed)  places = Transpose (found)  at = Squeeze (found, zero)
        rows = Gather (h, at)  wide = MatMul (rows, up)  bent = Relu (wide)
        answers = MatMul (bent, down)  marks = Gather (table, at)  both = Add (answers, marks)
        y = ScatterND (h, places, both) }""",
    {"a": A, "b": B, "c": C, "up": UP, "down": DOWN, "table": TABLE}
    | {"high": np.float32(100), "zero": onnx_models.whole(0)},
    (6, 64),
)


def tflite_expert(b, x):
    def open_rows(type, inputs, name, *row, options=None, of="FLOAT32"):
        result = b.tensor(name, (1, *row), of, shapeSignature=[-1, *row])
        b.operator(type, inputs, [result], options)
        return result

    h = dense(b, x, C, "h")
    routed = operator(b, "GREATER", [x, constant(b, np.float32(100))], "routed", of="BOOL")
    found = open_rows("WHERE", [routed], "found", 2, of="INT64")
    at = open_rows("RESHAPE", [found, constant(b, np.int32([-1]))], "at", of="INT64")
    rows = open_rows(
        "GATHER", [constant(b, TABLE), at], "rows", 64, options=b.schema.GatherOptionsT()
    )
    dense_options = b.schema.FullyConnectedOptionsT()
    for name, weights in (("wide", UP), ("answers", DOWN)):
        inputs = [rows, constant(b, weights.T), -1]
        rows = open_rows("FULLY_CONNECTED", inputs, name, weights.shape[1], options=dense_options)
    options = b.schema.ReducerOptionsT(True)
    total = operator(b, "SUM", [rows, constant(b, np.int32([0]))], "total", options=options)
    return operator(b, "ADD", [h, total], "y", options=b.schema.AddOptionsT())


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("route", SUFFIXES)
def test_an_expert_that_gets_no_token_stays_in_float(route, search, tmp_path):
    model = Built(tflite_expert) if route == "tflite" else EXPERT
    options = {"objective": "size", **(SEARCH if search else {})}
    result = calibrated(route, model, tmp_path, model.samples(60), **options)
    assert [reasons(result)[name] for name in result.unreached] == [ALWAYS_EMPTY] * 3
    assert keeps_in_float(result, UP, DOWN, TABLE)
    assert run_bare(result.output, model.samples(1)[0])["y"].shape == model.shape


@pytest.mark.parametrize("platform", ["tflite-micro", "ethos-u"])
@pytest.mark.parametrize(
    ("model", "message"),
    [
        (tflite_models.MODELS["if"], r"needs every operator in integers.* IF \(y\)"),
        (tflite_models.SIGNED, "has 2 signatures"),
    ],
)
def test_a_platform_without_floats_refuses_what_it_cannot_check(model, message, platform, tmp_path):
    with pytest.raises(ModelError, match=message):
        calibrated("tflite", model, tmp_path, with_first(-1, model), platform=platform)
