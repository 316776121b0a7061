"""Our INT8 models beside MLPerf Tiny's own, on the bare LiteRT interpreter with one thread.

    python benchmarks/tflite_models.py ../shared/data [--io-type int8]

Each model is calibrated on one part of the images and scored on the rest. The exit status is 1
if ours is more than 3% slower than MLPerf Tiny's file, or misses its accuracy goal by over 1 point.
On a CPU without VNNI float can beat both files; the model for x86-vnni is then compared.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import narrowgauge

ROUNDS, RUNS_IN_A_ROUND = 300, 10
CROPS = 12


class Bare:
    def __init__(self, path):
        self.size = path.stat().st_size
        self.model = Interpreter(str(path), num_threads=1)
        self.model.allocate_tensors()
        (self.input,) = self.model.get_input_details()
        (self.output,) = self.model.get_output_details()

    def answer(self, image):
        scale, zero_point = self.input["quantization"]
        if scale:
            limits = np.iinfo(self.input["dtype"])
            image = np.clip(np.rint(image / scale) + zero_point, limits.min, limits.max)
        self.model.set_tensor(self.input["index"], image[None].astype(self.input["dtype"]))
        self.model.invoke()
        return self.model.get_tensor(self.output["index"]).argmax()


def times(models):
    """Seconds for each model in each round. They take turns, so that drift hits all alike."""
    found = {name: [] for name in models}
    random = np.random.default_rng(0)
    for _ in range(ROUNDS):
        for name in random.permutation(list(models)):
            invoke = models[name].model.invoke
            invoke()
            start = time.perf_counter()
            for _ in range(RUNS_IN_A_ROUND):
                invoke()
            found[name].append((time.perf_counter() - start) / RUNS_IN_A_ROUND)
    return {name: np.array(each) for name, each in found.items()}


def cifar10(data):
    """A third for narrowgauge and the rest for scoring, with labels."""
    folders = sorted(each for each in (data / "cifar10").iterdir() if each.is_dir())
    files = [(file, n) for n, folder in enumerate(folders) for file in sorted(folder.iterdir())]
    images = np.stack([np.asarray(Image.open(f).convert("RGB"), np.float32) for f, _ in files])
    labels = np.array([label for _, label in files])
    given = np.arange(len(files)) % 3 == 0
    return {"x": images[given], "labels": labels[given]}, images[~given], labels[~given]


def coco_crops(data):
    """Without labels. The two parts share no photograph."""
    random = np.random.default_rng(0)

    def crops(file):
        photo = Image.open(file).convert("RGB")
        for _ in range(CROPS):
            size = np.array(photo.size) * random.uniform(0.5, 1)
            corner = (photo.size - size) * random.uniform(0, 1, 2)
            crop = photo.resize((96, 96), Image.BILINEAR, (*corner, *(corner + size)))
            yield np.asarray(crop, np.float32) / 255

    files = [*(data / "coco128/images").glob("*.jpg"), *(data / "coco50/val2017").glob("*.jpg")]
    files = sorted({file.name: file for file in files}.values())
    given = [crop for file in files[::4] for crop in crops(file)]
    scored = [crop for n, file in enumerate(files) if n % 4 for crop in crops(file)]
    return {"x": np.stack(given)}, np.stack(scored), None


MODELS = {
    "ResNet-8": ("pretrainedResnet", "pretrainedResnet_quant", cifar10),
    "visual wake words": ("vww_96_float", "vww_96_int8", coco_crops),
}


def compare(name, data, io_type, platforms, scratch):
    *stems, read = MODELS[name]
    original, theirs = (data / "models/mlperf-tiny" / f"{stem}.tflite" for stem in stems)
    given, images, labels = read(data)
    options = {"io_type": io_type, "output": scratch / "ours.tflite", "progress": "none"}
    for platform in platforms:
        result = narrowgauge.calibrate(original, given, platform=platform, threads=1, **options)
        print(
            f"{name} for {platform}: {result.verdict} in {result.seconds:.0f} s. {result.summary}"
        )
        if result.output:
            break
    else:
        return False
    models = {"float": Bare(original), "MLPerf Tiny": Bare(theirs), "ours": Bare(result.output)}
    answers = {key: np.array(list(map(each.answer, images))) for key, each in models.items()}
    truth = answers["float"] if labels is None else labels
    scores = {key: 100 * np.mean(each == truth) for key, each in answers.items()}
    seconds = times(models)
    for key, model in models.items():
        print(
            f"  {key:12} {'agreement' if labels is None else 'top-1'} {scores[key]:6.2f} of "
            f"{len(truth)}  {np.median(seconds[key]) * 1000:.3f} ms  "
            f"speed-up {np.median(seconds['float'] / seconds[key]):.2f}  {model.size:,} bytes"
        )
    ratio = np.median(seconds["ours"] / seconds["MLPerf Tiny"])
    print(f"  our time over MLPerf Tiny's: {ratio:.3f}")
    goal = scores["MLPerf Tiny" if labels is None else "float"]
    return ratio <= 1.03 and scores["ours"] >= goal - 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="holds cifar10, coco128, coco50 and models")
    parser.add_argument("--io-type", default="float", help="MLPerf Tiny's files take int8")
    parser.add_argument("--model", choices=MODELS, action="append")
    parser.add_argument("--platform")
    arguments = parser.parse_args()
    platforms = [arguments.platform] if arguments.platform else ["host", "x86-vnni"]
    with tempfile.TemporaryDirectory() as scratch:
        passed = [
            compare(name, arguments.data, arguments.io_type, platforms, Path(scratch))
            for name in arguments.model or MODELS
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
