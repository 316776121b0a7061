"""Timing several things side by side.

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
from dataclasses import dataclass
from statistics import NormalDist, fmean, median
from time import perf_counter

import numpy as np

Runner = Callable[[], object]

CONFIDENCE = 0.99
RESOLUTION = 0.02
"""Two sessions of one model differ by about this much, from where their memory happens to lie."""
NOISY_SPREAD = 0.2

_FEWEST_ROUNDS = 8  # the fewest whose extremes bracket the median with that confidence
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


@dataclass(frozen=True)
class WarmUp:
    runs: int
    steady: bool
    seconds_each: float


@dataclass(frozen=True)
class Timing:
    """The milliseconds of each run, round by round."""

    rounds: tuple[tuple[float, ...], ...]
    warm_up: WarmUp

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
        """How far the rounds disagree: their middle 80%, relative to the median."""
        low, high = np.percentile([median(turn) for turn in self.rounds], [10, 90])
        return float(high - low) / self.median_ms


class Timings(dict[str, Timing]):
    def ratio(self, a: str, b: str) -> Ratio:
        """How many times as fast `a` is as `b`: above 1 where `a` takes less time."""
        pairs = zip(self[a].rounds, self[b].rounds, strict=True)
        return median_ratio([median(theirs) / median(ours) for ours, theirs in pairs])

    @property
    def noisy(self) -> bool:
        return any(timing.spread > NOISY_SPREAD for timing in self.values())


def median_ratio(ratios: Sequence[float]) -> Ratio:
    """The median and its sign-test interval, which assumes nothing about the noise."""
    ordered = sorted(ratios)
    reach = NormalDist().inv_cdf((1 + CONFIDENCE) / 2) * math.sqrt(len(ordered)) / 2
    outside = max(0, math.floor((len(ordered) - 1) / 2 - reach))
    low, high = ordered[outside] / (1 + RESOLUTION), ordered[-1 - outside] * (1 + RESOLUTION)
    if len(ordered) < _FEWEST_ROUNDS:  # too few to show any difference
        low, high = min(low, 1.0), max(high, 1.0)
    return Ratio(median(ordered), low, high)


def time_interleaved(
    runners: Mapping[str, Runner],
    seconds: float = 2.0,
    *,
    iterations: int | None = None,
    exhaust: bool = False,
    advance: Callable[[], None] = lambda: None,
) -> Timings:
    """Time the runners for about `seconds` in all, or exactly `iterations` times each.

    Slow runners overrun, since eight rounds are always made. Quick ones finish early, unless
    `exhaust` is set. `advance` is called after each round.
    """
    share = seconds / len(runners)
    warm = {name: _warm_up(runner, share / 4) for name, runner in runners.items()}
    turn = min(share / _PLANNED_ROUNDS, _LONGEST_TURN)
    rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in runners}
    order = list(runners)
    shuffle = random.Random(0).shuffle
    with _collector_paused():
        for size in _counted(iterations) if iterations else _timed(seconds, exhaust):
            shuffle(order)
            for name in order:
                each = warm[name].seconds_each
                if len(runners) > 1 and each < _LONGEST_TURN:
                    runners[name]()  # takes the caches back from the one before
                rounds[name].append(_time(runners[name], size or _runs_in(turn, each)))
            advance()
    return Timings({name: Timing(tuple(rounds[name]), warm[name]) for name in runners})


def time_once(runner: Runner) -> float:
    """The milliseconds of one run."""
    return _time(runner, 1)[0]


def _runs_in(turn: float, each: float) -> int:
    return max(1, min(int(turn / each), max(_MOST_RUNS_IN_A_TURN, int(_SHORTEST_TURN / each))))


def _counted(iterations: int) -> Iterator[int | None]:
    count = min(iterations, _PLANNED_ROUNDS)
    return (iterations // count + (index < iterations % count) for index in range(count))


def _timed(seconds: float, exhaust: bool) -> Iterator[int | None]:
    deadline = perf_counter() + seconds
    done = 0
    while done < _FEWEST_ROUNDS or (
        perf_counter() < deadline and (exhaust or done < 2 * _PLANNED_ROUNDS)
    ):
        yield None
        done += 1


def _warm_up(runner: Runner, seconds: float) -> WarmUp:
    """Run until one batch takes as long as the one before it."""
    deadline = perf_counter() + seconds
    previous = time_once(runner)
    runs = 1
    while True:
        batch = _time(runner, max(1, min(int(10 / previous), _MOST_RUNS_IN_A_TURN)))
        runs += len(batch)
        current = median(batch)
        steady = abs(current - previous) <= _STEADY * current
        if steady or perf_counter() > deadline:
            return WarmUp(runs, steady, current / 1000)
        previous = current


def _time(runner: Runner, count: int) -> tuple[float, ...]:
    times = []
    for _ in range(count):
        start = perf_counter()
        runner()
        times.append(perf_counter() - start)
    return tuple(max(each, 1e-9) * 1000 for each in times)


@contextmanager
def _collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def first_times(runners: Sequence[Runner]) -> list[float]:
    """For each, the milliseconds of the quicker of two runs."""
    return [min(_time(each, 2)) for each in runners]


def runs_per_second(requests: Sequence[Runner], seconds: float) -> float:
    """Each request runs in a thread of its own, again and again, for about `seconds`."""
    few = _RUNS_IN_A_BURST * len(requests)
    each = time_once(in_parallel(requests, few)) / 1000 / few
    total = max(_RUNS_IN_A_BURST, round(seconds / each / len(requests))) * len(requests)
    return 1000 * total / time_once(in_parallel(requests, total))


def in_parallel(requests: Sequence[Runner], total: int) -> Runner:
    """A runner that shares `total` runs among the requests, and waits for them."""
    pool = ThreadPoolExecutor(len(requests))  # its threads end when the runner is let go

    def work(request: Runner, tickets: Iterator[int]) -> None:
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
