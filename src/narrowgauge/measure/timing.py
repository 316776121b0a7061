"""Times several calls side by side.

They take turns in short rounds, so a slow spell of the machine hits all alike. Each round gives
one median for each, and ratios are taken round by round.
"""

import gc
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median
from time import perf_counter, process_time
from typing import NamedTuple

import numpy as np

from narrowgauge.measure.disturbance import BUSY, Disturbance, disturbances_since, read_load

TimedCall = Callable[[], object]
Clock = Callable[[], float]

CONFIDENCE = 0.99
RESOLUTION = 0.02
"""Two sessions of one model differ by about this much, from where their memory happens to lie."""
NOISY_SPREAD = 0.2
_WORTHWHILE = 1.05 * (1 + RESOLUTION)
"""An interval that ends below this rules out any gain worth having."""

FEWEST_ROUNDS = 8  # the fewest whose extremes bracket the median with that confidence
_PLANNED_ROUNDS = 40
_LONGEST_TURN = 0.05
_MOST_RUNS_IN_A_TURN = 200
_SHORTEST_TURN = 0.002
_STEADY = 0.05

_RUNS_IN_A_BURST = 4


@dataclass(frozen=True)
class Ratio:
    """How many times as fast one is as another, with its interval."""

    value: float
    low: float
    high: float

    @property
    def faster(self) -> bool:
        return self.low > 1

    @property
    def slower(self) -> bool:
        return self.high < 1

    @property
    def in_doubt(self) -> bool:
        """Say whether the interval neither shows a gain nor rules one out."""
        return not self.faster and self.high > _WORTHWHILE

    @property
    def favoured(self) -> bool:
        """Say whether it is faster, or more likely so than not where the interval cannot tell."""
        return self.faster or (self.in_doubt and self.value > 1 + RESOLUTION)


class TimingMethod(NamedTuple):
    """How long to time for, and by which clock."""

    seconds: float = 2.0
    """The time for all calls together. Slow ones take longer, since they need eight rounds."""
    iterations: int | None = None
    """If given, each call is made exactly this often instead."""
    exhaust: bool = False
    """Whether to use all the time. Otherwise quick calls finish early."""
    most_seconds: float = math.inf
    """No further round is begun that would end later, however few were made."""
    on_cpu_clock: bool = False
    """Count only the time in which this process ran, which other work hardly changes."""

    @property
    def clock(self) -> Clock:
        return process_time if self.on_cpu_clock else perf_counter


@dataclass(frozen=True)
class WarmUp:
    """How a call was warmed up, and whether its time had settled by then."""

    runs: int
    steady: bool
    seconds_each: float


@dataclass(frozen=True)
class Timing:
    """The milliseconds of each run, round by round."""

    rounds: tuple[tuple[float, ...], ...]
    warm_up: WarmUp
    disturbances: tuple[Disturbance, ...] = ()
    phases: tuple[float, ...] = ()
    """The median milliseconds of each phase, for work that has phases."""

    def per_run(self, runs_in_a_call: int) -> "Timing":
        """Return the timing of one run, where each timed call made several."""
        rounds = tuple(tuple(ms / runs_in_a_call for ms in turn) for turn in self.rounds)
        return replace(self, rounds=rounds)

    @property
    def runs(self) -> list[float]:
        return [run for turn in self.rounds for run in turn]

    @property
    def median_ms(self) -> float:
        return median(self.runs)

    @property
    def mean_ms(self) -> float:
        return fmean(self.runs)

    def percentile(self, percent: float) -> float:
        return float(np.percentile(self.runs, percent))

    @property
    def spread(self) -> float:
        """Return how far the rounds disagree: their middle 80%, relative to the median."""
        low, high = np.percentile([median(turn) for turn in self.rounds], [10, 90])
        return float(high - low) / self.median_ms


class Timings(dict[str, Timing]):
    """The Timing of each call of one interleaved timing, by name."""

    def ratio(self, a: str, b: str) -> Ratio:
        """Return how many times as fast `a` is as `b`, which is above 1 where `a` is faster."""
        pairs = zip(self[a].rounds, self[b].rounds)
        return median_ratio([median(theirs) / median(ours) for ours, theirs in pairs])

    def ratio_of_means(self, a: str, b: str) -> Ratio:
        """Return the same by each round's mean, where a median would show only the usual path."""
        pairs = zip(self[a].rounds, self[b].rounds)
        return median_ratio([fmean(theirs) / fmean(ours) for ours, theirs in pairs])

    @property
    def noisy(self) -> bool:
        return any(timing.spread > NOISY_SPREAD for timing in self.values())

    @property
    def disturbances(self) -> tuple[Disturbance, ...]:
        """List what slowed the machine. All were timed together, so it is the same for each."""
        return next(iter(self.values())).disturbances

    @property
    def busy(self) -> bool:
        return any(disturbance.kind == BUSY for disturbance in self.disturbances)


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """Return the median and its sign-test interval, which assumes nothing about the noise."""
    ordered = sorted(ratios)
    reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(len(ordered)) / 2
    outside = max(0, math.floor((len(ordered) - 1) / 2 - reach))
    low, high = ordered[outside] / (1 + RESOLUTION), ordered[-1 - outside] * (1 + RESOLUTION)
    if len(ordered) < FEWEST_ROUNDS:  # too few to show any difference
        low, high = min(low, 1.0), max(high, 1.0)
    return Ratio(median(ordered), low, high)


