"""Chooses the samples that a report shows: those whose answers changed, or are wrong."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from narrowgauge.data.companions import model_class_names
from narrowgauge.data.dataset import Dataset
from narrowgauge.data.samples import Sample
from narrowgauge.files import PathLike
from narrowgauge.measure.classification import F1, RocAuc, TopK
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Metric, Preview, is_broken
from narrowgauge.measure.output_error import powers
from narrowgauge.measure.outputs import is_vector
from narrowgauge.measure.reading import class_output
from narrowgauge.measure.roles import OutputRole, read_roles
from narrowgauge.report.pages.page import Gallery, ShownSample

_SHOWN = 24
_SHOWN_BY_ERROR = 6
_THUMBNAIL = (224, 224)
_LONGEST_TEXT = 400


@dataclass(frozen=True)
class _KeptSample:
    """A sample that may be shown. Those with the greatest `weight` are kept."""

    weight: float
    name: str
    facts: dict[str, str]
    text: object
    path: object


class GalleryCollector:
    """Keeps the few most telling samples that it is shown, without their arrays."""

    def __init__(
        self, samples: Dataset, model: PathLike, preview: Preview, metrics: Sequence[Metric]
    ) -> None:
        self._names = samples.class_names or model_class_names(model)
        self._output = _class_output(preview, metrics)
        self._entries: list[_KeptSample] = []
        self._seen = self._telling = 0

    def compare(self, sample: Sample, outputs: Outputs, reference: Outputs) -> None:
        """Keep a sample if its answer differs from the float model's, or its error is large."""
        self._seen += 1
        if self._output is None:
            signal, noise = powers(sample, outputs, reference)
            error = 100 * float(np.sqrt(noise / signal)) if signal else 0.0
            if error:
                self._keep(sample, error, {"Output error": f"{error:.3g}%"})
            return
        before, after = (side[self._output].ravel() for side in (reference, outputs))
        was, now = int(before.argmax()), int(after.argmax())
        broken = is_broken(outputs, reference)
        if was != now or broken:
            facts = {"Float": self._named(was), "Now": "not finite" if broken else self._named(now)}
            self._keep(sample, float(before[was] - before[now]), facts | self._label(sample))

    def check(self, sample: Sample, outputs: Outputs, is_wrong: bool) -> None:
        """Keep a sample whose answer is wrong, ranked by how sure the model was."""
        self._seen += 1
        if self._output is not None and is_wrong:
            scores = outputs[self._output].ravel()
            facts = {"Answer": self._named(int(scores.argmax())), **self._label(sample)}
            self._keep(sample, float(scores.max()), facts)

    def changes(self, among: str = "samples") -> Gallery:
        """Build the gallery of changed answers, or of the greatest errors where there are no
        classes.
        """
        if self._output is None:
            caption = f"The greatest output errors among {self._seen:,} {among}."
            return self._gallery("Samples that changed most", caption, _SHOWN_BY_ERROR)
        caption = f"{self._telling:,} of {self._seen:,} {among} got another answer."
        return self._gallery("Changed answers", caption + self._which("the float model"), _SHOWN)

    def mistakes(self, title: str) -> Gallery | None:
        caption = f"{self._telling:,} of {self._seen:,} samples.{self._which('the model')}"
        return self._gallery(title, caption, _SHOWN) if self._telling else None

    def _which(self, who: str) -> str:
        return (
            f" These are the {_SHOWN} of which {who} was surest." if self._telling > _SHOWN else ""
        )

    def _keep(self, sample: Sample, weight: float, facts: dict[str, str]) -> None:
        """Add a sample, and drop the least telling one if there are too many."""
        details = sample.details
        self._telling += 1
        self._entries.append(
            _KeptSample(weight, sample.name, facts, details.get("text"), details.get("path"))
        )
        self._entries = sorted(self._entries, key=lambda entry: -entry.weight)[:_SHOWN]

    def _gallery(self, title: str, caption: str, count: int) -> Gallery:
        return Gallery(title, caption, [_shown(entry) for entry in self._entries[:count]])

    def _named(self, index: int) -> str:
        return self._names[index] if 0 <= index < len(self._names) else f"class {index}"

    def _label(self, sample: Sample) -> dict[str, str]:
        is_class = isinstance(sample.label, int | np.integer)
        return {"Label": self._named(int(sample.label))} if is_class else {}


def _class_output(preview: Preview, metrics: Sequence[Metric]) -> str | None:
    """Name the output that holds class scores, or return None if the model has none."""
    outputs = preview[0][1]
    named = any(isinstance(metric, (TopK, F1, RocAuc)) for metric in metrics)
    likely = named or read_roles(preview, {})[0].role is OutputRole.CLASSES
    if not likely or not any(map(is_vector, outputs.values())):
        return None
    name = class_output(preview)
    return name if outputs[name].size > 1 else None


def _shown(entry: _KeptSample) -> ShownSample:
    """Prepare a sample for the page, with its text shortened or its image as a thumbnail."""
    text = entry.text if isinstance(entry.text, str) else None
    if text and len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT] + "…"
    image = _thumbnail(Path(entry.path)) if isinstance(entry.path, str | Path) else None
    return ShownSample(entry.name, entry.facts, text, image)


def _thumbnail(path: Path) -> str | None:
    """Return a small JPEG of an image file as a data URL, or None if it is no image."""
    try:
        with Image.open(path) as image:
            image.thumbnail(_THUMBNAIL)
            small = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError):
        return None
    encoded = io.BytesIO()
    small.save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()
