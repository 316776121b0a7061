"""The contract of a metric, and the two ways in which a drop gets its bound."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.bounds import (
    group_terms,
    pseudo_values,
    standard_error,
    typical_size,
    upper_bound,
)
from narrowgauge.measure.inference import Outputs

Records: TypeAlias = Sequence[Any]
Preview: TypeAlias = Sequence[tuple[Sample, Outputs]]
"""A few samples with the float model's outputs, which show what kind of model it is."""
Scorer: TypeAlias = Callable[[Array], float]
"""A function that scores the samples that a mask keeps."""

Groups: TypeAlias = Array
"""Each record's group, counted from 0. Samples of different groups are independent."""

TOTAL_LOSS = 100.0
_FEWEST_TO_SHOW_A_TAIL = 20
"""Fewer samples say nothing about how bad an unseen one could be."""


class Drop(NamedTuple):
    """How much worse than the reference, in the metric's unit, with a one-sided upper bound."""

    value: float
    bound: float
    standard_error: float
    is_broken: bool = False
    """Whether the outputs were not finite, which no threshold allows."""


class Hits(NamedTuple):
    """The classes that one sample holds, and those of them that the model found."""

    wanted: Sequence[int]
    found: Sequence[int]
    classes: int | None = None
    """The number of classes that the model has."""


class Estimate(NamedTuple):
    """A guess at a drop, with its standard error."""

    value: float
    standard_error: float


