"""A verdict says only what the samples show."""

from itertools import product

import numpy as np
import pytest
from PIL import Image

import narrowgauge
from narrowgauge import DataError
from narrowgauge.calibration.split import Pool, calibration_only, three_ways, with_validation
from narrowgauge.measure.output_error import mean_error
from narrowgauge.measure.scores import Scores
from tests.calibrate.support import calibrated, kernel, normal, outputs, session, write
from tests.data.support import word_model
from tests.measure import worlds
from tests.measure.helpers import chosen, classifier, drop, gate, records, sample, seen
from tests.support.tiny_models import write_onnx

DENSE = "net (float[N, 64] x) => (float[N, 10] logits) { logits = MatMul (x, w) }"
IMAGES = """net (float[1, 3, 32, 32] x) => (float[1, 10] logits) {
    a = Conv <strides = [4, 4]> (x, w)  b = Flatten (a)  logits = MatMul (b, head) }"""


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def dense(path, weights=None):
    return write_onnx(path, DENSE, {"w": normal(64, 10) if weights is None else weights})


def compared(first, second, data, **options):
    return narrowgauge.compare(first, second, data, threads=1, layer_samples=4, **options)


@pytest.mark.parametrize(
    ("metric", "labelled"),
    [("top1:95", True), ("roc-auc:50", True), ("f1:95", True), ("worst-class:100", True)]
    + [(f"{name}:100", False) for name in ("expected-drop", "relative-error", "cosine")]
    + [((lambda outputs, label: False, 1), True), ((lambda outputs, label: 0.5, 100), True)],
)
def test_a_threshold_that_cannot_be_missed_is_refused(rng, metric, labelled):
    logits, labels = classifier(rng, 100)
    pairs = seen(logits, labels if labelled else None)
    found = gate(pairs, metric=metric)
    own = [records(each, pairs) for each in found.metrics]
    with pytest.raises(DataError, match="cannot be missed"):
        found.check_missable(own, found.limits(None))


def test_masks_of_other_classes_stop_the_run(tmp_path, rng):
    text = "net (float[1, 3, 16, 16] x) => (float[1, 2, 16, 16] logits) { logits = Conv (x, w) }"
    model, images = write(tmp_path, text, {"w": kernel(2, 3, 1, 1)}), normal(100, 3, 16, 16)
    masks = rng.integers(2, 90, (100, 16, 16))
    masks[:, :2] = outputs(model, images)[0].argmax(1)[:, :2]  # so that it is not near chance
    with pytest.raises(DataError, match=r"threshold of 1 cannot be missed.*miou is 0\.\d"):
        calibrated(model, images, labels=masks)


def test_nan_is_within_no_threshold(tmp_path):
    broken = dense(tmp_path / "b.onnx", np.full((64, 10), np.nan, np.float32))
    model, data = dense(tmp_path / "a.onnx"), normal(30, 64)
    options = {"labels": normal(30, 10), "metric": "rmse", "threshold": 500}
    assert compared(model, broken, data, **options).verdict == "keep-float"


def test_a_few_huge_samples_swamp_neither_the_metric_nor_the_search(rng):
    values = rng.normal(size=(48, 5, 3))
    values[[3, 20]] *= 30_000
    noise = rng.normal(0, 0.3, values.shape)
    before, hidden = seen(values), seen(values + noise)
    assert drop(chosen(before, metric="relative-error"), before, hidden).value > 20
    error = gate(before).error

    def steering(changed):
        pairs = zip(before, seen(changed), strict=True)
        return mean_error([error.measure(each, found, own)[0] for (each, own), (_, found) in pairs])

    clipped = values.clip(-10, 10)
    assert steering(clipped + noise) > 5 * steering(clipped + noise / 3)


def test_a_detectors_background_logits_hide_no_error_near_the_cut_off(rng):
    logits = rng.normal(-5, 2, (16, 1, 896, 1)).astype(np.float32)
    logits[:, :, 600:] *= 100
    image = sample(inputs={"x": np.zeros((1, 128, 128, 3), np.float32)})
    boxes = rng.normal(10, 10, (1, 896, 16)).astype(np.float32)
    before = [(image, {"regressors": boxes, "scores": each}) for each in logits]
    error, own = gate(before, decoder="mediapipe").error, before[0][1]

    def steering(scores):
        return error.measure(image, own | {"scores": scores}, own)[0]

    assert steering(np.rint(logits[0] / 2) * 2) > 0.01
    assert steering(logits[0].clip(-20, 20)) == 0


