"""Parses `--preprocess`, which gives presets and settings, or a preprocessor_config.json."""

import difflib
import math
import re
from collections.abc import Callable
from typing import Any

from narrowgauge.data.image_steps import FILTERS
from narrowgauge.data.preprocessing import Extent
from narrowgauge.errors import OptionError

PRESETS = {
    "imagenet": "crop,crop_fraction=0.875,scale=255,mean=0.485:0.456:0.406,std=0.229:0.224:0.225",
    "clip": "crop,bicubic,scale=255,mean=0.48145466:0.4578275:0.40821073,"
    "std=0.26862954:0.26130258:0.27577711",
    "caffe": "crop,crop_fraction=0.875,bgr,scale=1,mean=103.939:116.779:123.68,std=1",
    "inception": "scale=255,mean=0.5,std=0.5",
    "unit": "scale=255,mean=0,std=1",
    "raw": "scale=1,mean=0,std=1",
    "yolo": "letterbox,opencv,scale=255",
    "yolox": "letterbox,align=top-left,opencv,bgr",
}
_USUAL_SIZES = {"imagenet": 224, "clip": 224, "caffe": 224, "yolo": 640}
_INTERPOLATIONS = tuple(FILTERS["opencv"] | FILTERS["pillow"])
_SPELLINGS = {
    "imagenet": "torchvision torch",
    "inception": "tf mobilenet",
    "raw": "none identity",
    "yolo": "yolov5 yolov8 yolo11 ultralytics",
    "bilinear": "linear",
    "bicubic": "cubic",
    "lanczos": "lanczos4 antialias",
    "pillow": "pil",
    "opencv": "cv2 cv",
    "grey": "gray greyscale grayscale",
    "centre": "center centred centered",
    "top_left": "topleft corner",
    "crop": "center_crop centre_crop centercrop crop_size",
    "crop_fraction": "crop_pct",
    "resize": "shorter shortest_edge",
    "stretch": "size",
    "scale": "divide div rescale",
    "mean": "means",
    "std": "stds stddev stdev",
    "pad": "fill padding pad_value",
    "interpolation": "interp resample filter",
    "library": "lib backend",
    "colour": "color channels order",
}
_MEANINGS = {other: word for word, others in _SPELLINGS.items() for other in others.split()}
_OFF = ("none", "no", "off", "false", "0")
_CHOICES = {
    "interpolation": _INTERPOLATIONS,
    "library": ("pillow", "opencv"),
    "colour": ("rgb", "bgr", "grey"),
    "align": ("centre", "top_left"),
}
# A word or a path, and what follows it up to the next word: `mean=0.5, 0.5, 0.5` is one setting.
_SEPARATOR = re.compile(r"\s*[,;]\s*(?=[^\s\d.+\-(\[]|$)|(?<![=:\s])\s+(?=[a-wyz])|\+(?=[a-z])")


def split_config(spec: str) -> tuple[str | None, str]:
    """Split a spec into the preprocessor_config.json that it starts with, if any, and the rest."""
    if match := re.fullmatch(r"(.+\.json|hf://[^,]+)(?:,(.*))?", spec, re.IGNORECASE):
        return match[1], match[2] or ""
    is_folder = "/" in spec.replace("\\", "/") and "=" not in spec
    return (spec, "") if is_folder else (None, spec)


def parse(spec: str) -> dict[str, Any]:
    """Return the fields of a Preprocessing that a spec sets. Later ones replace earlier ones."""
    fields: dict[str, Any] = {}
    for part in filter(None, _SEPARATOR.split(spec.strip().lower())):
        written, *rest = re.split(r"\s*[=:]\s*|\s+|(?=\()", part.strip(), maxsplit=1)
        word, value = _meaning(written), "".join(rest).strip()
        if word in PRESETS and not value:
            fields |= parse(PRESETS[word])
            if word in _USUAL_SIZES:
                fields["usual_size"] = _USUAL_SIZES[word], _USUAL_SIZES[word]
            continue
        try:
            fields |= _setting(word, value)
        except (ValueError, ZeroDivisionError) as cause:
            example = _SETTINGS[word][1] if word in _SETTINGS else " or ".join(_CHOICES[word])
            raise OptionError(f"Cannot read {part!r} in --preprocess. Write {example}.") from cause
    return fields


