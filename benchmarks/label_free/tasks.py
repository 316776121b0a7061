"""A real model for each role, with samples and a score of its task, apart from narrowgauge.

Where no labelled set is at hand, the samples are built so that their truth is known.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

import cv2
import jiwer
import numpy as np
import onnx
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy import special, stats
from scipy.io import wavfile
from seqeval.metrics import f1_score
from skimage import data as photos
from skimage.metrics import peak_signal_noise_ratio

from benchmarks.label_free.models import dncnn, fetched, load
from benchmarks.peers.workloads import DATA, WORKLOADS, tokenizer

NAMES = {
    "PER": ["Ada Lovelace", "Darwin", "Marie Curie", "Kepler", "Jane Austen", "Nelson Mandela"],
    "LOC": ["Lisbon", "New Zealand", "Nairobi", "Lake Titicaca", "Osaka", "Patagonia", "Jordan"],
    "ORG": ["the Royal Society", "Siemens", "UNESCO", "Ajax", "the Red Cross", "Shell", "Nokia"],
}
SENTENCES = [
    "{PER} left {LOC} to work for {ORG} .",
    "In {LOC} , {ORG} honoured {PER} .",
    "{ORG} sent {PER} a letter about {LOC} .",
    "Nobody at {ORG} knew that {PER} had been to {LOC} .",
]


@dataclass(frozen=True)
class Task:
    model: Path
    samples: list
    """A list of input arrays for each."""
    metric: str
    score: Callable
    """Of a function that runs a model."""
    drop: Callable = lambda before, after: before - after
    options: dict = field(default_factory=dict)


def _rise(before, after):
    return after - before


def _percent_rise(before, after):
    return 100 * (after / before - 1)


def from_workload(name, metric, count, **options):
    workload = WORKLOADS[name]
    rows = [row for half in workload.halves() for row in half][:count]
    runs, labels = zip(*map(workload.read, rows), strict=True)
    samples = [arrays for each in runs for arrays in each]

    def score(run):
        outputs = [run(arrays)[0] for arrays in samples]
        if name == "MiniLM":
            outputs = [each[arrays[1] > 0] for each, arrays in zip(outputs, samples, strict=True)]
        return workload.score(outputs, list(labels))(np.arange(len(rows)))

    return Task(workload.model, samples, metric, score, options=options)


def _wikitext():
    text = (DATA / "text/wikitext2-valid.txt").read_text(encoding="utf-8")
    return [line.strip() for line in text.splitlines() if len(line) > 300]


def _padded(encoding, length):
    """Ids, mask and token types."""
    parts = encoding.ids, encoding.attention_mask, encoding.type_ids
    return [np.pad(np.int64(each), (0, length))[None, :length] for each in parts]


def language():
    model = fetched("distilgpt2/model.onnx")
    ids = tokenizer(model.with_name("tokenizer.json")).encode(" ".join(_wikitext()[:60])).ids
    windows = np.int64(ids[: 32 * 96]).reshape(32, 1, 96)
    samples = [[each, np.ones_like(each), np.arange(96)[None]] for each in windows]

    def perplexity(run):
        rows = (special.log_softmax(run(each)[0][0, :-1], -1) for each in samples)
        true = (row[np.arange(95), each[0, 1:]] for row, each in zip(rows, windows, strict=True))
        return np.exp(-np.mean(list(true)))

    return Task(model, samples, "perplexity, %", perplexity, _percent_rise)


def reranking():
    model, rows = fetched("reranker/model.onnx"), WORKLOADS["MiniLM"].halves()[0][:500]
    encode = tokenizer(model.with_name("tokenizer.json")).encode
    samples = [_padded(encode(first, second), 64) for first, second, _ in rows]

    def spearman(run):
        found = [run(each)[0].item() for each in samples]
        return 100 * stats.spearmanr(found, [float(row[2]) for row in rows])[0]

    return Task(model, samples, "Spearman", spearman)


def _facts(rng):
    names = {kind: str(rng.choice(choices)) for kind, choices in NAMES.items()}
    return str(rng.choice(SENTENCES)), names


def tagging():
    model, rng = fetched("ner/model.onnx"), np.random.default_rng(0)
    encode = tokenizer(model.with_name("tokenizer.json")).encode
    tags = json.loads(model.with_name("config.json").read_text())["id2label"]
    encodings, truths = [], []
    for sentence, names in (_facts(rng) for _ in range(200)):
        words = []
        for word in sentence.split():
            kind = word.strip("{}")
            name = names.get(kind, word).split()
            words += [(name.pop(0), "O")] if name[0] == "the" or kind not in names else []
            words += [(each, f"{'I' if at else 'B'}-{kind}") for at, each in enumerate(name)]
        encodings.append(encode([word for word, _ in words], is_pretokenized=True))
        truths.append([tag for _, tag in words])
    samples = [_padded(each, 28) for each in encodings]

    def entity_f1(run):
        found = []
        for arrays, encoding, truth in zip(samples, encodings, truths, strict=True):
            best = run(arrays)[0][0].argmax(-1)
            found.append([tags[str(best[encoding.word_ids.index(n)])] for n in range(len(truth))])
        return 100 * f1_score(truths, found)

    return Task(model, samples, "entity F1", entity_f1)


def answering():
    """Each passage tells of two people, and the question is about one of them."""
    model, rng = fetched("squad/model.onnx"), np.random.default_rng(0)
    encode = tokenizer(model.with_name("tokenizer.json")).encode
    questions = {"LOC": "Which place is linked to {PER} ?", "PER": "Who had to do with {ORG} ?"}
    cases = []
    while len(cases) < 300:
        facts, kind = [_facts(rng), _facts(rng)], str(rng.choice(list(questions)))
        if not set(facts[0][1].values()) & set(facts[1][1].values()):
            passage = " ".join(sentence.format(**names) for sentence, names in facts)
            names = facts[rng.integers(2)][1]
            cases.append((encode(questions[kind].format(**names), passage), passage, names[kind]))
    samples = [_padded(encoding, 56)[:2] for encoding, _, _ in cases]

    def exact_match(run):
        right = 0
        for arrays, (encoding, passage, answer) in zip(samples, cases, strict=True):
            inside = [at for at, text in enumerate(encoding.sequence_ids) if text == 1]
            starts, ends = (each[0, inside] for each in run(arrays))
            sums = np.where(np.tri(len(inside), k=-1), -np.inf, starts[:, None] + ends)
            first, last = (inside[each] for each in np.unravel_index(sums.argmax(), sums.shape))
            right += passage[encoding.offsets[first][0] : encoding.offsets[last][1]] == answer
        return 100 * right / len(cases)

    return Task(model, samples, "exact match", exact_match)


def reading():
    """Words of WikiText, drawn, blurred and with noise."""
    model = fetched("rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx")
    stored = {each.key: each.value for each in onnx.load(model).metadata_props}
    letters, rng = ["", *stored["character"].splitlines(), " "], np.random.default_rng(0)
    texts = [" ".join(re.findall(r"(?<= )[A-Za-z]+(?= )", e))[:22].strip() for e in _wikitext()]
    texts, samples = texts[:150], []
    for text in texts:
        line = Image.new("RGB", (320, 48), "white")
        ImageDraw.Draw(line).text((4, 8), text, "black", ImageFont.load_default(26))
        pixels = np.asarray(line.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2.5))))
        pixels = (pixels + rng.normal(0, 15, pixels.shape)).clip(0, 255) / 127.5 - 1
        samples.append([np.float32(pixels.transpose(2, 0, 1)[None])])

    def cer(run):
        paths = (run(each)[0][0].argmax(-1) for each in samples)
        found = ["".join(letters[each] for each, _ in groupby(path)) for path in paths]
        return 100 * jiwer.cer(texts, found)

    return Task(model, samples, "CER", cer, _rise)


def selfies():
    model = fetched("mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite")
    names = [name for half in WORKLOADS["DeepLabV3"].halves() for name in half]
    images = (Image.open(DATA / f"coco128/images/{name}.jpg").convert("RGB") for name in names)
    samples = [[np.float32(each.resize((256, 256)))[None] / 255] for each in images]
    masks = (Image.open(DATA / f"coco128/masks/{name}.png") for name in names)
    people = np.array([np.asarray(each.resize((256, 256), Image.NEAREST)) == 1 for each in masks])

    def iou(run):
        found = np.array([run(each)[0][0, ..., 0] > 0.5 for each in samples])
        return 100 * np.sum(found & people) / np.sum(found | people)

    return Task(model, samples, "person IoU", iou)


def landmarks():
    """One portrait, turned and moved. The truth is the upright one's landmarks, moved alike."""
    model, rng = (
        fetched("mediapipe/modules/face_landmark/face_landmark.tflite"),
        np.random.default_rng(0),
    )

    def view(angle, scale, shift):
        matrix = cv2.getRotationMatrix2D((224, 122), angle, scale)
        matrix[:, 2] += np.add(shift, (96 - 224, 96 - 122))
        return matrix, [
            np.float32(cv2.warpAffine(photos.astronaut(), matrix, (192, 192)))[None] / 255
        ]

    def points(run, arrays):
        return run(arrays)[0].reshape(1, -1, 3)[..., :2].copy()

    matrix, upright = view(0, 1.2, 0)
    in_photo = cv2.transform(points(load(model)[1], upright), cv2.invertAffineTransform(matrix))
    views = [view(rng.normal(0, 10), rng.uniform(1, 1.4), rng.normal(0, 6, 2)) for _ in range(100)]

    def error(run):
        pairs = [(points(run, arrays), cv2.transform(in_photo, moved)) for moved, arrays in views]
        return 100 * np.mean(
            [np.linalg.norm(a - b, axis=2).mean() / np.hypot(*np.ptp(b[0], 0)) for a, b in pairs]
        )

    return Task(model, [arrays for _, arrays in views], "error, % of the face", error, _rise)


