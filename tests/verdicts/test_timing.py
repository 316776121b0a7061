"""Speed on an idle, a noisy and a busy machine, and within a time budget, for files and folders."""

import numpy as np
import pytest

from narrowgauge.measure.disturbance import THROTTLED, Disturbance
from tests.calibrate.support import calibrated, kernel, normal, write
from tests.support.clock import ModelClock

LENIENT = {"threshold": 30}


@pytest.fixture
def clock(monkeypatch):
    return ModelClock(monkeypatch)


def test_a_quiet_timing_is_confirmed_and_reused(subject, clock):
    first, second = (subject.calibrate(**LENIENT) for _ in range(2))
    assert (first.speedup, first.speed_confirmed) == (pytest.approx(2), True)
    assert "2.00× as fast" in first.summary
    assert (first.reused.timings, second.reused.timings) == (False, True)


def test_float_is_best_only_on_a_quiet_machine(subject, clock):
    clock.share = 1.3
    assert subject.calibrate(**LENIENT, run_dir=False).summary.startswith("Float is best")
    clock.make_busy(stalled="float")  # by the wall clock the slower model now wins
    result = subject.calibrate(**LENIENT)
    assert (result.verdict, result.output) == ("keep-float", None)
    assert result.summary.startswith("Nothing was proven")
    assert any("too busy" in note for note in result.notes)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_busy_machine_still_delivers_the_faster_model(subject, clock, threads):
    clock.make_busy(stalled="quantized")
    result = subject.calibrate(**LENIENT, threads=threads)
    assert (result.output, result.speed_confirmed) == (subject.output, False)
    assert result.speedup == pytest.approx(2)
    assert "as fast as" not in result.summary
    assert any("too busy" in note for note in result.notes)


@pytest.mark.parametrize("trouble", ["busy", "noisy", "throttled"])
def test_a_disturbed_timing_is_never_reused(subject, clock, trouble):
    if trouble == "throttled":
        clock.disturbances = (Disturbance(THROTTLED, "it is hot"),)
    else:
        getattr(clock, f"make_{trouble}")()
    subject.calibrate(**LENIENT)
    clock.make_idle()
    again = subject.calibrate(**LENIENT)
    assert (again.reused.timings, again.speed_confirmed) == (False, True)
    assert again.speedup == pytest.approx(2)


def test_a_wide_interval_is_timed_again(subject, clock, capsys, monkeypatch):
    from narrowgauge.progress import Progress

    def noisy_for_a_while(progress, text):
        if text.startswith("Timing the finalist") and not spells:
            spells.append(clock.make_noisy(until=clock.wall + 8))

    spells = []
    monkeypatch.setattr(Progress, "note", noisy_for_a_while)
    result = subject.calibrate(**LENIENT)
    assert spells
    assert (result.output, result.speed_confirmed) == (subject.output, True)


@pytest.mark.parametrize(("float_seconds", "is_cut"), [(0.02, False), (0.4, True), (1.0, True)])
def test_a_time_budget_is_kept_and_the_holdout_is_cut_last(subject, clock, float_seconds, is_cut):
    clock.float_seconds = float_seconds
    result = subject.calibrate(**LENIENT, time_budget=80)
    assert clock.wall <= 88
    assert result.output == subject.output
    assert any("cut the holdout" in note for note in result.notes) == is_cut


BRANCHING = """g (float[1,64] x, bool[1] hard) => (float[1,64] y) {
    h = MatMul(x, w)
    y = If(hard) <then_branch = a () => (float[1,64] p) { p = MatMul(h, v) },
                  else_branch = b () => (float[1,64] q) { q = Identity(h) }> }"""


def test_the_latency_of_a_model_with_a_branch_is_a_mean_over_samples(tmp_path, clock):
    clock.float_seconds, clock.weigh = 0.001, lambda inputs: 9 if inputs["hard"][0] else 1
    model = write(tmp_path, BRANCHING, {"w": kernel(64, 64), "v": kernel(64, 64, seed=3)})
    data = {"x": normal(200, 64), "hard": (np.arange(200) % 2 == 0)[:, None]}
    result = calibrated(model, data, platform="host", **LENIENT)
    assert result.float_latency_ms == pytest.approx(5, abs=1.5)


def test_samples_are_timed_at_their_own_lengths(tmp_path, clock):
    clock.float_seconds, clock.weigh = 0.0001, lambda inputs: inputs["x"].shape[1]
    model = write(
        tmp_path,
        "g (float[1,t,64] x) => (float[1,t,64] y) { y = MatMul(x, w) }",
        {"w": kernel(64, 64)},
    )
    lengths = [4, 4, 4, 100] * 25
    data = [normal(length, 64, seed=seed) for seed, length in enumerate(lengths)]
    result = calibrated(model, data, platform="host", **LENIENT)
    assert result.float_latency_ms == pytest.approx(np.mean(lengths) / 10, rel=0.35)
    assert result.holds_for == ("x of up to 100×64",)
