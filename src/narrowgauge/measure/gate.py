"""All that a verdict is measured by: the metrics, and the space in which errors are taken."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from narrowgauge.errors import DataError
from narrowgauge.measure.class_losses import class_notes
from narrowgauge.measure.metric import Metric, Records
from narrowgauge.measure.output_error import OutputError
from narrowgauge.terminal import some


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
                raise DataError(_cannot_be_missed(metric, records, limit))

    def sample_notes(self, pairs: Iterable[tuple[Metric, Records, Records]]) -> list[str]:
        """The classes that clearly lose, and what the samples could not show."""
        rows = list(pairs)
        found = (class_notes(*row, () if row[0].is_further else self.class_names) for row in rows)
        notes = next(filter(None, found), [])
        if idle := [m.name for m, before, _ in rows if m.headroom(before) <= m.limit(None) / 10]:
            notes.append(f"The float model has nothing to lose in {some(idle)} on these samples.")
        return notes


def _cannot_be_missed(metric: Metric, records: Records, limit: float) -> str:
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
