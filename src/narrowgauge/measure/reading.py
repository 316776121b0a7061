"""What a model's outputs are, judged from a few samples, and how to decode them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy  # which loads `special` on first use

from narrowgauge.data.geometry import Size
from narrowgauge.data.samples import Sample
from narrowgauge.errors import OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Preview
from narrowgauge.measure.outputs import Decode, are_probabilities, describe, first_text, within_unit

_CLASS_NAME = re.compile("logit|prob|softmax|class|label", re.IGNORECASE)
_EMBEDDING_NAME = re.compile("embed|hidden|feat|pool", re.IGNORECASE)
_IMAGENET_WITH_BACKGROUND = 1001


def float_outputs(preview: Preview) -> list[str]:
    """Their names, or every name where none is a float."""
    outputs = first_text(preview[0][1])
    return [name for name, value in outputs.items() if value.dtype.kind == "f"] or list(outputs)


def _values(preview: Preview, name: str) -> list[Array]:
    return [outputs[name] for _, outputs in preview]


def is_vector(value: Array) -> bool:
    return value.size == max(value.shape, default=1)


def is_embedding(preview: Preview, name: str) -> bool:
    values = _values(preview, name)
    first = values[0]
    width = first.size if is_vector(first) else first.shape[-1]
    if width < 8 or not (is_vector(first) or first.ndim == 3):
        return False
    if _EMBEDDING_NAME.search(name):
        return True
    if _CLASS_NAME.search(name) or all(are_probabilities(value) for value in values):
        return False
    if not is_vector(first):
        return width % 32 == 0 and any(
            value.dtype.kind == "i" and value.shape == first.shape[:2]
            for value in preview[0][0].inputs.values()
        )
    return width % 64 == 0 or all(abs(np.linalg.norm(value) - 1) < 1e-2 for value in values)


def is_class_scores(preview: Preview, name: str) -> bool:
    """Whether, with no labels to say so, the output can be taken for one score for each class."""
    values = _values(preview, name)
    if not is_vector(values[0]) or values[0].dtype.kind != "f" or is_embedding(preview, name):
        return False
    if values[0].size == 1:
        return bool(_CLASS_NAME.search(name))
    if all(are_probabilities(value) for value in values):
        return True
    if within_unit(*values):  # independent sigmoids or coordinates: a softmax would flatten them
        return False
    if _CLASS_NAME.search(name):
        return True
    # Unnamed logits take both signs and stay far below the size of a pixel coordinate.
    return bool(np.min(values) < 0 and np.abs(values).max() < 100)


def class_output(preview: Preview) -> str:
    outputs = preview[0][1]
    names = [name for name in float_outputs(preview) if is_vector(outputs[name])]
    if not names:
        raise OptionError(
            f"No output holds one score for each class: {describe(outputs)}. "
            "Give a --decoder or a --metric that suits the model."
        )
    return max(names, key=lambda n: (bool(_CLASS_NAME.search(n)), not is_embedding(preview, n)))


def embedding_output(preview: Preview) -> str:
    names = [name for name in float_outputs(preview) if is_embedding(preview, name)]
    return max(names or float_outputs(preview), key=lambda name: "sentence" in name)


def class_scores(preview: Preview, class_map: Mapping[int, int]) -> Decode:
    """One logit for each class, in the labels' numbering."""
    name = class_output(preview)
    values = _values(preview, name)
    if values[0].size == 1 and values[0].dtype.kind != "f":
        raise OptionError(
            f"The output {name!r} is a class number, not scores. Export the scores too, "
            "or compare it with the label in a function of your own: --metric file.py:function."
        )
    probability = within_unit(*values)
    # Decided once: a single sample's logits can look like probabilities.
    softmaxed = all(map(are_probabilities, values))
    order = _class_order(preview, values, class_map)

    def decode(sample: Sample, outputs: Outputs) -> Array:
        scores: Array = outputs[name].ravel().astype(np.float64)
        if len(scores) == 1:
            yes = np.clip(scores[0], 1e-12, 1 - 1e-12)
            scores = np.array([0, scipy.special.logit(yes) if probability else scores[0]])
        elif softmaxed:
            scores = np.log(np.maximum(scores, np.finfo(np.float32).tiny))
        scores -= scores.max()
        return scores if order is None else scores.take(order)

    return decode


def _class_order(preview: Preview, values: list[Array], pairs: Mapping[int, int]) -> Array | None:
    """The model's class for each label, followed by the classes that no label names."""
    classes = max(2, values[0].size)
    if pairs:
        if max(*pairs, *pairs.values()) >= classes:
            raise OptionError(f"--class-map names a class past the model's last, {classes - 1}.")
        spare = (each for each in range(classes) if each not in pairs.values())
        return np.array([pairs[at] if at in pairs else next(spare) for at in range(classes)])
    labels: list[Any] = [sample.label for sample, _ in preview]
    if classes != _IMAGENET_WITH_BACKGROUND or not all(map(np.isscalar, labels)):
        return None
    gaps = np.array([value.argmax() for value in values]) - labels
    return np.roll(np.arange(classes), -1) if np.sum(gaps == 1) >= np.sum(gaps == 0) else None


def input_size(sample: Sample) -> Size:
    """The height and width of the picture that the network gets."""
    if geometry := sample.details.get("geometry"):
        return int(geometry.network[0]), int(geometry.network[1])
    shape = max(sample.inputs.values(), key=np.size).shape
    if len(shape) < 3:
        raise OptionError(f"{sample.name} is not a picture, which this metric or decoder needs.")
    return (shape[-3], shape[-2]) if shape[-1] <= 4 else (shape[-2], shape[-1])


def class_maps(preview: Preview, class_map: Mapping[int, int]) -> Decode:
    """One class for each pixel, from scores in either layout, one channel, or ready classes."""
    sample, first = preview[0]
    name = next((name for name, value in first.items() if np.squeeze(value).ndim in (2, 3)), None)
    if name is None:
        raise OptionError(f"No output is a map of classes: {describe(first)}. Give a --decoder.")
    values, shape = _values(preview, name), np.squeeze(first[name]).shape
    axis = _class_axis(shape, input_size(sample)) if len(shape) == 3 else None
    ready = axis is None and not any((value % 1).any() for value in values)
    cut = 0.5 if within_unit(*values) else 0.0

    def decode(sample: Sample, outputs: Outputs) -> Array:
        value = np.squeeze(outputs[name])
        classes = (
            value.argmax(axis) if axis is not None else np.rint(value if ready else value > cut)
        )
        if not class_map:
            return classes.astype(np.int64)
        return np.select([classes == each for each in class_map.values()], list(class_map), -1)

    return decode


def _class_axis(shape: tuple[int, ...], size: Size) -> int:
    """The axis without which the rest has the proportions of the input."""

    def misfit(axis: int) -> tuple[float, int]:
        height, width = np.delete(shape, axis)
        return round(abs(np.log(height * size[1] / (width * size[0]))), 1), shape[axis]

    return min((0, 2), key=misfit)
