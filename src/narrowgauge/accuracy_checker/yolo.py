"""Defines the adapters of the YOLO family."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator
from scipy.special import expit, softmax

from narrowgauge.accuracy_checker.adapters import Adapter, Counts, Outputs, grid_cells
from narrowgauge.accuracy_checker.entries import Fraction, Names, listed
from narrowgauge.data.geometry import Geometry
from narrowgauge.data.samples import Boxes
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.boxes import from_centres

# These are Darknet's own anchors, as widths and heights in turn.
_ANCHORS = {
    "yolo_v2": "1.3221,1.73145,3.19275,4.00944,5.05587,8.09892,9.47112,4.84053,11.2364,10.0071",
    "tiny_yolo_v2": "1.08,1.19,3.42,4.41,6.63,11.38,9.42,5.11,16.62,10.52",
    "yolo_v3": "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
    "tiny_yolo_v3": "10,14,23,27,37,58,81,82,135,169,344,319",
}


def _anchor_pairs(value: Any) -> Any:
    """Parse anchors, given by name or as numbers, into pairs of a width and a height."""
    numbers = listed(_ANCHORS.get(value, value) if isinstance(value, str) else value)
    if not isinstance(numbers, list) or len(numbers) % 2:
        raise ValueError(f"give widths and heights in turn, or one of {', '.join(_ANCHORS)}")
    return list(zip(numbers[::2], numbers[1::2], strict=True))


Anchors = Annotated[
    tuple[tuple[float, float], ...], BeforeValidator(_anchor_pairs), Field(validate_default=True)
]


class _Anchored(Adapter):
    """The base of the adapters for detectors with anchors."""

    classes: PositiveInt
    coords: Literal[4] = 4
    raw_output: bool = False
    output_format: Literal["BHW", "HWB"] = "BHW"

    def grid(self, output: Array, anchors: int, cells: int | None) -> Array:
        """Arrange an output as rows × columns × anchors × (x, y, w, h, objectness, classes...)."""
        depth = anchors * (self.classes + 5)
        last = self.output_format == "HWB"
        if cells is not None:
            output = output.reshape((cells, cells, depth) if last else (depth, cells, cells))
        else:
            output = output.reshape(output.shape[-3:])
            last = np.size(output, -1) == depth and (last or len(output) != depth)
        output = output if last else np.moveaxis(output, 0, -1)
        return output.reshape(*output.shape[:2], anchors, self.classes + 5).astype(np.float64)


def _candidates(grid: Array, anchors: Array) -> Array:
    """Turn a grid of offsets, size factors and probabilities into rows for `_detections`."""
    rows, columns = grid.shape[:2]
    cells = np.stack(np.meshgrid(np.arange(columns), np.arange(rows)), -1)[:, :, None]
    parts = (grid[..., :2] + cells) / (columns, rows), grid[..., 2:4] * anchors, grid[..., 4:]
    return np.concatenate(parts, -1).reshape(-1, grid.shape[-1])


def _detections(rows: Array, threshold: float, every_class: bool) -> Boxes:
    """Turn rows of centre, size, objectness and class probabilities into boxes."""
    rows = rows[rows[:, 4] > threshold]
    scores = rows[:, 5:] * rows[:, 4:5]
    if every_class:
        box, label = np.nonzero(scores > threshold)
    else:
        box, label = np.arange(len(rows)), scores.argmax(1)
    return Boxes(from_centres(rows[box, :4]), label, scores[box, label])


class YoloV2(_Anchored):
    """Reads YOLOv2's single grid."""

    classes: PositiveInt = 20
    num: PositiveInt = 5
    anchors: Anchors = "yolo_v2"  # type: ignore[assignment]
    cells: PositiveInt = 13

    @model_validator(mode="after")
    def _enough_anchors(self) -> Self:
        if len(self.anchors) < self.num:
            raise ValueError(f"num is {self.num}, but there are {len(self.anchors)} anchors")
        return self

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        output = self.output(outputs)
        grid = self.grid(output, self.num, self.cells if output.ndim < 4 else None)
        if self.raw_output:
            grid[..., [0, 1, 4]] = expit(grid[..., [0, 1, 4]])
            grid[..., 5:] = softmax(grid[..., 5:], axis=-1)
        grid[..., 2:4] = np.exp(grid[..., 2:4])
        anchors = np.array(self.anchors[: self.num]) / grid.shape[1::-1]
        return _detections(_candidates(grid, anchors), 0.001, every_class=False)


class YoloV3(_Anchored):
    """Reads YOLOv3's grids, one for each output."""

    classes: PositiveInt = 80
    num: PositiveInt = 3
    anchors: Anchors = "yolo_v3"  # type: ignore[assignment]
    anchor_masks: tuple[tuple[NonNegativeInt, ...], ...] | None = None
    outputs: Annotated[Names, Field(min_length=1)]
    threshold: Fraction = 0.001
    cells: Counts = (13, 26, 52)
    do_reshape: bool = False
    multiple_labels: bool = False

    @property
    def masks(self) -> tuple[tuple[int, ...], ...]:
        return self.anchor_masks or (tuple(range(self.num)),) * len(self.outputs)

    @model_validator(mode="after")
    def _masks_fit(self) -> Self:
        if len(self.masks) != len(self.outputs):
            raise ValueError("anchor_masks needs one list for each of the outputs")
        if any(index >= len(self.anchors) for mask in self.masks for index in mask):
            raise ValueError(f"it uses more anchors than the {len(self.anchors)} that are given")
        if self.do_reshape and len(self.cells) != len(self.outputs):
            raise ValueError("do_reshape needs one number in cells for each of the outputs")
        return self

    def activate(self, grid: Array) -> None:
        """Apply the activations that the model left out, in place."""
        sizes = np.exp(grid[..., 2:4])
        if self.raw_output:
            expit(grid, out=grid)
        grid[..., 2:4] = sizes

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        rows = []
        for level, (name, mask) in enumerate(zip(self.outputs, self.masks, strict=True)):
            output = self.output(outputs, name)
            flat = self.do_reshape or output.ndim < 4
            grid = self.grid(output, len(mask), self.cells[level] if flat else None)
            self.activate(grid)
            anchors = np.array(self.anchors)[list(mask)] / geometry.network[::-1]
            rows.append(_candidates(grid, anchors))
        return _detections(np.vstack(rows), self.threshold, self.multiple_labels)


class YoloV5(YoloV3):
    """Reads YOLOv5's grids, which decode their offsets and sizes differently."""

    def activate(self, grid: Array) -> None:
        if not self.raw_output:
            super().activate(grid)
            return
        expit(grid, out=grid)
        grid[..., :2] = 2 * grid[..., :2] - 0.5
        grid[..., 2:4] = (2 * grid[..., 2:4]) ** 2


class YoloX(Adapter):
    """Reads YOLOX's anchor-free rows."""

    threshold: Fraction = 0.001
    output_name: str | None = None
    classes: PositiveInt | None = None
    anchors: Literal["yolox"] = "yolox"

    def adapt(self, outputs: Outputs, geometry: Geometry) -> Boxes:
        rows = self.output(outputs, self.output_name)[0]
        cells, strides = grid_cells(geometry, (8, 16, 32))
        if len(rows) != len(cells) or self.classes not in (None, rows.shape[1] - 5):
            raise ValueError(f"it needs {len(cells)} rows of 5 numbers and the class scores")
        parts = (rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides, rows[:, 4:]
        return _detections(np.hstack(parts), self.threshold, every_class=True)
