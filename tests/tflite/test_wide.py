"""16-bit activations on microcontrollers, where float is no way out."""

import json

import numpy as np
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.quantize import int16
from tests.support import command
from tests.support.tiny_models import TfliteBuilder
from tests.tflite.cases import CASES, Case, Input, S, X, images, ints, weights, write_classifier
from tests.tflite.devices import (
    after_vela,
    assert_close,
    first_of,
    however_lossy,
    on_litert,
    on_micro,
    quantized,
)

IN_INT16 = "int16-activations"
LAYERS = ("first", "second", "lift", "cancel", "fifth", "y")
SAMPLES = {"x": np.random.default_rng(0).uniform(-1, 1, (600, 1, 16)).astype(np.float32)}
THRESHOLD = 3

WIDE_CASES = {
    name: case
    for name, case in CASES.items()
    if case.type in (*operators.WEIGHTED, *operators.IN_INT16) or name == "constant matrix"
} | {
    "broadcast factor": Case("MUL", (X, Input((1, 1, 1, 8))), (S,), "Mul"),
    "broadcast term": Case("ADD", (X, weights(8)), (S,), "Add", {"fusedActivationFunction": 3}),
    "mean of rows": Case("MEAN", (Input((1, 6, 8)), ints(2)), ((1, 6),), "Reducer"),
}


def write_offset_model(path):
    """`lift` adds offsets that dwarf its signal, and `cancel` takes them off again."""
    b = TfliteBuilder()
    offsets = np.resize(np.float32([150, -150]), 32)
    x = tensor = b.tensor("x", (1, 16))
    width = 16
    for seed, name in enumerate(LAYERS):
        outputs, spread = (6, 200) if name == "y" else (32, 2)
        matrix = weights(outputs, width, seed=seed) * np.float32(np.sqrt(spread / width))
        bias = {"lift": offsets}.get(name, np.zeros(outputs, np.float32))
        if name == "cancel":
            bias, flat = -matrix @ offsets, b.tensor("flat", (1, width))
            b.operator("RESHAPE", [tensor, b.tensor("shape", [2], "INT32", [1, width])], [flat])
            tensor = flat
        operands = [
            tensor,
            b.tensor(f"{name}/w", matrix.shape, data=matrix),
            b.tensor(f"{name}/b", bias.shape, data=bias),
        ]
        tensor, width = b.tensor(name, (1, outputs)), outputs
        relu = int(name not in ("lift", "y"))
        options = b.schema.FullyConnectedOptionsT(fusedActivationFunction=relu)
        b.operator("FULLY_CONNECTED", operands, [tensor], options)
    b.ends([x], [tensor])
    return b.write(path)


def searched(model, threshold=THRESHOLD, **options):
    output = model.with_name("out.tflite")
    return narrowgauge.calibrate(
        model,
        SAMPLES,
        threshold=threshold,
        output=output,
        progress="none",
        isolate=False,
        **options,
    )


@pytest.fixture
def model(tmp_path):
    return write_offset_model(tmp_path / "float.tflite")


@pytest.fixture
def all_fallen_back(monkeypatch):
    monkeypatch.setattr(int16, "_with_weightless", lambda network, _: set(network.by_name))


def agreement(run, model):
    rows = np.random.default_rng(9).uniform(-1, 1, (100, 1, 16)).astype(np.float32)
    return np.mean([run([row])[0].argmax() == on_litert(model, [row])[0].argmax() for row in rows])


