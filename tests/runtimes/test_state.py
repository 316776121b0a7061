"""Every sample starts from a stateful model's initial state."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import runtimes
from narrowgauge.runtimes.contract import LoadOptions, to_time
from tests.support import needs
from tests.support.tiny_models import TfliteBuilder, write_ir

WIDTH, START = 64, 0.5
WEIGHTS = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 8
SAMPLES = np.random.default_rng(1).standard_normal((48, WIDTH), np.float32)
INITIAL = np.full((1, WIDTH), START, np.float32)


def running_sum_in_ir(folder, grows=False):
    openvino, ops = needs.module("openvino"), needs.module("openvino.opset13")
    x = ops.parameter([1, WIDTH], np.float32, name="x")
    info = openvino.op.util.VariableInfo()
    info.data_shape = openvino.PartialShape([-1 if grows else 1, WIDTH])
    info.data_type, info.variable_id = openvino.Type.f32, "sum"
    variable = openvino.op.util.Variable(info)
    state = ops.read_value(ops.constant(INITIAL), variable)
    total = ops.concat([state, x], 0) if grows else ops.add(x, state)
    y = ops.result(ops.matmul(total, WEIGHTS, False, True))
    return write_ir(folder / "m.xml", openvino.Model([y], [ops.assign(total, variable)], [x]))


def running_sum_in_tflite(folder):
    b, row = TfliteBuilder(), [1, WIDTH]

    def variable():
        handle = b.tensor("handle", [], "RESOURCE")
        b.operator("VAR_HANDLE", [], [handle], b.schema.VarHandleOptionsT("", "sum"))
        return handle

    x, state, total, y = (b.tensor(name, row) for name in ("x", "state", "total", "y"))
    b.operator("CALL_ONCE", [], [], b.schema.CallOnceOptionsT(1))
    handle = variable()
    b.operator("READ_VARIABLE", [handle], [state])
    b.operator("ADD", [x, state], [total], b.schema.AddOptionsT())
    b.operator("ASSIGN_VARIABLE", [handle, total], [])
    weights = b.tensor("w", WEIGHTS.shape, data=WEIGHTS)
    b.operator("FULLY_CONNECTED", [total, weights, -1], [y], b.schema.FullyConnectedOptionsT())
    b.ends([x], [y])
    b.subgraph()
    b.operator("ASSIGN_VARIABLE", [variable(), b.tensor("initial", row, data=INITIAL)], [])
    return b.write(folder / "m.tflite")


@pytest.fixture(params=["openvino", "litert"])
def runtime(request):
    return request.param


@pytest.fixture
def model(runtime, tmp_path):
    return (running_sum_in_ir if runtime == "openvino" else running_sum_in_tflite)(tmp_path)


def result_of(run, sample):
    (output,) = run({"x": sample[None]}).values()
    return output


def test_a_run_starts_afresh_and_a_timed_one_goes_on(runtime, model):
    session = runtimes.get(runtime).load(model, LoadOptions(threads=1))
    for sample in SAMPLES[:3]:
        expected = (sample + INITIAL) @ WEIGHTS.T
        np.testing.assert_allclose(result_of(session.run, sample), expected, atol=1e-4)
    summed = (SAMPLES[2] + SAMPLES[3] + INITIAL) @ WEIGHTS.T
    np.testing.assert_allclose(result_of(to_time(session), SAMPLES[3]), summed, atol=1e-4)


def test_a_cache_does_not_grow_while_it_is_timed(tmp_path):
    model = running_sum_in_ir(tmp_path, grows=True)
    step = to_time(runtimes.get("openvino").load(model, LoadOptions(threads=1)))
    assert [len(result_of(step, sample)) for sample in SAMPLES[:3]] == [2, 2, 2]


def test_a_sum_that_outgrows_its_scale_is_caught_without_a_stream(model):
    result = narrowgauge.calibrate(model, SAMPLES, search=False, output=model.with_stem("out"))
    assert (result.verdict, result.output) == ("keep-float", None)
    assert "With its state carried through 32 steps" in result.summary


def test_a_stateful_model_calibrates_for_single_steps(model):
    output, options = model.with_stem("out"), {"state": "none", "threads": 1}
    result = narrowgauge.calibrate(model, SAMPLES, output=output, search=False, **options)
    assert result.integer_share == pytest.approx(1)
    assert narrowgauge.compare(model, output, SAMPLES[:8], **options).sqnr_db > 30
    carried = narrowgauge.compare(model, output, SAMPLES, threshold=10, threads=1)
    assert carried.verdict == "keep-float"
