"""A finalist that the run sees fail is turned down, and the search goes on."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.calibration.holdout import Holdout
from narrowgauge.data.samples import Sample
from narrowgauge.data.streams import state_ports
from narrowgauge.graph import Port
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.inference import infer
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.probes import Probes
from narrowgauge.measure.task import Task
from narrowgauge.runtimes.contract import LoadOptions
from narrowgauge.runtimes.onnxruntime.adapter import OnnxRuntime, OnnxSession
from tests.calibrate.support import calibrated, decibels, kernel, normal, outputs, session, write
from tests.support import toy_decoder
from tests.support.clock import ModelClock
from tests.support.kinds import contents, subject_of

SMALLEST = {"objective": "size", "timing_iterations": 1, "threshold": 10}

# The running sum outgrows any static scale, but the first two layers are harmless.
SUMMING = """g (float[1,64,t] x) => (float[1,8] y) {
    [first] a = Conv(x, w)  b = Relu(a)  [second] h = Conv(b, m)  r = Relu(h)  s = CumSum(r, axis)
    [last] c = Conv(s, v)  y = ReduceMax<axes=[2], keepdims=0>(c) }"""


@pytest.fixture
def summing(tmp_path):
    weights = {"w": kernel(256, 64, 1), "m": kernel(64, 256, 1), "v": kernel(8, 64, 1) / 20}
    return write(tmp_path, SUMMING, {**weights, "axis": np.array(2)})


def test_the_search_finds_a_model_that_holds_on_longer_inputs(summing):
    data, longer = normal(200, 64, 32), normal(8, 64, 64, seed=5)
    naive = calibrated(summing, data, search=False, output=summing.with_name("naive.onnx")).output
    result = calibrated(summing, data, metric="relative-error")
    errors = [
        decibels(outputs(summing, longer)[0], outputs(m, longer)[0]) for m in (naive, result.output)
    ]
    assert errors[0] < 12
    assert errors[1] > 25
    precisions = {layer.name: layer.precision for layer in result.layers}
    assert (precisions["first"], precisions["last"]) == ("int8", "float")
    compared = narrowgauge.compare(summing, naive, data, metric="relative-error:10", threads=1)
    assert compared.verdict == "keep-float"
    assert "On x of up to 64×64 its output error is" in compared.summary


RECURRENT = """g (float[1,64,4] x, float[1,64,4] state)
    => (float[1,8,4] y, float[1,64,4] stateN) {
    [input] a = Conv(x, w)  [memory] b = Conv(state, u)  s = Add(a, b)  stateN = Relu(s)
    [wide] h = Conv(x, m)  r = Relu(h)  [narrow] g = Conv(r, n)  j = Add(g, stateN)
    y = Conv(j, v) }"""
STEPS = {"x": normal(120, 64, 4), "state": np.zeros((120, 64, 4), "f")}


@pytest.fixture
def recurrent(tmp_path):
    memory = 0.9 * np.eye(64, dtype="f")[..., None]
    wide = {"m": kernel(512, 64, 1), "n": kernel(64, 512, 1) / 4}
    return write(
        tmp_path, RECURRENT, {"w": kernel(64, 64, 1), "u": memory, "v": kernel(8, 64, 1), **wide}
    )


def after_twenty_steps(model):
    loaded, state = session(model), STEPS["state"][:1]
    for x in normal(20, 1, 64, 4, seed=9):
        y, state = loaded.run(None, {"x": x, "state": state})
    return y


def test_a_state_that_is_zero_in_every_sample_is_carried(recurrent):
    result = calibrated(recurrent, STEPS, metric="relative-error")
    assert decibels(after_twenty_steps(recurrent), after_twenty_steps(result.output)) > 20
    assert result.holds_for == ("state carried through 32 steps",)
    assert result.integer_share > 0.5


def test_no_search_writes_nothing_if_it_ruins_the_state(recurrent):
    result = calibrated(recurrent, STEPS, search=False)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert "With its state (state, unless --state none" in result.summary
    assert calibrated(recurrent, STEPS, search=False, state="none").verdict == "unchecked"


@pytest.mark.parametrize(
    ("inputs", "outputs", "blank", "state"),
    [
        (["state", "x"], ["y", "stateN"], [], {"state": "stateN"}),
        (["x", "hx", "cx"], ["y", "hy", "cy"], ["hx", "cx"], {"hx": "hy", "cx": "cy"}),
        (["input1", "input2"], ["output1", "output2"], [], {}),
        (["audio", "noise"], ["audio_out"], [], {}),
    ],
)
def test_state_is_known_by_its_name_or_by_being_zero(inputs, outputs, blank, state):
    ports = [[Port(name, np.dtype("f"), (1, 8)) for name in names] for names in (inputs, outputs)]
    sample = Sample("one", {name: np.full((1, 8), name not in blank, "f") for name in inputs})
    assert state_ports(*ports, [sample]) == state


@pytest.mark.parametrize(
    ("declared", "shape", "grown"),
    [
        ("1,t,f", (1, 8, 16), "16×16"),
        ("t,1,16", (8, 1, 16), "16×1×16"),
        ("1,t,16", (1, 3000, 16), "4096×16"),
    ],
)
def test_each_open_axis_is_grown_within_the_limits(tmp_path, declared, shape, grown):
    text = f"g (float[{declared}] x) => (float[a,b,4] y) {{ y = MatMul(x, w) }}"
    model = OnnxRuntime().load(write(tmp_path, text, {"w": kernel(16, 4)}), LoadOptions(threads=1))
    samples = [Sample(str(seed), {"x": normal(*shape, seed=seed)}) for seed in range(2)]
    preview = list(infer(model, samples))
    error = OutputError(preview, Task(preview).own_readings)
    checks = Probes(model, samples, error, 0.1, samples[0]).checks(lambda: model)
    assert checks[-1].use == f"on x of up to {grown}"


def test_a_blank_state_that_cannot_be_carried_stops_the_run(tmp_path):
    text = """g (float[1,64] x, float[n,64] cache) => (float[1,64] y, float[m,64] new_cache) {
        k = Reshape(cache, one)  j = Add(x, k)  y = MatMul(j, w)
        new_cache = Concat<axis=0>(cache, y) }"""
    model = write(tmp_path, text, {"w": kernel(64, 64), "one": np.array([1, 64])})
    with pytest.raises(OptionError, match=r"state \(cache\) is zero.*--stream"):
        calibrated(model, {"x": normal(40, 64), "cache": np.zeros((40, 64), "f")})


def test_a_lost_class_turns_a_model_down(tmp_path):
    labels = np.arange(1500) % 9
    labels[::100] = 9
    x = normal(1500, 64) / 10
    x[:, 9:12] = 0
    x[labels < 9, labels[labels < 9]] = 1
    x[labels == 9, 10] = 1000  # a feature in its own units, with a tiny weight
    w, v = normal(64, 256, seed=2) / 100, normal(256, 10, seed=3) / 100
    w[10], w[range(10), range(10)], v[range(10), range(10)] = 0, 10, 1
    w[10, 9] = 0.01
    text = """g (float[1,64] x) => (float[1,10] logits) {
        h = MatMul(x, w)  r = Relu(h)  logits = MatMul(r, v) }"""
    model = write(tmp_path, text, {"w": w, "v": v})
    result = calibrated(model, {"x": x, "labels": labels}, objective="size", threshold=5)
    if result.output:
        assert np.all(outputs(result.output, x[labels == 9])[0].argmax(axis=1) == 9)
    else:
        assert "It loses a class, counting right answers: class 9" in result.summary


def test_an_objection_on_the_holdout_gives_the_next_finalist_its_turn(subject, monkeypatch):
    objection, errors = Gate.objection, []

    def first_only(gate, scores, *arguments):
        errors.append(scores.error)
        return "It is wrong." if len(errors) == 1 else objection(gate, scores, *arguments)

    monkeypatch.setattr(Gate, "objection", first_only)
    assert subject.calibrate(**SMALLEST).output == subject.output
    assert errors[1] < errors[0]
    monkeypatch.setattr(Gate, "objection", lambda *_: "It is wrong.")
    result = subject.calibrate(**SMALLEST)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert result.summary.endswith("was turned down. It is wrong.")


def test_ctrl_c_delivers_the_best_so_far_but_replaces_nothing(subject, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Holdout, "_examine", interrupt)
        first = subject.calibrate(**SMALLEST)
    assert (first.verdict, first.interrupted, first.output) == ("unchecked", True, subject.output)
    assert subject.calibrate(**SMALLEST | {"threshold": 3}).verdict in ("met", "inconclusive")
    before = contents(tmp_path)
    monkeypatch.setattr(Holdout, "_examine", interrupt)
    second = subject.calibrate(**SMALLEST, force=True)
    assert second.plan.name == "out.unchecked.plan.json"
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(("noise", "verdict"), [(0.0, "unchecked"), (3.0, "keep-float")])
def test_no_search_shows_its_error_and_writes_nothing_gross(subject, monkeypatch, noise, verdict):
    ModelClock(monkeypatch)  # it marks the quantized sessions
    run = OnnxSession.run

    def spoiled(session, inputs):
        found = run(session, inputs)
        return {k: v + noise * session.is_quantized * normal(*v.shape) for k, v in found.items()}

    monkeypatch.setattr(OnnxSession, "run", spoiled)
    result = subject.calibrate(search=False)
    assert result.verdict == verdict
    assert "On 8 calibration samples its " in result.summary
    assert subject.output.exists() == subject.plan.exists() == (verdict == "unchecked")


def test_a_scale_that_padding_ruins_is_not_chosen(tmp_path, monkeypatch):
    def huge_padding(weights):
        weights["table"][0] *= 300

    clock = ModelClock(monkeypatch)
    start = OnnxSession.__init__

    def favouring_one_scale(session, native, model, options):
        start(session, native, model, options)
        content = model.read_bytes()
        session.is_quantized = b"DynamicQuantize" in content and b"ReduceMax" not in content

    monkeypatch.setattr(OnnxSession, "__init__", favouring_one_scale)
    subject = subject_of("folder", tmp_path)
    plain = subject.calibrate(output=tmp_path / "plain")
    assert ("int8-dynamic" in plain.recipe, plain.holds_for[1]) == (True, "batches of 1 and 8")
    toy_decoder.write_decoder(subject.model, edit=huge_padding)
    result = subject.calibrate()
    assert clock.wall
    assert result.output is None or "int8-dynamic" not in result.recipe
    assert any("In a padded batch of 8" in (attempt.failure or "") for attempt in result.attempts)
