"""Shows what data unlike the samples does to a cascade. Run it after `--spending`."""

import time
from functools import partial

import cv2
import numpy as np

from benchmarks.peers import bare, scores
from benchmarks.peers.workloads import EXPORTS, ROOT, WORKLOADS, tokenizer

_SCORED = 300
_MEAN = (
    np.float32([123.675, 116.28, 103.53])[:, None, None]
    / np.float32([58.395, 57.12, 57.375])[:, None, None]
)


def _images(change):
    rows = map(WORKLOADS["ResNet-50"].read, WORKLOADS["ResNet-50"].halves()[1][:_SCORED])
    return [([change(runs[0][0])], label) for runs, label in rows]


def _blurred(pixels):
    return np.stack([cv2.GaussianBlur(plane, (0, 0), 2) for plane in pixels[0]])[None]


def _darkened(pixels):
    return 0.25 * (pixels + _MEAN) - _MEAN


def _texts(count):
    """Join this many sentences of one label."""
    rows, samples = WORKLOADS["DistilBERT"].halves()[1], []
    for position, (_, label) in enumerate(rows[:_SCORED]):
        text = " ".join([own for own, its in rows[position:] if its == label][:count])
        ids = np.array([tokenizer(EXPORTS / "distilbert.tokenizer.json").encode(text).ids])
        samples.append(([ids, np.ones_like(ids)], int(label)))
    return samples


SHIFTS = {
    "ResNet-50": {
        "as given": partial(_images, lambda pixels: pixels),
        "blurred, with a sigma of 2": partial(_images, _blurred),
        "darkened to a quarter": partial(_images, _darkened),
    },
    "DistilBERT": {"one sentence": partial(_texts, 1), "three sentences": partial(_texts, 3)},
}


def _row(name, samples):
    """Run float, the plain model and the cascade in turns on each sample."""
    folder = ROOT / ".cache" / "peers" / f"{name.lower()}-onnxruntime"
    ours = (folder / tool / "model.onnx" for tool in ("narrowgauge", "narrowgauge-allow-all"))
    models = [bare.load("onnxruntime", file) for file in (WORKLOADS[name].model, *ours)]
    outputs, seconds = [[] for _ in models], np.zeros(len(models))
    for arrays, _ in samples:
        for number, model in enumerate(models):
            started = time.perf_counter()
            outputs[number].append(model(arrays))
            seconds[number] += time.perf_counter() - started
    first, *others = (scores.top1(own, [label for _, label in samples]) for own in outputs)
    drops = ("{:.1f} ± {:.1f}".format(*scores.paired_drop(first, o, len(samples))) for o in others)
    return [f"{first(np.arange(len(samples))):.1f}", *drops, f"{seconds[1] / seconds[2]:.2f}"]


if __name__ == "__main__":
    print("| model | data | float | plain drop | cascade's drop | its speed ÷ plain |")
    print("| --- " * 6 + "|")
    for workload, shifts in SHIFTS.items():
        for shift, read in shifts.items():
            print(f"| {' | '.join([workload, shift, *_row(workload, read())])} |", flush=True)
