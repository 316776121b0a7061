"""Reads a preprocessor_config.json to give transformers' pixels, or refuses it and says why."""

import json
import math
import re
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from narrowgauge.data.geometry import Size
from narrowgauge.data.image_steps import Resize
from narrowgauge.data.preprocessing import Preprocessing
from narrowgauge.data.processor_classes import PROCESSORS, Processor
from narrowgauge.data.text_files import read_json
from narrowgauge.errors import DataError

Config: TypeAlias = dict[str, Any]

_CLASS_KEYS = ("image_processor_type", "feature_extractor_type")
_CLASS_ENDING = re.compile(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")
_USUAL = {
    "do_resize": True,
    "resample": 2,
    "do_center_crop": False,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
}
_READ = (*_USUAL, *_CLASS_KEYS, "size", "crop_size", "image_mean", "image_std")
_NOT_ABOUT_PIXELS = (
    *("processor_class", "transformers_version", "_", "default_to_square", "do_convert_rgb"),
    *("data_format", "input_data_format", "device", "disable_grouping", "return_tensors"),
    *("do_reduce_labels", "reduce_labels", "ignore_index", "num_labels"),
    *("format", "do_convert_annotations", "return_segmentation_masks"),
)
_CONVNEXT_WARPS_FROM = 384


def from_processor_config(path: Path) -> Preprocessing:
    """Work out what the image processor that saved this file does to an image."""
    config = read_json(path)
    if not isinstance(config, dict) or not {"size", "image_mean", "crop_size"} & set(config):
        raise DataError(f"{path} describes no image preprocessing. Give --preprocess a preset.")
    config = {key: value for key, value in config.items() if value is not None}
    try:
        name, processor = _processor(config)
        _check_keys(config, processor)
        config = {**_USUAL, **processor.defaults, **config}
        return Preprocessing(**_sizes(name, processor, config), **_values(config))
    except (KeyError, TypeError, ValueError, ArithmeticError) as cause:
        why = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
        raise DataError(
            f"Cannot follow {path}: {why}. Write the steps in --preprocess, or give it "
            "file.py:function to call the processor itself."
        ) from cause


def _processor(config: Config) -> tuple[str, Processor]:
    """Identify the config's processor class, or infer its steps where it names none."""
    written = next((str(config[key]) for key in _CLASS_KEYS if key in config), None)
    if written:
        name = _CLASS_ENDING.sub("", written)
        if name not in PROCESSORS:
            raise ValueError(f"the class {written} is not supported")
        return name, PROCESSORS[name]
    # With no class, there is a step for each setting that is there.
    cropped = config.get("do_center_crop", "crop_size" in config)
    defaults = {"do_center_crop": cropped, "do_normalize": "image_mean" in config}
    if "crop_pct" in config and not cropped:
        return "ConvNext", Processor(False, defaults | {"crop_pct": None})
    own = dict.fromkeys(("max_size", "do_flip_channel_order"))
    return "", Processor(not (cropped or "max_size" in config), defaults | own, unused=("do_pad",))


def _check_keys(config: Config, processor: Processor) -> None:
    """Refuse a key that might change the pixels in a way that we do not reproduce."""
    unused = (*_NOT_ABOUT_PIXELS, *processor.unused)
    prefixes = tuple(key for key in unused if key.endswith("_"))
    for key, value in config.items():
        if key in processor.fixed:
            understood = value == processor.fixed[key]
        else:
            known = key in (*_READ, *processor.defaults, *unused) or key.startswith(prefixes)
            understood = known or (key.startswith("do_") and value is False)
        if not understood:
            raise ValueError(f'"{key}": {json.dumps(value)[:60]} is not supported')


def _values(config: Config) -> Config:
    """Read the config's scale, mean, standard deviation and interpolation."""
    mean, std = np.zeros(1), np.ones(1)
    if config["do_normalize"]:
        mean, std = _numbers(config, "image_mean"), _numbers(config, "image_std", above=0)
    if config.get("rescale_offset") and config["do_rescale"]:
        mean = mean + 1
    if config.get("include_top"):  # EfficientNet divides by the deviation once more
        std = std * _numbers(config, "image_std", above=0)
    if config["resample"] not in list(Image.Resampling):
        raise ValueError(f'"resample": {config["resample"]!r} is none of Pillow\'s filters')
    factor = _numbers(config, "rescale_factor", above=0).item() if config["do_rescale"] else 1
    return {
        "interpolation": Image.Resampling(config["resample"]).name.lower(),
        "colour": "bgr" if config.get("do_flip_channel_order") else "rgb",
        "scale": 1 / factor,
        "mean": tuple(mean.tolist()),
        "std": tuple(std.tolist()),
    }


def _numbers(config: Config, key: str, above: float = -math.inf) -> Any:
    """Read one number or three from a key, and check that they are usable."""
    numbers = np.atleast_1d(config[key])
    fit = numbers.dtype.kind in "if" and numbers.shape in ((1,), (3,))
    if not fit or not np.all((above < numbers) & (numbers < math.inf)):
        raise ValueError(f'"{key}": {json.dumps(config[key])[:60]} is not a usable value')
    return numbers.astype(float)


def _sizes(name: str, processor: Processor, config: Config) -> Config:
    """Read the config's resize and crop."""
    crop = _size(config, "crop_size", square=True)[0] if config["do_center_crop"] else None
    sizes: Config = {"crop": crop, "crop_rounding": "floor", "resize": None}
    if not config["do_resize"]:
        return sizes
    size, longest = _size(config, "size", config.get("default_to_square", processor.square))
    if longest and name in ("ConvNext", "PoolFormer", "Levit"):
        raise ValueError(f'"longest_edge" is not supported for {name}')
    if name == "ConvNext":
        if not isinstance(size, int):
            raise ValueError('"size" needs a "shortest_edge"')
        if size >= _CONVNEXT_WARPS_FROM:
            return sizes | {"resize": (size, size)}
        return sizes | {"resize": int(size / config["crop_pct"]), "crop": size}
    return sizes | {"resize": _resize(name, size, longest, config), "longest": longest}


def _resize(name: str, size: Size | int, longest: int | None, config: Config) -> Any:
    """Return the resize as the shorter side, as both sides, or as a whole step if need be."""
    both = (size, size) if isinstance(size, int) else size
    mode: Any = "cover" if isinstance(size, int) else "stretch"
    if name == "PoolFormer":
        height, width = (int(side / config["crop_pct"]) for side in both)
        return height if both[0] == both[1] else (height, width)
    if name == "Levit" and isinstance(size, int):
        return int(256 / 224 * size)
    if name == "Yolos" and longest:
        return Resize(both, mode, longest=longest, multiple=(16, "floor"))
    if name in ("MaskFormer", "Mask2Former") and config["size_divisor"]:
        multiple = _side(config["size_divisor"], "size_divisor")
        return Resize(both, mode, longest=longest, multiple=(multiple, "ceil"))
    if "keep_aspect_ratio" in config:
        mode = "closest" if config["keep_aspect_ratio"] else "stretch"
        multiple = _side(config["ensure_multiple_of"], "ensure_multiple_of")
        return Resize(both, mode, multiple=(multiple, "round"))
    return Resize(both, mode, unrounded=True) if name == "DINOv3ViT" else size


def _size(config: Config, key: str, square: bool) -> tuple[Size | int, int | None]:
    """Read a size as both sides or the shorter one, with any limit on the longer."""
    size = config[key]
    if isinstance(size, list) and len(size) == 2:
        size = {"height": size[0], "width": size[1]}
    elif not isinstance(size, dict):
        longest = config.get("max_size")
        shorter = {"shortest_edge": size, "longest_edge": longest}
        size = {"height": size, "width": size} if square else shorter
    sides = {name: _side(side, key) for name, side in size.items() if side is not None}
    if sides.keys() == {"height", "width"}:
        return (sides["height"], sides["width"]), None
    if key == "size" and sides.keys() - {"longest_edge"} == {"shortest_edge"}:
        return sides["shortest_edge"], sides.get("longest_edge")
    raise ValueError(f'"{key}" by {" and ".join(sides)} is not supported')


def _side(value: Any, key: str) -> int:
    if not isinstance(value, int | float) or not value >= 1:
        raise ValueError(f'"{key}" holds {value!r}, which is not a number of pixels')
    return int(value)
