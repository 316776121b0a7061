"""Defines the preprocessing steps. Each turns a `StagedImage` into another."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import cv2
import numpy as np
from PIL import Image

from narrowgauge.data.geometry import Geometry, Size
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.plugins import blamed

MAX_PIXELS = 80_000_000

Rounding: TypeAlias = Literal["floor", "round", "ceil"]

FILTERS: dict[str, dict[str, int]] = {
    "pillow": {resampling.name.lower(): resampling for resampling in Image.Resampling},
    "opencv": {
        "nearest": cv2.INTER_NEAREST,
        "bilinear": cv2.INTER_LINEAR,
        "bicubic": cv2.INTER_CUBIC,
        "area": cv2.INTER_AREA,
        "lanczos": cv2.INTER_LANCZOS4,
    },
}


@dataclass(frozen=True, eq=False)
class StagedImage:
    """An image partway through preprocessing, with its geometry so far."""

    pixels: Array
    """Its values, as height by width by channels."""
    geometry: Geometry

    @classmethod
    def of(cls, pixels: Array) -> Self:
        return cls(np.atleast_3d(pixels), Geometry(_size(pixels), _size(pixels)))

    @property
    def size(self) -> Size:
        return _size(self.pixels)

    def resized(self, pixels: Array) -> Self:
        return type(self)(np.atleast_3d(pixels), self.geometry.resized(_size(pixels)))

    def framed(self, pixels: Array, top: int, left: int) -> Self:
        return type(self)(pixels, self.geometry.framed(_size(pixels), top, left))


Step: TypeAlias = Callable[[StagedImage], StagedImage]


def _size(pixels: Array) -> Size:
    return pixels.shape[0], pixels.shape[1]


def check_pixels(size: Size) -> None:
    """Refuse an image so large that holding it could exhaust the memory."""
    if size[0] * size[1] > MAX_PIXELS:
        raise DataError(f"{size[1]}×{size[0]} pixels is over the limit of {MAX_PIXELS:,}")


@dataclass(frozen=True)
class Resize:
    """Resizes by `stretch`, or keeps the proportions to `cover` the size or `fit` inside it."""

    size: Size
    mode: Literal["stretch", "cover", "fit"] = "stretch"
    interpolation: str = "bilinear"
    library: str = "pillow"
    rounding: Rounding = "floor"

    def __post_init__(self) -> None:
        if self.interpolation not in FILTERS[self.library]:
            raise OptionError(
                f"{self.library} has no {self.interpolation} interpolation. "
                f"It has: {', '.join(FILTERS[self.library])}."
            )

    def __call__(self, image: StagedImage) -> StagedImage:
        size = self._target(image.size)
        if size == image.size:
            return image
        check_pixels(size)
        pixels, method = image.pixels, FILTERS[self.library][self.interpolation]
        if pixels.dtype != np.uint8:
            pixels = pixels.astype(np.float32)
        if self.library == "opencv":
            return image.resized(cv2.resize(pixels, size[::-1], interpolation=method))
        # Pillow holds several channels only as 8-bit colour, and would weigh a fourth as alpha.
        colour = pixels.dtype == np.uint8 and pixels.shape[2] == 3
        planes = [pixels] if colour else list(np.moveaxis(pixels, -1, 0))
        resized = [
            np.asarray(Image.fromarray(plane).resize(size[::-1], method)) for plane in planes
        ]
        return image.resized(np.dstack(resized))

    def _target(self, size: Size) -> Size:
        """Return the height and width that an image of this size is resized to."""
        if self.mode == "stretch":
            return self.size
        ratios = zip(self.size, size, strict=True)
        new, old = (max if self.mode == "cover" else min)(ratios, key=lambda r: r[0] / r[1])
        height, width = (max(1, _whole(side * new / old, self.rounding)) for side in size)
        return height, width


def _whole(value: float, rounding: Rounding) -> int:
    if rounding == "ceil":
        return math.ceil(value)
    return round(value) if rounding == "round" else int(value)


@dataclass(frozen=True)
class Crop:
    """Keeps the centre. An odd margin is split by `rounding`; torchvision's way is `round`."""

    size: Size
    rounding: Rounding = "floor"

    def __call__(self, image: StagedImage) -> StagedImage:
        (height, width), (old_height, old_width) = self.size, image.size
        if old_height < height or old_width < width:
            raise DataError(
                f"{old_width}×{old_height} is too small to crop to {width}×{height}; resize first"
            )
        top = _whole((old_height - height) / 2, self.rounding)
        left = _whole((old_width - width) / 2, self.rounding)
        return image.framed(image.pixels[top : top + height, left : left + width], -top, -left)


