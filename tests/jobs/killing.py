"""Calibrates in FOLDER, then kills the same run at random moments and runs it again.

Each run is a fork of this process, which has done the imports and has no threads.
"""

import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest

from narrowgauge.api.calibrate import calibrate
from narrowgauge.execution.entries import read_entry
from narrowgauge.formats.onnx.quantizing import source  # noqa: F401
from narrowgauge.measure import timing
from narrowgauge.measure.open_axes import PROBED
from narrowgauge.quantize import rounding  # noqa: F401
from tests.jobs.support import of_candidates, record_runs

folder, kills = Path(sys.argv[1]), int(sys.argv[2])
timing.NOISY_SPREAD, timing.disturbances_since = math.inf, lambda before: ()  # so all are kept
timing.Ratio.in_doubt = False
tempfile.gettempdir()  # its first call writes a trial file, which a kill could leave


def start(place):
    if child := os.fork():
        return child
    runs = record_runs(pytest.MonkeyPatch())
    result = calibrate(
        folder / "model.onnx",
        folder / "data.npz",
        threshold=3,
        objective="size",
        threads=1,
        timing_iterations=8,
        isolate=False,
        run_dir=place / "runs",
        output=place / "out.onnx",
    )
    (place / "told.json").write_text(json.dumps([len(of_candidates(runs)), result.speedup]))
    return os._exit(0)


def finish(place):
    """The runs of candidates that it took, and the speed-up."""
    assert os.waitpid(start(place), 0)[1] == 0
    return json.loads((place / "told.json").read_text())


def with_recorded_timings(name):
    (folder / name / "runs").mkdir(parents=True)
    for entry in (folder / "first/runs").glob("timings-*"):
        shutil.copy(entry, folder / name / "runs")
    return folder / name


def processor_seconds(child):
    return int(Path(f"/proc/{child}/schedstat").read_text().split()[0]) / 1e9


_, speedup = finish(folder / "first")
before = sum(os.times()[2:4])
whole, _ = finish(with_recorded_timings("whole"))
seconds, trials = sum(os.times()[2:4]) - before, []
for number in range(kills):
    place = with_recorded_timings(f"killed{number}")
    moment, child = seconds * (number + random.Random(number).random()) / kills, start(place)
    while not (ended := os.waitpid(child, os.WNOHANG)[0]) and processor_seconds(child) < moment:
        time.sleep(0.002)
    if not ended:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    output = place / "out.onnx"
    left = output.read_bytes() if output.exists() else None
    saved = sum(len(read_entry(each)) for each in place.glob("runs/scores-*.entry"))
    saved += (PROBED + 1) * len(list(place.glob("runs/batches-*.entry")))  # alone, and together
    runs, its_speedup = finish(place)
    trials.append(
        {
            "killed": not ended,
            "saved": saved,
            "redone": saved + runs - whole,
            "same": (output.read_bytes(), its_speedup)
            == ((folder / "first/out.onnx").read_bytes(), speedup),
            "partial": left not in (None, output.read_bytes()),
            "litter": [each.name for each in place.glob(".*")],
        }
    )
print(json.dumps(trials))
