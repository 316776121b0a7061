"""Simulated pairs of a float model and a noisier one, for each metric of a whole set."""

import numpy as np

from narrowgauge.data.samples import Boxes
from narrowgauge.measure.boxes import Detections
from narrowgauge.measure.classification import F1, RocAuc
from narrowgauge.measure.detection import CocoAP, VocAP
from narrowgauge.measure.ranking import Spearman
from narrowgauge.measure.regression import RootMeanSquareError
from narrowgauge.measure.segmentation import MeanIoU
from tests.measure.helpers import sample


def as_given(_, outputs):
    return outputs["y"]


def as_boxes(_, outputs):
    rows = outputs["y"]
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int))


def rare_positives(rng):
    label = int(rng.random() < 0.2)
    scores = np.array([0, rng.normal(3 * label - 1.5, 1.2)]) - 9
    return label, scores, scores + rng.normal(0, 0.4, 2)


def numbers(rng):
    label = rng.normal()
    predicted = label + rng.normal(0, 0.5, 1)
    return label, predicted, predicted + rng.normal(0, 0.15)


def masks(rng):
    label = np.where(rng.random((8, 8)) < rng.random() ** 2, rng.integers(1, 4), 0)
    predicted = np.where(rng.random((8, 8)) < 0.1, rng.integers(4), label)
    return label, predicted, np.where(rng.random((8, 8)) < 0.2 * rng.random() ** 6, 0, predicted)


def scene(rng):
    count = rng.integers(0, 6)
    corner = rng.uniform(0, 60, (count, 2))
    classes = np.minimum(rng.geometric(0.3, count), 8) - 1
    truth = Boxes(
        np.hstack([corner, corner + rng.uniform(20, 50, (count, 2))]),
        classes,
        crowd=rng.random(count) < 0.1,
    )
    rows = np.repeat(np.column_stack([truth.xyxy, np.zeros(count), classes]), 3, axis=0)
    sloppiness = rng.uniform(0.3, 4, (len(rows), 1))
    rows[:, :4] += rng.normal(size=(len(rows), 4)) * sloppiness
    rows[:, 4] = rng.random(len(rows)) / sloppiness[:, 0]
    rows[rng.random(len(rows)) < 0.2, 5] = rng.integers(9)
    return truth, rows, rows + rng.normal(size=rows.shape) * [0.6, 0.6, 0.6, 0.6, 0.03, 0]


WORLDS = {
    "f1": (F1(as_given), rare_positives),
    "roc-auc": (RocAuc(as_given), rare_positives),
    "spearman": (Spearman(as_given), numbers),
    "rmse": (RootMeanSquareError(as_given), numbers),
    "miou": (MeanIoU(as_given), masks),
    "ap": (CocoAP(as_boxes), scene),
    "map": (VocAP(as_boxes, overlap=0.8), scene),
}


def population(name, size):
    """The metric, and the records of both models."""
    metric, draw = WORLDS[name]
    rng, before, after = np.random.default_rng(0), [], []
    for label, *pair in (draw(rng) for _ in range(size)):
        reference, candidate = ({"y": each} for each in pair)
        before.append(metric.observe(sample(label), reference, reference))
        after.append(metric.observe(sample(label), candidate, reference))
    return metric, before, after


def coverage(name, count, runs, size):
    """How often the 95% bound falls short of the population's drop; that drop; the mean bound."""
    metric, before, after = population(name, size)
    true_drop = metric.score(before) - metric.score(after)
    if metric.unit == "percent":
        true_drop *= -100 / metric.score(before)
    draws = np.random.default_rng(1).integers(size, size=(runs, count))
    bounds = np.array(
        [metric.drop([before[i] for i in at], [after[i] for i in at]).bound for at in draws]
    )
    return float(np.mean(bounds < true_drop)), true_drop, float(bounds.mean())
