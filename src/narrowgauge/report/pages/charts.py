"""Describes charts as plain data, which the page's script draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from narrowgauge.report import quantities as q

Place: TypeAlias = float | tuple[float, float] | None
"""A position on an axis: one value, a span, or None for the whole axis."""

_MOST_RUNS = 1500


class Mark(NamedTuple):
    """One dot, bar or box."""

    x: Place
    y: Place
    text: str = ""
    """The text that is shown on hovering."""


@dataclass(frozen=True)
class Series:
    """Marks that share a name, a shape and a colour."""

    name: str
    shape: Literal["bar", "box", "dot", "line"]
    colour: str
    """A CSS variable, so that it follows the theme."""
    marks: Sequence[Mark]
    radius: float = 4


@dataclass(frozen=True)
class Axis:
    """One axis of a chart."""

    title: str = ""
    suffix: str = ""
    most: float | None = None
    """The axis never reaches past this value."""
    names: Sequence[str] = ()
    """The labels of positions 0, 1, 2 and so on, from the top."""


@dataclass(frozen=True)
class Chart:
    """One chart of a page."""

    title: str
    caption: str
    series: Sequence[Series]
    x: Axis
    y: Axis
    height: int = 260
    selects_layers: bool = False
    """Whether its x axis counts the layers, so that a click selects one."""


def around(place: int) -> tuple[float, float]:
    """Return the span of a bar that is centred on a position."""
    return place - 0.4, place + 0.4


def latencies(runs: Mapping[str, Sequence[float]], caption: str = "") -> Chart | None:
    """Chart a row for each model, with a dot for each run and a box for the quartiles."""
    if not runs:
        return None
    series, jitter = [], np.random.default_rng(0)
    for position, times in enumerate(runs.values()):
        shown = np.quantile(times, np.linspace(0, 1, min(len(times), _MOST_RUNS)))
        low, median, high = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
        dots = [Mark(float(ms), round(position + jitter.uniform(-0.25, 0.25), 2)) for ms in shown]
        box = [
            Mark(x, around(position), f"median {q.number(median)} ms")
            for x in ((low, high), median)
        ]
        colour = "--accent" if position else "--muted"
        series += [Series("", "dot", colour, dots, radius=1.5), Series("", "box", colour, box)]
    # A few stalled runs would squeeze all the others into a line.
    end = 2.5 * max(float(np.quantile(times, 0.75)) for times in runs.values())
    caption = f"A dot for each run, and a box around the middle half. {caption}".strip()
    axes = Axis(suffix=" ms", most=end), Axis(names=[*runs])
    return Chart("Latency", caption, series, *axes, height=40 + 60 * len(runs))


def ranking(title: str, caption: str, values: Mapping[str, float], suffix: str = "") -> Chart:
    """Chart horizontal bars, from the top in the order of `values`."""
    bars = [
        Mark((0, value), around(position), f"{name}: {q.number(value)}{suffix}")
        for position, (name, value) in enumerate(values.items())
    ]
    series, axes = [Series("", "bar", "--accent", bars)], (Axis("", suffix), Axis(names=[*values]))
    return Chart(title, caption, series, *axes, height=40 + 26 * len(values))
