"""One report from each command."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import narrowgauge
from tests.compare.support import (
    CHAIN,
    chain,
    chain_weights,
    quantized_by_onnxruntime,
    with_scaled_initializer,
)
from tests.support.bare_runtimes import run_bare

MARKUP = '</script><img src=x onerror="window.hacked=1"><a href="x">|`'
FORMULA = "=1+1"
FILE = "=1+1 <img src=x onerror=hacked=1>.onnx"
SAMPLE = "<u>private"


@dataclass
class Reports:
    folder: Path
    model: Path
    broken: Path
    data: dict
    results: dict

    def page(self, command):
        return self.folder / f"{command}.html"


def write_reports(folder):
    weights = {"w1": chain_weights()["w1"][:, :3]}
    model = chain(folder / FILE, CHAIN.replace("N, 4,", "N, 3,"), **weights)
    renamed = onnx.load(model)
    for node in renamed.graph.node:
        node.name = {"first": FORMULA, "second": MARKUP}.get(node.name, node.name)
    onnx.save(renamed, model)
    feeds, data = _labelled_images(folder, model)
    sound = quantized_by_onnxruntime(model, folder / "int8.onnx", feeds)
    broken = with_scaled_initializer(sound, folder / "broken.onnx", "d_scale", 0.05)
    search = {"objective": "size", "threshold": 10, "timing_iterations": 8, "isolate": False}
    calls = {
        "compare": ((model, broken), {**data, "threshold": 1}),
        "calibrate": ((model,), {**data, **search, "output": folder / "out.onnx"}),
        "evaluate": ((broken,), {**data}),
        "inspect": ((model,), {}),
        "benchmark": ((model, sound), {"seconds": 0.05, "profile": True, "csv": folder / "b.csv"}),
    }
    for command in ("compare", "calibrate", "evaluate"):
        calls[command][1]["samples"] = True
    results = {
        name: getattr(narrowgauge, name)(*models, **options, report=folder / f"{name}.html")
        for name, (models, options) in calls.items()
    }
    return Reports(folder, model, broken, data, results)


def _labelled_images(folder, model):
    random, feeds, labels = np.random.default_rng(0), [], []
    (folder / "images").mkdir()
    for at in range(120):
        pixels = (random.integers(0, 200, 3) + random.integers(0, 56, (12, 12, 3))).astype(np.uint8)
        Image.fromarray(pixels).save(folder / "images" / f"{SAMPLE}{at:03}.png")
        feeds.append({"x": (pixels.transpose(2, 0, 1)[None] / 127.5 - 1).astype(np.float32)})
        labels.append(int(run_bare(model, feeds[-1])["logits"].argmax()))
    data = {"data": folder / "images", "labels": labels, "preprocess": "inception,resize=none"}
    return feeds, data
