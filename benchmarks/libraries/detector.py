"""A YOLO in Ultralytics, beside that library's INT8 export.

The weights are YOLOX-Nano's, whose licence allows this, behind the ports and the metadata of an
Ultralytics export.
"""

import shutil
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnx
import ultralytics.data.utils
import yaml
from ultralytics import YOLO
from ultralytics.data.augment import LetterBox
from ultralytics.utils.export.onnx import onnx_int8_quantize

from benchmarks.libraries.racing import DATA, calibrate, report

SIZE, CLASSES = 416, {number: str(number) for number in range(80)}
_AROUND = """g (float[1,3,416,416] images) => (float[1,84,3549] output0) {
    bgr = Gather<axis=1>(images, reversed)  pixels = Mul(bgr, white)
    rows = Transpose<perm=[0,2,1]>(output)
    offsets, logs, objectness, classes = Split<axis=1, split=[2,2,1,80]>(rows)
    cell = Add(offsets, cells)  centres = Mul(cell, strides)
    relative = Exp(logs)  sides = Mul(relative, strides)
    scores = Mul(objectness, classes)  output0 = Concat<axis=1>(centres, sides, scores)
}"""


def _write_float_model(path: Path) -> None:
    model, around = onnx.load(DATA / "models" / "yolox_nano.onnx"), onnx.parser.parse_graph(_AROUND)
    for node in model.graph.node:
        node.input[:] = ["pixels" if name == "images" else name for name in node.input]
    for node in around.node:
        node.name = node.output[0]
    grids = [np.indices((SIZE // stride,) * 2)[::-1].reshape(2, -1) for stride in (8, 16, 32)]
    constants = {
        "reversed": np.array([2, 1, 0]),
        "white": np.float32(255),
        "cells": np.hstack(grids).astype("f"),
        "strides": np.repeat([8, 16, 32], [grid.shape[1] for grid in grids]).astype("f"),
    }
    weights = [onnx.numpy_helper.from_array(np.asarray(v), name) for name, v in constants.items()]
    nodes = [*around.node[:2], *model.graph.node, *around.node[2:]]
    weights += model.graph.initializer
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "g", around.input, around.output, weights))
    metadata = {"task": "detect", "imgsz": [SIZE, SIZE], "stride": 32, "batch": 1, "names": CLASSES}
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(onnx.version_converter.convert_version(model, 17), path)


def _write_data(folder: Path) -> tuple[Path, list[Path]]:
    """Divide COCO128 into 32 images to calibrate on and 96 to check on."""
    images = sorted((DATA / "coco128" / "images").iterdir())
    for part, members in (("train", images[:32]), ("val", images[32:])):
        for image in members:
            label = image.parents[1] / "labels" / f"{image.stem}.txt"
            for file in filter(Path.exists, (image, label)):
                (place := folder / file.parent.name / part).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, place / file.name)
    settings = {"train": "images/train", "val": "images/val", "names": CLASSES}
    (folder / "data.yaml").write_text(yaml.safe_dump(settings))
    return folder / "data.yaml", images[:32]


def race(folder: Path) -> None:
    """Score each model with `val`, and time `predict` on decoded images."""
    files = {"float": folder / "float.onnx", "its INT8": folder / "own.onnx"}
    files["narrowgauge"] = folder / "ours.onnx"
    _write_float_model(files["float"])
    data, training = _write_data(folder)
    images = [cv2.imread(str(image)) for image in training]

    def as_input(image: np.ndarray) -> np.ndarray:
        return LetterBox((SIZE, SIZE))(image=image)[None, ..., ::-1].transpose(
            0, 3, 1, 2
        ) / np.float32(255)

    onnx_int8_quantize(files["float"], files["its INT8"], images, as_input)
    calibrate(files["float"], data, files["narrowgauge"])
    ultralytics.data.utils.check_font = lambda font: None  # it would download one
    models = {name: YOLO(file, task="detect") for name, file in files.items() if file.exists()}
    quiet = {"verbose": False, "project": folder}
    scores = {name: model.val(data=data, plots=False, **quiet) for name, model in models.items()}

    def predict(model: YOLO) -> None:
        for image in images:
            model(image, **quiet)

    report(
        {name: partial(predict, model) for name, model in models.items()},
        {name: f"mAP50-95 {100 * score.box.map:.1f}" for name, score in scores.items()},
    )