def _meaning(word: str) -> str:
    word = word.replace("-", "_").removeprefix("inter_")
    return _MEANINGS.get(word, word)


def _setting(word: str, value: str) -> dict[str, Any]:
    """Parse one setting into the fields that it changes."""
    if word in _SETTINGS:
        return _SETTINGS[word][0](value)
    for key, choices in _CHOICES.items():
        if word == key or (word in choices and not value):
            choice = _meaning(value or word)
            if choice not in choices:
                raise ValueError(choice)
            return {"centred": choice == "centre"} if key == "align" else {key: choice}
    if word in ("no_resize", "noresize", "no_crop", "nocrop"):
        return {word.removeprefix("no").lstrip("_"): None}
    words = [*_SETTINGS, *_CHOICES["colour"], *_CHOICES["library"], *_INTERPOLATIONS, "align"]
    close = difflib.get_close_matches(word, [*PRESETS, *words], 1)
    raise OptionError(
        f"Unknown --preprocess setting {word!r}.{f' Did you mean {close[0]}?' if close else ''}\n"
        f"Presets: {', '.join(PRESETS)}.\nSettings: {', '.join(words)}."
    )


def _numbers(value: str, low: float = -math.inf, high: float = math.inf) -> tuple[float, ...]:
    """Parse one number or three, which may be fractions and must lie between the limits."""
    fractions = [word.partition("/") for word in re.split(r"[\s:,;]+", value.strip("()[] "))]
    numbers = tuple(float(above) / float(below or 1) for above, _, below in fractions)
    if len(numbers) not in (1, 3) or not all(low < number < high for number in numbers):
        raise ValueError(value)
    return numbers


def _extent(value: str) -> Extent:
    """Parse a size, which is one side, two sides, `auto` or off."""
    if value in _OFF:
        return None
    if value in ("", "auto", "model"):
        return "auto"
    sides = [int(side) for side in re.split(r"\s*[x×:,*]\s*", value.strip("()[] "))]
    if len(sides) > 2 or min(sides) < 1:
        raise ValueError(value)
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _stretch(value: str) -> dict[str, Any]:
    """Parse the setting that stretches an image to a size, with no crop and no letterbox."""
    size = _extent(value)
    return {
        "resize": (size, size) if isinstance(size, int) else size,
        "crop": None,
        "letterbox": None,
    }


def _scale(value: str) -> dict[str, Any]:
    [scale] = _numbers(value, low=0)
    # People write both 255 and 1/255, and nobody wants pixels multiplied up.
    return {"scale": scale if scale >= 1 else round(1 / scale, 2)}


def _crop_fraction(value: str) -> dict[str, Any]:
    [fraction] = _numbers(value, 0, 1 + 1e-9)
    return {"crop_fraction": fraction, "crop": "auto"}


_SETTINGS: dict[str, tuple[Callable[[str], dict[str, Any]], str]] = {
    "resize": (
        lambda value: {"resize": _extent(value), "letterbox": None},
        "resize=256 for the shorter side, resize=480x640 for height and width, or resize=none",
    ),
    "stretch": (_stretch, "stretch, stretch=224 or stretch=480x640"),
    "crop": (lambda value: {"crop": _extent(value)}, "crop, crop=224 or crop=none"),
    "crop_fraction": (_crop_fraction, "crop_fraction=0.875"),
    "letterbox": (lambda value: {"letterbox": _extent(value)}, "letterbox or letterbox=416"),
    "pad": (lambda value: {"pad": _numbers(value, -1, 256)}, "pad=114, from 0 to 255"),
    "scale": (_scale, "scale=255"),
    "mean": (lambda value: {"mean": _numbers(value)}, "mean=0.5 or mean=0.485:0.456:0.406"),
    "std": (lambda value: {"std": _numbers(value, 0)}, "std=0.5 or std=0.229:0.224:0.225"),
}
