"""Measures whether a detector's scores stay on their side of the cut-offs in common use.

Average precision judges only the order of the scores. A model whose scores all shrink keeps its
AP, and finds nothing once it is deployed.
"""

from typing import NamedTuple

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.detection import Detect
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Records, Scorer, SetMetric

_CUT_OFFS = np.array([0.25, 0.5])
"""Ultralytics' default, and that of most other libraries."""
_SLACK = 0.15
"""A score beside a cut-off crosses it at any small change, which is no shift."""


class _BoxCounts(NamedTuple):
    reported: int
    """The boxes that either model scores above a cut-off."""
    crossed: int


class CutOffAgreement(SetMetric):
    """The share of reported boxes whose score has not moved clearly across a cut-off."""

    name = "cut-off-agreement"
    needs_labels = False
    default_threshold = 5.0

    def __init__(self, decode: Detect) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> _BoxCounts:
        if outputs is reference:
            return _BoxCounts(reported=0, crossed=0)
        both = [self._decode(sample, model).scores for model in (reference, outputs)]
        # Scores are paired by rank, since where the boxes lie is another metric's concern.
        ranked = np.zeros((2, max(map(len, both))))
        for row, scores in zip(ranked, both, strict=True):
            row[: len(scores)] = np.sort(scores)[::-1]
        low, high = ranked.min(axis=0)[:, None], ranked.max(axis=0)[:, None]
        crossed = (low < _CUT_OFFS) & (high >= _CUT_OFFS) & (high - low > _SLACK)
        return _BoxCounts(int((high >= _CUT_OFFS.min()).sum()), int(crossed.any(axis=1).sum()))

    def _scorer(self, records: Records) -> Scorer:
        reported, crossed = np.array(records).reshape(-1, 2).T

        def score(keep: Array) -> float:
            return 100 - 100 * float(crossed[keep].sum() / max(reported[keep].sum(), 1))

        return score
