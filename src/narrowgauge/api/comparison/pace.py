"""Timing the two models in turns."""

from collections.abc import Mapping
from functools import partial

from narrowgauge.api.comparison.ports import Twin
from narrowgauge.api.comparison.sides import Side
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import Timings, time_interleaved, time_once
from narrowgauge.runtimes.contract import to_time
from narrowgauge.runtimes.integer_ports import as_stored

_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 400, 0.1, 2.0


def timed_side_by_side(
    reference: Side, other: Side, twin: Twin, inputs: Mapping[str, Array]
) -> Timings:
    """Under the names `float` and `other`."""
    stored = as_stored(other.session.inputs, twin.feed(inputs))
    runners = {
        "float": partial(to_time(reference.session), inputs),
        "other": partial(to_time(other.session), stored),
    }
    seconds = _RUNS * time_once(runners["float"]) / 1000
    return time_interleaved(runners, min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS))
