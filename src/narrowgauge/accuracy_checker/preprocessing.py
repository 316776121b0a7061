"""Defines a config's image readers and preprocessing steps."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal, Self

import cv2
import numpy as np
from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from narrowgauge.accuracy_checker.entries import AlwaysSized, Entry, Numbers, Sized
from narrowgauge.data import image_steps
from narrowgauge.data.geometry import Size
from narrowgauge.data.image_files import decode_opencv, decode_pillow
from narrowgauge.data.image_steps import StagedImage
from narrowgauge.graph.tensor import Array

Channels = Annotated[Numbers, Field(max_length=3)]

_BOTH_FILTERS = {
    "NEAREST": "nearest",
    "LINEAR": "bilinear",
    "BILINEAR": "bilinear",
    "CUBIC": "bicubic",
    "BICUBIC": "bicubic",
}
_FILTERS = {
    "opencv": _BOTH_FILTERS | {"AREA": "area", "LANCZOS4": "lanczos"},
    "pillow": _BOTH_FILTERS
    | {"BOX": "box", "HAMMING": "hamming", "LANCZOS": "lanczos", "ANTIALIAS": "lanczos"},
}


class Reader(Entry):
    """Decodes images with OpenCV."""

    def decode(self, path: Path) -> Array:
        return decode_opencv(path)


class PillowReader(Reader):
    """Decodes images with Pillow."""

    def decode(self, path: Path) -> Array:
        return decode_pillow(path)


class Preprocessor(Entry):
    """The base of the preprocessing steps."""

    def __call__(self, image: StagedImage) -> StagedImage:
        raise NotImplementedError


def _as_float(image: StagedImage) -> StagedImage:
    """Convert an image to float, so that a padding of 127.5 is not rounded."""
    return replace(image, pixels=image.pixels.astype(np.float32))


def _scaled(rule: str | None, target: Size, size: Size) -> Size:
    """Return the size after a resize. The order of the arithmetic decides the last pixel."""
    (new_height, new_width), (height, width) = target, size
    if rule == "greater":
        rule = "height" if height > width else "width"
    if rule == "height":
        return int(new_height * height / width), new_width
    if rule == "width":
        return new_height, int(new_width * width / height)
    if rule == "fit_to_window":
        scale = min(new_height / height, new_width / width)
        return int(scale * height), int(scale * width)
    if rule == "frcnn_keep_aspect_ratio":
        short, long = sorted(target)
        covering = _scaled("greater", (short, short), size)
        return covering if max(covering) <= long else _scaled("fit_to_window", (long, long), size)
    return target


class ResizeEntry(Preprocessor, AlwaysSized):
    """The `resize` step."""

    aspect_ratio_scale: (
        Literal["width", "height", "greater", "fit_to_window", "frcnn_keep_aspect_ratio"] | None
    ) = None
    interpolation: Annotated[str, BeforeValidator(lambda name: str(name).upper())] = "LINEAR"
    use_pillow: bool = False
    resize_realization: Literal["opencv", "pillow"] | None = None

    @property
    def library(self) -> Literal["opencv", "pillow"]:
        return self.resize_realization or ("pillow" if self.use_pillow else "opencv")

    @model_validator(mode="after")
    def _known_filter(self) -> Self:
        if self.interpolation not in (known := _FILTERS[self.library]):
            raise ValueError(
                f"{self.library} has no interpolation {self.interpolation}; "
                f"use one of {', '.join(known)}"
            )
        return self

    def __call__(self, image: StagedImage) -> StagedImage:
        height, width = _scaled(self.aspect_ratio_scale, self.sides, image.size)
        interpolation = _FILTERS[self.library][self.interpolation]
        size = max(height, 1), max(width, 1)
        resized = image_steps.Resize(size, "stretch", interpolation, self.library)(image)
        return resized if self.library == "pillow" else _as_float(resized)


class CropEntry(Preprocessor, Sized):
    """The `crop` step."""

    use_pillow: bool = False
    central_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    max_square: bool = False

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(map(bool, (self.target, self.central_fraction, self.max_square))) != 1:
            raise ValueError("give exactly one of a size, central_fraction and max_square")
        return self

    def __call__(self, image: StagedImage) -> StagedImage:
        height, width = image.size
        size = self.target or (min(height, width),) * 2
        if fraction := self.central_fraction:
            size = max(int(height * fraction), 1), max(int(width * fraction), 1)
        if self.use_pillow:
            return image_steps.Crop(size, "round")(image)
        if height < size[0] or width < size[1]:
            sides = np.array([height, width], float)
            for axis in (1, 0):
                sides = sides * size[axis] / sides[axis] if sides[axis] < size[axis] else sides
            grown = math.ceil(sides[0]), math.ceil(sides[1])
            image = image_steps.Resize(grown, "stretch", "bilinear", "opencv")(image)
        return image_steps.Crop(size, "floor")(image)


class Padding(Preprocessor, Sized):
    """The `padding` step."""

    pad_type: Literal["center", "left_top", "right_bottom"] = "center"
    pad_value: Channels = (0.0,)
    stride: PositiveInt = 1

    def after(self, resize: ResizeEntry) -> Self:
        """Return the step, filling the size of the resize before it if it has no size itself."""
        height, width = self.target or resize.sides
        return self.model_copy(update={"dst_height": height, "dst_width": width})

    def __call__(self, image: StagedImage) -> StagedImage:
        size = np.array(image.size)
        frame = -(-np.maximum(size, self.target or size) // self.stride) * self.stride
        image_steps.check_pixels((int(frame[0]), int(frame[1])))
        spare = frame - size
        before = {"center": spare // 2, "left_top": spare, "right_bottom": 0 * spare}[self.pad_type]
        (top, left), (bottom, right) = before.tolist(), (spare - before).tolist()
        colour = np.resize(self.pad_value, 3).tolist()
        pixels = cv2.copyMakeBorder(
            image.pixels, top, bottom, left, right, cv2.BORDER_CONSTANT, value=colour
        )
        return image.framed(np.atleast_3d(pixels), top, left)


class Normalization(Preprocessor):
    """The `normalization` step."""

    mean: Channels = (0.0,)
    std: Channels = (1.0,)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give mean or std")
        if 0 in self.std:
            raise ValueError("std cannot be 0")
        if 2 in (len(self.mean), len(self.std)):
            raise ValueError("give one number, or one for each of three channels")
        return self

    def __call__(self, image: StagedImage) -> StagedImage:
        return image_steps.Normalize(self.mean, self.std)(image)


class SwapChannelsEntry(Preprocessor):
    """The steps that swap RGB and BGR."""

    def __call__(self, image: StagedImage) -> StagedImage:
        return image_steps.SwapChannels()(image)


class ToGrey(Preprocessor):
    """The steps that convert to grey."""

    type: Literal["bgr_to_gray", "rgb_to_gray"]

    def __call__(self, image: StagedImage) -> StagedImage:
        if self.type == "bgr_to_gray":
            image = image_steps.SwapChannels()(image)
        return _as_float(image_steps.Grey("opencv")(image))


def chained(steps: tuple[Preprocessor, ...]) -> list[Preprocessor]:
    """Return the steps, each completed with what it takes over from those before it."""
    resize, linked = None, []
    for step in steps:
        resize = step if isinstance(step, ResizeEntry) else resize
        linked.append(step.after(resize) if isinstance(step, Padding) and resize else step)
    return linked
