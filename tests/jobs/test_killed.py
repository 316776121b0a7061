"""SIGKILL and Ctrl-C."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.jobs.support import FLAGS, faulty
from tests.support import needs
from tests.support.command import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and /proc")


@pytest.fixture(autouse=True)
def _interruptible():
    """Under a shell's `&`, SIGINT is ignored, and commands would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_killed_at_twenty_moments_it_redoes_nothing_and_writes_the_same_model(model):
    scratch = model.with_name("scratch")
    scratch.mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "tests.jobs.killing", model.parent, "20"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        check=True,
    )
    trials = json.loads(done.stdout)
    assert all(each["killed"] for each in trials)
    assert len({each["saved"] for each in trials}) > 3
    outcomes = [(t["redone"], t["same"], t["partial"], t["litter"]) for t in trials]
    assert outcomes == [(0, True, False, [])] * 20
    assert list(scratch.iterdir()) == []


def test_ctrl_c_before_there_is_a_candidate_writes_nothing(model):
    before = set(model.parent.iterdir())
    environment = os.environ | faulty("interrupt:20:any")
    done = run("calibrate", model, *FLAGS, cwd=model.parent, env=environment)
    assert done.returncode == 130
    assert "Traceback" not in done.stderr
    assert set(model.parent.iterdir()) == before


def test_ctrl_c_on_the_holdout_leaves_the_best_unchecked_and_the_next_run_goes_on(model):
    command = "calibrate", model, *FLAGS, "-th", 20, "--json"
    # There are fewer than 100 search samples, and more held out.
    done = run(*command, cwd=model.parent, env=os.environ | faulty("interrupt:100:integer"))
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (130, "unchecked")
    unchecked = model.with_name("model_i8.onnx").read_bytes()
    done = run(*command, cwd=model.parent, env=os.environ | faulty("crash:100:integer"))
    assert (done.returncode, json.loads(done.stdout)["verdict"]) == (0, "met")
    assert model.with_name("model_i8.onnx").read_bytes() == unchecked


def test_a_hung_runtime_does_not_outlive_a_killed_run(model, run_dir):
    command = [sys.executable, "-m", "narrowgauge", "calibrate", model, *FLAGS]
    environment = os.environ | faulty("hang:load:integer") | {"TMPDIR": str(model.parent)}
    with psutil.Popen(list(map(str, command)), cwd=model.parent, env=environment) as parent:
        while not list(run_dir.glob("statistics-*.entry")):
            assert parent.poll() is None
            time.sleep(0.05)
        time.sleep(1)
        (child,) = parent.children()
        parent.send_signal(signal.SIGKILL)
    for _ in range(600):
        try:
            if child.status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.05)
    child.kill()
    pytest.fail("the runtime's process is still there")


_DYING = """
import narrowgauge
import os, signal, sys, {library}

{step} = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
options = dict(objective="size", isolate=False, timing_iterations=8)
narrowgauge.calibrate("model.onnx", "data.npz", output=sys.argv[1], **options)
"""


@pytest.mark.parametrize(
    ("step", "output"),
    [
        ("onnxruntime.InferenceSession.end_profiling", "out.onnx"),
        ("openvino.Core.compile_model", "out.xml"),
    ],
)
def test_the_next_run_removes_what_a_kill_left_in_a_runtime_step(model, step, output):
    library = step.partition(".")[0]
    needs.module(library)
    scratch = model.with_name("scratch")
    scratch.mkdir()
    options = {"cwd": model.parent, "env": os.environ | {"TMPDIR": str(scratch)}}
    script = _DYING.format(library=library, step=step)
    killed = subprocess.run([sys.executable, "-c", script, output], check=False, **options)
    assert killed.returncode == -signal.SIGKILL
    assert len(list(scratch.glob("narrowgauge-*"))) == 2
    assert run("calibrate", model, *FLAGS, "--no-search", **options).returncode == 0
    assert list(scratch.iterdir()) == []
