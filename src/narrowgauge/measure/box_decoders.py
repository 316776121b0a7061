"""Decodes the outputs of common detectors into boxes, in the pixels of the network's input.

A decoder takes the outputs and the input's height and width, as a user's own does. It raises
ValueError where the outputs are not of its kind.
"""

import contextlib
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy  # which loads `special` on first use

from narrowgauge.data.geometry import Size
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.boxes import Detections, from_centres, overlaps, suppress
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.outputs import within_unit

BoxDecoder: TypeAlias = Callable[[Outputs, Size], Detections]

SCORE_FLOOR = 0.001
_MOST_BOXES = 300
# MediaPipe's detectors: the anchors in a cell, by the grid's stride, and the score cut-off.
_ANCHOR_GRIDS = (
    ({8: 2, 16: 6}, 0.5),  # short-range faces, and palms
    ({4: 1}, 0.6),  # full-range faces
    ({8: 2, 16: 2, 32: 6}, 0.5),  # poses
)


def yolov5(outputs: Outputs, size: Size) -> Detections:
    """Decode [1, boxes, 5 + classes]: centre, size, objectness and class scores."""
    rows = _rows(outputs, least=6)
    detections = _best_class(
        from_centres(_in_pixels(rows[:, :4], size)), rows[:, 4:5] * rows[:, 5:]
    )
    return suppress(detections, 0.6, most=_MOST_BOXES)


def yolov8(outputs: Outputs, size: Size) -> Detections:
    """Decode [1, 4 + classes, boxes], or end-to-end [1, boxes, 6] of corners, score and class."""
    first = next(iter(outputs.values()))
    if first.ndim == 3 and first.shape[2] == 6 and not (first[..., 5] % 1).any():
        rows = first[0]
        return _above_floor(_in_pixels(rows[:, :4], size), rows[:, 4], rows[:, 5])
    rows = _rows(outputs, least=5)
    detections = _best_class(from_centres(_in_pixels(rows[:, :4], size)), rows[:, 4:])
    return suppress(detections, 0.7, most=_MOST_BOXES)


def yolox(outputs: Outputs, size: Size) -> Detections:
    """Decode [1, cells, 5 + classes], raw on grids of stride 8, 16, 32 and perhaps 64."""
    rows = _rows(outputs, least=6)
    cells = np.concatenate([_cells(size, stride) for stride in (8, 16, 32, 64)])
    if len(rows) not in (len(cells), np.count_nonzero(cells[:, 2] < 64)):
        raise ValueError(f"{len(rows)} rows are not the cells of a {size[0]}×{size[1]} input")
    boxes, strides = rows[:, :4], cells[: len(rows), 2:]
    if np.median(boxes[:, :2]) < 4:  # otherwise the export has applied the grids itself
        centres = boxes[:, :2] + cells[: len(rows), :2]
        boxes = np.hstack([centres, np.exp(np.minimum(boxes[:, 2:], 20))]) * strides
    return suppress(_best_class(from_centres(boxes), rows[:, 4:5] * rows[:, 5:]), 0.65)


def detr(outputs: Outputs, size: Size) -> Detections:
    """Decode relative centres and sizes, and logits whose last class stands for no object."""
    boxes, logits = _boxes_and_classes(outputs)
    scores = scipy.special.softmax(logits, axis=1)[:, :-1]
    return _best_class(from_centres(boxes) * _extent(size), scores, floor=0)


def ssd(outputs: Outputs, size: Size) -> Detections:
    """Decode any of the four ways in which SSD exports end."""
    values = list(outputs.values())
    if len(values) == 1 and values[0].shape[-1:] == (7,):
        rows = values[0].reshape(-1, 7)
        rows = rows[np.cumsum(rows[:, 0] < 0) == 0]  # an image number of -1 ends the list
        return _above_floor(_in_pixels(rows[:, 3:], size), rows[:, 2], rows[:, 1])
    if len(values) != 2:
        return _listed(outputs, size)
    boxes, scores = _boxes_and_classes(outputs)
    if scores.min() < 0:
        scores = scipy.special.softmax(scores, axis=1)
    box, kind = np.nonzero(scores[:, 1:] > 0.01)
    detections = Detections(_in_pixels(boxes, size)[box], scores[box, kind + 1], kind + 1)
    return suppress(detections, 0.45, most=200)


