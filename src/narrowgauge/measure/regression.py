"""Metrics of predicted numbers."""

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import MeanMetric, Records, Scorer, SetMetric
from narrowgauge.measure.outputs import Decode


def paired_numbers(decode: Decode, sample: Sample, outputs: Outputs) -> tuple[Array, Array]:
    """Return the predicted numbers and the labelled ones."""
    predicted, label = np.ravel(decode(sample, outputs)), np.ravel(sample.label)
    if label.dtype.kind not in "biuf" or not np.isfinite(label).all():
        raise DataError(f"The label of {sample.name} is not a finite number. Check the labels.")
    if label.size != predicted.size:
        raise DataError(
            f"The model gives {predicted.size} values for {sample.name}, whose label has "
            f"{label.size}. Check the labels, or choose the output with --scored-output."
        )
    return predicted.astype(np.float64), label.astype(np.float64)


class MeanAbsoluteError(MeanMetric):
    name = "mae"
    unit = "percent"
    higher_is_better = False
    span = None
    caveat = "It is a mean, and does not show rare large errors."

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        return float(np.abs(np.subtract(*paired_numbers(self._decode, sample, outputs))).mean())


class RootMeanSquareError(SetMetric):
    name = "rmse"
    unit = "percent"
    higher_is_better = False
    continuous = True
    caveat = MeanAbsoluteError.caveat

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        return float(np.square(np.subtract(*paired_numbers(self._decode, sample, outputs))).mean())

    def _scorer(self, records: Records) -> Scorer:
        squares = np.array(records)
        return lambda keep: float(np.sqrt(squares[keep].mean()))
