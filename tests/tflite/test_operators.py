"""Each operator's int8 form, on every runtime that we write it for."""

from dataclasses import replace

import numpy as np
import pytest

import narrowgauge
from narrowgauge import ModelError
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.platforms import choice, litert
from narrowgauge.platforms.ethos_u import npu_obstacle
from tests.support import needs
from tests.tflite.cases import CASES, STEP, Case, Input, S, X, ints, weights
from tests.tflite.devices import (
    after_vela,
    as_circle,
    assert_close,
    first_of,
    however_lossy,
    on_litert,
    on_micro,
    on_onert,
    quantized,
)

NOT_ON_MICRO = {
    *("EXP", "GELU", "LOG", "RELU_0_TO_1", "RELU_N1_TO_1", "SELECT", "SQRT", "TILE"),
    "DYNAMIC_UPDATE_SLICE",
}
NOT_ON_THE_NPU = {
    *operators.COMPARISONS,
    *("ARG_MIN", "BATCH_TO_SPACE_ND", "BROADCAST_TO", "DEPTH_TO_SPACE", "DIV", "EMBEDDING_LOOKUP"),
    *("DYNAMIC_UPDATE_SLICE", "GATHER", "GATHER_ND", "L2_NORMALIZATION", "LOG_SOFTMAX", "SQRT"),
    *("REVERSE_V2", "SELECT", "SELECT_V2", "SPACE_TO_BATCH_ND", "SPACE_TO_DEPTH"),
}


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def model(case, tmp_path):
    return case.write(tmp_path / "float.tflite")


def test_every_operator_of_the_tables_has_a_case():
    assert {*operators.WEIGHTED, *operators.MOVES, *operators.ARITHMETIC} <= CASES.keys()


def test_runs_on_litert_with_no_float_left(case, model):
    written, inputs = (
        quantized(model, case.samples(), io_type="int8").output,
        first_of(case.samples()),
    )
    assert "FLOAT32" not in {each.type_name for each in narrowgauge.load(written).main.tensors}
    for xnnpack in (True, False):
        assert_close(on_litert(written, inputs, xnnpack), on_litert(model, inputs))


def test_runs_on_tflite_micro_or_is_named(case, model):
    if case.type in NOT_ON_MICRO:
        with pytest.raises(ModelError, match=rf"{case.type} \(y0\) has no integer kernel"):
            quantized(model, case.samples(), platform="tflite-micro")
        return
    result = quantized(model, case.samples(), platform="tflite-micro")
    inputs = first_of(case.samples())
    assert_close(on_micro(result, inputs), on_litert(model, inputs))


def test_compiles_for_the_npu_or_is_named(case, model):
    if case.type in NOT_ON_THE_NPU and case is not CASES["constant divisor"]:
        with pytest.raises(ModelError, match=rf"{case.type} \(y0\)"):
            quantized(model, case.samples(), platform="ethos-u")
        return
    assert after_vela(quantized(model, case.samples(), platform="ethos-u").output) == ["ethos-u"]


@pytest.mark.parametrize("type", sorted(operators.ONERT))
def test_circle_runs_on_onert(type, tmp_path):
    model, samples = CASES[type].write(tmp_path / "float.tflite"), CASES[type].samples()
    result = quantized(as_circle(model), samples)
    assert [layer.precision for layer in result.layers] == ["int8"]
    assert_close(on_onert(result.output, first_of(samples)), on_litert(model, first_of(samples)))


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (
            Case("RESIZE_BILINEAR", (X, ints(12, 12)), ((1, 12, 12, 8),), "ResizeBilinear"),
            "2, 4 or 8",
        ),
        (
            Case(
                "ARG_MAX", (Input((1, 200)), ints(1)), ((1,),), "ArgMax", {"outputType": 2}, "INT32"
            ),
            "127",
        ),
        (
            Case(
                "TRANSPOSE_CONV",
                (ints(1, 12, 12, 6), weights(6, 3, 3, 8), X),
                ((1, 12, 12, 6),),
                "TransposeConv",
                {"strideW": 3, "strideH": 3},
            ),
            "stride",
        ),
    ],
)
def test_the_npus_limits_are_velas(wrong, words, tmp_path):
    model = wrong.write(tmp_path / "float.tflite")
    with pytest.raises(ModelError, match=f"on the CPU.*{words}"):
        quantized(model, wrong.samples(), platform="ethos-u")
    assert wrong.type in after_vela(
        however_lossy(model, wrong.samples(), platform="tflite-micro").output
    )


