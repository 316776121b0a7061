"""The Gate: the metrics that a model is judged by, and the rules that give its verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import count
from typing import Any, Literal, NamedTuple

import scipy  # which loads `special` on first use

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.measure.checks import Check, room_for_error, worst_failure
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Drop, Metric, Records, any_broken
from narrowgauge.measure.output_error import OutputError
from narrowgauge.measure.scores import Row, Scores
from narrowgauge.terminal import some

_ROUNDING = 1e-9
"""A drop of exactly the threshold, such as 3 of 300, is within it."""

_FALSE_ALARMS = 0.01
"""The chance of naming some class of a model that harms all classes alike."""
_LEAST_RATE = 0.05
"""Classes that are easily confused change this often even where the others hardly do."""
_FEWEST_LOST, _LEAST_SHARE = 3, 0.1
_GUARDS_EACH_CLASS = "worst-class"
"""With this metric, the user has set each class a threshold of their own."""


@dataclass(frozen=True)
class Gate:
    """The metrics that a verdict is measured by."""

    metrics: Sequence[Metric]
    _: KW_ONLY
    notes: Sequence[str] = ()
    """Sentences on how the metrics were chosen."""
    class_names: Sequence[str] = ()
    stand_ins: bool = False
    """The metrics guard the outputs' roles, for want of labels and of a choice by the user."""

    def limits(self, threshold: float | None) -> tuple[float, ...]:
        """Return the drop that is allowed in each metric."""
        return tuple(metric.limit(threshold) for metric in self.metrics)

    def limits_at(self, threshold: float) -> tuple[float, ...]:
        """Return the limits that would hold if the first metric had this threshold."""
        return threshold, *(metric.limit(threshold) for metric in self.metrics[1:])

    def has_threshold(self, threshold: float | None) -> bool:
        """Say whether the user gave a threshold, for all metrics or for any."""
        return threshold is not None or any(metric.threshold is not None for metric in self.metrics)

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

    def objection(
        self,
        scores: Scores,
        drops: Sequence[Drop],
        checks: Sequence[Check],
        limits: Sequence[float],
    ) -> str | None:
        """Return what turns a model down although its drops may be within their limits."""
        values = [drop.value for drop in drops]
        return self.lost_class(scores, limits) or self.failed_check(checks, values, limits)

    def failed_check(
        self, checks: Sequence[Check], drops: Sequence[float] | None, limits: Sequence[float]
    ) -> str | None:
        """Return the objection of the worst check that fails, given the drops if they are known."""
        room = room_for_error(self.metrics, drops, limits) if drops else math.inf
        failure = worst_failure(checks, room)
        return failure.objection if failure else None

    def lost_class(self, scores: Scores, limits: Sequence[float]) -> str | None:
        """Return the objection to a model that clearly loses some class, which a mean can hide."""
        if any(metric.name.startswith(_GUARDS_EACH_CLASS) for metric in self.metrics):
            return None
        for (metric, before, after), limit in zip(scores.pairs(), limits, strict=True):
            if losses := lost_classes(metric, before, after, limit / 100, scores.groups):
                names = () if metric.is_further else self.class_names
                listed = some(
                    f"{_named(loss.number, names)}, from {loss.before}/{loss.total} to "
                    f"{loss.after}/{loss.total}"
                    for loss in losses
                )
                truth = "right answers" if metric.needs_labels else "the float model's answers"
                lost = "a class" if len(losses) == 1 else "some classes"
                return f"It loses {lost}, counting {truth}: {listed}."
        return None

    def sample_notes(self, scores: Scores) -> list[str]:
        """Say what the samples could not show."""
        float_records = [(metric, before) for metric, before, _ in scores.pairs()]
        unseen = (_unseen_classes(metric, records) for metric, records in float_records)
        notes = list(filter(None, unseen))[:1]
        idle = [
            metric.name
            for metric, records in float_records
            if metric.headroom(records) <= metric.limit(None) / 10 < math.inf
        ]
        if idle:
            notes.append(f"The float model has nothing to lose in {some(idle)} on these samples.")
        return notes


