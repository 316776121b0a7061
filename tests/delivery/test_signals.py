"""A signal at any moment leaves the old model and plan, or the new pair."""

import signal
import subprocess
import sys

import pytest

from tests.support.kinds import contents

# It writes a folder or an IR with its plan, and gets the signal just before its n-th step.
PROGRAM = """
import os, signal, sys
from pathlib import Path
from narrowgauge.delivery import Delivery, Origin, Output

place, text, number, step = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
signal.signal(signal.SIGINT, signal.default_int_handler)

def hook(event, arguments, steps=iter(range(1000))):
    if event in ("os.rename", "os.remove") and next(steps) == step:
        os.kill(os.getpid(), number)

def write(path):
    for file in (path / "a", path / "b") if path.is_dir() else (path, path.with_suffix(".bin")):
        file.write_text(text + file.name)

sys.addaudithook(hook)
output = Output(place, Origin("calibrate", "model"), is_folder=not place.suffix, has_plan=True)
Delivery().deliver(output, write, '{"plan": "%s"}' % text)
"""


def deliver(place, text, number=0, step=-1):
    command = [sys.executable, "-c", PROGRAM, place, text, number, step]
    # With its output captured, this waits for the guard too.
    return subprocess.run(list(map(str, command)), capture_output=True, check=False).returncode


@pytest.mark.parametrize("name", ["out", "out.xml"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_at_each_step_leaves_one_whole_pair(tmp_path, name, number):
    assert deliver(tmp_path / name, "new") == 0
    new, seen = contents(tmp_path), []
    for step in range(9):
        assert deliver(tmp_path / name, "old") == 0
        old = contents(tmp_path)
        deliver(tmp_path / name, "new", number, step)
        assert contents(tmp_path) in (old, new)
        seen.append(contents(tmp_path) == old)
    assert seen[:5] == [True] * 5
    assert not seen[-1]
