"""Seeded inputs for each adapter, postprocessing step and metric.

record.py runs them through Accuracy Checker itself and writes recorded.json.
"""

import numpy as np

ORIGINAL, RESIZED, NETWORK = (90, 120), (48, 64), (64, 64)
"""An image fitted into the input at the top left."""


def normal(*shape):
    return np.random.RandomState(len(shape) + sum(shape)).normal(size=shape).astype(np.float32)


def uniform(*shape):
    return np.random.RandomState(sum(shape)).uniform(size=shape).astype(np.float32)


def _ssd_rows():
    rows = uniform(1, 1, 9, 7)
    rows[..., 0] = [0, 0, 0, 0, 0, 0, -1, 0, 0]
    rows[..., 1] = np.arange(9) % 4
    return rows


def _yolox_rows():
    return np.concatenate([normal(1, 84, 4), uniform(1, 84, 4) ** 6], -1)


_V3 = {"type": "yolo_v3", "classes": 3, "outputs": ["a", "b"], "anchors": "tiny_yolo_v3"}
_V3 |= {"anchor_masks": [[3, 4, 5], [1, 2, 3]], "cells": [2, 4], "threshold": 0.3}
_FIRST = {"a": normal(1, 24, 2, 2), "b": normal(1, 24, 4, 4)}
_LAST = {"b:0": normal(1, 4, 4, 24), "a:0": normal(1, 2, 2, 24)}
_NANO = {"out": np.concatenate([uniform(1, 84, 3), normal(1, 84, 32)], -1)}

ADAPTERS = [
    ({"type": "classification"}, {"out": normal(1, 10, 1, 1)}),
    ({"type": "segmentation"}, {"out": normal(1, 5, 64, 64)}),
    ({"type": "segmentation", "make_argmax": True}, {"out": normal(1, 5, 64, 64)}),
    ({"type": "ssd"}, {"out": _ssd_rows()}),
    (
        {"type": "ssd_onnx", "scores_out": ".*scores*", "labels_out": "l", "bboxes_out": ".*box"},
        {"bboxes": uniform(1, 6, 4), "labels": np.arange(6)[None], "scores": uniform(1, 6)},
    ),
    (
        {"type": "class_agnostic_detection", "scale": [0.5, 0.25]},
        {"labels": np.zeros(8), "boxes": normal(8, 5)},
    ),
    ({"type": "class_agnostic_detection", "scale": 0.1}, {"boxes": normal(1, 8, 5)}),
    (
        {"type": "detr", "scores_out": "scores", "boxes_out": "boxes"},
        {"boxes": uniform(1, 7, 4), "scores": normal(1, 7, 5)},
    ),
    ({"type": "nanodet", "num_classes": 3, "max_detections": 20}, _NANO),
    ({"type": "nanodet", "num_classes": 3, "is_legacy": True}, _NANO),
    ({"type": "yolo_v2", "classes": 3, "cells": 4}, {"out": uniform(1, 640)}),
    (
        {"type": "yolo_v2", "classes": 3, "cells": 4, "anchors": "tiny_yolo_v2"},
        {"out": uniform(1, 4, 4, 40)},
    ),
    (_V3, _FIRST),
    (_V3 | {"raw_output": True, "output_format": "HWB"}, _LAST),
    (_V3 | {"raw_output": True, "output_format": "HWB", "do_reshape": True}, _LAST),
    (_V3 | {"raw_output": True, "multiple_labels": True, "anchors": "yolo_v3"}, _FIRST),
    (_V3 | {"type": "yolo_v5", "raw_output": True}, _FIRST),
    ({"type": "yolox", "anchors": "yolox", "classes": 3}, {"out": _yolox_rows()}),
]


