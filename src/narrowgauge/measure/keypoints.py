"""Measures how far keypoints lie from their labels, or from the float model's."""

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import MeanMetric, Metric, Preview, Records
from narrowgauge.measure.outputs import Decode, image_size
from narrowgauge.measure.roles import channel_axis, keypoint_width


def keypoint_error(preview: Preview, name: str, labelled: bool) -> Metric:
    """Build the metric for labels in the image's pixels or the output's, whichever fit best."""
    metrics = [
        KeypointError(_points(preview, name, in_the_file), labelled)
        for in_the_file in (True, False)
    ]
    return min(metrics, key=lambda m: m.score([m.observe(s, own, own) for s, own in preview]))


def has_visibility(points: Array) -> bool:
    """Say whether a third column holds COCO's visibility flags, and not depth."""
    return points.shape[1] == 3 and bool(np.isin(points[:, 2], (0, 1, 2)).all())


def _points(preview: Preview, name: str, in_the_file: bool) -> Decode:
    """Return a decoder that gives x and y for each point, from coordinates or heat maps."""
    values = [outputs[name] for _, outputs in preview]
    are_maps = np.squeeze(values[0]).ndim == 3
    width = None if are_maps else keypoint_width(values)
    if not are_maps and width not in (2, 3, 4, 5):
        raise OptionError(
            f"The output {name!r}, {list(values[0].shape)}, holds neither points nor heat maps. "
            "Choose another with --scored-output, or give a --decoder."
        )
    are_fractions = np.abs(values).max() < 2

    def decode(sample: Sample, outputs: Outputs) -> Array:
        size, value = image_size(sample), outputs[name].astype(np.float64)
        if are_maps:
            value = np.squeeze(value)
            maps = np.moveaxis(value, channel_axis(value.shape, size or (1, 1)), 0)
            peaks = np.unravel_index(maps.reshape(len(maps), -1).argmax(axis=1), maps.shape[1:])
            points = (
                np.stack(peaks[::-1], axis=1)
                * np.divide(size or maps.shape[1:], maps.shape[1:])[::-1]
            )
        else:
            points = value.reshape(-1, width or 2)[:, :2]
        if in_the_file and (geometry := sample.details.get("geometry")):
            points = points * geometry.network[::-1] if are_fractions and not are_maps else points
            return np.asarray(geometry.boxes_to_original(np.tile(points, 2))[:, :2])
        return np.asarray(points)

    return decode


class KeypointError(MeanMetric):
    """The mean distance, in percent of the diagonal of the box around the true points."""

    name = "keypoint-error"
    higher_is_better = False
    span = None
    caveat = "It is a mean over x and y of all points, and hardly shows damage to a single one."

    def __init__(self, decode: Decode, labelled: bool) -> None:
        self._decode, self.needs_labels = decode, labelled

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        predicted = self._decode(sample, outputs)
        truth = self._decode(sample, reference)
        if self.needs_labels:
            truth = np.asarray(sample.label)
            if truth.dtype.kind not in "iuf" or truth.size not in (
                2 * len(predicted),
                3 * len(predicted),
            ):
                raise DataError(
                    f"The model gives {len(predicted)} points, so the label of {sample.name} "
                    "must be "
                    "x and y for each, with its visibility or without."
                )
            truth = truth.reshape(len(predicted), -1).astype(np.float64)
            if has_visibility(truth) and truth[:, 2].any():
                predicted, truth = predicted[truth[:, 2] > 0], truth[truth[:, 2] > 0]
        distance = np.linalg.norm(predicted - truth[:, :2], axis=1).mean()
        diagonal = float(np.linalg.norm(np.ptp(truth[:, :2], axis=0)))
        diagonal = diagonal or max(image_size(sample) or (1,))
        return min(100.0, 100 * float(distance / diagonal))

    def doubt(self, reference_records: Records) -> str | None:
        if (score := self._score(reference_records)) < 30:
            return None
        return (
            f"The model's keypoint-error is {score:.0f}%, which is no better than a guess. Check "
            "the order of the points and the preprocessing, and give the labels as x and y in the "
            "image's pixels or as the model gives them."
        )
