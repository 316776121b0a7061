"""Defines the adapters, which turn a model's outputs into class scores, boxes or a mask."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt
from scipy.special import softmax

from narrowgauge.accuracy_checker.boxes import suppress, taken
from narrowgauge.accuracy_checker.entries import Entry, Fraction, Numbers, listed
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import Boxes
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.boxes import from_centres

Outputs = Mapping[str, Array]
Counts = Annotated[tuple[PositiveInt, ...], BeforeValidator(listed), Field(min_length=1)]

# Converters number an output in the name of the layer that makes it.
_PORT_NUMBER = re.compile(r"(:|/sink_port_)\d+$")


class Adapter(Entry):
    """The base of the adapters."""

    task: ClassVar[str] = "detection"

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Any:
        """Read one image's outputs. Raise ValueError or IndexError if they have the wrong shape."""
        raise NotImplementedError

    def output(self, outputs: Outputs, name: str | None = None) -> Array:
        """Return the output of this name, or the first where no name is given."""
        if name is None or name in outputs:
            return outputs[name or next(iter(outputs))]
        stem = _PORT_NUMBER.sub("", name)
        return self.only(
            outputs, [key for key in outputs if _PORT_NUMBER.sub("", key) == stem], name
        )

    def only(self, outputs: Outputs, matches: list[str], wanted: str) -> Array:
        """Return the one output that matches, and refuse none or several."""
        if len(matches) != 1:
            raise ModelError(
                f"{self.place}: the adapter needs one output that matches {wanted}, and the model "
                f"has {len(matches)}. Its outputs are: {', '.join(outputs)}."
            )
        return outputs[matches[0]]


class Classification(Adapter):
    """Gives a score for each class."""

    task = "classification"

    classification_output: str | None = None

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Array:
        return self.output(outputs, self.classification_output).reshape(-1)


class Segmentation(Adapter):
    """Gives a class for each pixel, or scores with the classes first."""

    task = "segmentation"

    make_argmax: bool = False

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Array:
        mask = np.squeeze(self.output(outputs))
        if mask.ndim not in (2, 3):
            raise ValueError("a mask has two or three axes")
        if mask.ndim == 3 and _classes_come_last(mask.shape, geometry):
            mask = np.moveaxis(mask, -1, 0)
        return mask.argmax(0) if self.make_argmax and mask.ndim == 3 else mask


def _classes_come_last(shape: tuple[int, ...], geometry: Geometry) -> bool:
    """Say whether the last axis holds the classes. The image's two have the input's proportions."""
    height, width = geometry.network
    leading, trailing = (abs(np.log(a / b * width / height)) for a, b in (shape[:2], shape[1:]))
    return bool(leading < trailing)


class Ssd(Adapter):
    """Reads the rows of an SSD's DetectionOutput layer."""

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        output = self.output(outputs)
        if output.shape[-1] != 7:
            raise ValueError("each row should hold an image, a class, a score and four corners")
        rows = output.reshape(-1, 7)
        rows = rows[np.cumsum(rows[:, 0] == -1) == 0]  # image -1 ends the list
        rows = rows[rows[:, 0] == 0]
        return Boxes(rows[:, 3:], rows[:, 1], rows[:, 2])


class SsdOnnx(Adapter):
    """Reads an SSD whose labels, boxes and scores are separate outputs."""

    labels_out: re.Pattern[str]
    bboxes_out: re.Pattern[str]
    scores_out: re.Pattern[str] | None = None

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        def find(pattern: re.Pattern[str]) -> Array:
            return self.only(outputs, list(filter(pattern.match, outputs)), pattern.pattern)

        rows = find(self.bboxes_out).reshape(-1, 4 if self.scores_out else 5)
        scores = find(self.scores_out) if self.scores_out else rows[:, 4]
        return Boxes(rows[:, :4], find(self.labels_out), scores)


class ClassAgnostic(Adapter):
    """Reads a detector of one class, whose rows hold four corners and a score."""

    output_blob: str | None = None
    scale: Annotated[Numbers, Field(max_length=2)] = (1.0,)

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        if self.output_blob:
            output = self.output(outputs, self.output_blob)
        else:
            fitting = [name for name, array in outputs.items() if array.shape[1:][-1:] == (5,)]
            output = self.only(outputs, fitting, "the shape N×5")
        rows = output.reshape(-1, 5)
        rows = rows[rows[:, 4] > 0]
        return Boxes(rows[:, :4] * np.resize(self.scale, 4), np.ones(len(rows)), rows[:, 4])


class Detr(Adapter):
    """Reads DETR's class logits and its boxes, given by centre and size."""

    scores_out: str
    boxes_out: str

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        # The last class means "no object".
        scores = softmax(self.output(outputs, self.scores_out)[0], axis=-1)[:, :-1]
        boxes = self.output(outputs, self.boxes_out)[0]
        return Boxes(from_centres(boxes), scores.argmax(1), scores.max(1))


class NanoDet(Adapter):
    """Reads NanoDet's class scores, and its distribution over each side's distance."""

    num_classes: PositiveInt = 80
    confidence_threshold: Fraction = 0.05
    nms_threshold: Fraction = 0.6
    max_detections: PositiveInt = 100
    reg_max: PositiveInt = 7
    strides: Counts = (8, 16, 32)
    is_legacy: bool = False

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        rows = self.output(outputs)[0]
        cells, strides = grid_cells(geometry, self.strides)
        centres = (cells + (0.5 if self.is_legacy else 0)) * strides
        bins = rows[:, self.num_classes :].reshape(len(cells), 4, self.reg_max + 1)
        reach = softmax(bins, axis=-1) @ np.arange(self.reg_max + 1) * strides
        xyxy = np.hstack([centres - reach[:, :2], centres + reach[:, 2:]])
        xyxy = xyxy.clip(0, np.tile(geometry.network[::-1], 2))
        cell, label = np.nonzero(rows[:, : self.num_classes] > self.confidence_threshold)
        boxes = Boxes(xyxy[cell], label, rows[cell, label])
        kept = suppress(boxes, self.nms_threshold, boundary=1, by_class=True)
        return taken(boxes, kept[: self.max_detections])


def grid_cells(geometry: Geometry, strides: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the (x, y) of each cell of each stride's grid, and a column of their strides."""
    levels = [
        np.indices([-(-side // stride) for side in geometry.network]).reshape(2, -1).T[:, ::-1]
        for stride in strides
    ]
    return np.vstack(levels), np.repeat(strides, [len(level) for level in levels])[:, None]
