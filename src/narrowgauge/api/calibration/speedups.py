"""Timing candidates beside the float model, with a run-off between the quickest."""

from collections.abc import Mapping
from statistics import geometric_mean

from narrowgauge.api.calibration.bench import Bench, rival_in
from narrowgauge.jobs.host import HostedSession
from narrowgauge.measure.timing import Ratio, Timings

_SEEMS_FASTER = 1.04
_CLOSE = 1.08
"""A first timing can put candidates this far apart in the wrong order."""
_RUN_OFF_ROUNDS = 24
_RUN_OFF_SECONDS = (2.0, 20.0)


def speedups_of(bench: Bench, sessions: Mapping[str, HostedSession]) -> dict[str, Ratio]:
    """Against the quickest way to run the float model."""
    if not sessions:
        return {}
    timings = bench.time(sessions)
    ratios = _against_float(timings, sessions)
    best = max(each.value for each in ratios.values())
    # Float must not win by noise.
    if best > _SEEMS_FASTER and not any(each.faster for each in ratios.values()):
        hopeful = {name: sessions[name] for name in sessions if ratios[name].value > 1}
        return ratios | _against_float(bench.time(hopeful, effort=4), hopeful)
    close = [name for name, each in ratios.items() if each.faster and each.value * _CLOSE > best]
    if len(close) < 2:
        return ratios
    wanted = _RUN_OFF_ROUNDS * sum(timings[name].median_ms for name in close) / 1000
    seconds = min(max(wanted, _RUN_OFF_SECONDS[0]), _RUN_OFF_SECONDS[1])
    run_off = bench.run_off({name: sessions[name] for name in close}, seconds)
    return ratios | _reordered({name: ratios[name] for name in close}, run_off)


def _against_float(timings: Timings, sessions: Mapping[str, HostedSession]) -> dict[str, Ratio]:
    return {name: timings.ratio(name, rival_in(timings)) for name in sessions}


def _reordered(ratios: Mapping[str, Ratio], run_off: Timings) -> dict[str, Ratio]:
    """Together they keep their lead over float, and the run-off shares it out."""
    relative = {name: run_off.ratio(name, next(iter(ratios))).value for name in ratios}
    level = geometric_mean(ratios[name].value / relative[name] for name in ratios)
    values = {name: level * relative[name] for name in ratios}
    return {
        name: Ratio(value, min(ratios[name].low, value), max(ratios[name].high, value))
        for name, value in values.items()
    }
