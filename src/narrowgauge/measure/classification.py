"""Metrics of class scores. A decoder gives one logit or probability for each class."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy  # which loads `special` on first use

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import (
    Drop,
    Estimate,
    Groups,
    Hits,
    MeanMetric,
    Records,
    Scorer,
    SetMetric,
    any_broken,
    steadied,
)
from narrowgauge.measure.outputs import Decode, are_probabilities, log_softmax
from narrowgauge.measure.regression import paired_numbers

_TEMPERATURES = np.geomspace(0.25, 4, 17)[:, None]

LOOKS_WRONG = (
    "The labels or the preprocessing look wrong: check the order of the classes, "
    "the channel order, and the scale and normalization of the inputs."
)


def _logits(scores: Array) -> Array:
    scores = np.asarray(scores, np.float64)
    return np.log(np.maximum(scores, 1e-12)) if are_probabilities(scores) else scores


def probabilities(scores: Array, temperature: float = 1.0) -> Array:
    """Return one sample's class scores as probabilities, whether or not they are so already."""
    return np.asarray(np.exp(log_softmax(_logits(scores) / temperature)))


def _best(scores: Array, count: int) -> Array:
    return np.argsort(-np.asarray(scores, np.float64), kind="stable")[:count]


def _class_of(sample: Sample, classes: int) -> int:
    label = np.asarray(sample.label)
    if label.size == classes > 1 and label.sum() == label.max() == 1:
        return int(label.argmax())
    if label.size != 1 or label.dtype.kind not in "biuf" or label.item() % 1:
        raise DataError(
            f"The label of {sample.name} is not a class number. Give class numbers, "
            "or choose a metric that suits these labels with --metric."
        )
    if not 0 <= label.item() < classes:
        hint = "If they count from 1, pass --label-offset -1" if label == classes else "Check them"
        raise DataError(
            f"The label of {sample.name} is {label.item():g}, but the model has {classes} "
            f"classes, 0 to {classes - 1}, so the labels do not fit it. {hint}."
        )
    return int(label.item())


def _answer_doubt(labels: Array, answers: Array, classes: int) -> str | None:
    """Return a warning if the answers are near chance, and too many for that to be bad luck."""
    count, right = len(labels), int(np.sum(labels == answers))
    chance = 1 / classes
    near, sound = chance + 0.1 * (1 - chance), chance + 0.3 * (1 - chance)
    shifted = {step: int(np.sum(labels + step == answers)) for step in (1, -1)}
    step = max(shifted, key=shifted.__getitem__)
    off_by_one = classes > 2 and shifted[step] >= max(8, count / 2, 3 * right)
    if not off_by_one and (right > near * count or scipy.special.bdtr(right, count, sound) > 0.002):
        return None
    message = (
        f"The model gets {right} of {count} samples right, where chance gives {100 * chance:.3g}%."
    )
    if off_by_one:
        return (
            f"{message} The labels look wrong, off by one: with {step:+d} on each, it gets "
            f"{shifted[step]} right. Renumber them, or pass --label-offset."
        )
    if classes == 2 and right < count / 4:
        return (
            f"{message} The labels look wrong: the two classes seem swapped (--class-map 0=1,1=0)."
        )
    if np.bincount(answers).max() > 0.9 * count:
        message += f" It nearly always answers {np.bincount(answers).argmax()}."
    return f"{message} {LOOKS_WRONG}"


class _Ranked(NamedTuple):
    """What one sample showed of a classifier."""

    label: int
    answer: int
    classes: int
    right: bool
    label_fit: Array
    """The float model's log probability of the label, at each temperature."""
    belief: Array
    """The float model's probability that these k answers hold the label, at each temperature."""


def _best_temperature(reference: Records) -> int:
    """Return the position of the temperature at which the float model best predicts the labels."""
    prior = -2 * np.log(_TEMPERATURES[:, 0]) ** 2
    return int(np.argmax(sum(record.label_fit for record in reference) + prior))


class TopK(MeanMetric):
    """Top-k accuracy."""

    caveat = "It counts right answers, and does not show changes in the model's confidence."

    def __init__(self, decode: Decode, k: int = 1) -> None:
        self.name, self._decode, self._k = f"top{k}", decode, k

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _Ranked:
        scores = self._decode(sample, outputs)
        label, best = _class_of(sample, len(scores)), _best(scores, self._k)
        logits = _logits(scores if outputs is reference else self._decode(sample, reference))
        tempered = log_softmax(logits / _TEMPERATURES)
        fit = np.maximum(tempered[:, label], -12).astype(np.float32)  # a wrong label is no proof
        belief = np.exp(tempered[:, best]).sum(axis=1).astype(np.float32)
        return _Ranked(label, int(best[0]), len(scores), bool(label in best), fit, belief)

    def _values(self, records: Records) -> Array:
        return np.array([100.0 * record.right for record in records])

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        """Steady the labelled drop with the one that the float model's calibrated confidence
        predicts.
        """
        fitted = _best_temperature(reference)
        pairs = zip(reference, records, strict=True)
        expected = [100.0 * (one.belief[fitted] - two.belief[fitted]) for one, two in pairs]
        labelled = self._values(reference) - self._values(records)
        return steadied(mean_with_unseen(labelled, 100), mean_with_unseen(expected, 20), bias=0.3)

    def temperature(self, reference_records: Records) -> float:
        """Return the temperature that calibrates the float model's probabilities."""
        return float(_TEMPERATURES[_best_temperature(reference_records), 0])

    def doubt(self, reference_records: Records) -> str | None:
        return _answer_doubt(*_columns(reference_records), reference_records[0].classes)

    def headroom(self, reference_records: Records) -> float:
        return self._score(reference_records) if self._k < reference_records[0].classes else 0.0

    def hits(self, record: _Ranked) -> Hits:
        return Hits([record.label], [record.label] if record.right else [], record.classes)