def time_interleaved(
    runners: Mapping[str, TimedCall],
    method: TimingMethod,
    advance: Callable[[], None] = lambda: None,
) -> Timings:
    """Time the runners in turns. `advance` is called after each round."""
    load_before, deadline = read_load(), perf_counter() + method.most_seconds
    seconds = min(method.seconds, method.most_seconds)
    share = seconds / len(runners)
    most_warm_up = method.most_seconds / len(runners) / 4
    warm = {
        name: _warm_up(runner, share / 4, most_warm_up, method.clock)
        for name, runner in runners.items()
    }
    turn = min(share / _PLANNED_ROUNDS, _LONGEST_TURN)
    rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in runners}
    order = list(runners)
    shuffle = random.Random(0).shuffle
    sizes = _counted(method.iterations) if method.iterations else _timed(seconds, method.exhaust)
    if perf_counter() + sum(warm_up.seconds_each for warm_up in warm.values()) > deadline:
        # There is no time for a round, so the warm-up must do.
        sizes, rounds = iter(()), {n: [(1000 * w.seconds_each,)] for n, w in warm.items()}
    with _collector_paused():
        for size in sizes:
            round_started = perf_counter()
            shuffle(order)
            for name in order:
                seconds_each = warm[name].seconds_each
                if len(runners) > 1 and seconds_each < _LONGEST_TURN:
                    runners[name]()  # takes the caches back from the one before
                runs = size or _runs_in(turn, seconds_each)
                rounds[name].append(_time(runners[name], runs, method.clock))
            advance()
            if 2 * perf_counter() - round_started > deadline:
                break
    disturbances = disturbances_since(load_before)
    return Timings({n: Timing(tuple(rounds[n]), warm[n], disturbances) for n in runners})


def time_once(runner: TimedCall) -> float:
    """Return the milliseconds of one run."""
    return _time(runner, 1)[0]


def _runs_in(turn: float, seconds_each: float) -> int:
    """Return how many runs fit into one turn."""
    return max(
        1,
        min(
            int(turn / seconds_each), max(_MOST_RUNS_IN_A_TURN, int(_SHORTEST_TURN / seconds_each))
        ),
    )


def _counted(iterations: int) -> Iterator[int | None]:
    """Yield the runs of each round, for a fixed number of iterations."""
    count = min(iterations, _PLANNED_ROUNDS)
    return (iterations // count + (index < iterations % count) for index in range(count))


def _timed(seconds: float, exhaust: bool) -> Iterator[int | None]:
    """Yield None, for a turn of the usual length, until there have been enough rounds."""
    deadline = perf_counter() + seconds
    done = 0
    while done < FEWEST_ROUNDS or (
        perf_counter() < deadline and (exhaust or done < 2 * _PLANNED_ROUNDS)
    ):
        yield None
        done += 1


def _warm_up(runner: TimedCall, seconds: float, most_seconds: float, clock: Clock) -> WarmUp:
    """Run until one batch takes as long as the one before it, or only once if time is short."""
    deadline = perf_counter() + seconds
    (previous,) = _time(runner, 1, clock)
    runs = 1
    if 2 * previous / 1000 > most_seconds:
        return WarmUp(runs, False, previous / 1000)
    while True:
        batch = _time(runner, max(1, min(int(10 / previous), _MOST_RUNS_IN_A_TURN)), clock)
        runs += len(batch)
        current = median(batch)
        steady = abs(current - previous) <= _STEADY * current
        if steady or perf_counter() > deadline:
            return WarmUp(runs, steady, current / 1000)
        previous = current


def _time(runner: TimedCall, count: int, clock: Clock | None = None) -> tuple[float, ...]:
    clock, times = clock or perf_counter, []
    for _ in range(count):
        start = clock()
        runner()
        times.append(clock() - start)
    return tuple(max(seconds, 1e-9) * 1000 for seconds in times)


@contextmanager
def _collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def first_times(runners: Sequence[TimedCall]) -> list[float]:
    """Return for each call the milliseconds of the quicker of two runs."""
    return [min(_time(runner, 2)) for runner in runners]


def runs_per_second(requests: Sequence[TimedCall], seconds: float) -> float:
    """Measure the throughput with each request repeating in its own thread for about `seconds`."""
    few = _RUNS_IN_A_BURST * len(requests)
    seconds_each = time_once(in_parallel(requests, few)) / 1000 / few
    total = max(_RUNS_IN_A_BURST, round(seconds / seconds_each / len(requests))) * len(requests)
    return 1000 * total / time_once(in_parallel(requests, total))


def in_parallel(requests: Sequence[TimedCall], total: int) -> TimedCall:
    """Return a call that shares `total` runs among the requests, and waits for them."""
    pool = ThreadPoolExecutor(len(requests))  # its threads end when the runner is let go

    def work(request: TimedCall, tickets: Iterator[int]) -> None:
        for _ in tickets:
            request()

    def burst() -> None:
        tickets = iter(range(total))
        try:
            for future in [pool.submit(work, request, tickets) for request in requests]:
                future.result()
        finally:
            deque(tickets, maxlen=0)  # so that an interruption leaves no more to do

    return burst
