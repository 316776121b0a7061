"""Task scores, written apart from narrowgauge's. Each gives a function of the samples drawn."""

import cv2
import numpy as np
from scipy import stats

from examples import fastestdet


def top1(outputs, labels):
    right = np.array([each.argmax() for each in outputs]) == labels
    return lambda drawn: 100 * right[drawn].mean()


def spearman(outputs, labels):
    """The outputs are the unpadded tokens of each pair's first text, then of its second."""
    vectors = np.stack([each.mean(axis=0) for each in outputs])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines, labels = np.sum(vectors[::2] * vectors[1::2], axis=1), np.array(labels)
    return lambda drawn: 100 * stats.spearmanr(cosines[drawn], labels[drawn])[0]


def person_iou(outputs, masks):
    pairs = [
        (each[0].argmax(-1) == 15, mask == 1) for each, mask in zip(outputs, masks, strict=True)
    ]
    both, either = np.array([[np.sum(a & b), np.sum(a | b)] for a, b in pairs]).T
    return lambda drawn: 100 * both[drawn].sum() / max(either[drawn].sum(), 1)


def fastestdet_ap50(outputs, truths):
    return _ap50([fastestdet.decode({"": each}, (352, 352)) for each in outputs], truths)


def yolox_ap50(outputs, truths):
    return _ap50([_yolox(each[0]) for each in outputs], truths)


def _yolox(rows):
    grids = [(np.indices((416 // s,) * 2)[::-1].reshape(2, -1).T, s) for s in (8, 16, 32)]
    cells = np.concatenate([grid for grid, _ in grids])
    strides = np.concatenate([np.full((len(grid), 1), stride) for grid, stride in grids])
    sides = np.exp(rows[:, 2:4].clip(max=10)) * strides
    corners = (rows[:, :2] + cells) * strides - sides / 2
    scores, classes = rows[:, 4] * rows[:, 5:].max(axis=1), rows[:, 5:].argmax(axis=1)
    boxes = np.hstack([corners, sides]).tolist()
    kept = list(cv2.dnn.NMSBoxesBatched(boxes, scores.tolist(), classes.tolist(), 0.001, 0.65))
    return np.hstack([corners, corners + sides])[kept], scores[kept], classes[kept]


def _ap50(detections, truths):
    """COCO's 101-point AP at an overlap of 0.5. A truth is rows of class, x1, y1, x2, y2."""
    rows = [
        (image, *row)
        for image, (found, truth) in enumerate(zip(detections, truths, strict=True))
        for row in _matched(*found, truth)
    ]
    table = np.array(sorted(rows, key=lambda row: -row[1])).reshape(-1, 4)
    present = np.array([np.bincount(each[:, 0].astype(int), minlength=80) for each in truths])
    by_class = [table[table[:, 2] == each] for each in range(80)]

    def score(drawn):
        times = np.bincount(drawn, minlength=len(truths))
        areas = []
        for found, count in zip(by_class, times @ present, strict=True):
            if count:
                weights = times[found[:, 0].astype(int)]
                hits = np.cumsum(weights * found[:, 3])
                precision = np.append(hits / np.maximum(np.cumsum(weights), 1), 0)
                best = np.maximum.accumulate(precision[::-1])[::-1]
                areas.append(best[np.searchsorted(hits / count, np.linspace(0, 1, 101))].mean())
        return 100 * np.mean(areas)

    return score


def _matched(boxes, scores, classes, truth):
    free = np.ones(len(truth), bool)
    areas = np.prod(truth[:, 3:] - truth[:, 1:3], axis=1)
    for at in np.argsort(-scores)[:100]:
        box = boxes[at]
        sides = np.minimum(box[2:], truth[:, 3:]) - np.maximum(box[:2], truth[:, 1:3])
        shared = np.prod(sides.clip(0), axis=1)
        overlap = shared / (areas + np.prod(box[2:] - box[:2]) - shared)
        overlap *= free & (truth[:, 0] == classes[at])
        hit = overlap.max(initial=0) >= 0.5
        if hit:
            free[overlap.argmax()] = False
        yield scores[at], classes[at], hit


def paired_drop(float_score, score, count):
    """The drop, and its standard error by resampling the samples."""
    draws = np.random.default_rng(0).integers(count, size=(200, count))
    spread = np.std([float_score(drawn) - score(drawn) for drawn in draws], ddof=1)
    return float(float_score(np.arange(count)) - score(np.arange(count))), float(spread)