def mediapipe(outputs: Outputs, size: Size) -> Detections:
    """Decode offsets [1, anchors, 4 + 2 × keypoints] and logits [1, anchors, 1], with NMS."""
    boxes, logits, cut_off = _anchored(outputs, size)
    scores = scipy.special.expit(logits)
    detections = Detections(from_centres(boxes), scores, np.zeros(len(scores), np.int64))
    is_box = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] > 0).all(axis=1)
    detections = detections.take(is_box & (scores > SCORE_FLOOR))
    best = suppress(detections, 0.3, most=_MOST_BOXES)
    if not len(best.scores):
        return best
    near = overlaps(best.corners, detections.corners) > 0.3
    merged = near & (near.cumsum(axis=0) == 1)  # each box into the best one that it overlaps
    # MediaPipe drops boxes below its cut-off first. They stay for AP, but move none above it.
    weights = (
        merged
        * detections.scores
        * (detections.scores >= np.minimum(best.scores, cut_off)[:, None])
    )
    totals = weights.sum(axis=1, keepdims=True)
    corners = np.divide(weights @ detections.corners, totals, best.corners.copy(), where=totals > 0)
    return best._replace(corners=corners)


def recognise(outputs: Outputs, size: Size) -> str | None:
    """Name the decoder that these outputs plainly belong to, for when no labels can tell."""
    first = next(iter(outputs.values()))
    with contextlib.suppress(ValueError):
        if not within_unit(_anchored(outputs, size)[1]):
            return "mediapipe"
    if first.ndim == 3 and (name := _yolo_kind(first[0], size)):
        return name
    if len(outputs) == 1:
        listed = first.ndim == 4 and first.shape[1::2] == (1, 7) and not (first[..., 1] % 1).any()
        return "ssd" if listed and within_unit(first[..., 2]) else None
    try:
        if len(outputs) > 2:
            return "ssd" if within_unit(_listed(outputs, size).scores) else None
        boxes, scores = _boxes_and_classes(outputs)
    except ValueError:
        return None
    if (boxes[:, 2:] >= boxes[:, :2]).all():
        return "ssd"
    return "detr" if within_unit(boxes) and scores.min() < 0 else None


def _yolo_kind(table: Array, size: Size) -> str | None:
    """Tell which YOLO it is by its rows: one or three for each cell of the usual grids."""
    cells = np.cumsum([len(_cells(size, stride)) for stride in (8, 16, 32, 64)])[2:]
    height, width = table.shape
    if width in cells and height > 4 and within_unit(table[4:]):
        return "yolov8"
    if width > 5 and height in (*cells, *3 * cells) and within_unit(table[:, 4:]):
        return "yolox" if height in cells else "yolov5"
    ready = width == 6 and within_unit(table[:, 4]) and not (table[:, 5] % 1).any()
    return "yolov8" if ready else None


def _listed(outputs: Outputs, size: Size) -> Detections:
    """Decode separate boxes, classes and scores. TensorFlow adds a count, and puts y before x."""
    final = {name: value for name, value in outputs.items() if not name.startswith("raw_")}
    boxes = max(
        (value for value in final.values() if value.ndim > 1 and value.shape[-1] == 4),
        key=lambda value: value.ndim,
        default=None,
    )
    if boxes is None:
        raise ValueError("no output holds boxes")
    lists = {
        name: output.ravel() for name, output in final.items() if output.shape == boxes.shape[:-1]
    }
    lists = {name: values for name, values in lists.items() if "anchor" not in name}
    if len(lists) < 2:
        raise ValueError("scores and classes are not both there")
    by_likeness = sorted(lists, key=lambda name: ("score" in name, (lists[name] % 1).any()))
    classes, scores = lists[by_likeness[0]], lists[by_likeness[-1]]
    corners = boxes.reshape(-1, 4)
    counts = [output for name, output in final.items() if output.size == 1 and name not in lists]
    if counts:
        corners = corners[:, [1, 0, 3, 2]]
        scores = np.where(np.arange(len(scores)) < counts[0].item(), scores, 0)
    return _above_floor(_in_pixels(corners, size), scores, classes)