@pytest.mark.parametrize(
    ("platform", "objective"), [("tflite-micro", "latency"), ("ethos-u", "size")]
)
def test_a_few_wide_layers_meet_what_8_bits_miss(model, platform, objective, tmp_path):
    result = searched(model, platform=platform, objective=objective)
    assert result.verdict == "met"
    wide = {each.name for each in result.layers if each.precision == IN_INT16}
    assert wide == {"lift", "flat", "cancel"}
    assert result.integer_share == pytest.approx(1)

    assert quantized(model, SAMPLES, platform=platform).output is None
    narrow = however_lossy(model, SAMPLES, platform=platform)
    assert agreement(lambda row: on_micro(narrow, row), model) < 0.85
    assert agreement(lambda row: on_micro(result, row), model) > 0.92
    assert agreement(lambda row: on_litert(result.output, row), model) > 0.92
    for accelerator in ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256"):
        assert after_vela(result.output, accelerator) == ["ethos-u"]

    graph = narrowgauge.load(result.output)
    assert [each.type for each in graph.operators].count("QUANTIZE") == 2
    lift = next(each for each in graph.operators if each.name == "lift")
    assert [graph.tensors[i].type_name for i in lift.inputs] == ["INT16", "INT8", "INT64"]
    again = narrowgauge.apply(model, result.plan, tmp_path / "again.tflite")
    assert again.output.read_bytes() == result.output.read_bytes()


def test_a_model_that_8_bits_suit_stays_in_them(model):
    result = searched(model, 90, platform="tflite-micro")
    assert {each.precision for each in result.layers} == {"int8"}


def test_the_closest_is_wide_when_nothing_meets(model):
    result = searched(model, 1e-3, platform="tflite-micro")
    assert result.verdict == "missed"
    assert {"lift", "cancel"} <= {each.name for each in result.layers if each.precision == IN_INT16}


def test_the_command_names_the_wide_layers_and_blames_them_for_a_limit(model, tmp_path):
    np.savez(tmp_path / "data.npz", **SAMPLES)
    flags = ("--platform", "tflite-micro", "--threshold", str(THRESHOLD), "--ram-limit", "1K")
    done = command.run("calibrate", model, "--data", "data.npz", *flags, "--verbose", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    for words in ("With the 16-bit layers", "In 16 bits lift, flat, cancel"):
        assert words in " ".join(done.stdout.split())


@pytest.mark.usefixtures("all_fallen_back")
@pytest.mark.parametrize("name", WIDE_CASES)
def test_each_wide_operator_runs_everywhere(name, tmp_path):
    case = WIDE_CASES[name]
    model, inputs = case.write(tmp_path / "float.tflite"), first_of(case.samples())
    result = quantized(model, case.samples(), platform="tflite-micro", io_type="float")
    assert {each.executed for each in result.layers} == {"int16"}
    share = 0.012 if any(each.has_weights for each in result.layers) else 5e-4
    assert_close(on_litert(result.output, inputs), on_litert(model, inputs), share)
    assert_close(on_micro(result, inputs), on_litert(model, inputs), share)
    npu = quantized(model, case.samples(), "npu", platform="ethos-u")
    assert after_vela(npu.output) == ["ethos-u"]


@pytest.mark.usefixtures("all_fallen_back")
@pytest.mark.parametrize("io_type", ["int8", "uint8"])
def test_ports_stay_in_8_bits_around_wide_layers(io_type, tmp_path):
    model, image = write_classifier(tmp_path / "float.tflite"), first_of(images())
    result = quantized(model, images(), platform="ethos-u", io_type=io_type)
    ports = (*result.integer_inputs, *result.integer_outputs)
    assert [(each.name, each.type) for each in ports] == [("x", io_type), ("y", io_type)]
    assert_close(on_micro(result, image), on_litert(model, image))
    assert after_vela(result.output) == ["ethos-u"]


@pytest.mark.usefixtures("all_fallen_back")
@pytest.mark.parametrize(
    ("scales", "words"),
    [({}, "no scale for 'x'"), ({"x": {"scale": 1, "zero_point": 3}}, "16-bit zero point")],
)
def test_a_plan_with_wrong_wide_scales_is_refused(model, scales, words, tmp_path):
    plan = quantized(model, SAMPLES, platform="tflite-micro").plan
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"wide_scales": scales}))
    with pytest.raises(OptionError, match=words):
        narrowgauge.apply(model, plan, tmp_path / "again.tflite")
