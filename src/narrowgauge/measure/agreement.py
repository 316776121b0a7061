"""Label-free metrics of the class at each token or pixel, and of answers without scores."""

import math
from collections.abc import Sequence

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Hits, MeanMetric, Records, Scorer, SetMetric
from narrowgauge.measure.outputs import token_mask
from narrowgauge.measure.roles import OutputRole, Reading
from narrowgauge.measure.segmentation import region_hits

_LEAST_SHARE = 1e-3
"""A class on a smaller share of the positions is a few specks, whose overlap is chance.

It still counts if it recurs in many samples, or if the float model expects a fair overlap on it.
"""
_RECURS, _FAIR_OVERLAP = 0.05, 0.25
_MOST_NATS = 200


class Agreement(MeanMetric):
    """The share of the values that equal the float model's, in the output where it is lowest."""

    name = "agreement"
    needs_labels = False
    default_threshold = 5.0
    caveat = "It counts changed answers, which are several times as many as those that turn wrong."

    def __init__(self, names: Sequence[str] | None = None) -> None:
        self._names = names

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        shares = [
            float(np.mean(outputs[name] == expected))
            if outputs[name].shape == expected.shape
            else 0
            for name, expected in reference.items()
            if (expected.size or outputs[name].size) and name in (self._names or reference)
        ]
        return 100 * min(shares, default=1.0)


class _OverPositions(SetMetric):
    """A mean over all unpadded positions, so that a long text weighs more than a short one."""

    needs_labels = False
    continuous = True

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def _scorer(self, records: Records) -> Scorer:
        sums, counts = np.array(records).T
        return lambda keep: float(sums[keep].sum() / max(1, counts[keep].sum()))


class Perplexity(_OverPositions):
    """The perplexity of each token, given those before it."""

    name = "perplexity"
    noise_exponent = 1
    unit = "percent"
    higher_is_better = False
    caveat = "It holds for text like these samples. On other kinds the rise may be nearer to kl's."

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[float]:
        if "input_ids" not in sample.inputs:
            raise OptionError("perplexity needs a language model, whose input is input_ids.")
        ids, mask = sample.inputs["input_ids"], token_mask(sample)
        tokens = (ids if mask is None else ids[mask != 0]).reshape(-1, 1)[1:]
        rows = self._reading.log_probabilities(sample, outputs)[:-1]
        return [-float(np.take_along_axis(rows, tokens, 1).sum(dtype=np.float64)), len(tokens)]

    def _scorer(self, records: Records) -> Scorer:
        surprise = super()._scorer(records)
        return lambda keep: math.exp(min(surprise(keep), _MOST_NATS))


class KlDivergence(_OverPositions):
    """The KL divergence from the float model's distribution, in nats.

    Its drop is the rise in perplexity if the float model's probabilities were the truth.
    """

    name = "kl"
    noise_exponent = 1
    unit = "percent"
    higher_is_better = False
    caveat = (
        "Its drop is the rise in perplexity if the float model's probabilities were the truth. "
        "It does not show errors that build up during generation."
    )

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[float] | None:
        if outputs is reference:
            return [0.0, len(self._reading.rows(sample, outputs))]
        before, after = (
            self._reading.log_probabilities(sample, side) for side in (reference, outputs)
        )
        if before.shape != after.shape:
            return None
        shares = np.exp(before)
        gaps = np.subtract(before, after, out=np.zeros_like(before), where=shares > 0)
        return [max(0.0, float((shares * gaps).sum(dtype=np.float64))), len(before)]

    def _change(self, before: float, after: float) -> float:
        return 100 * math.expm1(min(after - before, 20))


class TokenAgreement(_OverPositions):
    """The share of the positions whose best token is the float model's."""

    name = "token-agreement"
    default_threshold = 5.0
    continuous = False
    caveat = Agreement.caveat

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[float] | None:
        actual, expected = (self._reading.rows(sample, side) for side in (outputs, reference))
        if actual.shape != expected.shape:
            return None
        return [100.0 * int(np.sum(actual.argmax(axis=1) == expected.argmax(axis=1))), len(actual)]