def scene(seed):
    """Objects as (corners, classes, difficult), and guesses as (corners, classes, scores)."""
    random = np.random.RandomState(seed)
    starts = random.uniform(-10, 90, (8, 2))
    objects = np.hstack([starts, starts + random.uniform(8, 50, (8, 2))])
    classes = random.randint(0, 3, 8)
    source = random.randint(0, 8, 30)
    guesses = objects[source] + random.normal(0, 3, (30, 4))
    guesses[:, 2:] = np.maximum(guesses[:, 2:], guesses[:, :2] + 1)
    guessed = np.where(random.uniform(size=30) < 0.8, classes[source], random.randint(0, 3, 30))
    return (objects, classes, np.arange(8) == 0), (guesses, guessed, random.uniform(size=30))


_BOTH, _TRUTH, _GUESSES = ({"apply_to": side} for side in ("all", "annotation", "prediction"))
_FILTER = {"type": "filter"}

BOX_STEPS = [
    [{"type": "resize_prediction_boxes"}],
    [{"type": "resize_prediction_boxes", "rescale": True}],
    [{"type": "faster_rcnn_postprocessing_resize", "size": 64}],
    [{"type": "faster_rcnn_postprocessing_resize", "rescale": True}],
    [{"type": "shift_labels", "offset": 1}],
    [{"type": "cast_to_int"}],
    [{"type": "cast_to_int", "round_policy": "nearest_to_zero"}],
    [{"type": "clip_boxes"} | _GUESSES],
    [{"type": "clip_boxes", "dst_width": 70, "dst_height": 50} | _TRUTH],
    [{"type": "clip_boxes", "boxes_normalized": True} | _BOTH],
    [{"type": "nms", "overlap": 0.6}],
    [{"type": "nms", "overlap": 0.6, "include_boundaries": False, "keep_top_k": 20}],
    [{"type": "class_aware_nms", "overlap": 0.3}],
    [{"type": "diou_nms", "overlap": 0.6}],
    [_FILTER | _GUESSES | {"min_confidence": 0.4, "remove_filtered": True}],
    [_FILTER | _GUESSES | {"top_k": 7, "labels": [1]}],
    [_FILTER | _BOTH | {"height_range": "20, 40", "width_range": 15}],
    [_FILTER | _BOTH | {"aspect_ratio": "0.666, 2", "min_visibility": "partially occluded"}],
    [_FILTER | _BOTH | {"area_ratio": 0.25}],
    [{"type": "clip_boxes", "size": 40} | _TRUTH, _FILTER | _TRUTH | {"is_empty": True}],
]

_SMALL = [_FILTER | _BOTH | {"height_range": 22}]
BOX_METRICS = [
    ({"type": "map"}, []),
    ({"type": "map", "integral": "11point", "include_boundaries": False}, []),
    ({"type": "map", "ignore_difficult": False, "overlap_threshold": 0.7}, _SMALL),
    ({"type": "map"}, _SMALL),
    ({"type": "map", "allow_multiple_matches_per_ignored": True}, _SMALL),
    ({"type": "map", "allow_multiple_matches_per_ignored": True, "use_filtered_tp": True}, _SMALL),
]


def masks():
    """An annotation of the original image, and a prediction of the input's size."""
    random = np.random.RandomState(0)
    return random.randint(0, 5, ORIGINAL).astype(np.uint8), random.randint(0, 5, NETWORK)


_RESIZE = {"type": "resize_segmentation_mask"}
MASK_STEPS = [
    [_RESIZE | _GUESSES],
    [_RESIZE | _BOTH | {"dst_height": 37, "dst_width": 101}],
    [_RESIZE | _TRUTH | {"to_dst_image_size": True}, {"type": "crop_or_pad", "size": 64}],
    [{"type": "crop_or_pad", "dst_height": 95, "dst_width": 123}],
    [{"type": "crop_padded_prediction"}],
]


def array_summary(array):
    """The shape, and a sum that depends on where each value lies."""
    weights = np.random.RandomState(1).uniform(size=np.shape(array))
    return [*np.shape(array), float((weights * array).sum())]


def box_summary(corners, classes, scores, difficult):
    """The count, and sums that tie each box to its class, score and flag, in any order."""
    weights = (1 + np.asarray(classes)) * np.asarray(scores) * (1 + 2 * np.asarray(difficult))
    return [len(weights), float(weights.sum()), *(weights @ np.reshape(corners, (-1, 4))).tolist()]