def denoising():
    files, rng = sorted((DATA / "imagenet/images").iterdir())[:100], np.random.default_rng(0)
    clean = [np.float32(Image.open(file).convert("L"))[64:160, 64:160] / 255 for file in files]
    samples = [[np.float32(each + rng.normal(0, 0.1, each.shape))[None, None]] for each in clean]

    def psnr(run):
        found = (run(each)[0][0, 0].clip(0, 1) for each in samples)
        return np.mean(list(map(partial(peak_signal_noise_ratio, data_range=1), clean, found)))

    return Task(dncnn(), samples, "PSNR, %", psnr, lambda *both: -_percent_rise(*both))


def listening():
    """Speech in noise. A frame is speech where the clean clip is loud."""
    model, rng = fetched("silero_vad/data/silero_vad_16k_op15.onnx"), np.random.default_rng(0)
    clips = [wavfile.read(file)[1] for file in sorted((DATA / "speech/an4").glob("*.wav"))[:30]]
    clean = np.concatenate([np.pad(each / np.abs(each).max() / 2, 8000) for each in clips])
    clean = clean[: len(clean) // 512 * 512]
    is_speech = clean.reshape(-1, 512).std(axis=1) > 0.02
    noisy = np.float32(np.pad(clean + rng.normal(0, 0.02, len(clean)), (64, 0)))

    def stream(run):
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, len(clean), 512):
            arrays = [noisy[None, start : start + 576], state, np.array(16000)]
            chance, state = run(arrays)
            yield arrays, chance.item() > 0.5

    def accuracy(run):
        return 100 * np.mean([heard for _, heard in stream(run)] == is_speech)

    samples = [arrays for arrays, _ in stream(load(model)[1])][::5]
    return Task(model, samples, "frames right, streamed", accuracy)


TASKS = {
    "ResNet-8": partial(from_workload, "ResNet-8", "top-1", 3000),
    "DistilBERT, SQuAD": answering,
    "distilgpt2": language,
    "BERT, NER": tagging,
    "DeepLabV3": partial(from_workload, "DeepLabV3", "person IoU", 100),
    "selfie segmentation": selfies,
    "PP-OCRv4": reading,
    "MiniLM reranker": reranking,
    "MiniLM": partial(from_workload, "MiniLM", "Spearman", 300),
    "YOLOX-Nano": partial(from_workload, "YOLOX-Nano", "AP50", 128),
    "face mesh": landmarks,
    "DnCNN": denoising,
    "FastestDet, no decoder": partial(from_workload, "FastestDet", "AP50", 128),
    "silero-vad": listening,
}
