"""The models and their data, read and preprocessed apart from narrowgauge."""

import csv
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from benchmarks.peers import scores

ROOT = Path(__file__).resolve().parents[2]
DATA, EXPORTS = ROOT.parent / "shared" / "data", ROOT / ".cache" / "models"
BOTH = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class Workload:
    model: Path
    runtimes: tuple[str, ...]
    halves: Callable
    """Gives the rows that every tool gets, and the rows that are scored."""
    read: Callable
    """Gives a row's input arrays, a list for each run that it takes, and its label."""
    score: Callable
    for_narrowgauge: Callable
    """Lays the rows out in a folder as a user has them, and gives the flags that read them."""
    transformer: bool = False
    untuned: bool = False
    """Run only for the published figures, so that nothing in narrowgauge is fitted to it."""


def _alternate(rows):
    return rows[::2], rows[1::2]


def _rows(file, **dialect):
    with (DATA / file).open(encoding="utf-8", newline="") as handle:
        return list(csv.reader(handle, **dialect))


def _linked(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return folder


def _table(file, rows):
    with file.open("w", encoding="utf-8", newline="") as handle:
        csv.writer(handle).writerows(rows)
    return file


def _planes(pixels):
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32)


def imagenet(name, mean, deviation, spec, transformer=False):
    def read(row):
        pixels = np.asarray(Image.open(DATA / "imagenet/images" / row[0]).convert("RGB"))
        return [[_planes((pixels[1:225, 1:225] - np.array(mean)) / deviation)]], int(row[1])

    def flags(rows, folder):
        images = _linked(folder / "images", [DATA / "imagenet/images" / row[0] for row in rows])
        labels = _table(folder / "labels.csv", rows)
        return ["--data", images, "--labels", labels, "--preprocess", spec]

    def halves():
        return _alternate(_rows("imagenet/val.txt", delimiter=" "))

    return Workload(EXPORTS / f"{name}.onnx", BOTH, halves, read, scores.top1, flags, transformer)


def _tokens(name, text, count):
    ids = tokenizer(EXPORTS / f"{name}.tokenizer.json").encode(text).ids
    ids = ids[:-1][:63] + ids[-1:]
    arrays = np.zeros((3, 1, 64), np.int64)  # ids, mask, token types
    arrays[0, 0, : len(ids)], arrays[1, 0, : len(ids)] = ids, 1
    return list(arrays[:count])


@cache
def tokenizer(file):
    loaded = Tokenizer.from_file(str(file))
    loaded.no_padding()
    loaded.no_truncation()
    return loaded


def _text_flags(name, header, rows, folder):
    file = _table(folder / "texts.csv", [header, *rows])
    return ["--data", file, "--tokenizer", EXPORTS / f"{name}.tokenizer.json", "--max-length", 64]


def _sst2():
    files = ("text/sst2-train.tsv", "text/sst2-validation.tsv")
    return [_rows(file, delimiter="\t", quoting=csv.QUOTE_NONE)[1:] for file in files]


def _stsb():
    # The file is ordered by genre, so a run on fewer rows must not take the first ones.
    halves = _alternate(_rows("text/stsb-dev.csv"))
    return [[rows[at] for at in np.random.default_rng(0).permutation(len(rows))] for rows in halves]


def _coco(having):
    names = sorted(each.stem for each in (DATA / "coco128" / having).iterdir())
    return _alternate([name for name in names if _photo(name).exists()])


def _photo(name):
    return DATA / "coco128/images" / f"{name}.jpg"


def _coco_flags(labels, suffix, more, rows, folder):
    images = _linked(folder / "images", map(_photo, rows))
    files = [DATA / "coco128" / labels / f"{name}{suffix}" for name in rows]
    return ["--data", images, "--labels", _linked(folder / labels, files), *more]


def _truth(name, width, height):
    text = (DATA / "coco128/labels" / f"{name}.txt").read_text()
    rows = np.array(text.split(), float).reshape(-1, 5)
    centres, sides = rows[:, 1:3] * (width, height), rows[:, 3:] * (width, height)
    return np.hstack([rows[:, :1], centres - sides / 2, centres + sides / 2])


def _stretched(name):
    pixels = cv2.resize(cv2.imread(str(_photo(name))), (352, 352), interpolation=cv2.INTER_AREA)
    return [[_planes(pixels / 255)]], _truth(name, 352, 352)


