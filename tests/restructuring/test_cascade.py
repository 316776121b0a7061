"""Cascades on the bare runtimes: each row gets the answer of the first stage that is sure of it."""

import json
from itertools import product

import numpy as np
import pytest

import narrowgauge
from narrowgauge import OptionError, formats
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.trials import MeasuredTrials
from narrowgauge.formats.cascades import is_cascade, join_stages
from narrowgauge.measure.timing import Ratio, Timing, Timings, WarmUp
from narrowgauge.passes.resizing import Resizing, shrink_input
from narrowgauge.quantize.plan import Plan, Stage
from narrowgauge.search.cascading import exits_of, gaps_of
from narrowgauge.search.trials import Cost
from tests.restructuring.support import FORMATS, RUNTIMES, opened, written
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import TfliteBuilder, write_onnx

SUFFIXES = [".onnx", ".xml"]
DENSE = """g (float[{n}, 64] {x}) => (float[{n}, 5] {y}) {{
    h = MatMul({x}, shared)  r = Relu(h)  {y} = MatMul(r, own) }}"""
POOLED = """g (float[N, 3, 28, 28] x) => (float[N, 3] logits) {
    c = Conv(x, w)  p = GlobalAveragePool(c)  logits = Flatten(p) }"""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(folder, noise, batch="N", x="x", y="logits"):
    folder.mkdir(exist_ok=True)
    own = normal(256, 5, seed=1) + noise * normal(256, 5, seed=2)
    weights = {"shared": normal(64, 256) / 8, "own": own / 3}
    return write_onnx(folder / "model.onnx", DENSE.format(n=batch, x=x, y=y), weights)


def dense_tflite(folder, noise, batch):
    folder.mkdir(exist_ok=True)
    b, own = TfliteBuilder(), normal(256, 5, seed=1) + noise * normal(256, 5, seed=2)
    x, hidden, y = (b.tensor(e, (batch, n)) for e, n in (("x", 64), ("h", 256), ("logits", 5)))
    for name, ends, weights, relu in (
        ("shared", (x, hidden), normal(64, 256) / 8, 1),
        ("own", (hidden, y), own / 3, 0),
    ):
        stored = b.tensor(name, weights.T.shape, data=weights.T)
        options = b.schema.FullyConnectedOptionsT(fusedActivationFunction=relu)
        b.operator("FULLY_CONNECTED", [ends[0], stored, -1], [ends[1]], options)
    b.ends([x], [y])
    return b.write(folder / "model.tflite")


def joined(tmp_path, suffix, least_gaps, batch):
    needs.module(RUNTIMES[suffix])
    build = dense_tflite if suffix == ".tflite" else dense
    models = [build(tmp_path / str(n), 0.3 * n, batch) for n in range(len(least_gaps), -1, -1)]
    join(models, suffix, least_gaps, path := tmp_path / f"c{suffix}")
    return models, path


def join(models, suffix, least_gaps, path):
    files = [written(opened(model, suffix), model.parent, suffix) for model in models]
    empty = {"model_sha256": "", "platform": "", "rewrites": (), "layers": {}, "scales": {}}
    plan = Plan(format=FORMATS[suffix], activation_type="uint8", **empty)
    stages = tuple(Stage(plan=plan, output="logits", least_gap=gap) for gap in least_gaps)

    join_stages(plan.model_copy(update={"stages": stages}), files, path)


@pytest.mark.parametrize("least_gaps", [(2.0,), (4.0, 2.0), (0.0,), (1e9,)])
@pytest.mark.parametrize(("suffix", "batch"), [*product(SUFFIXES, ["N", 40]), (".tflite", 40)])
def test_each_row_is_answered_by_its_own_stage(tmp_path, suffix, least_gaps, batch):
    models, path = joined(tmp_path, suffix, least_gaps, batch)

    inputs = {"x": normal(40, 64, seed=3)}
    answers = [run_bare(model, inputs)["logits"] for model in models]
    exits = exits_of(list(map(gaps_of, answers)), least_gaps)
    assert len(set(exits)) == (len(models) if 0 < least_gaps[0] < 9 else 1)
    expected = np.array(answers)[exits, np.arange(40)]
    np.testing.assert_allclose(run_bare(path, inputs)["logits"], expected, atol=1e-4)
    weights = path.with_suffix(".bin") if suffix == ".xml" else path
    assert weights.stat().st_size < 1.5 * 64 * 256 * 4  # what they share is stored once


