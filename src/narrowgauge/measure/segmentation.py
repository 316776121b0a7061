"""Metrics of class maps. A decoder gives one class for each pixel, height by width."""

from collections.abc import Collection

import numpy as np

from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import IGNORED, Mask, Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Hits, Records, Scorer, SetMetric
from narrowgauge.measure.outputs import Decode


def _label_like(sample: Sample, predicted: Array) -> Array:
    """Return the sample's mask, cropped and sized as the predicted map is."""
    label = sample.label.read() if isinstance(sample.label, Mask) else np.squeeze(sample.label)
    if label.ndim != 2:
        raise DataError(
            f"The label of {sample.name} is not a mask. Give a folder of masks with --labels."
        )
    label = label.astype(np.int64)
    geometry: Geometry = sample.details.get("geometry") or Geometry(label.shape, label.shape)
    if label.shape == predicted.shape != geometry.network:
        return label
    return geometry.mask_to_network(label, predicted.shape)


def region_hits(counts: Array, classes: Collection[int] | None = None) -> Hits:
    """Count a class as found if at least half of its labelled pixels are right."""
    right, labelled, _ = counts
    wanted = [
        int(number) for number in np.flatnonzero(labelled) if classes is None or number in classes
    ]
    return Hits(wanted, [number for number in wanted if 2 * right[number] >= labelled[number]])


class _PixelCounts(SetMetric):
    caveat = "Large regions weigh most, so it hardly shows damage to edges and small objects."

    def __init__(self, decode: Decode, classes: Collection[int] | None = None) -> None:
        """Score only `classes`, or all that the labels hold if that is None."""
        self._decode, self._classes = decode, classes

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        """Count for each class the pixels that are right, labelled and predicted."""
        predicted = self._decode(sample, outputs)
        label = _label_like(sample, predicted)
        counted = (label != IGNORED) & (label >= 0)
        label, predicted = label[counted], predicted[counted].astype(np.int64)
        parts = label[label == predicted], label, predicted[predicted >= 0]
        size = max(label.max(initial=0), predicted.max(initial=0)) + 1
        return np.stack([np.bincount(part, minlength=size) for part in parts])

    def _counts(self, records: Records) -> Array:
        size = max(record.shape[1] for record in records)
        counts = np.stack(
            [np.pad(record, [(0, 0), (0, size - record.shape[1])]) for record in records]
        )
        if self._classes is None:
            return counts
        return counts[..., [number for number in self._classes if number < size]]

    def hits(self, record: Array) -> Hits:
        return region_hits(record, self._classes)

    def doubt(self, reference_records: Records) -> str | None:
        counts = self._counts(reference_records)
        right, labelled, predicted = counts.sum(axis=0)
        if not labelled.any():
            return "The masks hold none of the classes to score. Check --labels and --class-map."
        # The commonest class is mostly background, which even a blind model finds.
        objects = labelled > 0
        objects[labelled.argmax()] = objects.sum() == 1
        best = np.max(right[objects] / (labelled + predicted - right)[objects])
        if best > 0.05 or np.count_nonzero(counts[:, 1, objects].any(axis=1)) < 8:
            return None
        return (
            f"The model's best IoU on any object class is {100 * best:.1f}, which is near chance. "
            "The labels or the preprocessing look wrong. If the masks number the classes "
            "otherwise than the model, pair them with --class-map LABEL=MODEL."
        )


class MeanIoU(_PixelCounts):
    name = "miou"

    def _scorer(self, records: Records) -> Scorer:
        counts = self._counts(records)

        def score(keep: Array) -> float:
            right, labelled, predicted = counts[keep].sum(axis=0)
            ratios = right[labelled > 0] / (labelled + predicted - right)[labelled > 0]
            return 100 * float(ratios.mean()) if len(ratios) else 0.0

        return score


class PixelAccuracy(_PixelCounts):
    name = "pixel-accuracy"

    def _scorer(self, records: Records) -> Scorer:
        right, labelled, _ = self._counts(records).sum(axis=2).T
        return lambda keep: 100 * float(right[keep].sum() / max(1, labelled[keep].sum()))