class WorstClass(TopK):
    """The accuracy on the class where it is lowest. Its drop is the largest of any class."""

    caveat = "A class with few samples has a wide bound, and one with none is not checked."

    def __init__(self, decode: Decode, labelled: bool) -> None:
        """Take the class from the labels or, without them, from the float model's answer."""
        super().__init__(decode)
        self.name, self.needs_labels = "worst-class", labelled

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _Ranked:
        if not self.needs_labels:
            sample = replace(sample, label=int(np.argmax(self._decode(sample, reference))))
        return super()._observe(sample, outputs, reference)

    def _score(self, records: Records) -> float:
        right = self._values(records)
        return min(float(right[members].mean()) for members in _by_class(records))

    def scores(self, reference_records: Records, records: Records) -> tuple[float, float]:
        if any_broken(records):
            return super().scores(reference_records, records)
        before, after = self._values(reference_records), self._values(records)
        worst = max(_by_class(records), key=lambda members: (before - after)[members].mean())
        return float(before[worst].mean()), float(after[worst].mean())

    def headroom(self, reference_records: Records) -> float:
        right = self._values(reference_records)
        return max(float(right[members].mean()) for members in _by_class(reference_records))

    def _drop(self, reference: Records, records: Records, alpha: float, groups: Groups) -> Drop:
        # Every class must hold, so each may use the whole of alpha.
        drops = [
            TopK._drop(
                self,
                [reference[position] for position in members],
                [records[position] for position in members],
                alpha,
                np.unique(groups[members], return_inverse=True)[1],
            )
            for members in _by_class(records)
        ]
        return max(drops)._replace(bound=max(drop.bound for drop in drops))

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        losses = self._values(reference) - self._values(records)
        return max(mean_with_unseen(losses[members], 100) for members in _by_class(records))


def _by_class(records: Records) -> list[Array]:
    labels = _columns(records)[0]
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


def _columns(records: Records) -> tuple[Array, Array]:
    return np.array([record.label for record in records]), np.array(
        [record.answer for record in records]
    )


def mean_with_unseen(losses: Array | Sequence[float], unseen: float) -> Estimate:
    """Return a mean whose error allows for one more loss, since a few samples often show none."""
    spread = np.var(losses) * len(losses) + unseen**2
    return Estimate(float(np.mean(losses)), float(np.sqrt(spread)) / len(losses))


class _Believed(NamedTuple):
    belief: float
    """The float model's probability of this answer, in percent."""
    least: float
    """The float model's probability of the least likely answer, in percent."""
    answer: int
    expected: int
    classes: int


class ExpectedAccuracy(MeanMetric):
    """How often the answer would be right if the float model's probabilities were the truth."""

    name = "expected-drop"
    needs_labels = False
    caveat = (
        "It takes the output for class scores and trusts the float model's probabilities. "
        "It does not show accuracy on true labels, and errs high for an overconfident model."
    )

    def __init__(self, decode: Decode, has_classes: bool = True) -> None:
        """Set `has_classes` to False for positions in a text, which cannot be lost as classes."""
        self._decode, self._has_classes = decode, has_classes

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _Believed | None:
        beliefs = 100 * probabilities(self._decode(sample, reference))
        scores = self._decode(sample, outputs)
        if scores.shape != beliefs.shape:
            return None
        answer, expected = int(scores.argmax()), int(beliefs.argmax())
        return _Believed(
            float(beliefs[answer]), float(beliefs.min()), answer, expected, len(scores)
        )

    def _values(self, records: Records) -> Array:
        return np.array([record.belief for record in records])

    def headroom(self, reference_records: Records) -> float:
        return float(np.mean([record.belief - record.least for record in reference_records]))

    def hits(self, record: _Believed) -> Hits | None:
        hits = _answer_hits(record.expected, record.answer, record.classes)
        return hits if self._has_classes else None


class _Answer(NamedTuple):
    label: int
    answer: int
    classes: int


