"""Writes recorded.json: what Accuracy Checker gives for cases.py.

pip install --no-deps --target FOLDER openvino-dev==2023.3.0
python -m tests.accuracy_checker.record FOLDER
"""

import copy
import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from tests.accuracy_checker import cases


def part(name):
    return import_module(f"original.{name}")


def image_metadata():
    steps = [
        {"type": "resize", "size": 64, "aspect_ratio_scale": "fit_to_window"},
        {"type": "padding", "size": 64, "pad_type": "right_bottom"},
    ]
    image = part("data_readers").DataRepresentation(np.zeros((*cases.ORIGINAL, 3), np.uint8))
    done = part("preprocessor").PreprocessingExecutor(steps).process([image])[0]
    return done.metadata | {"input_shape": {"data": (1, 3, *cases.NETWORK)}}


def summary(item):
    if hasattr(item, "mask"):
        return cases.array_summary(item.mask)
    if not hasattr(item, "x_mins"):
        return cases.array_summary(item.scores)
    corners = np.stack([item.x_mins, item.y_mins, item.x_maxs, item.y_maxs], 1)
    difficult = np.isin(np.arange(item.size), item.metadata.get("difficult_boxes", []))
    return cases.box_summary(corners, item.labels, getattr(item, "scores", 1.0), difficult)


def both(truth, found):
    return summary(truth) + summary(found)


def adapted(entry, outputs):
    adapter = part("adapters").create_adapter(copy.deepcopy(entry))
    return summary(adapter.process([copy.deepcopy(outputs)], ["x"], [image_metadata()])[0])


def processed(steps, truth, found):
    truth.metadata["image_size"] = [(*cases.ORIGINAL, 3)]
    executor = part("postprocessor").PostprocessingExecutor(copy.deepcopy(steps))
    executor.process_batch([truth], [found], [image_metadata()])
    return truth, found


def boxes_after(steps, seed):
    (objects, classes, difficult), (guesses, guessed, scores) = cases.scene(seed)
    truth = part("representation").DetectionAnnotation(str(seed), classes, *objects.T)
    truth.metadata["difficult_boxes"] = np.flatnonzero(difficult).tolist()
    found = part("representation").DetectionPrediction(str(seed), guessed, scores, *guesses.T)
    return processed(steps, truth, found)


def masks_after(steps):
    truth = part("representation").SegmentationAnnotation("x", None)
    truth.mask, found = cases.masks()
    return processed(steps, truth, part("representation").SegmentationPrediction("x", found))


def scored(entry, steps):
    dataset = SimpleNamespace(metadata={"label_map": dict(enumerate("abc"))}, config={})
    metric = part("metrics").Metric.provide(entry["type"], dict(entry), dataset)
    truths, found = zip(*(boxes_after(steps, seed) for seed in range(12)), strict=True)
    return 100 * float(np.mean(metric.evaluate(truths, found)))


def main(folder):
    # Loaded under another name, since its own would hide the installed openvino package.
    package = sys.modules["original"] = ModuleType("original")
    package.__path__ = [str(Path(folder, "openvino/tools/accuracy_checker"))]
    package.__version__ = ""
    recorded = {
        "adapters": [adapted(*case) for case in cases.ADAPTERS],
        "box_steps": [both(*boxes_after(steps, 0)) for steps in cases.BOX_STEPS],
        "mask_steps": [both(*masks_after(steps)) for steps in cases.MASK_STEPS],
        "box_metrics": [scored(*case) for case in cases.BOX_METRICS],
    }
    rows = (
        f'"{key}": [\n' + ",\n".join(json.dumps(np.round(row, 6).tolist()) for row in values) + "]"
        for key, values in recorded.items()
    )
    Path(__file__).with_name("recorded.json").write_text("{" + ",\n".join(rows) + "}\n")


if __name__ == "__main__":
    main(sys.argv[1])