@dataclass(frozen=True)
class Pad:
    """Sets the image in the centre or at the top left of a frame."""

    size: Size
    value: float | tuple[float, ...] = 0
    centred: bool = True

    def __call__(self, image: StagedImage) -> StagedImage:
        check_pixels(self.size)
        height, width = image.size
        frame = max(height, self.size[0]), max(width, self.size[1])
        top, left = ((frame[0] - height) // 2, (frame[1] - width) // 2) if self.centred else (0, 0)
        pixels = np.full((*frame, image.pixels.shape[2]), self.value, image.pixels.dtype)
        pixels[top : top + height, left : left + width] = image.pixels
        return image.framed(pixels, top, left)


@dataclass(frozen=True)
class SwapChannels:
    """Turns RGB into BGR, or back."""

    def __call__(self, image: StagedImage) -> StagedImage:
        planes = np.moveaxis(image.pixels, -1, 0)
        return replace(image, pixels=np.stack(list(planes[::-1]), axis=-1))


@dataclass(frozen=True)
class Grey:
    """Turns RGB into one grey channel."""

    library: str = "pillow"

    def __call__(self, image: StagedImage) -> StagedImage:
        if image.pixels.shape[2] == 1:
            return image
        if image.pixels.dtype != np.uint8:
            grey = cv2.cvtColor(image.pixels.astype(np.float32), cv2.COLOR_RGB2GRAY)
        elif self.library == "opencv":
            grey = cv2.cvtColor(image.pixels, cv2.COLOR_RGB2GRAY)
        else:
            grey = np.asarray(Image.fromarray(image.pixels).convert("L"))
        return replace(image, pixels=grey[..., None])


@dataclass(frozen=True)
class Normalize:
    """Computes (pixel / scale − mean) / std, in float32."""

    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    scale: float = 1.0

    def __call__(self, image: StagedImage) -> StagedImage:
        pixels = image.pixels
        channels = pixels.shape[2]
        if {len(self.mean), len(self.std)} - {1, channels}:
            raise DataError(f"mean and std need one value, or one for each of {channels} channels")
        if pixels.dtype != np.uint8:
            return replace(image, pixels=self._apply(pixels))
        # A lookup table gives the same values as the arithmetic, several times faster.
        table = self._apply(np.arange(256).repeat(channels).reshape(1, 256, channels))
        return replace(image, pixels=np.atleast_3d(cv2.LUT(pixels, table)))

    def _apply(self, pixels: Array) -> Array:
        mean, std = np.array(self.mean, np.float32), np.array(self.std, np.float32)
        normalized: Array = (pixels.astype(np.float32) / np.float32(self.scale) - mean) / std
        return normalized


@dataclass(frozen=True)
class UserStep:
    """Calls the user's function on a Pillow image. A change of size is taken to be a stretch."""

    function: Callable[[Image.Image], Any]

    def __call__(self, image: StagedImage) -> StagedImage:
        given = image.pixels
        for_pillow = Image.fromarray(given[..., 0] if given.shape[2] == 1 else given)
        with blamed("the preprocess function", DataError):
            pixels = np.asarray(self.function(for_pillow))
        if pixels.ndim == 4 and len(pixels) == 1:
            pixels = pixels[0]
        if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "fiu":
            raise DataError("the preprocess function must return one image, as an array")
        if pixels.ndim == 3 and pixels.shape[0] <= 4 < pixels.shape[2]:
            pixels = np.moveaxis(pixels, 0, -1)
        return image.resized(pixels)