def _mean(*shape):
    return Case("MEAN", (Input((1, *shape, 2)), ints(1, 2)), ((1, 2),), "Reducer")


def _transposed(shape, order):
    return Case("TRANSPOSE", (Input(shape), ints(*order)), (tuple(shape[at] for at in order),))


def _strided(size, taps, type="CONV_2D"):
    data, steps = Input((1, size, size, 8)), {"padding": 0, "strideW": 4, "strideH": 4}
    result = ((1, -(-size // 4), -(-size // 4), 8),)
    if type == "CONV_2D":
        return Case(type, (data, weights(8, taps, taps, 8), weights(8)), result, "Conv2D", steps)
    return Case(
        type, (data,), result, "Pool2D", steps | {"filterWidth": taps, "filterHeight": taps}
    )


@pytest.mark.parametrize(
    "near",
    [
        *(_mean(1, length) for length in (4096, 4097, 8000)),
        _mean(100, 100),
        _transposed((2, 260, 260, 2), (0, 2, 1, 3)),
        _transposed((2, 256, 256, 2), (0, 2, 1, 3)),
        _transposed((1, 260, 260, 2), (0, 3, 1, 2)),
        _transposed((1, 260, 260, 2), (1, 0, 3, 2)),
        *(_strided(*sizes) for sizes in ((16, 4), (18, 4), (16, 5), (17, 1))),
        *(_strided(size, 4, f"{e}_POOL_2D") for size in (16, 18) for e in ("MAX", "AVERAGE")),
    ],
)
def test_the_table_agrees_with_vela_on_both_sides_of_a_limit(near, tmp_path):
    model = near.write(tmp_path / "float.tflite")
    graph = narrowgauge.load(model).main
    left = after_vela(quantized(model, near.samples(2), platform="tflite-micro").output)
    assert bool(npu_obstacle(graph, graph.operators[0])) == (near.type in left)


def test_vela_has_the_last_word(tmp_path):
    """The sum of a filter's integers is limited, which the float model does not show."""
    needs.module("ethosu.vela")
    operands = Input((1, 4, 4, 4200)), np.ones((2, 4, 4, 4200), np.float32), weights(2)
    heavy = Case("CONV_2D", operands, ((1, 1, 1, 2),), "Conv2D", STEP | {"padding": 1})
    with pytest.raises(ModelError, match="on the CPU: CONV_2D"):
        quantized(heavy.write(tmp_path / "float.tflite"), heavy.samples(2), platform="ethos-u")
    assert [each.name for each in tmp_path.iterdir()] == ["float.tflite"]


def test_a_divisor_that_rounds_to_zero_does_not_stop_the_run(tmp_path):
    division = Case("DIV", (X, Input(S, 1, 1000)), (S,), "Div")
    result = however_lossy(
        division.write(tmp_path / "float.tflite"), division.samples(), io_type="int8"
    )
    (quotient,) = on_litert(result.output, [np.ones(S), np.full(S, 1.0)])
    assert (quotient > 0).all()


@pytest.mark.parametrize(
    "scheme",
    {each.name: each for schemes in litert.CPU.schemes.values() for each in schemes}.values(),
    ids=lambda scheme: scheme.name,
)
@pytest.mark.parametrize(
    "name", [n for n, each in CASES.items() if each.type in operators.WEIGHTED]
)
def test_weights_in_every_precision_of_the_cpus_table(name, scheme, tmp_path, monkeypatch):
    schemes = (replace(scheme, needs_matmuls=False), litert.FULL_INTEGER)
    monkeypatch.setitem(choice._CPUS, "litert", replace(litert.CPU, schemes={"latency": schemes}))
    model, samples = CASES[name].write(tmp_path / "float.tflite"), CASES[name].samples()
    result, inputs = quantized(model, samples), first_of(samples)
    (layer,) = (each for each in result.layers if each.has_weights)
    assert layer.executed == ("float32" if layer.precision == "int8-weights" else "int8")
    for xnnpack in (True, False):
        assert_close(on_litert(result.output, inputs, xnnpack), on_litert(model, inputs))
