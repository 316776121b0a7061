"""Outputs that fit more than one use, and damage that only one of the uses would show."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, ndcg_score

from narrowgauge import DataError
from narrowgauge.data.geometry import Geometry
from tests.measure.helpers import chosen, classifier, drop, gate, records, sample, score, seen

IMAGE = {"x": np.zeros((1, 3, 64, 64), np.float32)}
TOKENS = {"input_ids": np.ones((1, 12), np.int64)}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def failed(values, spoiled, labels=None, **more):
    """The default guards that the spoiled outputs miss."""
    pairs, other = seen(values, labels, **more), seen(spoiled, labels, **more)
    found = gate(pairs)
    limits = zip(found.metrics, found.limits(None), strict=True)
    return [each.name for each, limit in limits if drop(each, pairs, other).value > limit]


def test_a_lost_small_object_fails(rng):
    maps = rng.normal(0, 0.5, (40, 2, 64, 64)) + np.array([4, -4])[:, None, None]
    lost = maps.copy()
    maps[:, :, 5, 5:7] *= -1
    assert failed(maps, lost, name="logits", inputs=IMAGE) == ["expected-iou"]


def test_a_mask_that_fills_where_it_was_empty_fails(rng):
    masks = np.full((30, 2, 64, 64), 0.01)
    masks[:, 0, :20] = 0.99
    filled = masks.copy()
    filled[:, 1, 40:] = 0.99
    assert "expected-iou" in failed(masks, filled, name="mask", inputs=IMAGE)


def test_an_empty_mask_proves_nothing():
    pairs = seen(np.zeros((30, 1, 64, 64)), name="mask", inputs=IMAGE)
    found = gate(pairs)
    with pytest.raises(DataError, match="cannot be missed"):
        found.check_missable([records(each, pairs) for each in found.metrics], found.limits(None))


@pytest.mark.parametrize(
    ("shape", "inputs"), [((14,), None), ((14, 64, 64), IMAGE), ((12, 14), TOKENS)]
)
def test_logits_for_sigmoids_may_not_shift(rng, shape, inputs):
    logits = rng.normal(-4, 4, (40, *shape))
    assert failed(logits, logits - 4, name="logits", inputs=inputs)
    assert not failed(logits, logits + 0.01, name="logits", inputs=inputs)


def test_a_plain_classifier_has_one_guard(rng):
    logits = classifier(rng, 40)[0]
    pairs = seen(logits - logits.mean(axis=1, keepdims=True), name="logits")
    assert [each.name for each in gate(pairs).metrics] == ["expected-drop"]


def test_a_spectrum_is_not_taken_for_classes_alone(rng):
    spectra = -20 + 8 * np.cos(np.linspace(0, 3, 257)) + rng.normal(size=(40, 257))
    spectra[:, 7] += 15
    flat = np.where(np.arange(257) == 7, spectra, -25)
    assert "relative-error" in failed(spectra, flat)


def test_a_number_called_logits_may_be_a_measure(rng):
    ages = rng.uniform(20, 60, (40, 1))
    assert failed(ages, ages / 2, name="logits") == ["relative-error"]


def test_two_logits_of_a_pair_may_rank(rng):
    lead = rng.normal(0, 4, (60, 1))
    turned = np.sign(lead) * (20 - abs(lead))
    before, after = (np.hstack([-each, each]) for each in (lead, turned))
    pair = {"name": "logits", "inputs": TOKENS, "details": {"texts": ("a", "b")}}
    assert failed(before, after, **pair) == ["rank-correlation"]


def test_answers_beside_their_scores_are_guarded(rng):
    logits, labels = classifier(rng, 40)

    def outputs(answers):
        rows = zip(seen(logits, labels, name="logits"), answers, strict=True)
        return [(each, own | {"class": np.array([answer])}) for (each, own), answer in rows]

    pairs, other = outputs(logits.argmax(1)), outputs(0 * labels)
    assert max(drop(each, pairs, other).value for each in gate(pairs).metrics) > 50


def test_several_labels_on_logits(rng):
    logits = rng.normal(-3, 4, (80, 14))
    labels = (logits + rng.logistic(size=logits.shape) > 0).astype(int)
    expected = 100 * f1_score(labels, logits > 0, average="micro")
    assert score(seen(logits, labels, name="logits")) == pytest.approx(expected)
    assert failed(logits, 0 * logits, labels, name="logits") == ["micro-f1"]


def test_columns_with_levels_of_their_own(rng):
    places = np.array([48.1, 11.5]) + rng.normal(0, 0.01, (40, 2))
    assert "relative-error" in failed(places, rng.permutation(places))


def test_the_depth_of_labelled_points_counts(rng):
    points = rng.uniform(5, 60, (40, 17, 3))
    labels = points + rng.normal(size=points.shape)
    assert failed(points, points * (1, 1, 0), labels, name="landmarks", inputs=IMAGE) == ["rmse"]


@pytest.mark.parametrize("scale", [(1, 1), (640, 480)])
def test_points_are_labelled_in_the_file_or_as_the_model_gives_them(rng, scale):
    points = rng.uniform(0.1, 0.9, (40, 17, 2))
    geometry = Geometry((480, 640), (64, 64), (64 / 480, 64 / 640), (0, 0))
    more = {"name": "landmarks", "inputs": IMAGE, "details": {"geometry": geometry}}
    assert score(seen(points, points * scale, **more)) == pytest.approx(0, abs=1e-3)


def test_top5_of_three_classes_cannot_be_missed(rng):
    pairs = seen(*classifier(rng, 40, classes=3))
    metric = chosen(pairs, metric="top5")
    assert metric.headroom(records(metric, pairs)) == 0


def test_numbers_for_each_token_are_no_tags(rng):
    values = rng.normal(0, 3, (40, 12, 4))
    assert chosen(seen(values, values + 0.1, inputs=TOKENS)).name == "rmse"


def test_a_negative_label_gains_nothing(rng):
    scores, labels = rng.normal(size=8), np.array([-2, -2, 0, 1, 2, -2, 0, 1])
    pairs = [
        (sample(label, details={"query": "q"}), {"y": np.float32([[each]])})
        for each, label in zip(scores, labels, strict=True)
    ]
    assert score(pairs, metric="ndcg") == pytest.approx(
        100 * ndcg_score([labels.clip(0)], [scores])
    )
