"""Runs at the start of a device's Python, and makes its ONNX Runtime act as a file says.

`fault.json` has `what`, `which` and `when`. `which` lists the SHA-256 of the models at fault, or is
`integer` or `any`. `when` is `load`, or the number of the run. Each run is noted in `runs.txt`.
The clock is simulated: a float model takes 1 ms, an integer one 0.5, and a `quick` one 0.25.
"""

import hashlib
import json
import os
import signal
import time
from pathlib import Path

os.environ.update(OPENBLAS_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
import onnxruntime

FOLDER = Path(os.environ["FAULTS"])
clock = [0.0]
time.perf_counter = lambda: clock[0]


def strike(what):
    if what == "reboot":
        os.killpg(0, signal.SIGKILL)
    if what == "exhaust":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "refuse":
        raise RuntimeError("no such kernel")
    if what == "hang":
        time.sleep(600)


class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *arguments, **options):
        super().__init__(model, *arguments, **options)
        content = Path(model).read_bytes() if isinstance(model, str) else model
        self.digest, self.count = hashlib.sha256(content).hexdigest(), 0
        self.is_integer = b"Quantize" in content
        fault = json.loads((FOLDER / "fault.json").read_text())
        which = fault["which"]
        is_at_fault = which == "any" or (which == "integer" and self.is_integer)
        self.what = fault["what"] if is_at_fault or self.digest in which else None
        self.when = fault["when"]
        if self.when == "load":
            strike(self.what)

    def run(self, names, inputs, *arguments):
        self.count += 1
        clock[0] += (0.25 if self.what == "quick" else 0.5 if self.is_integer else 1) / 1000
        if self.count == self.when:
            strike(self.what)
        sample = hashlib.sha256(b"".join(each.tobytes() for each in inputs.values())).hexdigest()
        with (FOLDER / "runs.txt").open("a") as file:
            print(self.digest, sample, file=file)
        outputs = super().run(names, inputs, *arguments)
        return [-each if self.what == "differ" else each for each in outputs]


onnxruntime.InferenceSession = Session
