"""The verdict: the metrics and the space of errors that it is measured by, and what drops say."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import scipy  # which loads `special` on first use

from narrowgauge.errors import DataError
from narrowgauge.measure.metric import Drop, Metric, Records, any_broken
from narrowgauge.measure.output_error import OutputError
from narrowgauge.terminal import some

_ROUNDING = 1e-9
"""A drop of exactly the threshold, such as 3 of 300, is within it."""

_FALSE_ALARMS = 0.01
"""The chance of naming some class of a model that harms all classes alike."""
_LEAST_RATE = 0.05
"""Classes that are easily confused change this often even where the others hardly do."""
_FEWEST_LOST, _LEAST_SHARE = 3, 0.1


@dataclass(frozen=True)
class Gate:
    metrics: Sequence[Metric]
    error: OutputError
    notes: Sequence[str] = ()
    """On how the metrics were chosen."""
    class_names: Sequence[str] = ()
    stand_ins: bool = False
    """The metrics guard the outputs' roles, for want of labels and of a choice by the user."""
    key: Any = None
    """What decides the records, beside the samples. None where the user's code has a part."""

    def limits(self, threshold: float | None) -> tuple[float, ...]:
        """The drop allowed in each metric."""
        return tuple(metric.limit(threshold) for metric in self.metrics)

    def has_threshold(self, threshold: float | None) -> bool:
        """Whether the user gave one, for all metrics or for any."""
        return threshold is not None or any(each.threshold is not None for each in self.metrics)

    def check_plausible(self, references: Sequence[Records]) -> None:
        """Stop where the float model scores near chance: no drop could be seen from there."""
        for metric, records in zip(self.metrics, references, strict=True):
            if doubt := metric.doubt(records):
                raise DataError(doubt)

    def check_missable(self, references: Sequence[Records], limits: Sequence[float]) -> None:
        """Stop where even a ruined model would be within a threshold."""
        rows = list(zip(self.metrics, references, limits, strict=True))
        vacuous = [row for row in rows if row[0].headroom(row[1]) <= row[2]]
        # A guard that we added ourselves may be idle, as long as another is not.
        if self.stand_ins and len(vacuous) < len(rows):
            return
        for metric, records, limit in vacuous:
            if self.stand_ins or not metric.is_further:
                raise DataError(cannot_be_missed(metric, records, limit))

    def sample_notes(self, pairs: Iterable[tuple[Metric, Records, Records]]) -> list[str]:
        """The classes that clearly lose, and what the samples could not show."""
        rows = list(pairs)
        found = (class_notes(*row, () if row[0].is_further else self.class_names) for row in rows)
        notes = next(filter(None, found), [])
        if idle := [m.name for m, before, _ in rows if m.headroom(before) <= m.limit(None) / 10]:
            notes.append(f"The float model has nothing to lose in {some(idle)} on these samples.")
        return notes


def cannot_be_missed(metric: Metric, records: Records, limit: float) -> str:
    """The message for a threshold that even a ruined model would be within."""
    room = max(0.0, metric.headroom(records))
    unit = " points" if metric.unit == "points" else "%"
    advice = "lower the threshold"
    if room < 20:
        wrong = "the labels, --class-map and " if metric.needs_labels else "the samples and "
        advice = f"check {wrong}the preprocessing, or choose another --metric"
    return (
        f"The threshold of {limit:g} cannot be missed: the float model's {metric.name} is "
        f"{metric.score(records):.3g} on these samples, so even a ruined model would lose only "
        f"{room:.3g}{unit}. That would prove nothing, so {advice}."
    )


def is_over(drop: float, limit: float) -> bool:
    """The one test of a drop, or of its bound, against a threshold."""
    return not drop <= limit + _ROUNDING


def judge(
    drops: Sequence[Drop], limits: Sequence[float], strict: bool
) -> Literal["met", "inconclusive"] | None:
    """None where the finalist is turned down.

    `met` needs every bound to hold, so guarding several metrics takes no further correction.
    """
    if any(drop.is_broken for drop in drops):
        return None
    pairs = list(zip(drops, limits, strict=True))
    if not any(is_over(drop.bound, limit) for drop, limit in pairs):
        return "met"
    if not strict and not any(is_over(drop.value, limit) for drop, limit in pairs):
        return "inconclusive"
    return None


def badness(drops: Sequence[Drop], limits: Sequence[float], strict: bool) -> tuple[int, float]:
    """Orders results by their verdict, and then by how far they are over a limit."""
    pairs = zip(drops, limits, strict=True)
    over = max((drop.bound if strict else drop.value) - limit for drop, limit in pairs)
    return ("met", "inconclusive", None).index(judge(drops, limits, strict)), over


class ClassLoss(NamedTuple):
    number: int
    total: int
    before: int
    after: int


def lost_classes(metric: Metric, before: Records, after: Records) -> list[ClassLoss]:
    """The classes that lose far more than the others' rate would explain, the worst first."""
    if any_broken(after):
        return []
    total, was, now = (Counter[int]() for _ in range(3))
    for one, other in zip(map(metric.hits, before), map(metric.hits, after), strict=True):
        if one and other:
            total.update(one.wanted)
            was.update(one.found)
            now.update(other.found)
    lost, found = was - now, []
    tested = sum(count >= _FEWEST_LOST for count in was.values())
    for index, count in lost.items():
        if count >= max(_FEWEST_LOST, _LEAST_SHARE * was[index]):
            # The median, since other classes may be lost too.
            rates = sorted(lost[each] / was[each] for each in was if each != index) or [0.0]
            rate = max(_LEAST_RATE, rates[(len(rates) - 1) // 2])
            if tested * scipy.special.bdtrc(count - 1, was[index], rate) < _FALSE_ALARMS:
                found.append(ClassLoss(index, total[index], was[index], now[index]))
    return sorted(found, key=lambda each: (each.after / each.before, -each.before))


def class_notes(metric: Metric, before: Records, after: Records, names: Sequence[str]) -> list[str]:
    """Sentences on both, for the result."""
    notes = []
    if lost := lost_classes(metric, before, after):
        listed = some(
            f"{_named(each.number, names)}, from {each.before}/{each.total} to "
            f"{each.after}/{each.total}"
            for each in lost
        )
        truth = "right answers" if metric.needs_labels else "the float model's answers"
        remedy = " --metric worst-class guards each class." * bool(_class_count(metric, before))
        opening = "One class clearly loses" if len(lost) == 1 else "Some classes clearly lose"
        notes.append(f"{opening}, counting {truth}: {listed}.{remedy}")
    seen = {each for hits in map(metric.hits, before) if hits for each in hits.wanted}
    if (classes := _class_count(metric, before)) and 2 * len(seen) <= classes:
        notes.append(
            f"The scored samples hold only {len(seen):,} of the model's {classes:,} classes, so "
            "the others were not checked."
        )
    return notes


def _class_count(metric: Metric, records: Records) -> int | None:
    hits = metric.hits(records[0])
    return hits.classes if hits else None


def _named(index: int, names: Sequence[str]) -> str:
    return f"class {index}" + (f" ({names[index]})" if 0 <= index < len(names) else "")