def _letterboxed(name):
    photo, canvas = cv2.imread(str(_photo(name))), np.full((416, 416, 3), 114, np.uint8)
    height, width = (int(side * 416 / max(photo.shape[:2])) for side in photo.shape[:2])
    canvas[:height, :width] = cv2.resize(photo, (width, height))
    return [[_planes(canvas)]], _truth(name, width, height)


def _with_mask(name):
    pixels = Image.open(_photo(name)).convert("RGB").resize((257, 257), Image.BILINEAR)
    mask = Image.open(DATA / "coco128/masks" / f"{name}.png").resize((257, 257), Image.NEAREST)
    return [[np.asarray(pixels, np.float32)[None] / 127.5 - 1]], np.asarray(mask)


def _cifar10():
    folders = sorted(each for each in (DATA / "cifar10").iterdir() if each.is_dir())
    rows = [(file, n) for n, folder in enumerate(folders) for file in sorted(folder.iterdir())]
    return [sorted(half, key=lambda row: row[0].name) for half in _alternate(rows)]


def _cifar10_flags(rows, folder):
    for file, _ in rows:
        _linked(folder / "images" / file.parent.name, [file])
    return ["--data", folder / "images", "--preprocess", "raw"]


def _detector(file, runtimes, read, score, *more):
    flags = partial(_coco_flags, "labels", ".txt", [*more, "--metric", "ap50"])
    return Workload(DATA / "models" / file, runtimes, partial(_coco, "labels"), read, score, flags)


def _embedder(name):
    return Workload(
        EXPORTS / f"{name}.onnx",
        BOTH,
        _stsb,
        lambda row: ([_tokens(name, text, 3) for text in row[:2]], float(row[2])),
        scores.spearman,
        partial(_text_flags, name, ["sentence1", "sentence2", "score"]),
        transformer=True,
    )


_RESNET = ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), "imagenet,resize=none")
_YOLOX = (_letterboxed, scores.yolox_ap50, "--preprocess", "yolox", "--decoder", "yolox")
_PERSON = ["--preprocess", "inception", "--class-map", "1=15", "--metric", "miou"]

WORKLOADS = {
    "ResNet-18": imagenet("resnet18", *_RESNET),
    "ResNet-50": imagenet("resnet50", *_RESNET),
    "EfficientNet-Lite0": imagenet(
        "efficientnet-lite0", 127, 128, "crop=224,resize=none,mean=127,std=128"
    ),
    "ViT-B/16": imagenet("vit", 127.5, 127.5, "inception,crop=224,resize=none", transformer=True),
    "DistilBERT": Workload(
        EXPORTS / "distilbert.onnx",
        BOTH,
        _sst2,
        lambda row: ([_tokens("distilbert", row[0], 2)], int(row[1])),
        scores.top1,
        partial(_text_flags, "distilbert", ["sentence", "label"]),
        transformer=True,
    ),
    "MiniLM": _embedder("minilm"),
    "FastestDet": _detector(
        "FastestDet.onnx",
        BOTH,
        _stretched,
        scores.fastestdet_ap50,
        *("--preprocess", "unit,bgr,opencv,area"),
        *("--decoder", f"{ROOT}/examples/fastestdet.py:decode"),
    ),
    "YOLOX-Nano": _detector("yolox_nano.onnx", BOTH, *_YOLOX),
    "YOLOX-Nano float16": _detector("yolox_nano_float16.tflite", ("litert",), *_YOLOX),
    "DeepLabV3": Workload(
        DATA / "models/deeplabv3.tflite",
        ("litert",),
        partial(_coco, "masks"),
        _with_mask,
        scores.person_iou,
        partial(_coco_flags, "masks", ".png", _PERSON),
    ),
    "ResNet-8": Workload(
        DATA / "models/mlperf-tiny/pretrainedResnet.tflite",
        ("litert",),
        _cifar10,
        lambda row: ([[np.asarray(Image.open(row[0]).convert("RGB"), np.float32)[None]]], row[1]),
        scores.top1,
        _cifar10_flags,
    ),
    "MobileNetV2": replace(imagenet("mobilenetv2_100", *_RESNET), untuned=True),
    "MobileNetV3": replace(imagenet("mobilenetv3_large_100", *_RESNET), untuned=True),
    "Microsoft ResNet-50": replace(imagenet("microsoft-resnet50", *_RESNET), untuned=True),
    "E5-small": replace(_embedder("e5"), runtimes=("onnxruntime",), untuned=True),
}
