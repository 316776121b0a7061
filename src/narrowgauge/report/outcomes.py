"""Defines a metric's outcome and its wording, which `calibrate` and `compare` share."""

import math
from collections.abc import Sequence
from typing import Literal

from narrowgauge.document import Record
from narrowgauge.measure.gate import is_over
from narrowgauge.measure.metric import Drop, Metric, Records
from narrowgauge.measure.scores import Scores
from narrowgauge.report import quantities as q
from narrowgauge.report.pages.page import Gauge, Tile
from narrowgauge.report.quantities import score_label

_UNITS = {"points": " points", "percent": "%"}
_LEAST_SHOWN = 0.0005
"""A smaller drop would be printed as 0.000."""


class MetricOutcome(Record):
    """How one metric fared on the held-out samples."""

    name: str
    unit: Literal["points", "percent"]
    threshold: float
    float_score: float
    score: float | None
    """It is None where the outputs were not finite."""
    drop: float
    drop_bound: float
    standard_error: float
    samples_to_settle: int | None
    caveat: str
    guarded: bool = True
    """It is False for a metric that is only shown, whose threshold then means nothing."""
    output: str | None = None
    """The output that it scores, for a model that has several."""

    @property
    def label(self) -> str:
        """Return its name for a sentence or a heading, with any output."""
        label = score_label(self.name)
        return f"{label} of {self.output}" if self.output and " of " not in label else label


def outcome_of(
    metric: Metric, before: Records, after: Records, drop: Drop, threshold: float
) -> MetricOutcome:
    """Build a metric's outcome, with both scores and how many samples would settle it."""
    float_score, score = metric.scores(before, after)
    guarded = math.isfinite(threshold)
    if not guarded:  # JSON has no infinity, so use a threshold that any model is within
        threshold = max(100.0, drop.bound)
    return MetricOutcome(
        name=metric.name,
        unit=metric.unit,
        threshold=threshold,
        float_score=float_score,
        score=score if math.isfinite(score) else None,
        drop=drop.value,
        drop_bound=drop.bound,
        standard_error=drop.standard_error,
        samples_to_settle=metric.samples_to_settle(drop, len(after), threshold),
        caveat=metric.caveat,
        guarded=guarded,
        output=metric.deciding_output(after) if math.isfinite(score) else metric.output,
    )


def outcomes_of(
    scores: Scores, drops: Sequence[Drop], limits: Sequence[float]
) -> list[MetricOutcome]:
    """Return every metric's outcome."""
    rows = zip(scores.pairs(), drops, limits, strict=True)
    return [outcome_of(*pair, drop, limit) for pair, drop, limit in rows]


def binding(outcomes: Sequence[MetricOutcome]) -> MetricOutcome:
    """Return the guard that decides: one that is over, or else the nearest to its threshold."""

    def urgency(outcome: MetricOutcome) -> tuple[bool, float]:
        is_missed = is_over(outcome.drop, outcome.threshold)
        worst = outcome.drop if is_missed else outcome.drop_bound
        return is_missed, worst / (outcome.threshold or 1e-9)

    return max((outcome for outcome in outcomes if outcome.guarded), key=urgency)


def amount(value: float, unit: str) -> str:
    """Format a drop with its unit. One below 0.1 gets a third decimal."""
    digits = 2 if abs(value) >= 0.1 or value == 0 else 3
    return f"{value:.{digits}f}{_UNITS[unit]}"


def change(metric: MetricOutcome) -> str:
    """Say how a metric changed: an accuracy falls, where an error rises."""
    label = metric.label
    if metric.score is None:
        return f"{label} is not finite"
    if metric.drop == 0 or metric.score == metric.float_score:
        return f"{label} is unchanged"
    if abs(metric.drop) < _LEAST_SHOWN:
        return f"{label} is all but unchanged"
    direction = "rises" if metric.score > metric.float_score else "falls"
    judged = "worse" if metric.drop > 0 else "better"
    by = amount(abs(metric.drop), metric.unit)
    if metric.name.partition(" ")[0] == "kl":  # it rises from zero, so not by a share of itself
        return f"by {label}, perplexity rises by about {by}"
    return f"{label} {direction} by {by} ({judged})"


def limit(metric: MetricOutcome) -> str:
    """Format the threshold as a phrase that follows "within" or "over"."""
    return f"the threshold of {metric.threshold:g}{'%' if metric.unit == 'percent' else ''}"


def scores_text(metric: MetricOutcome) -> str:
    """Format the float model's score and the other model's, with an arrow between them."""
    return f"{q.score(metric.float_score)} → {q.score(metric.score)}"


def _gauge(metric: MetricOutcome, gated: bool = True) -> Gauge:
    """Build the page's gauge of a metric's drop."""
    moved = 0 if metric.score is None else metric.score - metric.float_score
    return Gauge(
        metric.label,
        "rise" if moved * metric.drop > 0 else "drop",
        _UNITS[metric.unit],
        metric.drop,
        metric.drop_bound,
        metric.threshold if gated and metric.guarded else None,
    )


def drop_text(metric: MetricOutcome) -> str:
    """Format the drop and its bound for a terminal, in the words of the page's gauge."""
    return _gauge(metric).drop_text


def gauges(metrics: Sequence[MetricOutcome], gated: bool = True) -> list[Gauge]:
    """Build a gauge for each metric. They show a threshold only if `gated` is set."""
    return [_gauge(metric, gated) for metric in metrics]


def score_tiles(metrics: Sequence[MetricOutcome]) -> list[Tile]:
    """Build a tile for each metric's score, with the float model's beneath it."""
    return [Tile(m.label, q.score(m.score), f"float: {q.score(m.float_score)}") for m in metrics]


def speed_tile(speedup: float, before_ms: float | None, after_ms: float | None) -> Tile:
    """Build the tile for the speed-up, with both latencies beneath it."""
    return Tile("Speed-up", f"{speedup:.2f}×", f"{q.number(before_ms)} → {q.number(after_ms)} ms")
