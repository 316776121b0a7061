"""What `--on` costs, over loopback to this CPU, and whether the device's timing decides.

    python benchmarks/on_device.py [latency] [calibrate] [favour]

It needs an OpenSSH server, and ../shared/data. Both sides take turns, since the machine drifts.
"""

import argparse
import logging
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1]))

import narrowgauge
from tests.support.device import bare_python, serving
from tests.support.needs import SHARED
from tests.support.resnet18 import write_resnet18

DEVICE = "ssh://direct"  # any host but `board` leads straight to the server
ENCODER = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TURNS = 15
# A device on which every model that holds one of these operators takes twice as long.
HANDICAP = """
import os, pathlib, time
os.environ.update(OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
import onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *arguments, **options):
        super().__init__(model, *arguments, **options)
        content = pathlib.Path(model).read_bytes() if isinstance(model, str) else model
        self.is_slow = {operator!r} in content

    def run(self, *arguments):
        start, outputs = time.perf_counter(), super().run(*arguments)
        end = 2 * time.perf_counter() - start
        while self.is_slow and time.perf_counter() < end:
            pass
        return outputs

onnxruntime.InferenceSession = Session
"""


def jobs(folder):
    imagenet = {"labels": SHARED / "imagenet/val.txt", "preprocess": "crop=224,imagenet"}
    resnet8 = SHARED / "models/mlperf-tiny/pretrainedResnet.tflite"
    return {
        "ResNet-18, ONNX Runtime": (folder / "resnet18.onnx", SHARED / "imagenet/images", imagenet),
        "FastestDet, OpenVINO": (
            SHARED / "models/FastestDet.onnx",
            SHARED / "coco128/images",
            {"preprocess": "unit", "labels": "none", "runtime": "openvino", "threshold": 15},
        ),
        "ResNet-8, LiteRT": (resnet8, SHARED / "cifar10", {"preprocess": "raw"}),
        "MiniLM, ONNX Runtime": (ENCODER, SHARED / "text/stsb-dev.csv", {"max_length": 64}),
    }


def in_turns(measure, turns):
    """The median ratio of the device's figure to this machine's, and that machine's median."""
    pairs = []
    for turn in range(turns):
        found = {on: measure(on) for on in ((None, DEVICE), (DEVICE, None))[turn % 2]}
        pairs.append((found[DEVICE], found[None]))
    return median(there / here for there, here in pairs), median(here for _, here in pairs)


def latency(folder):
    for name, (model, _, options) in jobs(folder).items():

        def measure(on, model=model, options=options):
            runtime = options.get("runtime")
            timed = narrowgauge.benchmark(model, runtime=runtime, threads=1, seconds=0.5, on=on)
            return timed.models[0].latency_ms.median

        ratio, here = in_turns(measure, TURNS)
        yield f"latency of {name}: {ratio:.3f} of {here:.2f} ms (goal 3%)", abs(ratio - 1) <= 0.03


def calibrated(folder, job, on):
    model, data, options = job
    with tempfile.TemporaryDirectory(dir=folder) as place:
        return narrowgauge.calibrate(model, data, output_dir=place, run_dir=False, on=on, **options)


def calibrate(folder, device):
    for name, job in jobs(folder).items():

        def measure(on, job=job):
            device.reset()  # so that every file is sent
            start = time.perf_counter()
            calibrated(folder, job, on)
            return time.perf_counter() - start

        ratio, here = in_turns(measure, 2)
        yield f"calibrating {name}: {ratio:.2f} of {here:.0f} s (goal 1.3)", ratio <= 1.3


def favour(folder):
    job = jobs(folder)["MiniLM, ONNX Runtime"]
    for operator, wanted in ((b"MatMulInteger", "static"), (b"/dequantized", "dynamic")):
        (hook := folder / f"{wanted}.py").write_text(HANDICAP.format(operator=operator))
        python = bare_python(folder / wanted, first=hook)
        result = calibrated(folder, (*job[:2], job[2] | {"threshold": 5}), f"{DEVICE}{python}")
        is_chosen = result.output is not None and result.recipe.startswith(wanted)
        yield f"on a device that favours {wanted} scales: {result.recipe}", is_chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["latency", "calibrate", "favour"])
    wanted, missed = parser.parse_args().checks, 0
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, serving(Path(name, "device")) as device:
        os.environ.update(device.environment)
        write_resnet18((folder := Path(name)) / "resnet18.onnx")
        checks = {
            "latency": latency(folder),
            "calibrate": calibrate(folder, device),
            "favour": favour(folder),
        }
        for text, is_met in (each for check in wanted for each in checks[check]):
            print(f"{text}: {'met' if is_met else 'MISSED'}", flush=True)
            missed += not is_met
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
