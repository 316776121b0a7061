"""Reads samples from Python objects. They are gone through once, and arrays are kept on disk."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from narrowgauge.data.fitting import has_batch_axis, image_layout, match_names
from narrowgauge.data.image_files import IMAGE_SUFFIXES, rgb_pixels
from narrowgauge.data.label_values import plain_labels
from narrowgauge.data.numpy_files import LABEL_NAMES
from narrowgauge.data.samples import Mask
from narrowgauge.data.spool import Slot, Spool
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port

_PARTS = (Mapping, tuple, list)


@dataclass
class Gathered:
    """What Python data held. One of `arrays`, `images` and `texts` is filled."""

    arrays: list[dict[str, Slot]] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    texts: list[tuple[str, ...]] = field(default_factory=list)
    labels: list[Any] | None = None
    has_pillow_images: bool = False


def gather(data: Any, ports: Sequence[Port], spool: Spool) -> Gathered:
    """Go through Python data once, splitting batches and moving arrays to the spool."""
    gathered, labels = Gathered(), []
    for item in _items(data, ports):
        inputs, label = _inputs_and_label(item, ports)
        for one, its_label in _samples(inputs, label, ports, gathered):
            if isinstance(one, Path):
                gathered.images.append(one)
            elif isinstance(one, tuple):
                gathered.texts.append(one)
            else:
                gathered.arrays.append({name: spool.put(array) for name, array in one.items()})
            labels.append(_kept_label(its_label, spool))
    if sum(map(bool, (gathered.arrays, gathered.images, gathered.texts))) > 1:
        raise DataError("The data mixes arrays, image files and text. Give one kind.")
    bare = [index for index, label in enumerate(labels) if label is None]
    if 0 < len(bare) < len(labels):
        raise DataError(f"Sample {bare[0]} has no label, but others have. Label all or none.")
    gathered.labels = None if bare else plain_labels(labels)
    return gathered


def _items(data: Any, ports: Sequence[Port]) -> Iterable[Any]:
    """Return the items of a mapping, an iterable or a PyTorch Dataset."""
    if isinstance(data, Mapping) or _is_arrays_and_labels(data, ports):
        return [data]
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise DataError(f"The data is of type {type(data).__name__}. Give a path or an iterable.")
    if not isinstance(data, Iterable) and hasattr(data, "__len__"):  # a PyTorch Dataset
        return (data[index] for index in range(len(data)))
    return data  # type: ignore[no-any-return]


def _is_arrays_and_labels(data: Any, ports: Sequence[Port]) -> bool:
    """Say whether a tuple is `(x, y)`, rather than two samples."""
    if not (isinstance(data, tuple) and len(data) == 2 and hasattr(data[0], "shape")):
        return False
    return len(ports) == 1 and np.shape(data[0])[1:] != np.shape(data[1])[1:]


def _inputs_and_label(item: Any, ports: Sequence[Port]) -> tuple[Any, Any]:
    """Split an item into its inputs and its label."""
    if isinstance(item, Mapping):
        inputs = {str(name): value for name, value in item.items()}
        taken = {port.name for port in ports}
        name = next((key for key in LABEL_NAMES if key in inputs and key not in taken), None)
        label = inputs.pop(name) if name and len(inputs) > 1 else None
        return inputs["text"] if "text" in inputs and not taken & set(inputs) else inputs, label
    if not isinstance(item, tuple | list) or not item or np.isscalar(item[0]):
        return _text_and_label(item)
    if isinstance(item, list) and isinstance(item[0], list) and np.isscalar(item[0][0]):
        return item, None  # an array written as nested lists
    if len(item) == 2 and (len(ports) == 1 or isinstance(item[0], _PARTS)):
        return item[0], item[1]
    if len(item) == len(ports) + 1:
        return item[:-1], item[-1]
    return item[0] if len(item) == 1 else item, None


def _text_and_label(item: Any) -> tuple[Any, Any]:
    """Split an item that starts with a string into its texts or its path, and its label."""
    if not (isinstance(item, tuple | list) and item and isinstance(item[0], str)):
        return item, None
    if len(item) == 2 and _is_image_file(item[0]):
        return item[0], item[1]
    if isinstance(item[-1], str) and not (len(item) == 3 and isinstance(item, tuple)):
        return item, None
    return item[0] if len(item) == 2 else tuple(item[:-1]), item[-1]


def _is_image_file(value: Any) -> bool:
    if isinstance(value, str):
        return value[value.rfind(".") :].lower() in IMAGE_SUFFIXES and os.path.exists(value)  # noqa: PTH110
    return isinstance(value, os.PathLike)


def _samples(
    inputs: Any, label: Any, ports: Sequence[Port], gathered: Gathered
) -> Iterator[tuple[Any, Any]]:
    """Yield each sample of an item, which may be a batch, as a path, texts, or named arrays."""
    if _is_image_file(inputs):
        yield Path(inputs), label
    elif isinstance(inputs, str):
        yield (inputs,), label
    elif isinstance(inputs, tuple | list) and inputs and isinstance(inputs[0], str):
        if isinstance(inputs, tuple) and len(inputs) == 2 and np.ndim(label) == 0:
            yield inputs, label
        else:
            yield from zip(
                [(text,) for text in inputs], _split_labels(label, len(inputs)), strict=True
            )
    else:
        named = _named(inputs, ports)
        gathered.has_pillow_images |= any(
            isinstance(value, Image.Image) for value in named.values()
        )
        arrays = {name: _array(value, name) for name, value in named.items()}
        yield from _unbatched(arrays, label, ports)


def _named(inputs: Any, ports: Sequence[Port]) -> dict[str, Any]:
    """Name an item's values after the inputs that they feed."""
    if isinstance(inputs, Mapping):
        names = match_names(inputs, ports, "A sample")
        return {port: inputs[name] for port, name in names.items()}
    if len(ports) == 1:
        return {ports[0].name: inputs}
    if isinstance(inputs, tuple | list) and len(inputs) == len(ports):
        return {port.name: value for port, value in zip(ports, inputs, strict=True)}
    names_text = ", ".join(port.name for port in ports)
    raise DataError(f"The model has several inputs, so each sample must be a dict of {names_text}.")