class Metric(ABC):
    """Keeps a small record of each sample, and compares two models' records pair by pair."""

    name: str
    caveat: str = "It holds for data like these samples."
    unit: Literal["points", "percent"] = "points"
    default_threshold: float = 1.0
    threshold: float | None = None
    """The threshold that the user gave this metric alone, if any."""
    is_further: bool = False
    """Whether it is a default guard beside the main one."""
    output: str | None = None
    """The output that it scores, where the model has several and it reads only one."""
    needs_labels: bool = True
    higher_is_better: bool = True
    noise_exponent: int = 2
    """The noise power in the outputs grows about as this power of the drop."""
    view: Callable[[Sample, Outputs], Outputs] | None = None
    """Picks or makes the outputs to score, where they are not the model's own."""

    def deciding_output(self, records: Records) -> str | None:
        """Name the output that the score of these records comes from, if there are several."""
        return self.output

    def renamed(self, name: str, threshold: float | None = None) -> Self:
        other = copy.copy(self)
        other.name, other.threshold = name, threshold
        return other

    def limit(self, threshold: float | None) -> float:
        """Return the drop that is allowed, given the threshold that was asked for all metrics."""
        if self.threshold is not None:
            return self.threshold
        if threshold is None:
            return self.default_threshold
        # One point of accuracy is little, but one percent of noise is less than 8 bits give.
        is_coarser = self.is_further and self.default_threshold > 1
        return max(threshold, self.default_threshold) if is_coarser else threshold

    def observe(self, sample: Sample, outputs: Outputs, reference_outputs: Outputs) -> Any:
        """Return the record of one sample, or None where the outputs are NaN or infinite."""
        if self.needs_labels and sample.label is None:
            raise DataError(f"{sample.name} has no label, and {self.name} needs one for each.")
        for name, value in reference_outputs.items():
            if value.dtype.kind == "f" and np.isnan(value).any():
                raise DataError(
                    f"The model's output {name!r} is NaN for {sample.name}. "
                    "Check that sample and the preprocessing."
                )
        if outputs is not reference_outputs and is_broken(outputs, reference_outputs):
            return None
        view = self.view or (lambda sample, outputs: outputs)
        reference = view(sample, reference_outputs)
        own = reference if outputs is reference_outputs else view(sample, outputs)
        return self._observe(sample, own, reference)

    def score(self, records: Records) -> float:
        """Return the score of these records. Percentages are from 0 to 100."""
        if any_broken(records):
            return 0.0 if self.higher_is_better else math.inf
        return self._score(records)

    def scores(self, reference_records: Records, records: Records) -> tuple[float, float]:
        """Return the float model's score and the candidate's, between which the drop lies."""
        return self.score(reference_records), self.score(records)

    def drop(
        self,
        reference_records: Records,
        records: Records,
        alpha: float = 0.05,
        groups: Sequence[int] | None = None,
    ) -> Drop:
        """Return the measured drop, and a bound that the true one exceeds with probability `alpha`.

        Samples with the same number in `groups` are one piece of evidence.
        """
        if any_broken(records):
            return Drop(TOTAL_LOSS, TOTAL_LOSS, 0.0, is_broken=True)
        return self._drop(reference_records, records, alpha, _numbered(groups, len(records)))

    def _drop(self, reference: Records, records: Records, alpha: float, groups: Groups) -> Drop:
        losses, worst = self._losses(reference, records, groups)
        if len(losses) < _FEWEST_TO_SHOW_A_TAIL:
            worst = max(worst, TOTAL_LOSS)
        value = float(losses.mean())
        return Drop(value, max(value, upper_bound(losses, worst, alpha)), standard_error(losses))

    def estimate(self, reference_records: Records, records: Records) -> Estimate:
        """Return a quick and steady guess at the true drop, to steer a search.

        It proves nothing.
        """
        if any_broken(records):
            return Estimate(TOTAL_LOSS, 0.0)
        return self._estimate(reference_records, records)

    def samples_to_settle(self, drop: Drop, count: int, threshold: float) -> int | None:
        """Estimate how many samples would bring the bound within the threshold, if any would."""
        if drop.bound <= threshold:
            return count
        room, width = threshold - drop.value, drop.bound - drop.value
        if room <= 0:
            return None
        # The width is noise, which falls as 1/√n, plus the unseen pair, which falls as 1/n.
        noise = min(width, 1.75 * drop.standard_error)
        root = (noise + math.sqrt(noise**2 + 4 * room * (width - noise))) / (2 * room)
        needed = count * root**2
        step = 10 ** max(0, int(math.log10(needed)) - 1)
        return int(math.ceil(needed / step) * step)

    def doubt(self, reference_records: Records) -> str | None:
        """Say why the float model's own score cannot be right, if it is near chance."""
        return None

    def headroom(self, reference_records: Records) -> float:
        """Return the drop of a wholly ruined model. A threshold that high cannot be missed."""
        if self.unit == "percent":
            return math.inf
        score = self._score(reference_records)
        return score if self.higher_is_better else TOTAL_LOSS - score

    def hits(self, record: Any) -> Hits | None:
        """Return the classes that a sample holds and those found, if the metric has classes."""
        return None

    @abstractmethod
    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Any: ...

    @abstractmethod
    def _score(self, records: Records) -> float: ...

    @abstractmethod
    def _losses(self, reference: Records, records: Records, groups: Groups) -> tuple[Array, float]:
        """Return independent terms whose mean is the drop, and the worst possible unseen one."""

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        return mean_of(self._losses(reference, records, np.arange(len(records)))[0])

    def _per_unit(self, reference_score: float) -> float:
        """Return the factor that turns the reference's score minus a candidate's into a drop."""
        sign = 1.0 if self.higher_is_better else -1.0
        if self.unit == "points":
            return sign
        # Against a perfect score of zero, a change is read as a share of one.
        return sign * 100 / (abs(reference_score) or 1.0)


class MeanMetric(Metric):
    """A metric that is the mean of one number for each sample."""

    span: float | None = 100.0
    """The most that one sample's number can change. None takes it from what was seen."""

    def _values(self, records: Records) -> Array:
        return np.asarray(records, np.float64)

    def _score(self, records: Records) -> float:
        return float(self._values(records).mean())

    def _losses(self, reference: Records, records: Records, groups: Groups) -> tuple[Array, float]:
        before, after = self._values(reference), self._values(records)
        level = float(before.mean())
        changes = before - after
        if self.unit == "percent" and level:  # the divisor is measured too, and adds its noise
            changes = changes - changes.mean() * (before - level) / level
        per_unit = self._per_unit(level)
        worst = (self.span or _seen_span(before, after)) * abs(per_unit)
        return group_terms(changes * per_unit, groups, worst)


