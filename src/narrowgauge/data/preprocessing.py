"""Holds what `--preprocess` asks for, and turns it into the steps for one model."""

from dataclasses import dataclass
from typing import Literal

from narrowgauge.data.fitting import ImageLayout
from narrowgauge.data.geometry import Size
from narrowgauge.data.image_steps import (
    FILTERS,
    Crop,
    Grey,
    Normalize,
    Pad,
    Resize,
    Rounding,
    Step,
    SwapChannels,
)
from narrowgauge.errors import OptionError

Extent = Size | int | Literal["auto"] | None
"""Both sides, one side, "auto" for the model's own size, or None for no such step."""


@dataclass(frozen=True)
class Preprocessing:
    """How images are to be preprocessed, before the model's input size is known."""

    resize: Extent = "auto"
    """A single number is the length of the shorter side."""
    crop: Extent = None
    crop_fraction: float = 1.0
    """The share of the shorter side that is kept, where the resize before a crop is `auto`."""
    letterbox: Extent = None
    pad: tuple[float, ...] = (114.0,)
    centred: bool = True
    interpolation: str = "bilinear"
    library: str | None = None
    colour: str = "rgb"
    scale: float = 1.0
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    usual_size: Size | None = None
    """The size that is used where the model leaves its own open."""

    def steps(self, layout: ImageLayout | None) -> list[Step]:
        """List the steps that lead from RGB pixels to the model's input."""
        size = (layout.height, layout.width) if layout and layout.height and layout.width else None
        size = size or self.usual_size
        steps: list[Step] = []
        if self.colour == "grey" or (layout and layout.channels == 1):
            steps.append(Grey(self._library))
        steps += self._letterbox(size) if self.letterbox else self._resize_and_crop(size)
        if self.colour == "bgr":
            steps.append(SwapChannels())
        normalize = Normalize(self.mean, self.std, self.scale)
        return steps if normalize == Normalize() else [*steps, normalize]

    @property
    def _library(self) -> str:
        return self.library or ("pillow" if self.interpolation in FILTERS["pillow"] else "opencv")

    def _letterbox(self, model: Size | None) -> list[Step]:
        """List the steps that fit an image inside the input, and pad the rest."""
        size = _needed(self.letterbox, model, "letterbox")
        # YOLOX, which sets the image in the corner, cuts the fraction off; Ultralytics rounds.
        rounding: Rounding = "round" if self.centred else "floor"
        return [
            Resize(size, "fit", self.interpolation, self._library, rounding),
            Pad(size, self.pad, self.centred),
        ]

    def _resize_and_crop(self, model: Size | None) -> list[Step]:
        """List the steps that resize an image and crop its centre."""
        crop = _needed(self.crop, model, "crop") if self.crop else None
        steps: list[Step] = [Crop(crop, "round")] if crop else []
        how = self.interpolation, self._library
        if isinstance(self.resize, tuple):
            return [Resize(self.resize, "stretch", *how), *steps]
        if isinstance(self.resize, int):
            side = self.resize, self.resize
            if not crop and side == model:
                return [Resize(side, "stretch", *how)]
            return [Resize(side, "cover", *how), *steps]
        if self.resize and crop:
            cover = int(crop[0] / self.crop_fraction), int(crop[1] / self.crop_fraction)
            return [Resize(cover, "cover", *how), *steps]
        return [Resize(model, "stretch", *how)] if self.resize and model else steps


def _needed(extent: Extent, model: Size | None, step: str) -> Size:
    """Return a step's size, which by default is the model's. Refuse if neither gives one."""
    size = (extent, extent) if isinstance(extent, int) else extent
    if isinstance(size, tuple):
        return size
    if model is None:
        raise OptionError(
            f"The model takes images of any size, so --preprocess needs one: add {step}=640, "
            "say, or give --shape."
        )
    return model
