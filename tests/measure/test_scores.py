"""Each metric against scikit-learn, SciPy, pycocotools or a value worked out by hand."""

import numpy as np
import pytest
from scipy import special, stats

from narrowgauge import DataError, OptionError
from narrowgauge.data.samples import Boxes
from narrowgauge.measure.detection import CocoAP, VocAP
from narrowgauge.measure.inference import SECOND
from tests.measure import worlds
from tests.measure.helpers import chosen, classifier, drop, gate, records, sample, score, seen
from tests.support.needs import module


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def sklearn():
    return module("sklearn.metrics")


@pytest.mark.parametrize("classes", [2, 7])
@pytest.mark.parametrize("as_probabilities", [False, True])
def test_class_scores(sklearn, rng, classes, as_probabilities):
    logits, labels = classifier(rng, 200, classes, sharpness=1.5)
    beliefs, answers = special.softmax(logits, axis=1), logits.argmax(axis=1)
    pairs = seen(beliefs if as_probabilities else logits, labels)
    average, ranked = ("binary", beliefs[:, 1]) if classes == 2 else ("macro", beliefs)
    expected = {
        "accuracy": sklearn.accuracy_score(labels, answers),
        "f1": sklearn.f1_score(labels, answers, average=average),
        "roc-auc": sklearn.roc_auc_score(labels, ranked, multi_class="ovr"),
        "top3": 1 if classes == 2 else sklearn.top_k_accuracy_score(labels, logits, k=3),
    }
    assert {name: score(pairs, metric=name) / 100 for name in expected} == pytest.approx(expected)


def test_one_probability_with_ties(sklearn, rng):
    labels = rng.integers(2, size=200)
    yes = special.expit(rng.normal(labels - 0.5)).round(1)
    pairs = seen(yes[:, None], labels)
    assert score(pairs, metric="auc") == pytest.approx(100 * sklearn.roc_auc_score(labels, yes))
    assert score(pairs) == pytest.approx(100 * sklearn.accuracy_score(labels, yes > 0.5))


def test_numbers(sklearn, rng):
    labels = rng.normal(size=200).round(1)
    found = np.float32(labels + rng.normal(size=200)).round(1)
    expected = {
        "mae": sklearn.mean_absolute_error(labels, found),
        "rmse": sklearn.root_mean_squared_error(labels, found),
        "spearman": 100 * stats.spearmanr(labels, found).statistic,
    }
    pairs = seen(found[:, None], labels)
    assert {name: score(pairs, metric=name) for name in expected} == pytest.approx(expected)


def test_pairs_are_pooled_over_their_unpadded_tokens(sklearn, rng):
    tokens, lengths = np.float32(rng.normal(size=(60, 2, 6, 32))), rng.integers(1, 7, (60, 2))
    labels, masks = rng.random(60), np.arange(6) < lengths[..., None]
    pairs = [
        (
            sample(
                label,
                details={"token_mask": mask[:1]},
                second=sample(details={"token_mask": mask[1:]}),
            ),
            {"hidden": both[:1], "hidden" + SECOND: both[1:]},
        )
        for label, mask, both in zip(labels, masks, tokens, strict=True)
    ]
    pooled = (tokens * masks[..., None]).sum(axis=2)
    similarity = np.diag(sklearn.pairwise.cosine_similarity(pooled[:, 0], pooled[:, 1]))
    assert score(pairs) == pytest.approx(100 * stats.spearmanr(labels, similarity).statistic)


def test_embeddings_without_labels(sklearn, rng):
    before = np.float32(rng.normal(size=(80, 64)))
    after = np.float32(before + rng.normal(0, 0.3, before.shape))
    finder = module("sklearn.neighbors").NearestNeighbors(n_neighbors=10, metric="cosine")
    near = [finder.fit(each).kneighbors(return_distance=False) for each in (before, after)]
    expected = {
        "cosine": np.diag(sklearn.pairwise.cosine_similarity(before, after)).mean(),
        "neighbour-overlap": np.mean([len({*a} & {*b}) / 10 for a, b in zip(*near, strict=True)]),
    }
    for name, value in expected.items():
        found = drop(chosen(seen(before), metric=name), seen(before), seen(after))
        assert found.value == pytest.approx(100 - 100 * value, rel=1e-4)


def test_the_expected_drop_follows_the_labelled_one_on_a_calibrated_model(rng):
    logits, labels = classifier(rng, 3000)
    noisy = logits + rng.normal(size=logits.shape)
    labelled = 100 * (np.mean(logits.argmax(1) == labels) - np.mean(noisy.argmax(1) == labels))
    metric = chosen(seen(logits))
    assert metric.name == "expected-drop"
    assert drop(metric, seen(logits), seen(noisy)).value == pytest.approx(labelled, rel=0.2)


@pytest.mark.parametrize("classes_last", [False, True])
def test_masks(sklearn, rng, classes_last):
    labels = rng.choice([0, 1, 2, 255], (20, 12, 16))
    scores = rng.normal(size=(20, 4, 12, 16)) + (labels[:, None] == np.arange(4)[:, None, None])
    stored = np.moveaxis(scores, 1, -1) if classes_last else scores
    pairs = seen(stored, labels, inputs={"x": np.zeros((1, 3, 12, 16))})
    truth, found = labels[labels != 255], scores.argmax(axis=1)[labels != 255]
    overlap = sklearn.jaccard_score(truth, found, labels=[0, 1, 2], average="macro")
    assert score(pairs) == pytest.approx(100 * overlap)
    assert score(pairs, metric="pixel-accuracy") == pytest.approx(100 * np.mean(truth == found))


