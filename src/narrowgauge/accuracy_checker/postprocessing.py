"""Defines the postprocessing steps, which change an annotation, a prediction, or both."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from narrowgauge.accuracy_checker.boxes import best_first, difficult, suppress, taken
from narrowgauge.accuracy_checker.entries import (
    AlwaysSized,
    Entry,
    Fraction,
    Numbers,
    Sized,
    listed,
)
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import IGNORED, Boxes
from narrowgauge.graph.tensor import Array

Side = Literal["annotation", "prediction"]
Range = Annotated[Numbers, Field(max_length=2)]


class Postprocessor(Entry):
    """The base of the postprocessing steps."""

    task: ClassVar[str] = "detection"
    side: ClassVar[str] = "prediction"

    def changes(self, side: Side) -> bool:
        return self.side in (side, "all")

    def apply(self, subject: Any, geometry: Geometry) -> Any:
        raise NotImplementedError


class Targeted(Postprocessor):
    """A step whose `apply_to` says which side it changes."""

    apply_to: Side | Literal["all"]

    def changes(self, side: Side) -> bool:
        return self.apply_to in (side, "all")


def _scaled(boxes: Boxes, vertical: float, horizontal: float) -> Boxes:
    return replace(boxes, xyxy=boxes.xyxy * ((horizontal, vertical) * 2))


class ResizeBoxes(Postprocessor):
    """Scales boxes from fractions of the image or, with `rescale`, from the resized pixels."""

    rescale: bool = False

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        if self.rescale:
            return _scaled(subject, 1 / geometry.scale[0], 1 / geometry.scale[1])
        return _scaled(subject, *geometry.original)


class ResizePaddedBoxes(Postprocessor, Sized):
    """Scales boxes from fractions of the padded input to the original image's pixels."""

    rescale: bool = False

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        pixels = subject if self.rescale else _scaled(subject, *geometry.network)
        return replace(subject, xyxy=geometry.boxes_to_original(pixels.xyxy))


class ShiftLabels(Postprocessor):
    """Adds an offset to the class numbers."""

    offset: int

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        return replace(subject, classes=subject.classes + self.offset)


class CastToInt(Postprocessor):
    """Rounds the boxes' corners to whole pixels."""

    side = "all"

    round_policy: Literal["nearest", "nearest_to_zero", "lower", "greater"] = "nearest"

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        ways = {"nearest_to_zero": np.trunc, "lower": np.floor, "greater": np.ceil}
        return replace(subject, xyxy=ways.get(self.round_policy, np.rint)(subject.xyxy))


class ClipBoxes(Targeted, Sized):
    """Clips boxes to the image."""

    boxes_normalized: bool = False

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        height, width = (1, 1) if self.boxes_normalized else self.target or geometry.original
        return replace(subject, xyxy=subject.xyxy.clip(0, (width, height) * 2))


class Nms(Postprocessor):
    """Applies non-maximum suppression."""

    by_class: ClassVar[bool] = False
    by_distance: ClassVar[bool] = False

    overlap: Fraction = 0.5
    include_boundaries: bool = True
    keep_top_k: NonNegativeInt = 0

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        boundary, candidates = int(self.include_boundaries), self.keep_top_k or None
        kept = suppress(
            subject, self.overlap, boundary, self.by_class, self.by_distance, candidates
        )
        return taken(subject, kept)


class ClassAwareNms(Nms):
    """Applies non-maximum suppression within each class."""

    by_class = True

    keep_top_k: Literal[0] = 0


class DistanceNms(Nms):
    """Applies non-maximum suppression by DIoU."""

    by_distance = True


def _outside(values: Array, bounds: tuple[float, ...] | None) -> Array:
    """Mark the values that lie outside a range."""
    if bounds is None:
        return np.zeros(len(values), bool)
    upper = bounds[1] if len(bounds) > 1 and bounds[1] else np.inf
    return ~((bounds[0] <= values) & (values < upper))


