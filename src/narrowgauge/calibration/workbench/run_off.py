"""Ranks a model file's candidates by speed: beside float, and then the best among themselves."""

import time
from collections.abc import Mapping
from statistics import geometric_mean

from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.execution.client import WorkerSession
from narrowgauge.measure.timing import Ratio, Timings

_RUN_OFF_ROUNDS = 24
"""A run-off has three times the fewest rounds, which about halves the interval."""
_LONGEST_RUN_OFF = 20.0
"""A run-off takes at most this many seconds.

A slow model's runs vary little, so need fewer rounds.
"""


def speedups_of(
    workbench: Workbench, sessions: Mapping[str, WorkerSession], most_seconds: float
) -> tuple[dict[str, Ratio], bool]:
    """Return each one's speed-up over the quickest float model, and whether it may be stored."""
    if not sessions:
        return {}, False
    stopwatch, timer, deadline = (
        workbench.stopwatch,
        workbench.timer(sessions),
        time.monotonic() + most_seconds,
    )
    speeds = stopwatch.speeds(timer, list(sessions), SECONDS_EACH, most_seconds)
    ratios = {name: speed.ratio for name, speed in speeds.items()}
    may_store = all(
        stopwatch.may_store(speed.timings) and not speed.ratio.in_doubt for speed in speeds.values()
    )
    best = max(ratios.values(), key=lambda ratio: ratio.value)
    close = [name for name, ratio in ratios.items() if ratio.faster and ratio.high > best.low]
    if len(close) < 2:
        return ratios, may_store
    run_seconds = sum(speeds[name].timings[name].median_ms for name in close) / 1000
    wanted = _RUN_OFF_ROUNDS * len(workbench.feeds) * run_seconds
    seconds = min(max(wanted, SECONDS_EACH * len(close)), _LONGEST_RUN_OFF)
    if (left := deadline - time.monotonic()) < seconds:
        return ratios, may_store
    run_off = stopwatch.time(timer, close, seconds / len(close), left)
    reordered = _reordered({name: ratios[name] for name in close}, run_off)
    return ratios | reordered, may_store and stopwatch.may_store(run_off)


def _reordered(ratios: Mapping[str, Ratio], run_off: Timings) -> dict[str, Ratio]:
    """Keep the candidates' common lead over float, and share it out as the run-off did."""
    relative = {name: run_off.ratio(name, next(iter(ratios))).value for name in ratios}
    level = geometric_mean(ratios[name].value / relative[name] for name in ratios)
    values = {name: level * relative[name] for name in ratios}
    return {
        name: Ratio(value, min(ratios[name].low, value), max(ratios[name].high, value))
        for name, value in values.items()
    }
