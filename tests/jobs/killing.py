"""Calibrates in FOLDER, then kills the same run at evenly spread moments and runs it again.

A moment is a count of operations on the run's files, so no clock decides what a kill leaves.
Each run is a fork of this process, which has done the imports and has no threads.
"""

import json
import math
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from narrowgauge.api.calibrate import calibrate
from narrowgauge.execution.entries import read_entry
from narrowgauge.formats.onnx.quantizing import source  # noqa: F401
from narrowgauge.measure import timing
from narrowgauge.measure.open_axes import PROBED
from narrowgauge.quantize import rounding  # noqa: F401
from tests.jobs.support import of_candidates, record_runs

FILE_OPERATIONS = ("open", "os.rename", "os.remove")

folder, kills = Path(sys.argv[1]), int(sys.argv[2])
timing.NOISY_SPREAD, timing.disturbances_since = math.inf, lambda before: ()  # so all are kept
timing.Ratio.in_doubt = False
tempfile.gettempdir()  # its first call writes a trial file, which a kill could leave


def count_file_operations(place, fatal):
    """Return a list that grows with each one. The process dies before the one of this number."""
    operations = []

    def note(event, arguments):
        if event in FILE_OPERATIONS and str(arguments[0]).startswith(str(place)):
            if len(operations) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            operations.append(event)

    sys.addaudithook(note)
    return operations


def start(place, fatal=None):
    if child := os.fork():
        return child
    operations = count_file_operations(place, fatal)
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
    told = [len(of_candidates(runs)), result.speedup, len(operations)]
    (place / "told.json").write_text(json.dumps(told))
    return os._exit(0)


def finish(place):
    """The runs of candidates that it took, the speed-up, and the operations on files."""
    assert os.waitpid(start(place), 0)[1] == 0
    return json.loads((place / "told.json").read_text())


def with_recorded_timings(name):
    (folder / name / "runs").mkdir(parents=True)
    for entry in (folder / "first/runs").glob("timings-*"):
        shutil.copy(entry, folder / name / "runs")
    return folder / name


_, speedup, _ = finish(folder / "first")
whole, _, moments = finish(with_recorded_timings("whole"))
trials = []
for number in range(kills):
    place = with_recorded_timings(f"killed{number}")
    _, status = os.waitpid(start(place, (moments - 1) * number // (kills - 1)), 0)
    output = place / "out.onnx"
    left = output.read_bytes() if output.exists() else None
    saved = sum(len(read_entry(each)) for each in place.glob("runs/scores-*.entry"))
    saved += (PROBED + 1) * len(list(place.glob("runs/batches-*.entry")))  # alone, and together
    runs, its_speedup, _ = finish(place)
    trials.append(
        {
            "killed": os.WIFSIGNALED(status),
            "saved": saved,
            "redone": saved + runs - whole,
            "same": (output.read_bytes(), its_speedup)
            == ((folder / "first/out.onnx").read_bytes(), speedup),
            "partial": left not in (None, output.read_bytes()),
            "litter": [each.name for each in place.glob(".*")],
        }
    )
print(json.dumps(trials))
