"""A small job, and ways to watch it and to make it fail."""

import os
from pathlib import Path

import numpy as np

from narrowgauge.runtimes.onnxruntime.adapter import OnnxSession
from tests.calibrate.support import normal, outputs, write

IMAGES = normal(240, 16, 8, 8)
FLAGS = ("--data", "data.npz", "--platform", "x86-avx2", "--threads", 1, "--progress", "none")
_OF_THE_RUN = {"seconds", "notes", "next_step", "reused", "holdout_used_before", "output", "plan"}


def write_job(folder):
    model = write(folder)
    np.savez(folder / "data.npz", x=IMAGES, labels=outputs(model, IMAGES)[0].argmax(axis=1))
    return model


def findings(result):
    """All that must not depend on how or where the work was done."""
    return result.model_dump(exclude=_OF_THE_RUN), result.output.read_bytes()


def faulty(fault):
    """The variables that switch faults/sitecustomize.py on."""
    paths = [str(Path(__file__).with_name("faults")), os.environ.get("PYTHONPATH")]
    return {"FAULT": fault, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def record_runs(monkeypatch):
    """The folder of the model at each run in this process: `probe`, or a candidate's digest."""
    runs, run = [], OnnxSession.run

    def recording(session, inputs):
        if not session.native.get_session_options().enable_profiling:
            runs.append(session._model.parent.name)
        return run(session, inputs)

    monkeypatch.setattr(OnnxSession, "run", recording)
    return runs


def of_candidates(runs):
    return [each for each in runs if len(each) == 64]
