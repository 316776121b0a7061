"""Choosing between candidates that are about as quick."""

from types import SimpleNamespace

import pytest

from narrowgauge.calibration.runner import speedups_of
from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Timing, Timings, WarmUp
from narrowgauge.quantize.planner import Recipe
from narrowgauge.search.candidates import Candidate, Candidates, Cost
from narrowgauge.search.trials import Assessment


def timings(**milliseconds):
    warm = WarmUp(1, True, 0.001)
    return Timings({name: Timing(((ms,),) * 12, warm) for name, ms in milliseconds.items()})


def test_the_run_off_overrules_a_lucky_first_timing():
    def run_off(sessions, seconds):
        assert list(sessions) == ["lucky", "quick"]
        return timings(lucky=5.25, quick=5.0)

    first = timings(float=10.0, lucky=4.9, quick=5.1, slow=7.0)
    runner = SimpleNamespace(time=lambda sessions: first, run_off=run_off)
    found = speedups_of(runner, dict.fromkeys(["lucky", "quick", "slow"]))
    assert found["quick"].value / found["lucky"].value == pytest.approx(1.05)
    assert found["quick"].value * found["lucky"].value == pytest.approx(10 / 4.9 * 10 / 5.1)
    assert found["slow"].value == pytest.approx(10 / 7)
    assert all(each.faster and each.low <= each.value <= each.high for each in found.values())


def test_a_clear_winner_needs_no_run_off():
    runner = SimpleNamespace(time=lambda sessions: timings(float=10.0, quick=5.0, slow=7.0))
    assert speedups_of(runner, dict.fromkeys(["quick", "slow"]))["quick"].value == 2


@pytest.mark.parametrize(
    ("cost", "error", "quick_is_safe", "wins"),
    [
        (1.01, 0.9, True, True),
        (1.03, 0.2, True, False),
        (1.03, 0.2, False, True),
        (1.03, 0.7, False, False),
        (1.06, 0.2, False, False),
    ],
)
def test_less_error_is_worth_a_little_time_only_in_doubt(cost, error, quick_is_safe, wins):
    def candidate(cost, error, is_safe):
        return Candidate(None, Cost(cost, True), Assessment(error, (), 24), is_safe=is_safe)

    quick, exact = candidate(1, 1, quick_is_safe), candidate(cost, error, True)
    assert (exact.beats(quick), quick.beats(exact)) == (wins, not wins)


@pytest.mark.parametrize(("samples", "is_safe"), [(120, False), (300, True)])
def test_a_few_samples_with_no_changed_answer_leave_doubt(samples, is_safe):
    unchanged = Assessment(0.01, (Estimate(0.0, 0.0),), samples)
    planner = SimpleNamespace(plan=lambda recipe: None)
    trials = SimpleNamespace(assess=lambda plan, is_clear: unchanged)
    candidates = Candidates(planner, trials, "latency", [1.0])
    assert candidates.assess(Recipe(None)).is_safe is is_safe
