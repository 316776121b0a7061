"""How calibration scales: with workers, samples, layers, and a model of over 2 GB.

    python benchmarks/scaling.py samples layers memory large
    python benchmarks/scaling.py workers --model .cache/models/resnet50.onnx

`workers` needs the extra `dask`, two free cores, and a classifier of 224×224 images.
Memory is the peak of the resident sizes of a command's processes, added up.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))

import narrowgauge
from tests.support.cluster import LoopbackCluster
from tests.support.tiny_models import onnx_model

RANDOM = np.random.default_rng(0)
WIDTH, LARGE_LAYERS = 4096, 33  # 2.06 GiB of weights
# Chosen for by counting, so that both sides of a comparison try the same kind of candidates.
COUNTED = ("--platform", "x86-avx2")


def cost(folder, *words):
    """The seconds and peak MiB of a command that starts with an empty run folder."""
    command = [sys.executable, "-m", "narrowgauge", *map(str, words)]
    with tempfile.TemporaryDirectory() as runs, tempfile.TemporaryFile("w+") as log:
        variables = os.environ | {"NARROWGAUGE_RUN_DIR": runs}
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = process, *process.children()
                peak = max(peak, sum(each.memory_info().rss for each in family))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            sys.exit(f"Failed: {command}\n{log.read()}")
    return time.perf_counter() - start, peak / 2**20


def report(what, ours, theirs, unit, goal, at_least=False):
    met = ours / theirs >= goal if at_least else ours / theirs <= goal
    figures = f"{ours:.1f} {unit} against {theirs:.1f} {unit}: {ours / theirs:.2f}×"
    print(f"{what}: {figures} (goal {goal}×, {'met' if met else 'MISSED'})", flush=True)
    return met


def weights(*shape):
    return RANDOM.standard_normal(shape, np.float32) * np.float32((2 / np.prod(shape[1:])) ** 0.5)


def write_classifier(path, layers):
    body = " ".join(
        f"c{at} = Conv <pads = [1, 1, 1, 1]> (x{at}, w{at}) x{at + 1} = Relu (c{at})"
        for at in range(layers)
    )
    text = f"""net (float[N, 3, 224, 224] x) => (float[N, 10] y) {{
        x0 = Conv <strides = [8, 8]> (x, stem) {body}
        p = GlobalAveragePool (x{layers}) f = Flatten (p) y = Gemm <transB = 1> (f, head) }}"""
    constants = {f"w{at}": weights(32, 32, 3, 3) for at in range(layers)}
    constants |= {"stem": weights(32, 3, 8, 8), "head": weights(10, 32)}
    onnx.save(onnx_model(text, constants), path)
    return path


def write_images(folder, count):
    folder.mkdir(exist_ok=True)
    for number in range(count):
        blobs = Image.fromarray(RANDOM.integers(256, size=(8, 8, 3), dtype=np.uint8))
        blobs.resize((224, 224)).save(folder / f"{number}.jpg")
    return folder


def calibration(folder, layers, images, *flags):
    model, data = folder / f"{layers}.onnx", folder / str(images)
    if not model.exists():
        write_classifier(model, layers)
    if not data.exists():
        write_images(data, images)
    return cost(folder, "calibrate", model, "--data", data, "--preprocess", "imagenet", *flags)


def samples(folder, _):
    few, many = (calibration(folder, 10, count, "--no-search") for count in (100, 1000))
    yield report("1,000 and 100 images, --no-search, time", many[0], few[0], "s", 12)
    yield report("1,000 and 100 images, --no-search, memory", many[1], few[1], "MiB", 1.15)


def layers(folder, _):
    few, many = (calibration(folder, count, 100, "--no-search") for count in (50, 500))
    yield report("500 and 50 convolutions, --no-search, time", many[0], few[0], "s", 12)


def memory(folder, _):
    flags = (*COUNTED, "--threshold", 20)
    few, many = (calibration(folder, 10, count, *flags) for count in (100, 1000))
    yield report("1,000 and 100 images, with the search, memory", many[1], few[1], "MiB", 1.15)


def write_large(folder):
    body = " ".join(
        f"m{at} = MatMul (x{at}, w{at}) x{at + 1} = Tanh (m{at})" for at in range(LARGE_LAYERS)
    )
    text = f"g (float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x{LARGE_LAYERS}) {{ {body} }}"
    model, matrix = onnx_model(text), weights(WIDTH, WIDTH) * np.float32(0.75)
    with (folder / "large.data").open("wb") as file:
        for at in range(LARGE_LAYERS):
            tensor = model.graph.initializer.add(name=f"w{at}", dims=matrix.shape)
            tensor.data_type, tensor.data_location = tensor.FLOAT, tensor.EXTERNAL
            place = {"location": "large.data", "offset": file.tell(), "length": matrix.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(matrix, at, axis=0).data)
    onnx.save(model, folder / "large.onnx")
    np.save(folder / "rows.npy", RANDOM.standard_normal((24, WIDTH), np.float32))
    return (folder / "large.data").stat().st_size / 2**20


def large(folder, _):
    size, data = write_large(folder), ("--data", "rows.npy")
    for title, words in {
        "inspect": ("inspect", "large.onnx"),
        "run": ("run", "large.onnx", *data, "--output", "out.npz"),
        "calibrate --no-search": ("calibrate", "large.onnx", *data, "--no-search"),
        "calibrate": ("calibrate", "large.onnx", *data, "--threshold", 50),
    }.items():
        seconds, peak = cost(folder, *words)
        yield report(f"{title} ({seconds:.0f} s), memory and file", peak, size, "MiB", 3)


def workers(folder, given):
    if given.model is None:
        sys.exit("`workers` needs --model.")
    images = sorted(write_images(folder / "scored", given.images).iterdir())
    logging.getLogger("narrowgauge").setLevel(logging.ERROR)  # the labels are made up
    data, rates = [(image, 0) for image in images], []
    with closing(LoopbackCluster(folder)) as cluster:
        for _ in range(2):
            cluster.add_workers({})
            start = time.perf_counter()
            options = {"preprocess": "imagenet,resize=none", "threads": 1}
            narrowgauge.evaluate(given.model, data, scheduler=cluster.address, **options)
            rates.append(len(data) / (time.perf_counter() - start))
    yield report("evaluate, two workers and one", *rates[::-1], "samples/s", 1.7, at_least=True)


if __name__ == "__main__":
    parts = {each.__name__: each for each in (samples, layers, memory, large, workers)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--model", type=Path, help="for `workers`")
    parser.add_argument("--images", type=int, default=350, help="for `workers`")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = [met for name in given.parts for met in parts[name](Path(scratch), given)]
    sys.exit(not all(outcomes))