class F1(SetMetric):
    """F1 of class 1 where there are two classes, and otherwise the mean over classes."""

    name = "f1"
    caveat = "With more than two classes, a rare class weighs as much as a common one."

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _Answer:
        scores = self._decode(sample, outputs)
        return _Answer(_class_of(sample, len(scores)), int(np.argmax(scores)), len(scores))

    def _scorer(self, records: Records) -> Scorer:
        (labels, answers), classes = _columns(records), records[0].classes

        def score(keep: Array) -> float:
            right = np.bincount(labels[keep & (labels == answers)], minlength=classes)
            named = np.bincount(np.append(labels[keep], answers[keep]), minlength=classes)
            scores = 200 * right / np.maximum(named, 1)
            return float(scores[1] if classes == 2 else scores[named > 0].mean())

        return score

    def _worst(self, reference: Records) -> float:
        labels = _columns(reference)[0]
        if reference[0].classes == 2:
            return 100 * len(labels) / max(1, int(labels.sum()))
        return _rarest_share(labels)

    def doubt(self, reference_records: Records) -> str | None:
        return _answer_doubt(*_columns(reference_records), reference_records[0].classes)

    def hits(self, record: _Answer) -> Hits:
        return _answer_hits(record.label, record.answer, record.classes)


class MicroF1(SetMetric):
    """For samples with several labels each: the F1 of all the yes answers together."""

    name = "micro-f1"
    caveat = "Common labels weigh most, and it holds for a cut-off at a probability of one half."

    def __init__(self, decode: Decode, cut: float) -> None:
        self._decode, self._cut = decode, cut

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        scores, labels = paired_numbers(self._decode, sample, outputs)
        if not np.isin(labels, (0, 1)).all():
            raise DataError(f"micro-f1 needs a 0 or a 1 for each class of {sample.name}.")
        return np.array([scores > self._cut, labels], bool)

    def _scorer(self, records: Records) -> Scorer:
        right, named = np.array([(record.all(axis=0).sum(), record.sum()) for record in records]).T
        return lambda keep: 200 * float(right[keep].sum() / max(1, named[keep].sum()))

    def hits(self, record: Array) -> Hits:
        return Hits(np.flatnonzero(record[1]).tolist(), np.flatnonzero(record.all(0)).tolist())


def _answer_hits(label: int, answer: int, classes: int) -> Hits:
    return Hits([label], [label] if answer == label else [], classes)


def _rarest_share(labels: Array) -> float:
    """Return what one sample of the rarest class weighs in a mean over classes, in points."""
    counts = np.unique(labels, return_counts=True)[1]
    return float(100 * len(labels) / (len(counts) * counts.min()))


class _Scored(NamedTuple):
    label: int
    answer: int
    log_odds: Array


class RocAuc(SetMetric):
    """The area under the ROC curve; with more than two classes, the mean of one against rest."""

    name = "roc-auc"
    caveat = "It judges the order of the scores, and does not show a shift across your cut-off."

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _Scored:
        logits = _logits(self._decode(sample, outputs))
        odds = logits - logits[::-1] if len(logits) == 2 else log_softmax(logits)
        return _Scored(_class_of(sample, len(logits)), int(np.argmax(logits)), odds)

    def _score(self, records: Records) -> float:
        if len({record.label for record in records}) < 2:
            raise DataError("ROC AUC needs samples of at least two classes, but these have one.")
        return super()._score(records)

    def _scorer(self, records: Records) -> Scorer:
        labels = _columns(records)[0]
        odds = np.stack([record.log_odds for record in records])
        classes = [1] if odds.shape[1] == 2 else np.unique(labels)
        levels = {kind: np.unique(odds[:, kind], return_inverse=True)[1] for kind in classes}

        def score(keep: Array) -> float:
            areas = [_area(level[keep], labels[keep] == kind) for kind, level in levels.items()]
            return float(np.mean([area for area in areas if area is not None] or [50.0]))

        return score

    def _worst(self, reference: Records) -> float:
        return 2 * _rarest_share(_columns(reference)[0])

    def headroom(self, reference_records: Records) -> float:
        return self._score(reference_records) - 50

    def hits(self, record: _Scored) -> Hits:
        return _answer_hits(record.label, record.answer, len(record.log_odds))

    def doubt(self, reference_records: Records) -> str | None:
        area = self._score(reference_records)
        rarest = np.unique(_columns(reference_records)[0], return_counts=True)[1].min()
        if area < 55 and area + 300 * np.sqrt(1 / (6 * rarest)) < 70:
            return f"The model's ROC AUC is {area:.1f}, where chance gives 50. {LOOKS_WRONG}"
        return None


def _area(levels: Array, positive: Array) -> float | None:
    """Return the share of positive and negative pairs in the right order, with ties as halves."""
    if positive.all() or not positive.any():
        return None
    negatives = np.bincount(levels[~positive], minlength=levels.max() + 1)
    beaten = np.cumsum(negatives) - negatives / 2
    return 100 * float(beaten[levels[positive]].mean() / negatives.sum())
