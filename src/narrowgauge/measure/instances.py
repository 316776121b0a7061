"""Measures how alike two objects' masks, keypoints or rotated boxes are, as Ultralytics does."""

import numpy as np

from narrowgauge.data.geometry import Size
from narrowgauge.graph.tensor import Array

_COCO_SIGMAS = (
    np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1e3
)
"""How precisely people placed each of COCO's 17 keypoints, relative to the object's size."""
_AREA_IN_BOX = 0.53
"""The share of its box that a person covers, on average."""
_TINY = 1e-7


def masks_from(coefficients: Array, prototypes: Array, corners: Array, size: Size) -> Array:
    """Mix the prototypes into a mask for each box, at the prototypes' size and cut to the box."""
    channels, height, width = prototypes.shape
    logits = coefficients @ prototypes.reshape(channels, -1).astype(np.float32)
    left, top, right, bottom = (corners * np.tile((width / size[1], height / size[0]), 2)).T[
        ..., None
    ]
    columns, rows = np.arange(width), np.arange(height)
    across, down = (columns >= left) & (columns < right), (rows >= top) & (rows < bottom)
    return np.asarray((logits > 0).reshape(-1, height, width) & down[:, :, None] & across[:, None])


def masks_of_outlines(outlines: Array, size: Size, mask_size: Size) -> Array:
    """Fill each polygon at the input's size, and shrink that to the size of the model's masks."""
    import cv2

    masks = np.zeros((len(outlines), *mask_size), bool)
    for mask, outline in zip(masks, outlines, strict=True):
        filled = cv2.fillPoly(np.zeros(size, np.uint8), [outline.astype(np.int32)], (1,))
        mask[:] = cv2.resize(filled, mask_size[::-1])
    return masks


def mask_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of each pair of masks."""
    pixels = int(np.prod(first.shape[1:]))
    one, other = (masks.reshape(-1, pixels).astype(np.float32) for masks in (first, second))
    shared = one @ other.T
    return np.asarray(shared / (one.sum(1)[:, None] + other.sum(1) - shared + _TINY))


def keypoint_similarity(predicted: Array, truth: Array, true_corners: Array) -> Array:
    """Return COCO's OKS for each pair. A true point counts where its third number is not 0."""
    count = truth.shape[1]
    sigmas = _COCO_SIGMAS if truth.shape[1:] == (17, 3) else np.full(count, 1 / count)
    areas = _AREA_IN_BOX * (true_corners[:, 2:] - true_corners[:, :2]).prod(axis=1)
    squared = ((predicted[:, None, :, :2] - truth[None, :, :, :2]) ** 2).sum(axis=-1)
    near = np.exp(-squared / (8 * sigmas**2 * (areas[:, None] + _TINY)))
    counted = truth[..., 2] != 0 if truth.shape[2] == 3 else np.ones(truth.shape[:2], bool)
    return np.asarray((near * counted).sum(axis=-1) / (counted.sum(axis=-1) + _TINY))


def corners_of_rotated(boxes: Array) -> Array:
    """Return the four corners of each row of centre x and y, width, height and angle."""
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    along = np.stack([cos, sin], axis=1) * boxes[:, 2:3] / 2
    across = np.stack([-sin, cos], axis=1) * boxes[:, 3:4] / 2
    ends = [along + across, along - across, -along - across, across - along]
    return np.asarray(boxes[:, None, :2] + np.stack(ends, axis=1))


def rotated_around(outlines: Array) -> Array:
    """Return the smallest rotated box around each polygon, as centre, size and angle."""
    import cv2

    rectangles = map(cv2.minAreaRect, outlines.astype(np.float32))
    rows = [(*centre, *sides, np.radians(angle)) for centre, sides, angle in rectangles]
    return np.reshape(rows, (-1, 5))


def probiou(first: Array, second: Array) -> Array:
    """Return ProbIoU for each pair of rotated boxes: 1 less their Gaussians' Hellinger distance."""
    one, other = _covariances(first)[:, :, None], _covariances(second)[:, None]
    xx, yy, xy = one + other
    dx, dy = np.moveaxis(first[:, None, :2] - second[None, :, :2], -1, 0)
    joint = xx * yy - xy**2
    own, theirs = (np.maximum(a * b - c**2, 0) for a, b, c in (one, other))
    apart = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (4 * (joint + _TINY))
    unlike = np.log(np.maximum(joint, 0) / (4 * np.sqrt(own * theirs) + _TINY) + _TINY) / 2
    return np.asarray(1 - np.sqrt(1 - np.exp(-np.clip(apart + unlike, _TINY, 100)) + _TINY))


def _covariances(boxes: Array) -> Array:
    """Return the xx, yy and xy variances of a point that lies anywhere in each box."""
    along, across = boxes[:, 2:4].T.astype(np.float64) ** 2 / 12
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    return np.array(
        [
            along * cos**2 + across * sin**2,
            along * sin**2 + across * cos**2,
            (along - across) * cos * sin,
        ]
    )
