"""A user's own function as a metric."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from narrowgauge.data.samples import Mask, Sample, TargetImage
from narrowgauge.errors import OptionError
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import TOTAL_LOSS, MeanMetric, Preview, Records
from narrowgauge.measure.transcripts import Transcribe
from narrowgauge.plugins import blamed


class UserMetric(MeanMetric):
    """The mean of `function(outputs, label)`, where higher is better.

    Without labels the function gets the float model's outputs as the label. True and False make
    a percentage, whose drop is in points; the drop of any other number is relative.
    """

    needs_labels = False
    caveat = "It shows what your function measures, and nothing else."

    def __init__(
        self,
        function: Callable[..., Any],
        preview: Preview,
        takes_text: bool,
        transcribe: Transcribe | None,
    ) -> None:
        """Try the function on the preview, to learn whether it gives True and False or numbers.

        With `takes_text` it gets each label as text, even where the texts are few enough to pass
        for class names. With `transcribe` it gets {"decoded": text} in place of the outputs.
        """
        self._transcribe = transcribe
        self._takes_text, self._has_labels = takes_text, preview[0][0].label is not None
        self.name = getattr(function, "__name__", "custom").strip("<>")
        self._function = function
        values = [self._call(sample, outputs, outputs) for sample, outputs in preview]
        if any(value.dtype != bool for value in values):
            self.unit, self.span = "percent", None

    def _call(self, sample: Sample, outputs: Outputs, reference: Outputs) -> np.ndarray[Any, Any]:
        label = self._given(sample, reference) if sample.label is None else sample.label
        label = label.read() if isinstance(label, Mask | TargetImage) else label
        if self._takes_text:
            label = sample.details.get("label_text", label)
        with blamed(f"The metric {self.name}", OptionError):
            result = self._function(self._given(sample, outputs), label)
            value = np.asarray(result)
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise OptionError(
                f"The metric {self.name} returned {repr(result)[:60]} for {sample.name}. "
                "It must return one number, higher for a better result."
            )
        if outputs is reference and not np.isfinite(value).all():
            raise OptionError(f"The metric {self.name} is {value.item()} for {sample.name}.")
        return value

    def headroom(self, reference_records: Records) -> float:
        """Return the most that can be lost. A score that is never negative can lose only itself."""
        values = self._values(reference_records)
        if self.unit == "points" or values.min() < 0:
            return super().headroom(reference_records)
        # Without labels, zero is the usual score of equal outputs, and anything else is below it.
        return TOTAL_LOSS if values.any() else 0.0 if self._has_labels else math.inf

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float | None:
        value = float(self._call(sample, outputs, reference).item())
        return (self.span or 1.0) * value if np.isfinite(value) else None

    def _given(self, sample: Sample, outputs: Outputs) -> Outputs:
        if self._transcribe:
            return {"decoded": np.array([self._transcribe(sample, outputs)])}
        # The function may write to its arguments, and other metrics still need them.
        return {name: value.copy() for name, value in outputs.items()}