def _seen_span(before: Array, after: Array) -> float:
    """Estimate from the samples how much an unseen one could change."""
    changes = np.abs(before - after)
    if np.mean(changes > 0) > 0.5:
        return 2 * float(changes.max())
    # Most pairs tie, so the metric moves in steps, and the next step could be a whole one.
    return float(np.ptp(np.concatenate([before, after, [0.0]]))) or 1.0


class SetMetric(Metric):
    """A metric of the whole set, such as AP, whose error is found by the jackknife."""

    continuous: bool = False
    """Whether every sample moves the score a little, so that those seen bound an unseen one."""

    @abstractmethod
    def _scorer(self, records: Records) -> Scorer: ...

    def _worst(self, reference: Records) -> float:
        """Return the drop that one unseen sample could cause, times the number of samples."""
        return abs(self._scorer(reference)(np.ones(len(reference), bool)))

    def _score(self, records: Records) -> float:
        return self._scorer(records)(np.ones(len(records), bool))

    def _losses(self, reference: Records, records: Records, groups: Groups) -> tuple[Array, float]:
        losses = self._jackknife(self._scorer(reference), self._scorer(records), groups, 200)
        value = float(losses.mean())
        unseen = 2 * float(np.abs(losses - value).max())
        if not self.continuous:
            share = len(losses) * typical_size(groups) / len(records)
            unseen = max(unseen / 2, self._worst(reference) * share)
        return losses, value + unseen

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        scorers = self._scorer(reference), self._scorer(records)
        return mean_of(self._jackknife(*scorers, np.arange(len(records)), 20))

    def _jackknife(self, before: Scorer, after: Scorer, groups: Groups, parts: int) -> Array:
        return pseudo_values(lambda keep: self._change(before(keep), after(keep)), groups, parts)

    def _change(self, before: float, after: float) -> float:
        """Return the drop between two scores."""
        return (before - after) * self._per_unit(before)


def _numbered(groups: Sequence[int] | None, count: int) -> Groups:
    if groups is None:
        return np.arange(count)
    numbers: dict[int, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups[:count]])


def mean_of(losses: Array) -> Estimate:
    """Return the mean of independent losses, with its standard error."""
    return Estimate(float(losses.mean()), standard_error(losses))


def steadied(noisy: Estimate, steady: Estimate, bias: float) -> Estimate:
    """Weigh a measured drop and a steadier stand-in by their inverse variances.

    `bias` is the share of its value by which the stand-in may be off.
    """
    doubt = steady.standard_error**2 + (bias * steady.value) ** 2
    total = doubt + noisy.standard_error**2
    weight = doubt / total if total else 0.5
    # Both come from the same samples, so the blend is no surer than the surer of them.
    error = max(math.sqrt(doubt * (1 - weight)), min(steady.standard_error, noisy.standard_error))
    return Estimate(weight * noisy.value + (1 - weight) * steady.value, error)


def only_tensors(outputs: Outputs) -> Outputs:
    """Return the outputs, or raise if one is an ONNX sequence or map, which cannot be measured."""
    if name := next((output for output in outputs if isinstance(outputs[output], list | dict)), ""):
        raise ModelError(
            f"The output {name!r} is a sequence or a map, which cannot be measured. "
            "Export the model with tensors as outputs."
        )
    return outputs


def is_broken(outputs: Outputs, reference: Outputs) -> bool:
    """Say whether an output has NaN, or infinities where the reference has none."""
    for name, value in only_tensors(outputs).items():
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            expected = reference.get(name)
            if expected is None or expected.shape != value.shape:
                return True
            if (value != expected)[~np.isfinite(value)].any():
                return True
    return False


def any_broken(records: Records) -> bool:
    """Say whether some sample gave NaN or infinity."""
    return any(record is None for record in records)
