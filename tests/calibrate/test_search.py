"""The search and its verdicts. Where speed matters, the clock is replaced by a rule."""

import numpy as np
import pytest

from narrowgauge import DataError
from narrowgauge.calibration import split, stopwatch
from narrowgauge.calibration.file.calibrator import FileCalibrator
from narrowgauge.device import worker
from narrowgauge.measure.timing import Timing, Timings, WarmUp
from narrowgauge.quantize.plan import read_plan
from tests.calibrate import support
from tests.calibrate.support import calibrated, kernel, normal, outputs, sqnr, write

IMAGES = normal(400, 16, 8, 8)
TIMED = {"platform": "host", "isolate": False}  # the replaced clock is in this process


@pytest.fixture
def model(tmp_path):
    return write(tmp_path)


@pytest.fixture
def labelled(model):
    return {"x": IMAGES, "labels": outputs(model, IMAGES)[0].argmax(axis=1)}


def integers_take(share, monkeypatch):
    def timed(runners, *_, **__):
        times = {name: 1.0 if name == stopwatch.FLOAT else share for name in runners}
        warm = WarmUp(1, True, 0.001)
        return Timings({name: Timing(((each,),) * 12, warm) for name, each in times.items()})

    monkeypatch.setattr(worker, "time_interleaved", timed)


@pytest.mark.parametrize("share", [1.4, 1.0])
def test_a_model_that_is_no_faster_is_never_chosen(model, monkeypatch, share):
    integers_take(share, monkeypatch)
    result = calibrated(model, IMAGES, **TIMED, threshold=50)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert "not clearly faster" in result.summary
    assert [each.name for each in model.parent.iterdir()] == [model.name]


def test_a_slower_model_will_do_for_size(model, monkeypatch):
    integers_take(1.4, monkeypatch)
    result = calibrated(model, IMAGES, **TIMED, threshold=50, objective="size")
    assert result.verdict == "met"
    assert result.size == result.output.stat().st_size < 0.4 * model.stat().st_size


def held_out(seed):
    pool = split.Pool([each.tobytes() for each in IMAGES], range(len(IMAGES)))
    return list(split.three_ways(pool, seed).holdout)


def test_the_reported_drop_is_the_bare_runtimes(model, labelled, monkeypatch):
    integers_take(0.5, monkeypatch)
    result = calibrated(model, labelled, **TIMED, threshold=20, seed=3)
    held = held_out(seed=3)
    answers = outputs(result.output, IMAGES[held])[0].argmax(axis=1)
    assert (result.verdict, result.metric, result.samples.holdout) == ("met", "top1", len(held))
    assert result.drop == pytest.approx(100 * np.mean(answers != labelled["labels"][held]))
    assert result.drop < result.drop_bound < 20
    assert result.speedup == pytest.approx(2)


def test_the_search_cannot_read_the_holdout(model, labelled, monkeypatch):
    """With the held-out samples replaced by nonsense, the first finalist is the same."""
    finalists = []
    load = FileCalibrator.finalist

    def record(calibrator, recipe):
        finalists.append(calibrator.plan_json(recipe))
        return load(calibrator, recipe)

    monkeypatch.setattr(FileCalibrator, "finalist", record)
    calibrated(model, labelled, threshold=2)
    honest = finalists[0]

    held = held_out(seed=0)
    spoiled = {name: each.copy() for name, each in labelled.items()}
    spoiled["x"][held] *= 100
    spoiled["labels"][held] = outputs(model, spoiled["x"][held])[0].argmax(axis=1)
    finalists.clear()
    result = calibrated(model, spoiled, threshold=2)
    assert finalists[0] == honest
    assert result.verdict == "keep-float"
    assert result.drop > 2


def test_copies_never_sit_on_both_sides():
    fingerprints = [bytes([index % 50]) for index in range(200)]
    pool = split.Pool(fingerprints, range(200))
    found = split.three_ways(pool, seed=1)
    used = [fingerprints[at] for at in (*found.calibration, *found.search, *found.holdout)]
    assert len(used) == len(set(used)) == 50
    assert found.repeats == 150
    assert found != split.three_ways(pool, seed=2)


def test_validation_samples_that_also_calibrate_are_left_out(model):
    result = calibrated(model, IMAGES[:40], validation=IMAGES[:140], threshold=20)
    counts = result.samples
    assert (counts.calibration, counts.repeated, counts.search + counts.holdout) == (40, 40, 100)


def test_few_samples_are_inconclusive_and_strict_turns_them_down(model, labelled):
    few = {name: each[:40] for name, each in labelled.items()}
    result = calibrated(model, few, threshold=10)
    assert result.verdict == "inconclusive"
    assert result.drop <= 10 < result.drop_bound
    assert "would settle it" in result.summary
    strict = calibrated(model, few, threshold=10, strict=True, output=model.with_name("s.onnx"))
    assert (strict.verdict, strict.output) == ("keep-float", None)


