"""The metrics of text, rankings, images and distributions, against other libraries."""

import json

import numpy as np
import pytest
import scipy.special
import scipy.stats
from PIL import Image

import narrowgauge
from narrowgauge.data.samples import Sample
from tests.measure.helpers import chosen, drop, identity_model, records, score, seen
from tests.support.needs import module

TOKENS = {"ids": np.zeros((1, 9), np.int64)}
IMAGE = {"x": np.zeros((1, 3, 12, 16), np.float32)}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def agreement(reference, candidate, **options):
    metric = chosen(reference, **options)
    return metric.score(records(metric, reference, candidate))


def test_kl_and_token_agreement_leave_out_the_padding(rng):
    logits = np.float32(rng.normal(-65, 3, (20, 9, 30)))
    other = np.float32(logits + rng.normal(size=logits.shape) + rng.normal(0, 9, (20, 9, 1)))
    text = {"inputs": TOKENS, "details": {"token_mask": np.arange(9)[None] < 6}}
    before, after = (seen(each, name="logits", **text) for each in (logits, other))
    p, q = (scipy.special.softmax(np.float64(each[:, :6]), axis=2) for each in (logits, other))
    nats = scipy.stats.entropy(p, q, axis=2).mean()
    assert agreement(before, after, metric="kl") == pytest.approx(nats, rel=1e-4)
    assert drop(chosen(before), before, after).value == pytest.approx(100 * np.expm1(nats), 1e-3)
    same = np.mean(p.argmax(2) == q.argmax(2))
    assert agreement(before, after, metric="token-agreement") == pytest.approx(100 * same)


def test_mask_agreement_and_expected_iou(rng):
    logits = rng.normal(0, 3, (200, 4, 12, 16))
    other = logits + rng.normal(size=logits.shape)
    before, after = (seen(each, name="logits", inputs=IMAGE) for each in (logits, other))

    def iou(truth, scores):
        jaccard = module("sklearn.metrics").jaccard_score
        return 100 * jaccard(truth.ravel(), scores.argmax(1).ravel(), average="macro")

    found = agreement(before, after, metric="mask-agreement")
    assert found == pytest.approx(iou(logits.argmax(1), other))
    drawn = (logits + rng.gumbel(size=logits.shape)).argmax(1)  # as the float model believes
    lost = drop(chosen(before, metric="expected-iou"), before, after).value
    assert lost == pytest.approx(iou(drawn, logits) - iou(drawn, other), rel=0.15)


def test_rank_correlation(rng):
    scores = rng.normal(size=(50, 1))
    other = (scores + rng.normal(0, 0.4, scores.shape)).round(1)
    expected = 100 * scipy.stats.spearmanr(scores, other).statistic
    found = agreement(seen(scores), seen(other), metric="rank-correlation")
    assert found == pytest.approx(expected)


def test_ndcg_and_mrr(rng):
    sklearn = module("sklearn.metrics")
    scores, grades = rng.normal(size=(15, 6)).round(1), rng.integers(3, size=(15, 6))
    grades[:, 0] = 2

    def rows(labels):
        return [
            (
                Sample("row", TOKENS, int(label), {"query": f"q{at[0]}"}),
                {"logits": scores[at].reshape(1, 1)},
            )
            for at, label in np.ndenumerate(labels)
        ]

    assert chosen(rows(grades)).name == "ndcg"
    assert score(rows(grades)) == pytest.approx(100 * sklearn.ndcg_score(grades, scores))
    one = np.eye(6, dtype=int)[rng.integers(6, size=15)]  # with one, precision is 1 / rank
    expected = sklearn.label_ranking_average_precision_score(one, scores)
    assert score(rows(one), metric="mrr") == pytest.approx(100 * expected)


