"""`calibrate` as it comes: timed, and isolated. The worker's clock is replaced by a rule."""

import json

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench import trials
from narrowgauge.measure.timing import Ratio
from tests.calibrate.support import normal, outputs, write
from tests.jobs.support import faulty
from tests.support import command

IMAGES = normal(400, 16, 8, 8)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(tmp_path)


def integers_take(share, monkeypatch):
    for name, value in faulty(f"clock:{share}:integer").items():
        monkeypatch.setenv(name, value)


def test_a_faster_model_is_written_with_its_frontier(model, monkeypatch):
    integers_take(0.4, monkeypatch)
    labels = outputs(model, IMAGES)[0].argmax(axis=1)
    result = narrowgauge.calibrate(model, {"x": IMAGES, "labels": labels}, threshold=10)
    assert (result.verdict, result.speedup) == ("met", pytest.approx(2.5))
    assert np.mean(outputs(result.output, IMAGES)[0].argmax(axis=1) != labels) < 0.1
    frontier = json.loads(result.model_dump_json())["frontier"]
    assert [each["threshold"] for each in frontier] == [0.5, 1, 2, 3]
    assert all(each["drop"] <= each["threshold"] and not each["checked"] for each in frontier)
    speeds = [each["speedup"] for each in frontier]
    assert speeds == sorted(speeds)
    assert all(0 < each["size"] <= result.float_size for each in frontier)


def test_a_slower_model_is_not(model, monkeypatch):
    integers_take(1.4, monkeypatch)
    result = narrowgauge.calibrate(model, IMAGES, threshold=10)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert {(each.recipe, each.speedup) for each in result.frontier} == {("float", 1)}


def test_the_frontier_is_shown_as_not_yet_checked(model, monkeypatch, tmp_path):
    integers_take(0.4, monkeypatch)
    np.save(tmp_path / "x.npy", IMAGES)
    flags = "--data", "x.npy", "--threshold", 10, "--report", "r.md", "--verbose"
    said = command.run("calibrate", model, *flags)
    assert "not yet checked" in said.stdout
    assert "not yet checked" in (tmp_path / "r.md").read_text(encoding="utf-8")


def test_a_lead_that_only_the_last_timing_shows_is_taken(model, monkeypatch):
    integers_take(0.8, monkeypatch)
    in_doubt = Ratio(0.98, 0.85, 1.2)
    monkeypatch.setattr(
        trials, "speedups_of", lambda _, all, seconds: (dict.fromkeys(all, in_doubt), False)
    )
    result = narrowgauge.calibrate(model, IMAGES, threshold=10)
    assert (result.verdict, result.speedup) == ("met", pytest.approx(1.25))
