"""Finds the output that answers to the labels, and decodes it."""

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
from narrowgauge.measure.outputs import (
    Decode,
    are_probabilities,
    describe,
    first_text,
    image_size,
    is_vector,
    within_unit,
)
from narrowgauge.measure.roles import CLASS_NAME, channel_axis, is_embedding

_IMAGENET_WITH_BACKGROUND = 1001


def float_outputs(preview: Preview) -> list[str]:
    """Name the float outputs, or all outputs if none is a float."""
    outputs = first_text(preview[0][1])
    return [name for name, value in outputs.items() if value.dtype.kind == "f"] or list(outputs)


def _values(preview: Preview, name: str) -> list[Array]:
    return [outputs[name] for _, outputs in preview]


def class_output(preview: Preview) -> str:
    """Name the vector most like class scores: by its name, and then by being no embedding."""
    outputs = preview[0][1]
    names = [name for name in float_outputs(preview) if is_vector(outputs[name])]
    if not names:
        raise OptionError(
            f"No output holds one score for each class: {describe(outputs)}. "
            "Give a --decoder or a --metric that suits the model."
        )
    return max(names, key=lambda n: (bool(CLASS_NAME.search(n)), not is_embedding(preview, n)))


def embedding_output(preview: Preview) -> str:
    """Name the output to compare texts by. One that is named for the whole sentence comes first."""
    names = [name for name in float_outputs(preview) if is_embedding(preview, name)]
    return max(names or float_outputs(preview), key=lambda name: "sentence" in name)


def class_scores(preview: Preview, name: str, class_map: Mapping[int, int]) -> Decode:
    """Return a decoder that gives one logit for each class, in the labels' numbering."""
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
    """Return the model's class for each label, followed by the classes that no label names."""
    classes = max(2, values[0].size)
    if pairs:
        if max(*pairs, *pairs.values()) >= classes:
            raise OptionError(f"--class-map names a class past the model's last, {classes - 1}.")
        spare = (number for number in range(classes) if number not in pairs.values())
        return np.array(
            [pairs[position] if position in pairs else next(spare) for position in range(classes)]
        )
    labels: list[Any] = [sample.label for sample, _ in preview]
    if classes != _IMAGENET_WITH_BACKGROUND or not all(map(np.isscalar, labels)):
        return None
    gaps = np.array([value.argmax() for value in values]) - labels
    return np.roll(np.arange(classes), -1) if np.sum(gaps == 1) >= np.sum(gaps == 0) else None


def input_size(sample: Sample) -> Size:
    """Return the height and width of the image that the network gets."""
    if size := image_size(sample, least_rank=3):
        return size
    raise OptionError(f"{sample.name} is not an image, which this metric or decoder needs.")


def map_output(preview: Preview) -> str:
    """Name the first output that has a height and a width."""
    first = preview[0][1]
    name = next((name for name, value in first.items() if np.squeeze(value).ndim in (2, 3)), None)
    if name is None:
        raise OptionError(f"No output is a map of classes: {describe(first)}. Give a --decoder.")
    return name


def class_maps(preview: Preview, name: str, class_map: Mapping[int, int]) -> Decode:
    """Return a decoder that gives each pixel's class, from scores, one channel or class numbers."""
    sample, first = preview[0]
    values, shape = _values(preview, name), np.squeeze(first[name]).shape
    axis = channel_axis(shape, input_size(sample)) if len(shape) == 3 else None
    ready = axis is None and not any((value % 1).any() for value in values)
    cut = 0.5 if within_unit(*values) else 0.0

    def decode(sample: Sample, outputs: Outputs) -> Array:
        value = np.squeeze(outputs[name])
        classes = (
            value.argmax(axis) if axis is not None else np.rint(value if ready else value > cut)
        )
        if not class_map:
            return classes.astype(np.int64)
        return np.select([classes == number for number in class_map.values()], list(class_map), -1)

    return decode
