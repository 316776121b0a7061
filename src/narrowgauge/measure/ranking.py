"""Metrics of scores whose order is what counts."""

import zlib
from abc import abstractmethod

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.classification import mean_with_unseen
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Estimate, Groups, MeanMetric, Records, Scorer, SetMetric
from narrowgauge.measure.outputs import Decode
from narrowgauge.measure.regression import paired_numbers


def _score_and_label(name: str, decode: Decode, sample: Sample, outputs: Outputs) -> Array:
    predicted, label = paired_numbers(decode, sample, outputs)
    if label.size != 1:
        raise DataError(f"{name} needs one number as the label of {sample.name}.")
    return np.append(predicted, label)


def ranking_score(values: Array) -> Array:
    """Return a value to rank by. Of two class scores, that is how far the second leads."""
    return np.diff(values.ravel()) if values.size == 2 else values.ravel()


class Spearman(SetMetric):
    """Rank correlation of the predictions with the labels, times 100."""

    name = "spearman"
    caveat = "It judges the order of the scores, and does not show a shift in their values."

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        return _score_and_label(self.name, self._decode, sample, outputs)

    def _scorer(self, records: Records) -> Scorer:
        levels = [np.unique(column, return_inverse=True)[1] for column in np.stack(records).T]

        def score(keep: Array) -> float:
            first, second = (_centred_ranks(level[keep]) for level in levels)
            spread = np.sqrt((first @ first) * (second @ second))
            return 100 * float(first @ second / spread) if spread else 0.0

        return score

    def doubt(self, reference_records: Records) -> str | None:
        score = self._score(reference_records)
        if score >= 10 or score + 300 / np.sqrt(len(reference_records)) >= 40:
            return None
        return (
            f"The model's Spearman correlation is {score:.1f}, where chance gives 0. The labels "
            "or the preprocessing look wrong: check the columns and the tokenizer."
        )


def _centred_ranks(levels: Array) -> Array:
    counts = np.bincount(levels)
    ranks: Array = (np.cumsum(counts) - counts / 2)[levels] - len(levels) / 2
    return ranks


class RankCorrelation(Spearman):
    """Spearman's correlation with the float model's scores, times 100."""

    name = "rank-correlation"
    needs_labels = False
    caveat = (
        "It judges the order of all the scores together, not their values, and not the few at "
        "the top of one query. Labelled pairs give ndcg, which does."
    )

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        scores = [np.ravel(self._decode(sample, side)) for side in (outputs, reference)]
        if any(score.size != 1 for score in scores):
            raise DataError(
                f"rank-correlation needs one score for each sample, and {sample.name} has "
                f"{scores[1].size}. Choose the output with --scored-output, or give a --decoder."
            )
        return np.concatenate(scores).astype(np.float64)

    def doubt(self, reference_records: Records) -> str | None:
        return None


class _ByQuery(MeanMetric):
    """A mean over the queries that have something relevant. A row is a query with one passage."""

    caveat = "It ranks only the passages that the data gives for each query."

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    @abstractmethod
    def _quality(self, relevance: Array, first: Array, ties: Array) -> float:
        """Score one query from each passage's label, its score's first rank, and its ties."""

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        if "query" not in sample.details:
            raise DataError(
                f"{self.name} ranks the passages of each query, so it needs a table of pairs in "
                "which each query has several rows. For single pairs, use --metric spearman."
            )
        query = zlib.crc32(sample.details["query"].encode(errors="backslashreplace"))
        return np.append(_score_and_label(self.name, self._decode, sample, outputs), query)

    def _values(self, records: Records) -> Array:
        table, values = np.stack(records), []
        for rows in _queries(table):
            _, level, ties = np.unique(-table[rows, 0], return_inverse=True, return_counts=True)
            first = np.cumsum(ties) - ties + 1
            values.append(100 * self._quality(table[rows, 1], first[level], ties[level]))
        return np.array(values or [0.0])

    def _losses(self, reference: Records, records: Records, groups: Groups) -> tuple[Array, float]:
        firsts = [rows[0] for rows in _queries(np.stack(reference))] or [0]
        return super()._losses(
            reference, records, np.unique(groups[firsts], return_inverse=True)[1]
        )

    def _estimate(self, reference: Records, records: Records) -> Estimate:
        # A few queries often show no change, which must not pass for certainty.
        return mean_with_unseen(self._values(reference) - self._values(records), 20)

    def headroom(self, reference_records: Records) -> float:
        backwards = [record * (-1, 1, 1) for record in reference_records]
        return self._score(reference_records) - self._score(backwards)


def _queries(table: Array) -> list[Array]:
    order = np.argsort(table[:, 2], kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(table[order, 2])) + 1)
    return [rows for rows in runs if table[rows, 1].max() > 0]


class Ndcg(_ByQuery):
    """NDCG over all of a query's passages, with the label as the gain.

    Ties share their discounts.
    """

    name = "ndcg"

    def _quality(self, relevance: Array, first: Array, ties: Array) -> float:
        relevance = relevance.clip(0)  # TREC marks junk with negative labels
        discounts = 1 / np.log2(np.arange(len(relevance)) + 2)
        sums = np.append(0, np.cumsum(discounts))
        gained = relevance @ ((sums[first + ties - 1] - sums[first - 1]) / ties)
        return float(gained / (np.sort(relevance)[::-1] @ discounts))


class ReciprocalRank(_ByQuery):
    """MRR: one over the rank of the first relevant passage, which comes last among its ties."""

    name = "mrr"

    def _quality(self, relevance: Array, first: Array, ties: Array) -> float:
        best = first[relevance > 0].min()
        return 1 / float(best + np.sum((first == best) & (relevance <= 0)))
