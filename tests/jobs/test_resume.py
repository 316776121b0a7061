"""The run folder: what is reused, what must not be, and what may go wrong with it."""

import os
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import narrowgauge
from narrowgauge.execution import entries
from narrowgauge.execution.run_folder import RunFolder
from narrowgauge.measure.boxes import Detections
from tests.calibrate.support import calibrated, classifier_weights, kernel, write
from tests.jobs.support import FLAGS, IMAGES, findings, of_candidates, record_runs
from tests.support import needs
from tests.support.command import refusal, run, run_json


def test_a_second_run_scores_nothing_and_finds_the_same(model, data, monkeypatch):
    runs = record_runs(monkeypatch)
    first = calibrated(model, data, threshold=3)
    assert of_candidates(runs)
    assert (first.holdout_used_before, first.reused.scores) == (False, False)
    expected = findings(first)
    runs.clear()
    moved = shutil.copy(data, data.with_name("moved.npz"))
    second = calibrated(model, moved, threshold=3)
    assert findings(second) == expected
    assert of_candidates(runs) == []
    assert "probe" not in runs
    assert second.holdout_used_before
    assert "only with these same settings" in second.notes[-1]


def test_a_new_threshold_reuses_scores_and_tells_of_the_holdout(model, data):
    calibrated(model, data, threshold=20)
    second = calibrated(model, data, threshold=3)
    assert second.reused.statistics
    assert second.reused.scores
    assert "by an earlier run with other settings" in second.notes[-1]
    assert findings(second) == findings(calibrated(model, data, threshold=3, run_dir=False))


@pytest.mark.parametrize("changed", ["weights", "sample", "label", "metric", "seed"])
def test_what_has_changed_is_not_reused(model, data, changed):
    stored, options = dict(np.load(data)), {"threshold": 20, "force": True}
    calibrated(model, stored, **options)
    if changed == "weights":
        write(model.parent, weights=classifier_weights() | {"b3": np.zeros(10, np.float32)})
    elif changed == "sample":
        stored["x"][:, 0, 0, 0] += 0.1
    elif changed == "label":
        stored["labels"][::5] = 0
    else:
        options |= {"metric": "top5"} if changed == "metric" else {"seed": 1}
    again = calibrated(model, stored, **options)
    assert not again.reused.scores
    assert again.reused.statistics == (changed in ("label", "metric"))
    assert findings(again) == findings(calibrated(model, stored, run_dir="none", **options))


def test_a_users_metric_is_always_run_on_the_outputs_that_were_kept(model, monkeypatch):
    def near(found, reference):
        return np.abs(found["y"] - reference["y"]).max() < float(os.environ["MARGIN"])

    def outcome(margin, **options):
        monkeypatch.setenv("MARGIN", margin)
        return calibrated(model, IMAGES, metric=near, threshold=99, **options)

    loose, tight = outcome("100"), outcome("0.15")
    assert (loose.reused.scores, tight.reused.scores) == (False, True)
    assert loose.drop == 0 < tight.drop
    assert findings(tight) == findings(outcome("0.15", run_dir="none"))


def test_a_users_preprocessing_is_known_by_what_it_gives(tmp_path, monkeypatch):
    def scaled(image):
        return np.asarray(image, np.float32) / float(os.environ["SCALE"])

    text = "net (float[1, 3, 8, 8] x) => (float[1, 32, 6, 6] y) { y = Conv (x, w) }"
    model = write(tmp_path, text, {"w": kernel(32, 3, 3, 3)})
    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)) for _ in range(40)]

    def reused(scale):
        monkeypatch.setenv("SCALE", scale)
        return calibrated(model, images, preprocess=scaled, threshold=20).reused

    assert [reused(scale).scores for scale in ("255", "255", "100")] == [False, True, False]


def test_an_entry_gives_back_what_it_was_given(tmp_path):
    found = Detections(np.ones((0, 4)), np.float32([1, np.inf]), np.arange(6).reshape(2, 3).T)
    value = {"array": [(None, True, np.float32(0.1), -np.inf, "é")], "found": found}
    with (tmp_path / "entry").open("wb") as file:
        entries.write_entry(file, value)
    assert repr(entries.read_entry(tmp_path / "entry")) == repr(value)


def test_damaged_entries_are_done_again(model, data, run_dir, caplog):
    expected, rng = findings(calibrated(model, data, threshold=3)), random.Random(0)
    for damage in (
        lambda content, at: content[:at],
        lambda content, at: content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :],
        lambda content, at: content.replace(b'"value"', b'"other"', 1),
    ):
        for entry in sorted(run_dir.glob("*.entry"))[rng.randrange(2) :: 2]:
            content = entry.read_bytes()
            entry.write_bytes(damage(content, rng.randrange(len(content))))
        caplog.clear()
        assert findings(calibrated(model, data, threshold=3)) == expected
        assert caplog.text.count("is damaged") == 1