def _array(value: Any, name: str) -> Array:
    """Convert a tensor, a Pillow image or a list into an array."""
    if isinstance(value, Image.Image):
        return rgb_pixels(value)
    try:
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    except (ValueError, TypeError) as cause:
        raise DataError(f"The value for {name} is not an array: {cause}") from cause
    if array.dtype.hasobject:
        raise DataError(f"The value for {name} is of type {type(value).__name__}. Give an array.")
    return array


def _unbatched(
    arrays: dict[str, Array], label: Any, ports: Sequence[Port]
) -> Iterator[tuple[Any, Any]]:
    """Yield each sample of a batch with its label, or the arrays as they are if they are one."""
    batched = [port.name for port in ports if _is_batch(arrays[port.name], port, ports)]
    sizes = {len(arrays[name]) for name in batched}
    if len(sizes) != 1:
        yield arrays, label
        return
    for index, its_label in enumerate(_split_labels(label, sizes.pop())):
        yield arrays | {name: np.asarray(arrays[name][index]) for name in batched}, its_label


def _is_batch(array: Array, port: Port, ports: Sequence[Port]) -> bool:
    """Say whether an array holds several samples for an input, and not just one."""
    if port.shape is None:
        return array.shape[:1] == (1,)
    if not has_batch_axis(port, ports):
        return array.ndim == len(port.shape) + 1
    colour_for_grey = array.ndim == 3 and array.shape[2] == 3 and image_layout(port)
    return array.ndim >= len(port.shape) and not colour_for_grey


def _split_labels(labels: Any, count: int) -> Sequence[Any]:
    """Split a batch's labels into one for each sample."""
    if labels is None:
        return [None] * count
    if not isinstance(labels, tuple | list) and np.ndim(labels) == 0:
        labels = [labels]
    if len(labels) == count:
        return list(labels)
    if count == 1:
        return [labels]
    raise DataError(f"A batch has {count} samples and {len(labels)} labels. Give one for each.")


def _kept_label(label: Any, spool: Spool) -> Any:
    """Copy a label. A mask goes to the spool, so that it takes no memory."""
    if not hasattr(label, "shape") and not isinstance(label, Image.Image):
        return label
    array = np.array(label) if isinstance(label, Image.Image) else _array(label, "a label").copy()
    if array.squeeze().ndim == 2 and array.dtype.kind in "iub":
        return Mask(partial(spool.get, spool.put(array.squeeze())))
    return array