def pycocotools_stats(scenes):
    def boxes(corners):
        return np.hstack([corners[:, :2], corners[:, 2:4] - corners[:, :2]]).tolist()

    objects, found = [], []
    for image, (truth, rows, _) in enumerate(scenes):
        for box, kind, crowd in zip(boxes(truth.xyxy), truth.classes, truth.crowd, strict=True):
            where = {"id": len(objects) + 1, "image_id": image, "category_id": int(kind)}
            objects.append(where | {"bbox": box, "area": box[2] * box[3], "iscrowd": int(crowd)})
        for box, row in zip(boxes(rows), rows, strict=True):
            where = {"image_id": image, "category_id": int(row[5])}
            found.append(where | {"bbox": box, "score": row[4]})
    truths, ids = module("pycocotools.coco").COCO(), [{"id": at} for at in range(len(scenes))]
    truths.dataset = {"info": {}, "images": ids, "categories": ids[:9], "annotations": objects}
    truths.createIndex()
    run = module("pycocotools.cocoeval").COCOeval(truths, truths.loadRes(found), "bbox")
    run.evaluate()
    run.accumulate()
    run.summarize()
    return 100 * run.stats


def test_coco_ap_and_the_ranking_behind_its_bound_equal_pycocotools(rng):
    scenes = [worlds.scene(rng) for _ in range(60)]
    for _, rows, _ in scenes:
        rows[:, 4] = rows[:, 4].round(1)  # ties, as an INT8 model gives
    crowded = next(at for at, (truth, _, _) in enumerate(scenes) if len(truth))
    truth, rows, _ = scenes[crowded]
    scenes[crowded] = truth, np.repeat(rows, 60, axis=0), None  # past 100 boxes of a class
    pairs = [(sample(truth), {"y": rows}) for truth, rows, _ in scenes]
    metrics = [CocoAP(worlds.as_boxes, *overlaps) for overlaps in ([], [(0.5,)], [(0.75,)])]
    for metric, expected in zip(metrics, pycocotools_stats(scenes)[:3], strict=True):
        own = records(metric, pairs)
        assert metric.score(own) == pytest.approx(expected, abs=1e-6)
        assert metric.quick_score(own) == pytest.approx(expected, abs=1e-6)


def test_voc_map():
    objects = [[20 * at, 0, 20 * at + 9, 9] for at in range(4)]
    truth = Boxes(objects, [0] * 4, difficult=[0, 0, 0, 1])
    # A hit, its duplicate, a difficult object, a hit: precision 1 to recall 1/3, 2/3 to 2/3.
    rows = np.array([[*objects[at], 0.9 - rank / 10, 0] for rank, at in enumerate([0, 0, 3, 1])])
    pairs = [(sample(truth), {"y": rows})]
    for eleven_point, expected in ((False, (1 + 2 / 3) / 3), (True, (4 + 3 * 2 / 3) / 11)):
        metric = VocAP(worlds.as_boxes, eleven_point=eleven_point)
        assert metric.score(records(metric, pairs)) == pytest.approx(100 * expected)


def test_a_users_function_gives_points_for_truths_and_percent_for_numbers():
    before, after = seen([[1], [2], [3], [4]], [1, 2, 3, 4]), seen([[1], [2], [3], [3]])
    equal = chosen(before, metric=lambda outputs, label: outputs["output"].item() == label)
    value = chosen(before, metric=lambda outputs, label: outputs["output"].item())
    assert (equal.unit, drop(equal, before, after).value) == ("points", 25)
    assert (value.unit, drop(value, before, after).value) == ("percent", pytest.approx(10))


def test_outputs_that_turn_to_nan_are_a_total_loss(rng):
    logits, labels = classifier(rng, 20)
    before = seen(logits, labels)
    logits[7, 0] = np.nan
    assert drop(chosen(before), before, seen(logits)).value == 100


@pytest.mark.parametrize(
    ("change", "message"),
    [(np.flip, "labels or the preprocessing look wrong"), (lambda y: (y + 1) % 50, "off by one")],
)
def test_a_score_near_chance_is_doubted(rng, change, message):
    logits, labels = classifier(rng, 60, 50, sharpness=9)
    metric = chosen(seen(logits, labels))
    check = gate(seen(logits, labels)).check_plausible
    check([records(metric, seen(logits, labels))])
    with pytest.raises(DataError, match=message):
        check([records(metric, seen(logits, change(labels)))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "top-one"}, "Unknown metric"),
        ({"metric": "f1"}, "needs labels"),
        ({"metric": "cosine:-1"}, "0 or more"),
        ({"metric": "box-agreement"}, "Pass --decoder"),
        ({"decoder": "yolov3"}, "Unknown decoder"),
        ({"scored_output": "other"}, r"It has output \[1, 3\]"),
        ({"class_map": "1=2,3=2"}, "each class once"),
    ],
)
def test_bad_choices_are_refused(options, message):
    with pytest.raises(OptionError, match=message):
        chosen(seen([[1, -2, 3]]), **options)