@pytest.mark.parametrize("kind", ["comments", "frames"])
def test_ten_images_are_ten_pieces_of_evidence(tmp_path, rng, kind):
    model = write(tmp_path, IMAGES, {"w": kernel(16, 3, 4, 4), "head": normal(1024, 10) / 4})
    (folder := tmp_path / "images").mkdir()
    for number in range(10):
        coarse = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        pixels = np.asarray(coarse.resize((64, 64), Image.Resampling.BICUBIC))
        for copy in range(60):
            grain = rng.normal(0, 2 * (kind == "frames"), pixels.shape)
            image = Image.fromarray(np.uint8((pixels + grain).clip(0, 255)))
            image.save(folder / f"{number}-{copy}.jpg", comment=str(copy))
    result = calibrated(model, folder, preprocess="inception", objective="size", threshold=5)
    assert (result.verdict, result.samples.holdout_groups) == ("inconclusive", 6)
    assert result.samples.holdout == {"comments": 6, "frames": 360}[kind]
    options = {"preprocess": "inception", "threshold": 5}
    assert compared(model, result.output, folder, **options).verdict == "inconclusive"


def test_only_the_validation_table_needs_the_group_column(tmp_path):
    text = """net (int64[1, 8] input_ids) => (float[1, 10] logits) {
        a = Gather (table, input_ids)  b = Flatten (a)  logits = MatMul (b, w) }"""
    model = write_onnx(word_model(tmp_path), text, {"table": normal(5, 8), "w": normal(64, 10)})
    texts = [" ".join(words) for words in product(["good", "bad", "very"], repeat=5)][:120]
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts[:20]]))
    rows = [f"{each},patient {at // 10}" for at, each in enumerate(texts[20:])]
    (tmp_path / "b.csv").write_text("\n".join(["text,who", *rows]))
    options = {"validation": tmp_path / "b.csv", "group_column": "who", "threshold": 20}
    assert calibrated(model, tmp_path / "a.csv", **options).samples.holdout_groups == 7


def test_a_group_stays_on_one_side(rng):
    groups = rng.integers(40, size=600).tolist()
    pool = Pool([bytes(str(at), "ascii") for at in range(600)], groups)
    split = three_ways(pool, seed=0)
    sides = [
        {groups[at] for at in each} for each in (split.calibration, split.search, split.holdout)
    ]
    assert sum(map(len, sides)) == len(set().union(*sides)) == 40
    apart = with_validation(calibration_only(1, 0, True), Pool([b"other"], [7]), pool, seed=0)
    assert {groups[at] for at in (*apart.search, *apart.holdout)} == set(range(40)) - {7}
    one_video = three_ways(Pool(pool.fingerprints, [0] * 600), seed=0)
    assert (one_video.leaks, set(one_video.holdout_groups)) == (True, {0})


@pytest.mark.parametrize("name", ["top1", "miou"])
def test_the_bound_holds_where_samples_come_in_groups(rng, name):
    if name == "top1":
        logits, labels = classifier(rng, 2000)
        pairs, noisy = seen(logits, labels), seen(logits + rng.normal(size=logits.shape))
        metric = chosen(pairs)
        before, after = records(metric, pairs), records(metric, pairs, noisy)
    else:
        metric, before, after = worlds.population(name, 2000)
    truth, misses = metric.score(before) - metric.score(after), np.zeros(2)
    for _ in range(20):
        groups = np.repeat(rng.integers(2000, size=25), rng.integers(1, 40, 25))
        drawn = [before[at] for at in groups], [after[at] for at in groups]
        misses += [metric.drop(*drawn, 0.05, known).bound < truth for known in (groups, None)]
    assert misses[0] <= 1 < misses[1]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_lost_class_is_named_and_missing_ones_are_noted(rng, labelled):
    labels = np.append(rng.integers(4, size=2000), [7] * 14)
    logits = rng.normal(size=(2014, 10)) + 7 * np.eye(10)[labels]
    pairs = seen(logits, labels if labelled else None, "logits")
    found = gate(pairs)

    def scores(changed, groups=None):
        others = (outputs for _, outputs in seen(changed, name="logits"))
        rows = [found.row(s, other, own) for (s, own), other in zip(pairs, others, strict=True)]
        return Scores(found.metrics, groups, rows)

    without_seven, limits = logits - 20 * np.eye(10)[7], found.limits(1)
    assert "class 7, from 14/14 to 0/14" in found.lost_class(scores(without_seven), limits)
    assert "class 7" in found.lost_class(scores(without_seven, groups=labels.tolist()), limits)
    if labelled:  # some samples of one group are often lost together, which shows nothing
        partly = np.where((np.arange(2014) < 2008)[:, None], logits, without_seven)
        assert "14/14 to 8/14" in found.lost_class(scores(partly), limits)
        assert found.lost_class(scores(partly, groups=labels.tolist()), limits) is None
    noisy = scores(logits + rng.normal(0, 1.5, logits.shape))
    assert found.lost_class(noisy, limits) is None
    assert "only 5 of the model's 10 classes" in found.sample_notes(noisy)[0]