@pytest.mark.parametrize("size", [20, 16])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_early_stage_may_see_only_the_centre(tmp_path, suffix, size):
    needs.module(RUNTIMES[suffix])
    source = opened(write_onnx(tmp_path / "m.onnx", POOLED, {"w": normal(3, 3, 1, 1)}), suffix)
    (name,) = source.network.inputs
    record = Resizing(input=name, axes=(2, 3), seen=(28, 28), size=(size, size), crop=(20, 20))
    path = written(source.edited(lambda editor: shrink_input(editor, record)), tmp_path, suffix)
    image = np.full((2, 3, 28, 28), 99, np.float32)
    image[..., 4:24, 4:24] = 1
    expected = np.tile(normal(3, 3, 1, 1).sum(axis=(1, 2, 3)), (2, 1))
    np.testing.assert_allclose(run_bare(path, {"x": image})["logits"], expected, atol=1e-4)


@pytest.fixture
def _drafts_are_cheap(monkeypatch):
    """Stand in for the clock: INT8 halves the time, a draft takes a tenth, a cascade a quarter."""

    def costs(trials, recipes):
        values = [0.1 if recipe.of("cascade") else 0.5 for recipe in recipes]
        return [Cost(value, True, Ratio(*[1 / value] * 3)) for value in values]

    monkeypatch.setattr(MeasuredTrials, "costs", costs)
    monkeypatch.setattr(Timings, "ratio", lambda _, a, b: Ratio(*[1 if a == b else 4] * 3))


def labelled(model, count=900, seed=3):
    inputs = normal(count, 64, seed=seed)
    logits = run_bare(model, {"x": inputs})["logits"]
    labels = (logits + np.random.default_rng(seed).gumbel(size=logits.shape)).argmax(axis=1)
    return inputs, labels


OPTIONS = {"timing_iterations": 2, "isolate": False, "progress": False, "threshold": 2}


@pytest.mark.usefixtures("_drafts_are_cheap")
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_draft_answers_what_it_is_sure_of(tmp_path, suffix):
    needs.module(RUNTIMES[suffix])
    model, draft = dense(tmp_path / "a", 0), dense(tmp_path / "b", 0.5, x="rows", y="scores")
    inputs, labels = labelled(model)
    output = tmp_path / f"out{suffix}"

    result = narrowgauge.calibrate(
        model, inputs, labels=labels, draft=draft, output=output, **OPTIONS
    )

    assert [each.name for each in result.exits] == ["the draft", "the whole model"]
    assert result.exits[0].share > 0.2
    assert sum(each.share for each in result.exits) == pytest.approx(1)
    assert result.slowest_ms > 0
    inputs, labels = labelled(model, 20_000, seed=4)
    runs = (model, "x", "logits"), (output, "x", "logits"), (draft, "rows", "scores")
    whole, cascade, alone = (
        100 * np.mean(run_bare(file, {x: inputs})[y].argmax(axis=1) == labels)
        for file, x, y in runs
    )
    assert whole - cascade < 2.5 < 5 < whole - alone
    assert json.loads(result.plan.read_text())["format_version"] == 3
    again = tmp_path / "again" / output.name
    with pytest.raises(OptionError, match="--draft"):
        narrowgauge.apply(model, result.plan, again)
    narrowgauge.apply(model, result.plan, again, draft=draft)
    assert again.read_bytes() == output.read_bytes()
    compared = narrowgauge.compare(model, output, inputs[:200], labels=labels[:200])
    assert compared.metrics[0].drop < 5


@pytest.mark.usefixtures("_drafts_are_cheap")
def test_every_guard_must_hold_and_not_only_the_answers(tmp_path):
    model, draft = dense(tmp_path / "a", 0), dense(tmp_path / "b", 0.5)
    inputs, labels = labelled(model)
    options = {"labels": labels, "metric": ["top1", "relative-error:3"], **OPTIONS}
    result = narrowgauge.calibrate(
        model, inputs, draft=draft, output=tmp_path / "o.onnx", **options
    )
    assert result.verdict in ("met", "inconclusive")
    assert not result.exits


@pytest.mark.usefixtures("_drafts_are_cheap")
def test_a_draft_with_other_classes_is_refused(tmp_path):
    model = dense(tmp_path / "a", 0)
    text = "g (float[N, 64] x) => (float[N, 7] logits) { logits = MatMul(x, w) }"
    draft = write_onnx(tmp_path / "draft.onnx", text, {"w": normal(64, 7)})
    with pytest.raises(OptionError, match=r"draft.*model's inputs and classes"):
        narrowgauge.calibrate(model, labelled(model)[0], draft=draft, **OPTIONS)


