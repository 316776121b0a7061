"""Devices that misbehave, and the job that is run on them."""

import hashlib
import json
from pathlib import Path

import narrowgauge
from tests.support.device import bare_python

BOARD = "ssh://board"
QUICKLY = {"threads": 1, "isolate": False, "timing_iterations": 8, "progress": False}


class Faulty:
    """The board, with a Python in which `faults.py` is at work."""

    def __init__(self, folder):
        self._folder = folder
        first, before = Path(__file__).with_name("faults.py"), f"export FAULTS={folder}"
        self.address = f"{BOARD}{bare_python(folder, ('numpy', 'onnxruntime'), before, first)}"
        self.strike(None, [])

    def strike(self, what, which, when=None):
        fault = {"what": what, "which": which, "when": when}
        (self._folder / "fault.json").write_text(json.dumps(fault))

    def take_runs(self):
        """The digests of the model and the sample, for each run since this was last asked."""
        file = self._folder / "runs.txt"
        runs = (
            [tuple(line.split()) for line in file.read_text().splitlines()] if file.exists() else []
        )
        file.unlink(missing_ok=True)
        return runs


def calibrated(model, data, on, **options):
    options = {"output": model.with_name("out.onnx"), **QUICKLY, **options}
    return narrowgauge.calibrate(model, data, on=on, **options)


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()