def test_worst_class(rng):
    labels = rng.integers(4, size=300)
    logits = rng.normal(size=(300, 4)) + 3 * np.eye(4)[labels]
    other = logits - [0, 0, 1.5, 0]
    recall = module("sklearn.metrics").recall_score
    was, now = (100 * recall(labels, each.argmax(1), average=None) for each in (logits, other))
    before = seen(logits, labels)
    assert score(before, metric="worst-class") == pytest.approx(was.min())
    found = drop(chosen(before, metric="worst-class"), before, seen(other))
    assert found.value == pytest.approx((was - now).max())
    assert found.bound > found.value


LETTERS = list("abc0 7")
SPOKEN = ["ab c", "a007", "cc ab a", "b", "ab ab c", "c 7"] * 2
HEARD = ["ab c", "a07", "cc a a b", "", "ab ab c", "a 7"] * 2


def frames(text, classes, blank, first):
    """Each letter lasts two frames, and a blank parts it from the next."""
    path = [each for letter in text for each in (*[first + LETTERS.index(letter)] * 2, blank)]
    return 9 * np.eye(classes, dtype=np.float32)[path + [blank] * (40 - len(path))]


@pytest.mark.parametrize("kind", ["blank first", "blank last", "vocab.json"])
def test_ctc_error_rates(tmp_path, kind):
    jiwer = module("jiwer")
    model, options = identity_model(tmp_path / "m.onnx", [1, 40, 7]), {}
    if kind == "vocab.json":
        tokens = ["<pad>", *"".join(LETTERS).upper().replace(" ", "|")]
        (tmp_path / kind).write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
    else:
        options["vocabulary"] = tmp_path / "letters.txt"
        options["vocabulary"].write_bytes("\r\n".join(LETTERS).encode("utf-8-sig") + b"\r\n")
    where = (6, 0) if kind == "blank last" else (0, 1)
    data = [(frames(heard, 7, *where), text) for heard, text in zip(HEARD, SPOKEN, strict=True)]
    found = narrowgauge.evaluate(model, data, **options).metrics
    expected = {"wer": jiwer.wer(SPOKEN, HEARD), "cer": jiwer.cer(SPOKEN, HEARD)}
    assert found == pytest.approx({name: 100 * value for name, value in expected.items()})


def test_a_users_metric_gets_a_transcription_as_text(tmp_path):
    model, labels = identity_model(tmp_path / "m.onnx", [1, 40, 7]), []
    (tmp_path / "letters.txt").write_text("\n".join(LETTERS))

    def same(outputs, label):
        labels.append(label)
        return outputs["decoded"].item() == label

    data = [(frames(heard, 7, 0, 1), text) for heard, text in zip(HEARD, SPOKEN, strict=True)]
    options = {"metric": same, "decoder": "ctc", "vocabulary": tmp_path / "letters.txt"}
    assert narrowgauge.evaluate(model, data, **options).metrics == pytest.approx({"same": 100 / 3})
    assert set(labels) == set(SPOKEN)


@pytest.mark.exports
def test_answers(rng):
    squad = module("torchmetrics.functional.text").squad
    words = ["The", "cat,", "a", "big", "cat,", "sat", "on", "the", "Red", "mat", "today"]
    context, starts = " ".join(words), np.cumsum([0] + [len(each) + 1 for each in words])
    offsets = np.array([(-1, -1)] * 3 + list(zip(starts[:-1], starts[1:] - 1, strict=True)))
    details, accepted = {"texts": ("Who?", context), "offsets": offsets}, ("a cat", "red mat")
    pairs, answers = [], []
    for first, last in np.sort(rng.integers(len(words), size=(60, 2))):
        logits = 9 * np.eye(14, dtype=np.float32)[[3 + last, 3 + first], None]
        logits[..., 1] = 20  # in the question, where no answer can be
        outputs = dict(zip(("end_logits", "start_logits"), logits, strict=True))
        pairs.append((Sample("row", {"ids": np.zeros((1, 14), int)}, accepted, details), outputs))
        answers.append(" ".join(words[first : last + 1]))
    assert chosen(pairs).name == "span-f1"
    scores = squad(
        [{"id": at, "prediction_text": each} for at, each in enumerate(answers)],
        [{"id": at, "answers": {"text": accepted}} for at in range(len(answers))],
    )
    for name, key in (("span-f1", "f1"), ("exact-match", "exact_match")):
        expected = scores[key].item() / 100
        assert 0 < score(pairs, metric=name) == pytest.approx(100 * expected)