def test_benchmark_compares_a_cascade_by_its_mean():
    def timing(*runs):
        return Timing((runs,) * 8, WarmUp(1, True, 0.001))

    timings = Timings(plain=timing(4, 4, 4), cascade=timing(1, 1, 4))
    assert timings.ratio_of_means("cascade", "plain").value == 2


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".tflite"])
def test_benchmark_finds_the_share_of_each_exit_from_the_file_alone(tmp_path, suffix):
    models, path = joined(tmp_path, suffix, (4.0, 2.0), 1)
    inputs = normal(40, 64, seed=3)
    answers = [np.vstack([run_bare(e, {"x": x[None]})["logits"] for x in inputs]) for e in models]
    expected = np.bincount(exits_of(list(map(gaps_of, answers)), (4.0, 2.0))) / 40

    result = narrowgauge.benchmark([models[-1], path], data=inputs, benchmark_iterations_count=3)

    plain, cascade = result.models
    assert [each.share for each in cascade.exits] == pytest.approx(expected)
    assert cascade.slowest_ms > 0
    assert (plain.exits, plain.slowest_ms) == ((), None)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(("port", "shape"), [("float[K] t", (1,)), ("float t", ())])
def test_an_input_without_a_row_for_each_sample_goes_on_whole(tmp_path, suffix, port, shape):
    needs.module(RUNTIMES[suffix])
    text = f"""g (float[N, 64] x, {port}) => (float[N, 5] logits) {{
        h = MatMul(x, w)  logits = Mul(h, t) }}"""
    models = []
    for seed in (1, 2):
        (folder := tmp_path / str(seed)).mkdir()
        models.append(write_onnx(folder / "model.onnx", text, {"w": normal(64, 5, seed=seed)}))
    join(models, suffix, [4.0], path := tmp_path / f"c{suffix}")

    inputs = {"x": normal(12, 64), "t": np.ones(shape, np.float32)}
    first, last = (run_bare(model, inputs)["logits"] for model in models)
    is_sure = gaps_of(first) >= 4
    assert 0 < is_sure.sum() < 12
    expected = np.where(is_sure[:, None], first, last)
    np.testing.assert_allclose(run_bare(path, inputs)["logits"], expected, atol=1e-4)


@pytest.mark.usefixtures("_drafts_are_cheap")
@pytest.mark.parametrize(
    ("ending", "cause"), [("Softmax", "probabilities"), ("Log", "NaN"), ("Neg", "class order")]
)
def test_a_draft_that_cannot_serve_is_left_out_with_the_cause(tmp_path, ending, cause):
    model = dense(tmp_path / "a", 0)
    text = DENSE.format(n="N", x="x", y="logits").replace(
        "logits = MatMul(r, own)", f"z = MatMul(r, own)  logits = {ending}(z)"
    )
    weights = {"shared": normal(64, 256) / 8, "own": normal(256, 5, seed=1) / 3}
    draft = write_onnx(tmp_path / "draft.onnx", text, weights)
    inputs, labels = labelled(model)

    result = narrowgauge.calibrate(
        model, inputs, labels=labels, draft=draft, output=tmp_path / "o.onnx", **OPTIONS
    )

    assert not result.exits
    assert any("draft was not used" in note and cause in note for note in result.notes)


@pytest.mark.usefixtures("_drafts_are_cheap")
def test_batches_are_timed_with_different_rows_and_the_slowest_path_with_shut_gates(
    tmp_path, monkeypatch
):
    timer, timed = Workbench.timer, []

    def recorded(workbench, sessions, feeds=()):
        for session in sessions.values():
            if is_cascade(formats.load(session.model)):
                timed.append((feeds[0]["x"], session.run(feeds[0])["logits"]))
        return timer(workbench, sessions, feeds)

    monkeypatch.setattr(Workbench, "timer", recorded)
    model, draft = dense(tmp_path / "a", 0), dense(tmp_path / "b", 0.5)
    inputs, labels = labelled(model)
    options = {"labels": labels, "draft": draft, "shape": "16,64", **OPTIONS}

    result = narrowgauge.calibrate(model, inputs, output=tmp_path / "o.onnx", **options)

    assert result.exits
    *means, (rows, answers) = timed
    assert [len(np.unique(batch, axis=0)) for batch, _ in means] == [16] * max(len(means), 1)
    np.testing.assert_allclose(answers, run_bare(model, {"x": rows})["logits"], atol=0.3)
