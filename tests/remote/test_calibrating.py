"""What `calibrate` does on the device, and what it does here."""

import subprocess
from collections import Counter

import numpy as np
import pytest

from narrowgauge import OptionError
from narrowgauge.calibration.workbench.trials import MeasuredTrials
from narrowgauge.calibration.workbench.workload import Workload
from narrowgauge.platforms import onnxruntime
from tests.calibrate.test_search import transformer
from tests.jobs.support import IMAGES
from tests.remote.support import BOARD, calibrated, digest
from tests.support import needs
from tests.support.device import ARM_PYTHON

ROUGHLY = {"metric": "relative-error", "threshold": 60}
ON_ITS_OWN = """
import os, platform, sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy as np, onnxruntime

data, rows = np.load(sys.argv[1]), np.load(sys.argv[2])
x, labels = data["x"][rows], data["labels"][rows]
print(platform.machine())
for model in sys.argv[3:]:
    session = onnxruntime.InferenceSession(model)
    y = np.concatenate([session.run(None, {"x": each[None]})[0] for each in x])
    print(100 * np.mean(y.argmax(axis=1) == labels))
    np.save(f"{model}.npy", y)
"""


@pytest.fixture
def held_out(monkeypatch):
    """The rows of the last holdout."""
    rows, divide = [], Workload.divide

    def noting(*arguments):
        split = divide(*arguments)
        rows[:] = split.holdout
        return split

    monkeypatch.setattr(Workload, "divide", noting)
    return rows


def test_on_emulated_arm_the_holdout_figure_is_that_of_a_script_run_there(
    device, model, data, held_out, tmp_path, monkeypatch
):
    if not ARM_PYTHON.exists():
        needs.lacking("there is no Arm Python; .ci/run has the command")
    # For size no clock decides, and these schemes all have integer kernels.
    monkeypatch.setitem(onnxruntime.ARM.schemes, "size", onnxruntime.ARM.schemes["latency"])
    seen = []

    def noted(found, reference):
        seen.append(found["y"])
        return 1.0

    options = {"metric": ["top1", noted], "threshold": 20, "objective": "size"}
    result = calibrated(model, data, f"{BOARD}{ARM_PYTHON}", **options)
    assert (result.setting.platform, result.on.architecture) == ("arm64", "aarch64")
    assert {"signed" in each.description for each in result.attempts} == {True, False}
    assert [each.executed for each in result.layers if each.has_weights] == ["int8"] * 3

    np.save(tmp_path / "rows.npy", held_out)
    command = ["ssh", "board", ARM_PYTHON, "-", data, tmp_path / "rows.npy", model, result.output]
    done = subprocess.run(command, input=ON_ITS_OWN, capture_output=True, text=True, check=True)
    machine, *scores = done.stdout.split()
    metric = result.metrics[0]
    assert machine == "aarch64"
    assert list(map(float, scores)) == pytest.approx([metric.float_score, metric.score], abs=1e-9)
    assert {e.tobytes() for e in np.load(f"{result.output}.npy")} <= {e.tobytes() for e in seen}


def test_the_device_runs_the_holdout_and_only_probes_of_the_rest(faulty, model, data, held_out):
    result = calibrated(model, data, faulty.address, threshold=20)
    assert (result.verdict, result.speedup) == ("met", pytest.approx(2))
    assert result.setting.platform in ("x86-vnni", "x86-avx2", "arm64")
    assert not any("there" in note for note in result.notes)
    samples = Counter(model for model, _ in set(faulty.take_runs()))
    assert len(held_out) <= samples[digest(model)] <= len(held_out) + 3
    assert len(held_out) < samples[digest(result.output)] < len(held_out) + result.samples.search


def test_a_device_that_favours_another_candidate_gets_that_one(faulty, tmp_path):
    model, ids = transformer(tmp_path)
    usual = calibrated(model, ids, faulty.address, **ROUGHLY)
    others = {each for each, _ in faulty.take_runs()} - {digest(model), digest(usual.output)}
    faulty.strike("quick", [favoured := min(others)])
    result = calibrated(model, ids, faulty.address, run_dir=False, **ROUGHLY)
    assert (digest(result.output), result.speedup) == (favoured, pytest.approx(4))


def test_integers_that_are_wrong_only_on_the_device_are_not_passed(faulty, model, data):
    here = calibrated(model, data, None, threshold=20, objective="size")
    assert here.verdict == "met"
    faulty.strike("differ", "integer")
    result = calibrated(model, data, faulty.address, threshold=20)  # in the same run folder
    assert (result.verdict, result.drop > 90) == ("keep-float", True)
    assert any("the search scored them there" in note for note in result.notes)


def test_a_finalist_that_only_the_device_refuses_gives_way(faulty, model, data, monkeypatch):
    def unprobed(trials, *arguments):  # as are all candidates but the first of their kind
        return trials._scored_beside(trials._workbench.reference, *arguments)

    monkeypatch.setattr(MeasuredTrials, "_scored", unprobed)
    options = {"threshold": 20, "objective": "size", "run_dir": False}
    usual = digest(calibrated(model, data, faulty.address, **options).output)
    faulty.strike("refuse", [usual], "load")
    result = calibrated(model, data, faulty.address, **options)
    assert result.output is None or digest(result.output) != usual
    assert any("no such kernel" in (each.failure or "") for each in result.attempts)


def test_a_holdout_that_another_machine_has_seen_counts_as_used(faulty, model, data):
    options = {"threshold": 20, "objective": "size"}
    calibrated(model, data, None, **options)
    result = calibrated(model, data, faulty.address, **options)
    assert result.holdout_used_before
    assert not any("same settings" in note for note in result.notes)
    assert "Hardware of the controlling machine" in result.to_markdown()


def test_a_float_model_that_differs_is_observed_on_the_device(faulty, model):
    faulty.strike("differ", "any")
    result = calibrated(model, IMAGES, faulty.address, search=False)
    assert any("statistics and the search's scores were taken there" in e for e in result.notes)
    assert max(Counter(model for model, _ in set(faulty.take_runs())).values()) >= 32


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize(
    ("options", "words"),
    [({"platform": "tensorrt"}, "not tensorrt"), ({"scheduler": "tcp://127.0.0.1:1"}, "Give one")],
)
def test_options_that_name_another_place_are_refused(model, data, options, words):
    with pytest.raises(OptionError, match=words):
        calibrated(model, data, BOARD, **options)
