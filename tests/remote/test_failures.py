"""Links that drop, devices that restart, and candidates that take too much."""

import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from narrowgauge import OptionError
from narrowgauge.execution.remote import link, sending, worker
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.machine import RemoteMachine
from narrowgauge.runtimes.contract import LoadOptions
from tests.calibrate.test_search import transformer
from tests.conformance.test_streams import as_variable, in_numpy, sequences
from tests.jobs.support import record_runs
from tests.remote.support import BOARD, Faulty, calibrated, digest
from tests.support.device import bare_python

ROUGHLY = {"metric": "relative-error", "threshold": 60, "run_dir": False}
IN_A_MESSAGE = 32
QUICK_TO_LEAVE = """
import sys

def hurry(event, arguments):
    if supervisor := event == "os.fork" and sys.modules["narrowgauge.device.supervisor"]:
        supervisor.SILENCE = 4

sys.addaudithook(hurry)
"""


def test_cut_at_ten_moments_each_rerun_finishes_and_redoes_nothing(
    device, faulty, model, data, tmp_path, monkeypatch
):
    monkeypatch.setattr(worker, "SECONDS_TO_RETURN", 0)
    here = record_runs(monkeypatch)

    def calibrate(name):
        return calibrated(model, data, faulty.address, threshold=20, run_dir=tmp_path / name)

    first = calibrate("whole")
    expected, everything = (digest(first.output), first.drop, first.speedup), device.link.sent
    whole, observed, moments = Counter(faulty.take_runs()), here.count("probe"), random.Random(0)
    greeting = len(sending.program())
    for number in range(10):
        shutil.rmtree(device.cache)
        here.clear()
        share = (number + moments.random()) / 10
        device.link.mend(greeting + share * 0.98 * (everything - greeting), stays_down=True)
        with pytest.raises(OptionError, match=r"run the same command again|Cannot connect"):
            calibrate(f"cut{number}")
        device.wait_until_idle()
        before = Counter(faulty.take_runs())
        device.link.mend()
        result = calibrate(f"cut{number}")
        assert (digest(result.output), result.drop, result.speedup) == expected
        assert here.count("probe") == observed
        # Only a message whose answer never came is run again, beside the float model's two probes.
        again = before + Counter(faulty.take_runs()) - whole
        assert max(again.values(), default=0) <= 2
        assert max(Counter(each for each, _ in again).values(), default=0) <= IN_A_MESSAGE + 3


def test_a_link_that_comes_back_costs_nothing(device, faulty, model, data):
    first = calibrated(model, data, faulty.address, threshold=20, run_dir=False)
    expected, everything = digest(first.output), device.link.sent
    device.link.mend(everything * 0.7)
    result = calibrated(model, data, faulty.address, threshold=20, run_dir=False)
    assert (digest(result.output), result.drop, device.link.cuts) == (expected, first.drop, 1)
    assert ["dropped" in each for each in result.on.warnings if "link" in each] == [True]


@pytest.mark.parametrize(
    ("what", "when", "options", "words"),
    [
        ("exhaust", "load", {}, "for want of memory"),
        ("hang", 40, {"candidate_timeout": 2}, "gave no answer for 2 s"),
        ("reboot", "load", {}, "dropped each time that this model ran"),
    ],
)
def test_a_candidate_that_takes_the_device_down_costs_only_itself(
    faulty, tmp_path, what, when, options, words
):
    model, ids = transformer(tmp_path)
    best = digest(calibrated(model, ids, faulty.address, **ROUGHLY).output)
    faulty.strike(what, [best], when)
    result = calibrated(model, ids, faulty.address, **ROUGHLY, **options)
    assert (result.verdict, digest(result.output) != best) == ("met", True)
    assert {words in each.failure for each in result.attempts if each.failure} == {True}


def test_a_stream_gets_its_state_back_after_a_drop(device, tmp_path):
    steps = sequences(1)[0]
    with closing(RemoteMachine(Address.parse(BOARD), 2**30)) as machine:
        session = machine.runtime("openvino").load(as_variable(tmp_path), LoadOptions())
        session.run({"x": steps[4:5]})
        found = [session.run({"x": steps[:1]})["y"], session.resume({"x": steps[1:2]})["y"]]
        device.link.cut()
        found += [session.resume({"x": each[None]})["y"] for each in steps[2:]]
    np.testing.assert_allclose(np.concatenate(found), in_numpy(steps), atol=1e-4)


def test_both_ends_notice_a_link_that_falls_silent(device, model, tmp_path, monkeypatch):
    (tmp_path / "hurry.py").write_text(QUICK_TO_LEAVE)
    python = bare_python(tmp_path / "python", first=tmp_path / "hurry.py")
    x = {"x": np.zeros((1, 16, 8, 8), np.float32)}
    with closing(RemoteMachine(Address.parse(f"{BOARD}{python}"), 2**30)) as machine:
        session = machine.runtime("onnxruntime").load(model, LoadOptions())
        expected = session.run(x)["y"]
        device.link.is_silent = True
        device.wait_until_idle()
        monkeypatch.setattr(link, "_SILENCE", 3)
        assert (session.run(x)["y"] == expected).all()


def test_a_hung_runtime_does_not_outlive_a_killed_run(device, model, data, tmp_path):
    faulty = Faulty(tmp_path / "python")
    faulty.strike("hang", "any", 2)
    command = [sys.executable, "-m", "narrowgauge", "evaluate", model, "--data", data]
    with subprocess.Popen([*command, "--on", faulty.address]) as client:
        while not faulty.take_runs():
            assert client.poll() is None
            time.sleep(0.05)
        assert len(device.processes()) == 2
        client.send_signal(signal.SIGKILL)
    device.wait_until_idle()
    assert not list(device.scratch.iterdir())
