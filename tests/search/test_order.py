"""The order of candidates, and the timings that it rests on."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from narrowgauge.calibration.stopwatch import Stopwatch
from narrowgauge.calibration.workbench.run_off import speedups_of
from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Ratio, Timing, Timings, WarmUp
from narrowgauge.search.candidates import Candidate, is_clearly_within, suspicion
from narrowgauge.search.trials import Assessment, Cost


def timings(**milliseconds):
    warm = WarmUp(1, True, 0.001)
    return Timings({name: Timing(((ms,),) * 12, warm) for name, ms in milliseconds.items()})


def speedups(timer, *names):
    stopwatch = Stopwatch(["float"], None, is_on_cpu=True)
    runner = SimpleNamespace(stopwatch=stopwatch, timer=lambda sessions: timer, feeds=[{}])
    return speedups_of(runner, dict.fromkeys(names), float("inf"))[0]


def test_the_run_off_overrules_a_lucky_first_timing():
    def timer(names, method):
        if "float" in names:
            return timings(float=10.0, lucky=4.95, quick=5.1, slow=7.0)
        assert names == ["lucky", "quick"]
        return timings(lucky=5.25, quick=5.0)

    found = speedups(timer, "lucky", "quick", "slow")
    assert found["quick"].value / found["lucky"].value == pytest.approx(1.05)
    assert found["quick"].value * found["lucky"].value == pytest.approx(10 / 4.95 * 10 / 5.1)
    assert found["slow"].value == pytest.approx(10 / 7)
    assert all(each.faster and each.low <= each.value <= each.high for each in found.values())


def test_a_clear_winner_needs_no_run_off():
    only_once = [timings(float=10.0, quick=5.0, slow=7.0)]
    assert speedups(lambda *_: only_once.pop(), "quick", "slow")["quick"].value == 2


def candidate(cost, error, speedup=None, size=None):
    ratio = speedup and Ratio(speedup, speedup, speedup)
    return Candidate(None, Cost(cost, True, ratio, size), Assessment(error, (), 24))


def test_the_order_of_trials_does_not_pick_the_winner():
    close = [candidate(0.500, 1), candidate(0.508, 0.9), candidate(0.516, 0.8)]
    winners = {min(order, key=lambda each: each.rank) for order in permutations(close)}
    assert winners == {close[0]}


@pytest.mark.parametrize(
    ("cost", "errors", "wins"),
    [
        (1.01, (0.01, 0.001), True),
        (1.03, (0.01, 0.001), False),
        (1.01, (0.01, 0.005), False),
        (1.01, (1e-4, 0), False),
    ],
)
def test_less_error_is_worth_only_a_tie_in_time(cost, errors, wins):
    assert (candidate(cost, errors[1]).rank < candidate(1, errors[0]).rank) is wins


def test_of_two_files_of_one_size_the_faster_wins():
    assert candidate(0.252, 0.01, 1.9, 252).rank < candidate(0.25, 0.001, 1.0, 250).rank


@pytest.mark.parametrize(("samples", "is_clear"), [(48, False), (96, True)])
def test_a_few_samples_with_no_changed_answer_leave_doubt(samples, is_clear):
    unchanged = Assessment(0.01, (Estimate(0.0, 0.0),), samples)
    assert is_clearly_within(unchanged, [1.0]) is is_clear


@pytest.mark.parametrize(
    ("error", "standard_error", "is_suspect"), [(0.2, 2, True), (0.2, 0.2, False), (0.02, 2, False)]
)
def test_very_noisy_outputs_need_a_drop_that_is_clearly_within(error, standard_error, is_suspect):
    seems_fine = Assessment(error, (Estimate(0.0, standard_error),), 36)
    assert (suspicion(seems_fine, [1.0]) > 1) is is_suspect


def test_a_lead_in_doubt_is_timed_again_until_it_is_clear():
    efforts = []

    def timer(names, method):
        efforts.append(method.seconds)
        assert ("clear" in names) == (len(efforts) == 1)
        rounds = [(9.0,)] * 8 + [(11.0,)] * 4 * (len(efforts) < 3)
        warm, count = WarmUp(1, True, 0.001), len(rounds)
        steady = {"float": 10.0, "clear": 5.0}
        found = {name: Timing(((ms,),) * count, warm) for name, ms in steady.items()}
        return Timings({**found, "quick": Timing(tuple(rounds), warm)})

    assert speedups(timer, "clear", "quick")["quick"].faster
    assert efforts == sorted(set(efforts))
    assert len(efforts) == 3