def test_only_the_layer_that_hurts_falls_back(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 32, 8, 8] y) {
        [c0] a = Conv <pads = [1, 1, 1, 1]> (x, first)  b = Tanh (a)
        [c1] c = Conv <pads = [1, 1, 1, 1]> (b, w)  d = Tanh (c)  spiked = Mul (d, spike)
        [bad] e = Conv <pads = [1, 1, 1, 1]> (spiked, undo)  f = Tanh (e)
        [c3] g = Conv <pads = [1, 1, 1, 1]> (f, w)  h = Tanh (g)
        [c4] y = Conv <pads = [1, 1, 1, 1]> (h, w) }"""
    spike = np.float32([1000] + [1] * 31)[:, None, None]
    w = kernel(32, 32, 3, 3)
    path = write(
        tmp_path, text, {"first": kernel(32, 16, 3, 3), "w": w, "spike": spike, "undo": w / spike}
    )
    result = calibrated(path, IMAGES[:150], threshold=5)
    floats = [each.name for each in result.layers if each.has_weights and each.executed != "int8"]
    assert (result.verdict, result.metric, floats) == ("met", "relative-error", ["bad"])
    assert sqnr(path, result.output, IMAGES[-20:]) > 26


def test_a_spent_budget_still_leaves_a_checked_model(model):
    result = calibrated(model, IMAGES, threshold=50, time_budget=1e-6)
    assert result.verdict in ("met", "inconclusive")
    assert 0 < result.samples.holdout < 200
    assert result.output.exists()


def test_an_interruption_leaves_the_best_so_far_unchecked(model, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(FileCalibrator, "finalist", interrupt)
    result = calibrated(model, IMAGES, threshold=50)
    assert (result.verdict, result.interrupted, result.drop) == ("unchecked", True, None)
    assert sqnr(model, result.output, IMAGES[:8]) > 20


@pytest.mark.parametrize("search", [True, False])
def test_a_float_model_near_chance_stops_the_run(model, labelled, search):
    labelled["labels"] = (labelled["labels"] + 5) % 10
    with pytest.raises(DataError, match="labels or the preprocessing look wrong"):
        calibrated(model, labelled, search=search)


def test_any_iterable_and_the_users_own_metric(model):
    def closeness(found, reference):
        return np.abs(found["y"] - reference["y"]).max() < 2

    batches = [IMAGES[start : start + 20] for start in range(0, 200, 20)]
    result = calibrated(model, batches, metric=closeness, threshold=10)
    assert (result.verdict, result.metric) == ("met", "closeness")


def transformer(folder):
    text = """net (int64[N, T] ids) => (float[N, T, 128] y) {
        e = Gather (table, ids)  n = LayerNormalization (e, gain)
        a = MatMul (n, up)  b = Add (a, bias)  c = Relu (b)
        d = MatMul (c, down)  y = Add (d, e) }"""
    gain = np.float32([40] + [1] * 127)
    weights = {"table": normal(500, 128), "gain": gain, "bias": normal(256)}
    weights |= {"up": (kernel(256, 128) / gain).T, "down": kernel(128, 256).T}
    return write(folder, text, weights), np.random.default_rng(0).integers(500, size=(120, 12))


def test_an_outlier_channel_is_smoothed_away(tmp_path):
    path, ids = transformer(tmp_path)
    result = calibrated(path, ids, metric="relative-error", threshold=2)
    assert result.verdict == "met"
    assert read_plan(result.plan).equalizations["n"].factors[1:].min() > 4
    assert result.integer_share == pytest.approx(1)
    assert "MatMul" not in support.executed(result.output)
    assert sqnr(path, result.output, ids[:20]) > 34


@pytest.mark.parametrize(("threshold", "share", "least"), [(60, 0.17, 4), (3, 0.28, 30)])
def test_size_takes_four_bits_only_where_the_threshold_allows(tmp_path, threshold, share, least):
    path, ids = transformer(tmp_path)
    result = calibrated(path, ids, metric="relative-error", threshold=threshold, objective="size")
    assert result.output.stat().st_size < share * path.stat().st_size
    assert sqnr(path, result.output, ids[:20]) > least


@pytest.mark.parametrize(("side", "samples"), [(8, 64), (128, 32)])
def test_without_a_search_large_samples_are_fewer(tmp_path, side, samples):
    text = "net (float[N, 4, H, W] x) => (float[N, 32, H, W] y) { y = Conv (x, w) }"
    path = write(tmp_path, text, {"w": kernel(32, 4, 1, 1)})
    data = normal(70, 4, side, side)
    for _ in range(2):  # the second time from the run folder
        result = calibrated(path, data, search=False, run_dir=tmp_path / "runs")
        assert result.samples.calibration == samples
    assert result.reused.statistics
    assert sqnr(path, result.output, data[-2:]) > 30