class Filter(Targeted):
    """Marks the boxes that it catches as difficult, or removes them."""

    remove_filtered: bool = False
    labels: Annotated[tuple[int, ...], BeforeValidator(listed)] = ()
    min_confidence: float | None = None
    top_k: PositiveInt | None = None
    height_range: Range | None = None
    width_range: Range | None = None
    aspect_ratio: Range | None = None
    area_ratio: Range | None = None
    is_empty: bool = False
    # Catches nothing here or in Accuracy Checker: no supported converter records visibility.
    min_visibility: Literal["heavy occluded", "partially occluded", "visible"] | None = None

    def apply(self, subject: Boxes, geometry: Geometry) -> Boxes:
        caught = self._by_shape(subject, geometry) | np.isin(subject.classes, self.labels)
        if subject.scores is not None and self.min_confidence is not None:
            caught |= subject.scores < self.min_confidence
        if subject.scores is not None and self.top_k:
            caught[best_first(subject)[self.top_k :]] = True
        if self.remove_filtered:
            return taken(subject, ~caught)
        return replace(subject, difficult=difficult(subject) | caught)

    def _by_shape(self, boxes: Boxes, geometry: Geometry) -> Array:
        """Mark the boxes whose size or proportions are outside the filter's ranges."""
        widths, heights = (boxes.xyxy[:, 2:] - boxes.xyxy[:, :2]).T
        caught = _outside(heights, self.height_range) | _outside(widths, self.width_range)
        caught |= _outside(heights / np.maximum(widths, np.finfo(float).eps), self.aspect_ratio)
        if boxes.scores is None:  # area_ratio is for annotations only
            share = (widths * heights).clip(0) / np.prod(geometry.original)
            caught |= _outside(np.sqrt(share), self.area_ratio)
        if self.is_empty:
            caught |= (widths <= 0) | (heights <= 0)
        return caught


class MaskStep(Postprocessor):
    """The base of the steps for masks, whose last two axes are their height and width."""

    task = "segmentation"


def _resized_sides(geometry: Geometry) -> tuple[int, int]:
    (height, width), (down, across) = geometry.original, geometry.scale
    return round(height * down), round(width * across)


def _nearest(before: int, after: int) -> Array:
    """Return the positions that Pillow's nearest filter takes along one axis."""
    positions = Image.fromarray(np.arange(before, dtype=np.int32)[None])
    row: Array = np.asarray(positions.resize((after, 1), Image.Resampling.NEAREST))[0]
    return row


class ResizeMask(MaskStep, Targeted, Sized):
    """Resizes a mask to the nearest pixels."""

    to_dst_image_size: bool = False

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        image = _resized_sides(geometry) if self.to_dst_image_size else geometry.original
        rows, columns = map(_nearest, subject.shape[-2:], self.target or image)
        return subject[..., rows[:, None], columns]


class EncodeMask(MaskStep, Targeted):
    """Makes every unlisted colour the background. Reading has turned the others into classes."""

    apply_to: Literal["annotation"]

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        return np.where(subject == IGNORED, 0, subject)


class CropOrPadMask(MaskStep, AlwaysSized):
    """Crops or pads a mask to a size, about its centre."""

    side = "annotation"

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        extra = np.subtract(subject.shape, self.sides)
        top, left = extra.clip(0) // 2
        cropped = subject[top : top + self.sides[0], left : left + self.sides[1]]
        return np.pad(cropped, [(lack // 2, lack - lack // 2) for lack in (-extra).clip(0)])


class CropPadding(MaskStep):
    """Cuts off the part of a mask that lies in the input's padding."""

    def apply(self, subject: Array, geometry: Geometry) -> Array:
        zoom = np.divide(subject.shape[-2:], geometry.network)
        start = np.multiply(geometry.offset, zoom)
        top, left = np.rint(start).astype(int).clip(0)
        bottom, right = np.rint(start + zoom * _resized_sides(geometry)).astype(int)
        return subject[..., top:bottom, left:right]
