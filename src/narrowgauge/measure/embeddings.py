"""Metrics of embeddings that need no labels, and the similarity of a pair."""

from collections.abc import Sequence

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import SECOND, Outputs
from narrowgauge.measure.metric import MeanMetric, Preview, Records
from narrowgauge.measure.outputs import Decode, unpadded

_NEIGHBOURS = 10
_BLOCK = 512
_CROWDED = 0.8


def vectors(sample: Sample, outputs: Outputs, name: str) -> Array:
    """Return an output's embeddings: one row for each unpadded token, or a single row."""
    value = unpadded(sample, name, outputs[name]).astype(np.float64)
    return value[0] if value.ndim == 3 else value.reshape(1, -1)


def _unit(rows: Array) -> Array:
    rows = np.where(np.isfinite(rows), rows, 0)  # masked places, which the float model has too
    scaled: Array = rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-30)
    return scaled


def pair_similarity(name: str) -> Decode:
    """Return a decoder for the cosine between two texts' embeddings, each a mean over tokens."""

    def decode(sample: Sample, outputs: Outputs) -> Array:
        one, other = (vectors(sample, outputs, key).mean(axis=0) for key in (name, name + SECOND))
        return np.array(_unit(one) @ _unit(other))

    return decode


def _all_vectors(preview: Preview, name: str) -> Array:
    return np.vstack([vectors(sample, outputs, name) for sample, outputs in preview])


def are_crowded(preview: Preview, name: str) -> bool:
    """Say whether the embeddings share most of their length, so that any two have a high cosine."""
    rows = _unit(_all_vectors(preview, name))
    return len(rows) >= 8 and _CROWDED < float(np.sum(rows.mean(axis=0) ** 2)) < 1 - 1e-9


class Cosine(MeanMetric):
    """Cosine to the float model's embedding, times 100, on the output where it is lowest."""

    name = "cosine"
    noise_exponent = 1
    needs_labels = False
    span = None
    caveat = (
        "It shows how far each embedding turned, not the quality of a search or ranking built "
        "on them. Scored pairs give Spearman, which does."
    )

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._centres: dict[str, Array] = {}

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        def cosine(name: str) -> float:
            keys = [key for key in (name, name + SECOND) if key in reference]
            centre = self._centres.get(name, 0)
            one, other = [
                _unit(np.vstack([vectors(sample, side, key) for key in keys]) - centre)
                for side in (outputs, reference)
            ]
            if one.shape != other.shape:
                return 0.0
            both_zero = ~(one.any(axis=1) | other.any(axis=1))
            return 100 * float(np.mean((one * other).sum(axis=1) + both_zero))

        return min(map(cosine, self._names))


class CentredCosine(Cosine):
    """The cosine after subtracting the mean embedding, which leaves what tells samples apart."""

    name = "centred-cosine"
    default_threshold = 5.0

    def __init__(self, preview: Preview, names: Sequence[str]) -> None:
        super().__init__(names)
        for name in names:
            rows = _all_vectors(preview, name)
            self._centres[name] = np.where(np.isfinite(rows), rows, 0).mean(axis=0)


class NeighbourOverlap(MeanMetric):
    """The share of each sample's ten nearest neighbours that are the float model's too."""

    name = "neighbour-overlap"
    needs_labels = False
    default_threshold = 10.0
    caveat = "It searches these samples only. In a larger collection the overlap is lower."

    def __init__(self, name: str) -> None:
        self._output = name

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        pooled = [vectors(sample, side, self._output).mean(axis=0) for side in (outputs, reference)]
        return _unit(np.stack(pooled)).astype(np.float32)

    def _values(self, records: Records) -> Array:
        count = min(_NEIGHBOURS, max(1, len(records) // 4))
        actual, expected = (_nearest(rows, count) for rows in np.stack(records, axis=1))
        shares: Array = 100 * (actual[:, :, None] == expected[:, None]).any(axis=2).mean(axis=1)
        return shares


def _nearest(rows: Array, count: int) -> Array:
    """Return the indices of each row's nearest neighbours by cosine."""
    blocks = []
    for start in range(0, len(rows), _BLOCK):
        distance = -rows[start : start + _BLOCK] @ rows.T
        np.fill_diagonal(distance[:, start:], np.inf)
        blocks.append(np.argpartition(distance, count - 1, axis=1)[:, :count].copy())
    return np.vstack(blocks)