def test_the_folder_stays_within_its_limit_and_drops_the_least_used(tmp_path):
    cache = RunFolder(tmp_path, limit=4000).cache()
    for number in range(3):
        cache.within(number).put("scores", np.zeros(1000, np.uint8))
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    cache.within(0).get("scores")
    for number, size in ((3, 1000), (4, 1000), (5, 5000)):
        cache.within(number).put("scores", np.zeros(size, np.uint8))
    assert [n for n in range(6) if cache.within(n).get("scores") is not None] == [0, 3, 4]
    assert sum(each.stat().st_size for each in tmp_path.iterdir()) <= 4000


def test_clearing_removes_only_what_runs_wrote(model, data, run_dir):
    calibrated(model, data, threshold=20, run_dir_limit="30K")
    assert 0 < sum(each.stat().st_size for each in run_dir.iterdir()) <= 30 * 1024
    (run_dir / "mine.entry").write_text("keep")
    assert run_json("clear-runs")["files"] > 1
    assert [each.name for each in run_dir.iterdir()] == ["mine.entry"]
    with pytest.raises(narrowgauge.OptionError, match="switched off"):
        narrowgauge.clear_runs("none")


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is elsewhere")
def test_it_is_in_the_users_cache_by_default(model, data, monkeypatch, tmp_path):
    monkeypatch.delenv("NARROWGAUGE_RUN_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    calibrated(model, data, search=False)
    assert list(tmp_path.glob("cache/narrowgauge/runs/statistics-*.entry"))


def test_two_runs_share_a_folder(model, data):
    command = [sys.executable, "-m", "narrowgauge", "calibrate", model, *FLAGS, "-th", 3]
    both = [
        subprocess.Popen(list(map(str, command)), cwd=model.parent, stderr=subprocess.PIPE)
        for _ in range(2)
    ]
    for process in both:
        complaint = process.communicate()[1]
        assert process.returncode == 0
        # If both deliver at the same moment, the second goes beside the first.
        assert not complaint or b"So model_i8.new.onnx was written" in complaint
    alone = calibrated(model, data, threshold=3, run_dir=False)
    assert model.with_name("model_i8.onnx").read_bytes() == alone.output.read_bytes()
    assert findings(calibrated(model, data, threshold=3))[0] == findings(alone)[0]


@pytest.mark.skipif(os.name != "posix", reason="needs permission bits")
def test_read_only_folders(model, data, run_dir):
    command = [sys.executable, "-m", "narrowgauge", "calibrate", model, *FLAGS, "--no-search"]
    if os.getuid() == 0:  # root must give up its right to write anywhere
        setpriv = shutil.which("setpriv") or needs.lacking("setpriv is not installed")
        command = [setpriv, "--bounding-set=-dac_override", *command]

    def attempt(*more):
        words = list(map(str, [*command, *more]))
        return subprocess.run(words, cwd=model.parent, capture_output=True, text=True, check=False)

    run_dir.chmod(0o555)
    done = attempt()
    assert (done.returncode, done.stderr.count("Cannot write to the run folder")) == (0, 1)
    expected = calibrated(model, data, search=False, run_dir=False).output
    assert model.with_name("model_i8.onnx").read_bytes() == expected.read_bytes()
    done = attempt("--output", run_dir / "out.onnx")
    assert done.returncode == 2
    assert "is not a writable folder" in done.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_full_disk(model, data, run_dir):
    """A limit on the size of files makes writes fail midway, as a full disk does."""
    import resource

    def room(size):
        limit = resource.RLIMIT_FSIZE, (size, size)
        return {"cwd": model.parent, "preexec_fn": lambda: resource.setrlimit(*limit)}

    before = set(model.parent.iterdir())
    assert "TMPDIR" in refusal("calibrate", model, *FLAGS, **room(20_000))
    assert set(model.parent.iterdir()) == before
    done = run("calibrate", model, *FLAGS, "-th", 20, **room(100_000))  # too little for statistics
    assert (done.returncode, done.stderr.count("Cannot write to the run folder")) == (0, 1)
    assert not list(run_dir.glob("*.part"))
    expected = calibrated(model, data, threshold=20, run_dir=False).output
    assert model.with_name("model_i8.onnx").read_bytes() == expected.read_bytes()


def test_a_disk_that_fills_up_under_the_output(model, data, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = set(model.parent.iterdir())
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(narrowgauge.OptionError, match="No space left"):
            calibrated(model, data, threshold=20)
    assert set(model.parent.iterdir()) == before
    assert calibrated(model, data, threshold=20).reused.scores
