"""A sample as a sequence, through which each model carries its own state."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import DataError, OptionError
from narrowgauge.data.streams import state_ports
from narrowgauge.graph import Port
from tests.conformance import tflite_models
from tests.conformance.onnx_models import CELL, A, B, kernel
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import write_ir, write_onnx


def sequences(count=30, seed=0):
    random = np.random.default_rng(seed)
    return [random.standard_normal((5 + at % 3, 64), np.float32) for at in range(count)]


def as_variable(folder):
    openvino, ops = needs.module("openvino"), needs.module("openvino.opset13")
    x = ops.parameter([1, 64], np.float32, name="x")
    h = ops.read_value(np.zeros((1, 64), np.float32), "h", np.float32, [1, 64])
    y = ops.tanh(ops.add(ops.matmul(x, A, False, False), ops.matmul(h, B, False, False)))
    x.output(0).set_names({"x"})
    y.output(0).set_names({"y"})
    model = openvino.Model([ops.result(y)], [ops.assign(y, "h")], [x])
    return write_ir(folder / "float.xml", model)


def in_numpy(steps, a=A, b=B, bias=0):
    found = [np.zeros(64)]
    for x in steps:
        found.append(np.tanh(x @ a + found[-1] @ b + bias))
    return np.array(found[1:])


STATEFUL = {
    "ports": (CELL.write, {}),
    "ir variables": (as_variable, {}),
    "tflite variables": (
        tflite_models.MODELS["rnn"].write,
        {"a": A.T, "b": B.T / 2, "bias": kernel(64)},
    ),
}


@pytest.mark.parametrize("kind", STATEFUL)
def test_the_state_is_carried_through_a_sample_and_no_further(kind, tmp_path):
    write, weights = STATEFUL[kind]
    data = np.stack([each[:5] for each in sequences(3)])
    np.savez(tmp_path / "data.npz", x=data)
    narrowgauge.run(write(tmp_path), tmp_path / "data.npz", tmp_path / "out.npz", stream=True)
    found = np.load(tmp_path / "out.npz")
    assert list(found) == ["y"]
    expected = [in_numpy(each, **weights) for each in data]
    np.testing.assert_allclose(found["y"], expected, atol=1e-4)


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_stream_is_calibrated_compared_and_timed(kind, tmp_path):
    model = STATEFUL[kind][0](tmp_path)
    options = {"objective": "size", "timing_iterations": 2, "metric": "relative-error"}
    output = model.with_stem("out")
    result = narrowgauge.calibrate(model, sequences(), stream=True, output=output, **options)
    assert result.verdict in ("met", "inconclusive")
    assert result.holds_for == ("streams of up to 7 steps",)
    assert not any("--stream" in each for each in result.notes)
    compared = narrowgauge.compare(
        model, output, sequences(seed=1), stream=True, metric=result.metric
    )
    assert compared.metrics[-1].drop == pytest.approx(result.drop, rel=0.5)
    timed = narrowgauge.benchmark(output, data=sequences(2), stream=True, seconds=0.05)
    assert timed.models[0].latency_ms.median > 0


def test_drift_shows_in_a_stream_and_not_in_its_single_steps(tmp_path):
    """It sums its inputs, and 8 bits make it forget a little on each step."""
    leaky = np.eye(64, dtype=np.float32) * 0.98
    leaky[0, 1::2] = 30  # they set the scale, and read a channel that stays at zero
    text = CELL.text.replace("y = Tanh (s)", "y = Identity (s)")
    a = A * (np.arange(64) > 0)
    model = write_onnx(tmp_path / "float.onnx", text, CELL.weights | {"a": a, "b": leaky})
    data = [np.tile(each[:1], (60, 1)) for each in sequences(20)]
    written = narrowgauge.calibrate(
        model, data, stream=True, search=False, objective="size", output=tmp_path / "out.onnx"
    ).output

    def streamed(path):
        state = np.zeros((1, 1, 64), np.float32)
        for x in data[0]:
            found = run_bare(path, {"x": x[None], "state": state})
            state = found["stateN"]
            yield found["y"]

    expected, found = (np.concatenate(list(streamed(each))) for each in (model, written))
    error = 100 * np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error > 10 * 100 * np.linalg.norm(found[0] - expected[0]) / np.linalg.norm(expected[0])
    compared = narrowgauge.compare(model, written, data[:1], stream=True, metric="relative-error")
    assert compared.metrics[0].drop == pytest.approx(error, rel=0.05)


def test_single_steps_of_a_model_with_state_ports_are_checked_as_a_stream(tmp_path):
    steps = [{"x": each[:1], "state": each[None, 1:2]} for each in sequences()]
    output = tmp_path / "out.onnx"
    result = narrowgauge.calibrate(CELL.write(tmp_path), steps, search=False, output=output)
    compared = narrowgauge.compare(result.model, output, steps, threads=1)
    assert "state carried through 32 steps" in compared.holds_for


@pytest.mark.parametrize(
    ("given", "made"),
    [
        ("state", "stateN"),
        ("h0", "hn"),
        ("c", "cn"),
        ("in_cache0", "out_cache0"),
        ("hidden_in", "hidden_out"),
        ("prevState", "next_state"),
        ("past_key_values.0.key", "present.0.key"),
        ("serving_default_memory:0", "new_memory"),
    ],
)
def test_state_ports_are_known_by_their_names(given, made):
    def ports(*names):
        return [Port(name, np.dtype(np.float32), (1, 8)) for name in names]

    inputs, outputs = ports("audio_in", given, "input"), ports("audio_out", "output", made)
    assert state_ports(inputs, outputs) == {given: made}


def test_other_names_take_the_flag(tmp_path):
    text = CELL.text.replace("stateN", "kept")
    model, saved = write_onnx(tmp_path / "m.onnx", text, CELL.weights), tmp_path / "out.npz"
    data = [{"x": sequences(1)[0]}]
    with pytest.raises(DataError, match="--state"):
        narrowgauge.run(model, data, saved, stream=True)
    with pytest.raises(OptionError, match="one of the outputs y, kept"):
        narrowgauge.run(model, data, saved, state="state=stateN")
    with pytest.raises(OptionError, match="cannot be the next state"):
        narrowgauge.run(model, data, saved, state="state=y")
    narrowgauge.run(model, data, saved, state=" state = kept ,")
    np.testing.assert_allclose(np.load(saved)["y"][0], in_numpy(data[0]["x"]), atol=1e-4)


def test_samples_of_one_step_each_are_refused(tmp_path):
    with pytest.raises(DataError, match="every sample has one step"):
        narrowgauge.run(
            CELL.write(tmp_path), sequences()[0][:, None], tmp_path / "out.npz", stream=True
        )


def run(folder, text, data, weights=CELL.weights, **options):
    model = write_onnx(folder / "m.onnx", text, weights)
    narrowgauge.run(model, data, folder / "out.npz", stream=True, **options)
    return dict(np.load(folder / "out.npz"))


STEPS = np.stack([each[:5] for each in sequences(3)])


@pytest.mark.parametrize(
    "data",
    [STEPS, STEPS[:, :, None], list(STEPS[:, None]), {"x": STEPS}, [{"x": e} for e in STEPS]],
    ids=["array", "steps with a batch", "samples with a batch", "dict", "dicts"],
)
@pytest.mark.parametrize("ports", ["float[N, 64] x", "float[1, 64] x"])
def test_sequences_come_in_any_usual_form(data, ports, tmp_path):
    found = run(tmp_path, CELL.text.replace("float[N, 64] x", ports), data)
    np.testing.assert_allclose(found["y"], [*map(in_numpy, STEPS)], atol=1e-4)


def test_a_batch_of_sequences_is_not_taken_for_one(tmp_path):
    with pytest.raises(DataError, match="as a sample of its own"):
        run(tmp_path, CELL.text, [STEPS])


@pytest.mark.parametrize("port", ["float g", "float[1] g"])
@pytest.mark.parametrize("gain", [np.float32(2), np.arange(5, dtype=np.float32)])
def test_another_input_has_one_value_or_one_for_each_step(port, gain, tmp_path):
    text = CELL.text.replace(") =>", f", {port}) =>").replace(
        "p = MatMul (x,", "u = Mul (x, g) p = MatMul (u,"
    )
    found = run(tmp_path, text, [{"x": each, "g": gain} for each in STEPS])
    expected = [in_numpy(each * np.reshape(gain, (-1, 1))) for each in STEPS]
    np.testing.assert_allclose(found["y"], expected, atol=1e-4)


def test_state_is_scored_where_there_is_no_other_output(tmp_path):
    found = run(tmp_path, CELL.text.replace("float[N, 64] y, ", ""), STEPS)
    np.testing.assert_allclose(found["stateN"][:, :, 0], [*map(in_numpy, STEPS)], atol=1e-4)


def test_no_verdict_is_given_on_streams_without_state_or_in_batches(tmp_path, caplog):
    options = {"stream": True, "output": tmp_path / "out.onnx"}
    with pytest.raises(OptionError, match="one at a time"):
        narrowgauge.calibrate(CELL.write(tmp_path), STEPS, batch_size=8, **options)
    model = write_onnx(tmp_path / "m.onnx", CELL.text.replace("stateN", "kept"), CELL.weights)
    data = [{"x": each, "state": np.zeros((1, 1, 64))} for each in STEPS]
    with pytest.raises(OptionError, match="no state to carry"):
        narrowgauge.calibrate(model, data, **options)
    assert "--state state=kept" in caplog.text
