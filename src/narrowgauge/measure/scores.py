"""One model's results beside the float model's, sample by sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from narrowgauge.measure.metric import Drop, Estimate, Metric
from narrowgauge.measure.output_error import mean_error, sqnr


class Row(NamedTuple):
    """What one sample showed. Each list has a record for each metric."""

    float_records: list[Any]
    records: list[Any]
    error: float
    """Noise power over signal power, or a language model's KL divergence per token."""
    signal: float = 0.0
    noise: float = 0.0
    """The energy of the outputs and of their error, where they are tensors."""


@dataclass
class Scores:
    """The rows of the first `count` samples of a set."""

    metrics: Sequence[Metric]
    groups: Sequence[int] | None = None
    """Each sample's group. Samples of one group are one piece of evidence."""
    rows: list[Row] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.rows)

    @property
    def group_count(self) -> int:
        return self.count if self.groups is None else len(set(self.groups[: self.count]))

    @property
    def errors(self) -> list[float]:
        return [row.error for row in self.rows]

    @property
    def error(self) -> float:
        return mean_error(self.errors)

    @property
    def sqnr_db(self) -> float | None:
        """Return the SQNR of all outputs together, or None where no energy was measured."""
        signal, noise = sum(row.signal for row in self.rows), sum(row.noise for row in self.rows)
        return sqnr(signal, noise) if signal or noise else None

    def pairs(self) -> Iterator[tuple[Metric, list[Any], list[Any]]]:
        """Yield each metric with the float model's records and the other model's."""
        for index, metric in enumerate(self.metrics):
            float_records = [row.float_records[index] for row in self.rows]
            yield metric, float_records, [row.records[index] for row in self.rows]

    def estimates(self) -> tuple[Estimate, ...]:
        """Return a quick guess at each drop, to steer a search."""
        return tuple(metric.estimate(before, after) for metric, before, after in self.pairs())

    def drops(self, alpha: float) -> tuple[Drop, ...]:
        """Return each drop, with a bound that the true one exceeds with probability `alpha`."""
        return tuple(
            metric.drop(before, after, alpha, self.groups) for metric, before, after in self.pairs()
        )