def dynamic_twin(folder):
    """A sample a hundred times as loud coarsens the scale of all the others in its batch."""
    model, data = dense(folder / "a.onnx"), normal(200, 64)
    data[1::16] *= 100
    text = """net (float[N, 64] x) => (float[N, 10] logits) {
        q, scale, zero = DynamicQuantizeLinear (x)  r = DequantizeLinear (q, scale, zero)
        logits = MatMul (r, w) }"""
    return model, write_onnx(folder / "b.onnx", text, {"w": normal(64, 10)}), data


def test_a_model_that_depends_on_its_batch_is_checked_at_a_larger_one(tmp_path):
    model, other, data = dynamic_twin(tmp_path)
    both = compared(model, other, data, threshold=3)
    assert (both.verdict, both.holds_for) == ("keep-float", ("batches of 1 and 16",))
    assert "The figures are for 16" in " ".join(both.notes)
    alone = compared(model, other, data, threshold=3, batch_size=1)
    assert (alone.verdict, alone.holds_for) == ("met", ("batches of 1",))
    assert compared(model, model, data, threshold=3).holds_for == ("batches of any size",)


def test_samples_of_several_sizes_hold_for_batches_of_one(tmp_path):
    text = "net (float[N, T, 8] x) => (float[N, T, 8] y) {{ {} }}"
    model = write_onnx(tmp_path / "a.onnx", text.format("y = Identity (x)"), {})
    dynamic = "q, scale, zero = DynamicQuantizeLinear (x)  y = DequantizeLinear (q, scale, zero)"
    other = write_onnx(tmp_path / "b.onnx", text.format(dynamic), {})
    data = [{"x": normal(1, 20 + at, 8, seed=at)} for at in range(30)]
    for size in (None, 8):
        result = compared(model, other, data, threshold=10, batch_size=size)
        assert result.holds_for[0] == "batches of 1"
        assert result.verdict == "met"
    data[3]["x"] *= 300  # its neighbours in a batch are then rounded to nothing
    result = compared(model, other, data[:6], threshold=10)
    assert (result.verdict, "In a batch of 6" in result.summary) == ("keep-float", True)


def test_what_calibrate_delivers_holds_in_batches(tmp_path):
    weights = {"w": normal(64, 256) / 8, "v": normal(256, 10) / 2}
    text = """net (float[N, 64] x) => (float[N, 10] logits) {
        a = MatMul (x, w)  b = Relu (a)  logits = MatMul (b, v) }"""
    model, data = write(tmp_path, text, weights), normal(400, 64)
    data *= np.exp(1.5 * normal(400, 1, seed=5))
    result = calibrated(model, data, objective="size", threshold=1)
    assert result.holds_for in (("batches of 1 and 16",), ("batches of any size",))

    expected = outputs(model, data)[0]
    beliefs = np.exp(expected - expected.max(1, keepdims=True))
    beliefs /= beliefs.sum(1, keepdims=True)
    run = session(result.output).run
    answers = np.concatenate([run(None, {"x": rows})[0] for rows in np.split(data, 25)]).argmax(1)
    assert 100 * np.mean(beliefs.max(1) - beliefs[np.arange(400), answers]) < 1


def test_a_longer_input_that_does_worse_fails_the_gate(tmp_path):
    text = """net (float[1, T, 8] x) => (float[1, T, 8] y) {{
        axis = Constant <value_int = 1> ()  a = Abs (x)  sum = CumSum (a, axis)  y = {} }}"""
    model = write_onnx(tmp_path / "a.onnx", text.format("Identity (sum)"), {})
    other = write_onnx(tmp_path / "b.onnx", text.format("Min (sum, top)"), {"top": np.float32(24)})
    result = compared(model, other, normal(30, 20, 8), threshold=10)
    assert (result.verdict, result.holds_for) == ("keep-float", ("x of up to 20×8",))
    assert "On x of up to 40×8 its output error is" in result.summary


def test_compare_sees_the_noise_under_an_offset_and_blames_its_layer(tmp_path):
    text = """net (int64[1, 12] ids) => (float[1, 12, 50] logits) {
        a = Gather (table, ids)  [body] b = MatMul (a, w)  c = Relu (b)
        [head] d = MatMul (c, v)  logits = Add (d, offset) }"""
    weights = {"table": normal(99, 32), "w": normal(32, 32) / 5, "offset": np.float32(-65)}
    head = normal(32, 50, seed=4) / 2
    model = write_onnx(tmp_path / "a.onnx", text, weights | {"v": head})
    other = write_onnx(tmp_path / "b.onnx", text, weights | {"v": head + normal(32, 50) / 4})
    ids = np.random.default_rng(0).integers(99, size=(30, 12))
    result = compared(model, other, ids, threshold=1)
    assert (result.verdict, result.metric) == ("keep-float", "kl")
    assert result.sqnr_db == pytest.approx(6, abs=1)
    assert result.diagnosis[0].layers == ("head",)