@dataclass(frozen=True)
class TensorGate(Gate):
    """The Gate of a model whose outputs are compared as tensors."""

    error: OutputError
    key: Any = None
    """A cache key for all that decides the records beside the samples, or None if the user's code
    has a part.
    """

    def row(self, sample: Sample, outputs: Outputs, expected: Outputs) -> Row:
        """Score one sample's outputs beside the float model's."""
        return Row(
            [metric.observe(sample, expected, expected) for metric in self.metrics],
            [metric.observe(sample, outputs, expected) for metric in self.metrics],
            *self.error.measure(sample, outputs, expected),
        )


def cannot_be_missed(metric: Metric, records: Records, limit: float) -> str:
    """Return the message for a threshold that even a ruined model would be within."""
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
    """Say whether a drop, or its bound, is over a threshold. NaN counts as over."""
    return not drop <= limit + _ROUNDING


def judge(
    drops: Sequence[Drop], limits: Sequence[float], strict: bool
) -> Literal["met", "inconclusive"] | None:
    """Return the verdict that these drops allow, or None where the finalist is turned down.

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
    """Return a sort key: the verdict first, and then how far the worst drop is over its limit."""
    pairs = zip(drops, limits, strict=True)
    over = max((drop.bound if strict else drop.value) - limit for drop, limit in pairs)
    return ("met", "inconclusive", None).index(judge(drops, limits, strict)), over


class ClassLoss(NamedTuple):
    """How many of a class's samples each model got right."""

    number: int
    total: int
    before: int
    after: int


def lost_classes(
    metric: Metric,
    before: Records,
    after: Records,
    allowed_rate: float,
    groups: Sequence[int] | None,
) -> list[ClassLoss]:
    """List the classes that lose far more than the others and than allowed, the worst first."""
    if any_broken(after):
        return []
    wanted, found_before, found_after = (Counter[int]() for _ in range(3))
    groups_with_loss: dict[int, list[int]] = defaultdict(list)
    rows = zip(map(metric.hits, before), map(metric.hits, after), groups or count(), strict=False)
    for float_hits, hits, group in rows:
        if float_hits and hits:
            wanted.update(float_hits.wanted)
            found_before.update(float_hits.found)
            found_after.update(hits.found)
            for number in Counter(float_hits.found) - Counter(hits.found):
                groups_with_loss[number].append(group)
    lost, losses = found_before - found_after, []
    classes_tested = sum(total >= _FEWEST_LOST for total in found_before.values())
    for number, missing in lost.items():
        had = found_before[number]
        # The objects of one image, and the samples of one group, are often lost together. So a
        # group counts once, unless most of the class is gone.
        losing = groups_with_loss[number] if 2 * missing > had else set(groups_with_loss[number])
        if missing < _LEAST_SHARE * had or min(missing, len(losing)) < _FEWEST_LOST:
            continue
        # The median, since other classes may be lost too.
        rates = sorted(
            lost[other] / total for other, total in found_before.items() if other != number
        )
        usual_rate = rates[(len(rates) - 1) // 2] if rates else 0.0
        rate = min(1.0, max(_LEAST_RATE, usual_rate, allowed_rate))
        if classes_tested * scipy.special.bdtrc(missing - 1, had, rate) < _FALSE_ALARMS:
            losses.append(ClassLoss(number, wanted[number], had, found_after[number]))
    return sorted(losses, key=lambda loss: (loss.after / loss.before, -loss.before))


def _unseen_classes(metric: Metric, records: Records) -> str | None:
    """Return a note if the samples hold no more than half of the model's classes."""
    all_hits = list(filter(None, map(metric.hits, records)))
    classes = all_hits[0].classes if all_hits else None
    seen = {number for hits in all_hits for number in hits.wanted}
    if not classes or 2 * len(seen) > classes:
        return None
    return (
        f"The scored samples hold only {len(seen):,} of the model's {classes:,} classes, so the "
        "others were not checked."
    )


def _named(index: int, names: Sequence[str]) -> str:
    return f"class {index}" + (f" ({names[index]})" if 0 <= index < len(names) else "")
