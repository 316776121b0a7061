"""Both models' scores on the same samples, and the verdict on them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from narrowgauge.data.samples import Sample
from narrowgauge.measure.gate import Gate, badness, is_over, judge
from narrowgauge.measure.inference import Outputs, Runnable, fixed_batch, infer
from narrowgauge.measure.metric import Drop, Metric
from narrowgauge.measure.output_error import sqnr
from narrowgauge.measure.timing import Ratio
from narrowgauge.report.gallery import Collector
from narrowgauge.report.outcomes import MetricOutcome, change, limit, outcome_of

Verdict = Literal["met", "inconclusive", "keep-float", "unchecked"]

NOISY = "The machine was busy during timing, so the times are less certain."
ALPHA = 0.05


def paired(
    reference: Runnable, other: Runnable, samples: Iterable[Sample], batch_size: int = 1
) -> Iterator[tuple[Sample, Outputs, Outputs]]:
    """Each sample with the other model's outputs and the float model's."""
    expected = infer(reference, samples)
    while batch := list(islice(expected, max(batch_size, fixed_batch(reference.inputs) or 1))):
        found = infer(other, [sample for sample, _ in batch], batch_size)
        for (sample, wanted), (_, outputs) in zip(batch, found, strict=True):
            yield sample, outputs, wanted


class Scoring:
    """Both models' records at one batch size."""

    def __init__(
        self, gate: Gate, threshold: float | None, groups: Sequence[int], batch_size: int
    ) -> None:
        self.batch_size = batch_size
        self._gate, self._groups = gate, groups
        self._limits, self._is_gate = gate.limits(threshold), gate.has_threshold(threshold)
        self._before: list[list[Any]] = [[] for _ in gate.metrics]
        self._after: list[list[Any]] = [[] for _ in gate.metrics]
        self._signal = self._noise = 0.0

    def add_all(
        self,
        results: Iterable[tuple[Sample, Outputs, Outputs]],
        collector: Collector | None,
        advance: Callable[[], None],
    ) -> None:
        for sample, outputs, expected in results:
            for metric, before, after in self.pairs():
                before.append(metric.observe(sample, expected, expected))
                after.append(metric.observe(sample, outputs, expected))
            _, signal, noise = self._gate.error.measure(sample, outputs, expected)
            self._signal, self._noise = self._signal + signal, self._noise + noise
            if collector:
                collector.compare(sample, outputs, expected)
            advance()
        self._gate.check_plausible(self._before)
        if self._is_gate:
            self._gate.check_missable(self._before, self._limits)

    def pairs(self) -> Iterator[tuple[Metric, list[Any], list[Any]]]:
        return zip(self._gate.metrics, self._before, self._after, strict=True)

    @property
    def sqnr_db(self) -> float | None:
        decibels = sqnr(self._signal, self._noise)
        return decibels if math.isfinite(decibels) else None

    @cached_property
    def _drops(self) -> list[Drop]:
        return [metric.drop(was, now, ALPHA, self._groups) for metric, was, now in self.pairs()]

    def verdict(self, strict: bool) -> Verdict:
        if not self._is_gate:
            return "unchecked"
        return judge(self._drops, self._limits, strict) or "keep-float"

    def badness(self, strict: bool) -> tuple[int, float]:
        return badness(self._drops, self._limits, strict)

    def outcomes(self) -> list[MetricOutcome]:
        rows = zip(self.pairs(), self._drops, self._limits, strict=True)
        return [outcome_of(*pair, drop, allowed) for pair, drop, allowed in rows]


def summary(
    verdict: Verdict, metric: MetricOutcome, speed: Ratio, samples: int, groups: int
) -> str:
    """The headline of a comparison: its speed, its drop, and what the samples prove."""
    pace = "not clearly faster than float"
    if speed.faster:
        pace = f"{speed.value:.2f}× as fast as float"
    elif speed.slower:
        pace = f"slower than float, at {speed.value:.2f}× its speed"
    measured = f"The model is {pace}, and {change(metric)}"
    if verdict == "unchecked":
        return f"{measured}."
    if verdict == "met":
        return f"{measured}: within {limit(metric)}, with 95% confidence."
    if is_over(metric.drop, metric.threshold):
        return f"{measured}: over {limit(metric)}."
    more = f"; about {metric.samples_to_settle:,} would settle it" * bool(metric.samples_to_settle)
    demand = ", as --strict demands" * (verdict == "keep-float")
    grouped = f", in {groups:,} group{'s' * (groups > 1)}," * (groups < samples)
    return (
        f"{measured}: within {limit(metric)}. "
        f"{samples:,} samples{grouped} are too few to prove it{demand}{more}."
    )
