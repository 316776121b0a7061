"""Runs the image processor of transformers that was saved with a model."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from narrowgauge.data import pretrained
from narrowgauge.data.fitting import ImageLayout
from narrowgauge.data.geometry import Geometry, Size
from narrowgauge.data.image_steps import FILTERS, StagedImage
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array

_ADVICE = "Write the steps in --preprocess, or give it file.py:function."
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_CLASS_ENDING = re.compile(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_ON_PILLOW = {"DINOv3ViT": "ViT", "Sam2": "ViT", "ViTHybrid": "CLIP"}
"""These need torchvision, or are gone. The other class takes the same steps with Pillow."""
_GROUND, _MARK = 64, 192
"""The greys of a test card. They leave room for a filter to overshoot."""


@dataclass(frozen=True)
class ProcessorStep:
    """Calls an image processor, and keeps track of where it puts the image."""

    processor: Any
    source: Path
    is_traced: bool
    """Whether boxes or masks must be mapped through it. If not, it is taken for a stretch."""
    _geometries: dict[Size, Geometry] = field(default_factory=dict)

    def __call__(self, image: StagedImage) -> StagedImage:
        result = image.resized(self.pixels(image.pixels))
        if not self.is_traced:
            return result
        if image.size not in self._geometries:
            self._geometries[image.size] = self._traced(image.size)
        return replace(result, geometry=self._geometries[image.size])

    def pixels(self, rgb: Array) -> Array:
        """Process one image, and return it as height by width by channels."""
        with pretrained.following(self.source, _ADVICE):
            image = Image.fromarray(rgb[..., 0] if rgb.shape[2] == 1 else rgb).convert("RGB")
            values = np.asarray(self.processor(image)["pixel_values"][0])
            if values.ndim != 3:
                raise ValueError("it cuts an image into tiles or patches")
        return np.moveaxis(values, 0, -1)

    def _traced(self, size: Size) -> Geometry:
        """Measure the scale and the offset, from where a square in the centre ends up.

        Each class resizes, crops and pads by its own rules, and none reports what it did.
        """
        side = max(1, min(size) // 2)
        top, left = ((length - side) // 2 for length in size)
        card = np.full((*size, 3), _GROUND, np.uint8)
        blank = self.pixels(card).astype(float)
        card[top : top + side, left : left + side] = _MARK
        square = (self.pixels(card) - blank)[..., 0]
        scales, offsets = [], []
        for axis, start in enumerate((top, left)):
            profile = square.sum(axis=1 - axis)
            centre = np.average(np.arange(len(profile)) + 0.5, weights=profile)
            width = profile.sum() / profile[int(centre)]
            scales.append(round(size[axis] * width / side) / size[axis])
            offsets.append(float(round(centre - scales[-1] * (start + side / 2))))
        network = square.shape[0], square.shape[1]
        return Geometry(size, network, (scales[0], scales[1]), (offsets[0], offsets[1]))


def processor_step(
    file: Path, changes: Mapping[str, Any], layout: ImageLayout | None, is_traced: bool
) -> ProcessorStep:
    """Load a saved image processor. `changes` are the settings that follow it in --preprocess."""
    config = pretrained.processor_settings(file, "image_processor")
    if not {"size", "image_mean", "crop_size", "image_processor_type"} & set(config):
        raise DataError(f"{file} describes no image preprocessing. Give --preprocess a preset.")
    with pretrained.following(file, _ADVICE):
        kind, config = _class_of(config), _with_defaults(config) | _as_config(changes, layout)
        step = ProcessorStep(kind.from_dict(dict(config)), file, is_traced)
        wide = step.pixels(np.full((32, 48, 3), _MARK, np.uint8))
        if not np.isfinite(wide).all():
            raise ValueError("its image_std or rescale_factor gives values that are not finite")
        # A model with a fixed size can take nothing else when no crop follows.
        if layout and layout.height == layout.width == wide.shape[0] != wide.shape[1]:
            config["size"] = {"height": layout.height, "width": layout.width}
            step = ProcessorStep(kind.from_dict(config), file, is_traced)
    return step


def _class_of(config: Mapping[str, Any]) -> Any:
    """Find the config's class in transformers, in the form that works on Pillow."""
    usual = "CLIP" if "crop_size" in config else "ViT"
    written = next((str(config[key]) for key in _CLASS_KEYS if config.get(key)), usual)
    family = _CLASS_ENDING.sub("", written)
    transformers, name = pretrained.library(), f"{_ON_PILLOW.get(family, family)}ImageProcessor"
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name, None)
    if kind is None or {"AutoImageProcessor", "AutoFeatureExtractor"} & {
        *config.get("auto_map", ())
    }:
        raise ValueError(f"its {written} is not one of transformers, and other code is never run")
    if getattr(kind, "is_dummy", False):  # segmenters ask for PyTorch, but only for their masks
        module = family.lower()
        home = import_module(f"transformers.models.{module}.image_processing_pil_{module}")
        return getattr(home, f"{name}Pil")
    return kind


def _with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """Give a config that names no class just the steps that it has settings for."""
    if any(map(config.get, _CLASS_KEYS)):
        return dict(config)
    steps = {"do_resize": "size" in config, "do_normalize": "image_mean" in config}
    return {**steps, "resample": FILTERS["pillow"]["bilinear"], **config}


def _as_config(changes: Mapping[str, Any], layout: ImageLayout | None) -> dict[str, Any]:
    """Translate our settings into the keys of a processor's config."""
    config: dict[str, Any] = {}
    for setting, value in changes.items():
        if value == "auto" and layout and layout.height and layout.width:
            value = layout.height, layout.width
        match setting, value:
            case ("letterbox", None) | ("library", "pillow") | ("colour", "rgb"):
                pass
            case "resize" | "crop", None:
                config["do_resize" if setting == "resize" else "do_center_crop"] = False
            case "resize", int():
                config |= {"do_resize": True, "size": {"shortest_edge": value}}
            case "resize", (height, width):
                config |= {"do_resize": True, "size": {"height": height, "width": width}}
            case "crop", int() | (_, _):
                height, width = np.broadcast_to(value, 2).tolist()
                config |= {"do_center_crop": True, "crop_size": {"height": height, "width": width}}
            case "mean" | "std", _:
                config[f"image_{setting}"] = np.broadcast_to(value, 3).tolist()
                config["do_normalize"] = True
            case "scale", _:
                config |= {"do_rescale": True, "rescale_factor": 1 / value}
            case "interpolation", _ if value in FILTERS["pillow"]:
                config["resample"] = FILTERS["pillow"][value]
            case _:
                raise OptionError(
                    f"After a processor's config, --preprocess takes only sizes, scale, mean, std "
                    f"and Pillow's interpolations, and not {setting}. Write all the steps instead."
                )
    return config