def _rows(outputs: Outputs, least: int) -> Array:
    """Return the first output with one row for each box, whichever way round it was exported."""
    first = next(iter(outputs.values()))
    if first.ndim != 3 or min(first.shape[1:]) < least:
        raise ValueError("the first output is not a table of boxes")
    rows: Array = first[0] if first.shape[1] > first.shape[2] else first[0].T
    return rows


def _boxes_and_classes(outputs: Outputs) -> tuple[Array, Array]:
    """Find the output that holds boxes, and the one that holds their class scores."""
    tables = {name: value[0] for name, value in outputs.items() if value.ndim == 3}
    narrow = [name for name, table in tables.items() if table.shape[1] == 4]
    if narrow:
        name = max(narrow, key=lambda name: ("box" in name.lower(), tables[name].min() >= 0))
        boxes = tables.pop(name)
        for table in tables.values():
            if len(table) == len(boxes) and table.shape[1] > 1:
                return boxes, table
    raise ValueError("there is no pair of outputs with boxes and class scores")


def _anchored(outputs: Outputs, size: Size) -> tuple[Array, Array, float]:
    """Apply MediaPipe's anchors. Return centres and sizes in pixels, the logits and the cut-off."""
    tables = sorted((output for output in outputs.values() if output.ndim == 3), key=np.size)
    if len(tables) != 2 or tables[0].shape != (*tables[1].shape[:2], 1) or tables[1].shape[2] < 4:
        raise ValueError("there is no pair of outputs with offsets and one logit for each anchor")
    logits, boxes = (table[0, :, :4].astype(np.float64) for table in tables)
    for grids, cut_off in _ANCHOR_GRIDS:
        cells = np.concatenate([_cells(size, step).repeat(n, axis=0) for step, n in grids.items()])
        if len(cells) == len(boxes):
            boxes[:, :2] += (cells[:, :2] + 0.5) * cells[:, 2:]
            return boxes, logits[:, 0], cut_off
    raise ValueError(f"{len(boxes)} rows are not the anchors of a {size[0]}×{size[1]} input")


def _cells(size: Size, stride: int) -> Array:
    """Return the column, row and stride of each cell of a grid."""
    down, across = np.indices((size[0] // stride, size[1] // stride)).reshape(2, -1)
    return np.stack([across, down, np.full_like(down, stride)], axis=1)


def _extent(size: Size) -> Array:
    return np.tile(size[::-1], 2)


def _in_pixels(boxes: Array, size: Size) -> Array:
    """Scale boxes to pixels if the export gives them as fractions of the input's size."""
    return boxes * _extent(size) if boxes.size and boxes.max() < 4 else boxes


def _best_class(corners: Array, scores: Array, floor: float = SCORE_FLOOR) -> Detections:
    return _above_floor(corners, scores.max(axis=1), scores.argmax(axis=1), floor)


def _above_floor(
    corners: Array, scores: Array, classes: Array, floor: float = SCORE_FLOOR
) -> Detections:
    return Detections(corners, scores, np.rint(classes).astype(np.int64)).take(scores > floor)


BOX_DECODERS: dict[str, BoxDecoder] = {
    "yolov8": yolov8,
    "yolov5": yolov5,
    "yolox": yolox,
    "detr": detr,
    "ssd": ssd,
    "mediapipe": mediapipe,
}
CLIPPED = ("yolov8", "yolov5", "ssd")
"""The decoders whose makers cut boxes off at the image's edge before they score them."""
