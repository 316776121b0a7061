"""Gives one sample's arrays the names, layout and types of the model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from narrowgauge.data.shapes import matches
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port, shape_text

CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class ImageLayout:
    """How an input holds an image. A size that is open is None."""

    channels_first: bool
    channels: int | None
    height: int | None
    width: int | None


def image_layout(port: Port) -> ImageLayout | None:
    """Say how an input takes an image, or return None if it cannot take one."""
    if port.shape is None or len(port.shape) not in (3, 4):
        return None
    first, middle, last = port.shape[-3:]
    if len(port.shape) == 3 and first in (1, None):
        plane = (middle or 0) > 4 and (last or 0) > 4  # a batch of grey images
        if plane or last != 3:
            return ImageLayout(True, 1, middle, last) if plane else None
    if last in CHANNEL_COUNTS and first not in CHANNEL_COUNTS:
        return ImageLayout(False, last, first, middle)
    if first in CHANNEL_COUNTS or (first is None and len(port.shape) == 4):
        return ImageLayout(True, first, middle, last)
    return None


def has_batch_axis(port: Port, ports: Sequence[Port]) -> bool:
    """Say whether an input's first axis is a batch, unlike a bare vector's or a state's."""
    if port.shape is None:
        return True
    if not port.shape:
        return False
    layout = image_layout(port) if len(port.shape) == 3 else None
    if layout and (not layout.channels_first or layout.channels != 1):
        return False
    if port.shape[0] in (1, None):
        return True
    same_batch = bool(ports[0].shape) and (ports[0].shape or ())[0] == port.shape[0]
    return same_batch and any(len(other.shape or ()) > 1 for other in ports)


def match_names(given: Collection[str], ports: Sequence[Port], source: str) -> dict[str, str]:
    """Match each input to the name of the array that feeds it."""
    if len(ports) == 1 and len(given) == 1:
        return {ports[0].name: next(iter(given))}
    # Converters decorate names: `serving_default_x:0` is the signature's `x`.
    bare = {_bare(name): name for name in given}
    matched = {
        port.name: port.name if port.name in given else bare.get(_bare(port.name)) for port in ports
    }
    if missing := [name for name, match in matched.items() if match is None]:
        raise DataError(
            f"{source} has no array for the model's input {', '.join(missing)}. It has: "
            f"{', '.join(given) or 'none'}. Name each array after the input that it feeds. "
            "State that the model hands on to its next run needs --stream, or else --state."
        )
    return {name: match for name, match in matched.items() if match is not None}


def _bare(name: str) -> str:
    return name.removeprefix("serving_default_").removesuffix(":0").lower()


def fit_all(arrays: Mapping[str, Array], ports: Sequence[Port], sample: str) -> dict[str, Array]:
    """Give a sample's arrays the inputs' shapes and types. `sample` names it in errors."""
    return {
        port.name: _convert(_arrange(arrays[port.name], port, ports, sample), port, sample)
        for port in ports
    }


def _arrange(array: Array, port: Port, ports: Sequence[Port], sample: str) -> Array:
    """Add a batch axis to an array, and move its channels to where the input has them."""
    if port.shape is None:
        return array[None]
    wanted = (1, *port.shape[1:]) if has_batch_axis(port, ports) else port.shape
    options = [array[None], array]
    if image_layout(port):
        options += [
            np.moveaxis(option, *move)
            for option in options
            if option.ndim >= 3
            for move in ((-1, -3), (-3, -1))
        ]
        if array.ndim == 2:
            options += [array[None, None], array[None, :, :, None]]
    for option in options:
        if matches(option.shape, wanted):
            return option
    if matches(array.shape, port.shape):  # a whole input, whose first axis is no batch
        return array
    if None not in wanted and [n for n in array.shape if n != 1] == [n for n in wanted if n != 1]:
        return array.reshape([size or 0 for size in wanted])
    advice = "Put the samples on the first axis"
    if image_layout(port):
        advice += ", and resize images with --preprocess"
    raise DataError(
        f"The shape of {sample} is {shape_text(array.shape)}, but the model's input {port.name} "
        f"takes {shape_text(port.shape)}. {advice}."
    )


def _convert(array: Array, port: Port, sample: str) -> Array:
    """Convert an array to the input's type, and quantize it if the input is quantized."""
    if array.dtype.kind in "OSU":
        if port.dtype.kind in "OSUT":
            return array.astype(object)
        raise DataError(f"The input {port.name} takes numbers, but {sample} holds text.")
    check_finite(array, port.name, sample)
    if array.dtype == port.dtype:
        return np.array(array, order="C")
    if port.quantization and port.quantization.scales and port.dtype.kind in "iu":
        limits = np.iinfo(port.dtype)
        stored = np.rint(array / port.quantization.scales[0]) + port.quantization.zero_points[0]
        return np.array(np.clip(stored, limits.min, limits.max), port.dtype, order="C")
    with np.errstate(all="ignore"):
        converted = np.array(array, port.dtype, order="C")
    if port.dtype.kind in "iub":
        lost = not np.array_equal(converted, array)
    else:
        lost = array.dtype.itemsize > port.dtype.itemsize and bool(np.isinf(converted).any())
    if lost and not (port.dtype.kind == "f" and _is_mask(port.name)):
        raise DataError(
            f"The input {port.name} takes {port.dtype}, which cannot hold the values of {sample} "
            f"({array.min():g} to {array.max():g}, {array.dtype}). Check the data and --preprocess."
        )
    return converted


def check_finite(array: Array, name: str, sample: str) -> None:
    """Refuse NaN and infinities, except the −inf of an additive mask."""
    if array.dtype.kind != "f" or np.isfinite(array).all():
        return
    if np.isnan(array).any():
        fault = "NaN"
    elif _is_mask(name) and not np.isposinf(array).any():
        return  # −inf is how an additive mask hides a position
    else:
        fault = "an infinite value"
    raise DataError(f"The input {name} of {sample} holds {fault}. Remove or repair that sample.")


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()
