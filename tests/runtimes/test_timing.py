"""The timer against a simulated clock, so that no result depends on the machine."""

import numpy as np
import pytest

from narrowgauge.measure import timing
from narrowgauge.measure.timing import TimingMethod, time_interleaved


class Machine:
    def __init__(self, monkeypatch, seed=0, noise=0.0, slowness=lambda now: 1.0):
        self.now, self._noise, self._slowness = 0.0, noise, slowness
        self._random = np.random.default_rng(seed)
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)

    def job(self, *milliseconds):
        """Takes each of the times in turn, and the last one from then on."""
        times = iter(milliseconds)

        def run():
            jitter = self._random.lognormal(0, self._noise)
            self.now += next(times, milliseconds[-1]) / 1000 * jitter * self._slowness(self.now)

        return run


def test_warm_up_lasts_until_steady_and_is_not_counted(monkeypatch):
    job = Machine(monkeypatch).job(90, 60, 40, 30, 20)
    timed = time_interleaved({"a": job}, TimingMethod(iterations=123))["a"]
    assert (timed.warm_up.steady, timed.warm_up.runs) == (True, 6)
    assert timed.runs == pytest.approx([20] * 123)


def test_equal_jobs_show_no_difference_while_the_machine_drifts(monkeypatch):
    differences = 0
    for seed in range(50):
        machine = Machine(monkeypatch, seed, noise=0.2, slowness=lambda now: 1 + now)
        timings = time_interleaved({"a": machine.job(5), "b": machine.job(5)}, TimingMethod())
        ratio = timings.ratio("a", "b")
        differences += ratio.faster or ratio.slower
        assert timings.noisy
    assert differences <= 1


def test_a_real_difference_is_found_and_lies_in_the_interval(monkeypatch):
    machine = Machine(monkeypatch, noise=0.03)
    timings = time_interleaved({"a": machine.job(5), "b": machine.job(5.5)}, TimingMethod())
    ratio = timings.ratio("a", "b")
    assert 1 < ratio.low < 1.1 < ratio.high
    assert timings.ratio("b", "a").slower
    assert not timings.noisy


def test_too_few_runs_show_nothing(monkeypatch):
    machine = Machine(monkeypatch)
    timings = time_interleaved(
        {"a": machine.job(1), "b": machine.job(2)}, TimingMethod(iterations=3)
    )
    assert not timings.ratio("a", "b").faster
