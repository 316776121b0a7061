"""Defines a config's metric entries, and checks scores against their references."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt

from narrowgauge.accuracy_checker import scoring
from narrowgauge.accuracy_checker.entries import Entry, Fraction, listed
from narrowgauge.accuracy_checker.scoring import Chain
from narrowgauge.measure.classification import TopK
from narrowgauge.measure.detection import COCO_OVERLAPS
from narrowgauge.measure.metric import Metric
from narrowgauge.report.evaluation import ReferenceCheck

DEFAULT_TOLERANCE = 0.1
"""The tolerance in points, which allows for a rounded reference and another CPU's arithmetic."""


def _overall(reference: Any) -> Any:
    """Return a reference's mean, and refuse references for single classes."""
    if not isinstance(reference, dict):
        return reference
    if list(reference) != ["mean"]:
        raise ValueError("references for single classes are not supported; keep only the mean")
    return reference["mean"]


class MetricEntry(Entry):
    """The base of the metric entries."""

    task: ClassVar[str] = "detection"

    type: str
    name: str | None = None
    reference: Annotated[
        Annotated[float, Field(ge=0, le=100)] | None, BeforeValidator(_overall)
    ] = None
    abs_threshold: NonNegativeFloat | None = None
    rel_threshold: NonNegativeFloat | None = None
    presenter: Literal["print_scalar", "print_vector"] = "print_scalar"

    def build(self, chain: Chain) -> Metric:
        raise NotImplementedError

    @property
    def allowed_difference(self) -> float | None:
        return self.abs_threshold

    def check(self, name: str, score: float) -> ReferenceCheck | None:
        """Compare a score with the entry's reference, if it has one."""
        if self.reference is None:
            return None
        # Today's configs give fractions, and those of 2019 percentages.
        scale = 100 if self.reference <= 1 else 1
        reference = self.reference * scale
        limits = ((self.allowed_difference, scale), (self.rel_threshold, reference))
        given = [limit * unit for limit, unit in limits if limit is not None]
        tolerance = min(given, default=DEFAULT_TOLERANCE)
        return ReferenceCheck(
            metric=name,
            value=score,
            reference=round(reference, 9),
            tolerance=round(tolerance, 9),
            met=bool(abs(score - reference) <= tolerance + 1e-9),
            place=str(self.place),
        )


class _WithThreshold(MetricEntry):
    """A metric whose `threshold` is a tolerance, and not an overlap."""

    threshold: NonNegativeFloat | None = None
    """The older name of abs_threshold."""

    @property
    def allowed_difference(self) -> float | None:
        return self.threshold if self.abs_threshold is None else self.abs_threshold


class Accuracy(_WithThreshold):
    """Top-k accuracy."""

    task = "classification"

    top_k: PositiveInt = 1

    def build(self, chain: Chain) -> Metric:
        return TopK(chain.prediction, self.top_k)


class MeanAveragePrecision(_WithThreshold, scoring.MatchRules):
    """Pascal VOC's mean average precision."""

    integral: Literal["max", "11point"] = "max"
    distinct_conf: Literal[False] = False

    def build(self, chain: Chain) -> Metric:
        return scoring.ConfiguredAP(chain, self, self.integral == "11point")


def _required_overlaps(value: Any) -> Any:
    """Parse the IoU thresholds of a COCO metric."""
    if isinstance(value, str) and ":" in value:
        if [float(part) for part in value.split(":")] != [0.5, 0.05, 0.95]:
            raise ValueError("the only range is 0.5:0.05:0.95; list other overlaps with commas")
        return COCO_OVERLAPS
    return listed(value)


class _Coco(MetricEntry):
    """The base of the COCO metrics, whose `threshold` lists overlaps."""

    threshold: Annotated[
        tuple[Fraction, ...], BeforeValidator(_required_overlaps), Field(min_length=1)
    ] = COCO_OVERLAPS


class CocoPrecision(_Coco):
    """COCO's average precision, after the config's postprocessing."""

    max_detections: PositiveInt = 20

    def build(self, chain: Chain) -> Metric:
        return scoring.FilteredCocoAP(chain, self.threshold, self.max_detections)


class OriginalCocoPrecision(_Coco):
    """COCO's average precision, against the annotations as they are in the file."""

    include_boundaries: bool = True

    def build(self, chain: Chain) -> Metric:
        return scoring.OriginalCocoAP(chain, self.threshold, self.include_boundaries)


class _MaskMetric(_WithThreshold):
    """The base of the segmentation metrics."""

    task = "segmentation"

    use_argmax: bool = True
    """Either way, scores for each class are reduced to the best class."""


class MeanIou(_MaskMetric):
    """The mean intersection over union of the classes."""

    def build(self, chain: Chain) -> Metric:
        return scoring.ChainedMeanIoU(chain)


class SegmentationAccuracy(_MaskMetric):
    """The share of pixels that get the right class."""

    def build(self, chain: Chain) -> Metric:
        return scoring.ChainedPixelAccuracy(chain)
