"""Defines metrics that see predictions and annotations through a config's adapter and steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from narrowgauge.accuracy_checker.adapters import Adapter
from narrowgauge.accuracy_checker.boxes import best_first, difficult, scores_of, taken
from narrowgauge.accuracy_checker.entries import Entry, Fraction
from narrowgauge.accuracy_checker.postprocessing import Postprocessor, Side
from narrowgauge.data.samples import Boxes, Mask, Sample
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.boxes import Detections, overlaps
from narrowgauge.measure.detection import _HIT, _IGNORED, _MISS, CocoAP, Matched, VocAP
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.outputs import describe
from narrowgauge.measure.segmentation import MeanIoU, PixelAccuracy

_LAST_PIXEL = np.array([0, 0, 1, 1])


class Chain:
    """A launcher's adapter, followed by a dataset's postprocessing."""

    def __init__(self, adapter: Adapter, steps: Sequence[Postprocessor]) -> None:
        self._adapter, self._steps = adapter, steps
        self._last: tuple[Sample | None, Outputs | None, Any] = None, None, None

    def prediction(self, sample: Sample, outputs: Outputs) -> Any:
        """Return the prediction for a sample, after the adapter and the postprocessing."""
        last_sample, last_outputs, predicted = self._last  # each metric asks for the same one
        if sample is not last_sample or outputs is not last_outputs:
            with np.errstate(over="ignore", invalid="ignore"):
                predicted = self._through_steps(
                    "prediction", self._adapted(sample, outputs), sample
                )
            self._last = sample, outputs, predicted
        return predicted

    def annotation(self, sample: Sample) -> Any:
        label = sample.label.read() if isinstance(sample.label, Mask) else sample.label
        return self._through_steps("annotation", label, sample)

    def detections(self, sample: Sample, outputs: Outputs) -> Detections:
        return _detections(self.prediction(sample, outputs))

    def class_map(self, sample: Sample, outputs: Outputs) -> Array:
        predicted: Array = self.prediction(sample, outputs)
        return predicted.argmax(0) if predicted.ndim == 3 else predicted.astype(np.int64)

    def _adapted(self, sample: Sample, outputs: Outputs) -> Any:
        """Run the adapter, and explain its failure in the config's terms."""
        try:
            return self._adapter.adapt(outputs, sample.details["geometry"])
        except (ValueError, IndexError) as cause:
            raise ModelError(
                f"{self._adapter.place}: the adapter cannot read the model's outputs, "
                f"{describe(outputs)} ({cause}). Check its type and its parameters."
            ) from cause

    def _through_steps(self, side: Side, subject: Any, sample: Sample) -> Any:
        """Run a prediction or an annotation through the steps that change that side."""
        for step in self._steps:
            if step.changes(side):
                subject = step.apply(subject, sample.details["geometry"])
        return subject


def _detections(boxes: Boxes) -> Detections:
    return Detections(boxes.xyxy, scores_of(boxes), boxes.classes)


class FilteredCocoAP(CocoAP):
    """COCO's AP, where difficult objects count as crowds and difficult predictions not at all."""

    def __init__(self, chain: Chain, required: Sequence[float], most: int) -> None:
        super().__init__(chain.detections, required, most)
        self._chain = chain

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        predicted, truth = self._chain.prediction(sample, outputs), self._chain.annotation(sample)
        crowd = difficult(truth) | (False if truth.crowd is None else truth.crowd)
        counted = _detections(taken(predicted, ~difficult(predicted)))
        return self._match(counted.best_first(), replace(truth, crowd=crowd))


class OriginalCocoAP(CocoAP):
    """COCO's AP against the annotation file as it is, untouched by postprocessing."""

    def __init__(self, chain: Chain, required: Sequence[float], boundary: bool) -> None:
        super().__init__(chain.detections, required)
        self._border = _LAST_PIXEL * boundary

    def _match(self, predicted: Detections, truth: Boxes) -> Matched:
        return super()._match(predicted._replace(corners=predicted.corners + self._border), truth)


class MatchRules(Entry):
    """The keys that say how predictions are matched to objects."""

    overlap_threshold: Fraction = 0.5
    include_boundaries: bool = True
    ignore_difficult: bool = True
    allow_multiple_matches_per_ignored: bool = False
    use_filtered_tp: bool = False


class ConfiguredAP(VocAP):
    """AP by Accuracy Checker's matching, which prefers an object that counts to a difficult one."""

    def __init__(self, chain: Chain, rules: MatchRules, eleven_point: bool) -> None:
        super().__init__(chain.detections, eleven_point=eleven_point)
        self._chain, self._rules = chain, rules

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Matched:
        predicted, truth = self._chain.prediction(sample, outputs), self._chain.annotation(sample)
        predicted = taken(predicted, best_first(predicted))
        ignored = difficult(truth) & self._rules.ignore_difficult
        outcomes = self._outcomes(predicted, truth, ignored)
        return Matched(_detections(predicted), outcomes[None], truth.classes[~ignored], truth)

    def _outcomes(self, predicted: Boxes, truth: Boxes, ignored: Array) -> Array:
        """Mark each prediction as a hit, a miss or ignored."""
        rules = self._rules
        border = _LAST_PIXEL * rules.include_boundaries
        regions = ignored & rules.allow_multiple_matches_per_ignored
        overlap = overlaps(predicted.xyxy + border, truth.xyxy + border, regions)
        near = (overlap >= rules.overlap_threshold) & (predicted.classes[:, None] == truth.classes)
        excused = difficult(predicted) & rules.ignore_difficult
        outcomes = np.where(excused, _IGNORED, _MISS).astype(np.int8)
        used = np.zeros(len(truth), bool)
        for index in np.flatnonzero(near.any(axis=1)):
            match = np.where(near[index], overlap[index] + 2 * ~ignored, -1).argmax()
            if regions[match] or (ignored[match] and not used[match]):
                outcomes[index], used[match] = _IGNORED, True
            elif not used[match] and (rules.use_filtered_tp or not excused[index]):
                outcomes[index], used[match] = _HIT, True
        return outcomes


def _predicted(sample: Sample, outputs: Outputs) -> Any:
    return sample.details["predicted"]


class _ChainedMasks:
    """Makes a segmentation metric see masks through the chain."""

    def __init__(self, chain: Chain) -> None:
        super().__init__(_predicted)  # type: ignore[call-arg]
        self._chain = chain

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> Array:
        predicted, label = self._chain.class_map(sample, outputs), self._chain.annotation(sample)
        if predicted.shape != label.shape:
            raise OptionError(
                f"After postprocessing, the mask of {sample.name} is {label.shape} and the "
                f"prediction {predicted.shape}. Add a resize_segmentation_mask step."
            )
        aligned = replace(sample, label=label, details={"predicted": predicted})
        counts: Array = super()._observe(aligned, outputs, reference)  # type: ignore[misc]
        return counts


class ChainedMeanIoU(_ChainedMasks, MeanIoU):
    """The mean IoU after a config's postprocessing."""


class ChainedPixelAccuracy(_ChainedMasks, PixelAccuracy):
    """The pixel accuracy after a config's postprocessing."""