class MaskAgreement(SetMetric):
    """The mean IoU with the float model's classes; for a yes-or-no mask, that of the yes."""

    name = "mask-agreement"
    needs_labels = False
    default_threshold = 5.0
    caveat = "It counts every changed pixel, also where the float model was undecided."

    def __init__(self, reading: Reading) -> None:
        self._reading = reading

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array | None:
        """Count by class the shared, float's, predicted and all positions, and probabilities."""
        actual, expected = (self._reading.rows(sample, side) for side in (outputs, reference))
        if actual.shape != expected.shape:
            return None
        if self._reading.role is OutputRole.ANSWER:
            actual, expected = (
                np.maximum(rows.ravel(), 0).astype(int) for rows in (actual, expected)
            )
            size = max(actual.max(initial=0), expected.max(initial=0)) + 1
            parts = expected[actual == expected], expected, actual
            counts = [np.bincount(part, minlength=size) for part in parts]
            return np.array([*counts, np.full(size, len(actual))], np.float64)
        chosen, truth = self._chosen(actual), self._chosen(expected)
        counts = [(chosen & truth).sum(0), truth.sum(0), chosen.sum(0)]
        beliefs = self._beliefs(sample, reference, chosen, truth)
        return np.array([*counts, np.full(actual.shape[1], len(actual)), *beliefs], np.float64)

    def _chosen(self, rows: Array) -> Array:
        if self._reading.role is OutputRole.MASK:
            return rows > (0.5 if self._reading.probabilities else 0)
        return np.asarray(rows.argmax(axis=1)[:, None] == np.arange(rows.shape[1]))

    def _beliefs(self, sample: Sample, reference: Outputs, *choices: Array) -> list[Array]:
        return []

    def _are_real(self, counts: Array) -> Array:
        """Return for each class whether it counts, however small it is."""
        return np.asarray((counts[:, 1] > 0).mean(axis=0) >= _RECURS)

    def _overlaps(self, totals: Array) -> Array:
        shared, wanted, predicted = totals[:3]
        return np.asarray(shared / (wanted + predicted - shared))

    def _scorer(self, records: Records) -> Scorer:
        size = max(record.shape[1] for record in records)
        counts = np.stack(
            [np.pad(record, [(0, 0), (0, size - record.shape[1])]) for record in records]
        )
        positions, is_mask = counts[:, 3, 0], self._reading.role is OutputRole.MASK
        if is_mask and positions.max() == 1:  # labels of a whole sample: most are too rare alone
            counts = counts.sum(axis=2, keepdims=True)
            positions = counts[:, 3, 0]
        counted = self._are_real(counts) | (counts[:, 1].sum(0) >= _LEAST_SHARE * positions.sum())

        def score(keep: Array) -> float:
            totals = counts[keep].sum(axis=0)
            present = counted & (totals[1] > 0)
            overlap = self._overlaps(totals[:, present]).mean() if present.any() else 1.0
            # A mask's channels take nothing from each other, so an empty one could fill unseen.
            invented = totals[2, ~counted].max(initial=0) / max(1, positions[keep].sum())
            return 100 * float(overlap - is_mask * invented)

        return score

    def headroom(self, reference_records: Records) -> float:
        is_empty = not any(record[1].any() for record in reference_records)
        return 0.0 if is_empty else super().headroom(reference_records)

    def hits(self, record: Array) -> Hits:
        return region_hits(record[:3])


class ExpectedIoU(MaskAgreement):
    """The mean IoU if the float model's probabilities were the truth."""

    name = "expected-iou"
    default_threshold = 1.0
    caveat = (
        "It trusts the float model's probabilities, and weighs each of its classes alike. "
        "It does not show the overlap with true labels."
    )

    def _beliefs(self, sample: Sample, reference: Outputs, *choices: Array) -> list[Array]:
        """Sum the float probabilities: everywhere, at the model's choices, and at its own."""
        shares = np.exp(self._reading.log_probabilities(sample, reference))
        return [(shares * where).sum(0, dtype=np.float64) for where in (True, *choices)]

    def _are_real(self, counts: Array) -> Array:
        _, chosen, _, _, wanted, _, shared = counts.sum(axis=0)
        return np.asarray(shared > _FAIR_OVERLAP * (wanted + chosen - shared))

    def _overlaps(self, totals: Array) -> Array:
        predicted, _, wanted, shared = totals[2:6]
        return np.asarray(shared / (wanted + predicted - shared))