@pytest.mark.parametrize("places", ["BI", "BIES"])
def test_entities(rng, tmp_path, places):
    tags = ["O", *(f"{place}-{kind}" for place in places for kind in ("PER", "LOC"))]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(tags))}))
    truth = rng.integers(len(tags), size=(40, 4))
    found = np.where(
        rng.random(truth.shape) < 0.2, rng.integers(len(tags), size=truth.shape), truth
    )
    logits = rng.normal(size=(40, 9, len(tags)))
    logits[:, [1, 2, 5, 6]] += 20 * np.eye(len(tags))[found]
    named = [[[tags[each] for each in row] for row in rows] for rows in (truth, found)]
    details = {"word_ids": np.array([-1, 0, 1, 1, 1, 2, 3, 3, -1])}
    pairs = seen(logits, list(map(tuple, named[0])), "logits", inputs=TOKENS, details=details)
    expected = 100 * module("seqeval.metrics").f1_score(*named)
    assert score(pairs, model=identity_model(tmp_path / "m.onnx", [1])) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("mode", "preprocess"), [("RGB", "unit"), ("RGB", "inception,bgr"), ("L", "raw,grey")]
)
def test_paired_images(rng, tmp_path, mode, preprocess):
    skimage, expected = module("skimage.metrics"), []
    for folder in ("noisy", "clean"):
        (tmp_path / folder).mkdir()
    for number in range(5):
        coarse = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8))
        clean = np.asarray(coarse.resize((32, 24), Image.Resampling.BICUBIC).convert(mode))
        noisy = np.uint8((clean + rng.normal(0, 12, clean.shape)).clip(0, 255))
        for folder, pixels in (("noisy", noisy), ("clean", clean)):
            Image.fromarray(pixels).save(tmp_path / folder / f"{number}.png")
        axis = 2 if mode == "RGB" else None
        ssim = skimage.structural_similarity(clean, noisy, channel_axis=axis)
        expected.append([skimage.peak_signal_noise_ratio(clean, noisy), 100 * ssim])
    model = identity_model(tmp_path / "m.onnx", [1, len(mode), 24, 32], "y")
    found = narrowgauge.evaluate(
        model, tmp_path / "noisy", labels=tmp_path / "clean", preprocess=preprocess
    )
    assert list(found.metrics) == ["psnr", "ssim"]
    assert list(found.metrics.values()) == pytest.approx(np.mean(expected, axis=0), rel=1e-4)


def test_keypoints(rng):
    truth = rng.uniform(2, 11, (20, 5, 2))
    found = truth + rng.normal(0, 0.3, truth.shape)
    labels = np.concatenate([truth, np.broadcast_to([[2], [1], [2], [2], [0]], (20, 5, 1))], axis=2)
    distance = module("sklearn.metrics.pairwise").paired_distances
    expected = [
        distance(one[:4], other[:4]).mean() / np.hypot(*np.ptp(one[:4], axis=0))
        for one, other in zip(truth, found, strict=True)
    ]
    pairs = seen(found, labels, "keypoints", inputs=IMAGE)
    assert chosen(pairs).name == "keypoint-error"
    assert score(pairs) == pytest.approx(100 * np.mean(expected), rel=1e-5)
    peaks = np.zeros((1, 2, 6, 8))
    peaks[0, 0, 1, 2] = peaks[0, 1, 5, 5] = 1
    maps = seen(peaks, [np.array([[4.0, 2], [10, 10]])], inputs=IMAGE)
    assert score(maps, metric="keypoint-error") == 0
