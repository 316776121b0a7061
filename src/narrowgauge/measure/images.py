"""PSNR and SSIM of a model that gives images, against target images or the float model's."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import scipy  # which loads `ndimage` on first use
from PIL import Image

from narrowgauge.data.image_files import decode_pillow
from narrowgauge.data.samples import Mask, Sample, TargetImage
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import TOTAL_LOSS, MeanMetric, Preview, Records

Pair: TypeAlias = Callable[[Sample, Outputs, Outputs], tuple[Array, Array]]
"""A function that gives the model's image and the true one, as (height, width, channels) from 0 to
1.
"""

_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_LUMA = np.array([[0.299], [0.587], [0.114]])
_WINDOW = 7
_EQUAL_DB = 100.0
_UNRELATED_DB = 12.0


def _planes(value: Array) -> Array:
    value = np.atleast_3d(np.squeeze(value)).astype(np.float64)
    return value if value.shape[2] <= 4 else np.moveaxis(value, 0, -1)


def _value_range(values: list[Array]) -> tuple[float, float]:
    """Return the usual range that holds the values, allowing for overshoot, or else their own."""
    low, high = np.percentile(np.concatenate([value.ravel()[::7] for value in values]), [1, 99])
    for bottom, top in _RANGES:
        slack = 0.1 * (top - bottom)
        if low > bottom - slack and bottom + slack < high < top + slack:
            return bottom, top
    return float(low), float(max(high, low + 1e-9))


def _scaled(value: Array, within: tuple[float, float]) -> Array:
    return np.asarray((_planes(value) - within[0]) / (within[1] - within[0])).clip(0, 1)


def _target(sample: Sample, shape: tuple[int, ...]) -> Array:
    """Return the target image, cropped and sized as the output is."""
    label = sample.label
    if isinstance(label, Mask) and label.path:
        pixels = np.asarray(decode_pillow(label.path))
    elif isinstance(label, TargetImage):
        pixels = label.read()
    else:
        raise DataError(f"{sample.name} has no image as its label. Give a folder with --labels.")
    image = Image.fromarray(np.squeeze(pixels))
    if geometry := sample.details.get("geometry"):
        seen = geometry.boxes_to_original(np.array([0, 0, *geometry.network[::-1]]))
        zoom = np.tile(np.divide(image.size, geometry.original[::-1]), 2)
        image = image.crop(tuple(np.rint(seen * zoom).astype(int).tolist()))
    planes = (
        np.asarray(image.convert("RGB").resize((shape[1], shape[0]), Image.Resampling.BICUBIC))
        / 255
    )
    return np.asarray(planes @ _LUMA if shape[2] == 1 else planes)


def image_pairs(preview: Preview, name: str, labelled: bool) -> Pair:
    """Build the Pair, with the output range and channel order that fit the preview best."""
    if not labelled or isinstance(preview[0][0].label, np.ndarray):
        known = [sample.label if labelled else outputs[name] for sample, outputs in preview]
        within = _value_range(known)
        return lambda sample, outputs, reference: (
            _scaled(outputs[name], within),
            _scaled(sample.label if labelled else reference[name], within),
        )
    targets = [_target(sample, _planes(outputs[name]).shape) for sample, outputs in preview]

    def misfit(way: tuple[tuple[float, float], int]) -> float:
        given = (_scaled(outputs[name], way[0])[..., :: way[1]] for _, outputs in preview)
        return sum(float(np.mean((a - b) ** 2)) for a, b in zip(given, targets, strict=True))

    best, order = min(((span, step) for step in (1, -1) for span in _RANGES), key=misfit)

    def pair(sample: Sample, outputs: Outputs, reference: Outputs) -> tuple[Array, Array]:
        produced = _scaled(outputs[name], best)[..., ::order]
        return produced, _target(sample, produced.shape)

    return pair


class _ImageMetric(MeanMetric):
    span = None

    def __init__(self, pair: Pair, labelled: bool) -> None:
        self._pair, self.needs_labels = pair, labelled

    def _images(self, sample: Sample, outputs: Outputs, reference: Outputs) -> tuple[Array, Array]:
        produced, truth = self._pair(sample, outputs, reference)
        if produced.shape != truth.shape:
            raise DataError(
                f"The model gives {list(produced.shape)} for {sample.name}, whose target is "
                f"{list(truth.shape)}. Check the labels, or choose the output with --scored-output."
            )
        return produced, truth


class Psnr(_ImageMetric):
    """The peak signal-to-noise ratio in decibels, as a mean over the images."""

    name = "psnr"
    unit = "percent"
    caveat = "It weighs all pixels alike, and hardly shows banding or lost detail in a small part."

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        error = float(np.mean(np.subtract(*self._images(sample, outputs, reference)) ** 2))
        return min(_EQUAL_DB, -10 * float(np.log10(max(error, 1e-30))))

    def headroom(self, reference_records: Records) -> float:
        return TOTAL_LOSS

    def doubt(self, reference_records: Records) -> str | None:
        if (score := self._score(reference_records)) >= _UNRELATED_DB:
            return None
        return (
            f"The model's PSNR is {score:.1f} dB, as for unrelated images. Check that each "
            "target has its input's name, and check the preprocessing."
        )


class Ssim(_ImageMetric):
    """Structural similarity over square windows, times 100, as a mean over the channels."""

    name = "ssim"
    noise_exponent = 1
    caveat = "It judges local structure, and hardly shows a shift in brightness or colour."

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        x, y = self._images(sample, outputs, reference)
        side = min(_WINDOW, *((size - 1) // 2 * 2 + 1 for size in x.shape[:2]))
        inner = (slice(side // 2, -(side // 2) or None),) * 2

        def local(values: Array) -> Array:
            return np.asarray(scipy.ndimage.uniform_filter(values, (side, side, 1))[inner])

        mean_x, mean_y, unbiased = local(x), local(y), side**2 / max(1, side**2 - 1)
        squares = mean_x**2 + mean_y**2
        variances = unbiased * (local(x * x + y * y) - squares)
        covariance = unbiased * (local(x * y) - mean_x * mean_y)
        brightness = (2 * mean_x * mean_y + 0.01**2) / (squares + 0.01**2)
        return 100 * float(np.mean(brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)))
