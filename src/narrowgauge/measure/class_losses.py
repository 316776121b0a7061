"""What a mean over all samples hides: a class that clearly loses, and classes never seen."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import scipy  # which loads `special` on first use

from narrowgauge.measure.metric import Metric, Records, any_broken
from narrowgauge.terminal import some

_FALSE_ALARMS = 0.01
"""The chance of naming some class of a model that harms all classes alike."""
_LEAST_RATE = 0.05
"""Classes that are easily confused change this often even where the others hardly do."""
_FEWEST_LOST, _LEAST_SHARE = 3, 0.1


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
