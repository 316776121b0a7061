"""Picks the part of a model's outputs that counts."""

from collections.abc import Callable, Mapping

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import SECOND, Outputs

Decode = Callable[[Sample, Outputs], Array]


def first_text(outputs: Outputs) -> Outputs:
    """Return the outputs without those for a pair's second text."""
    return {name: value for name, value in outputs.items() if not name.endswith(SECOND)}


def unpadded(sample: Sample, name: str, value: Array) -> Array:
    """Return the output without its padding, if it has one position for each token."""
    mask = token_mask(sample.second if sample.second and name.endswith(SECOND) else sample)
    if mask is None or value.ndim < 3 or value.shape[:2] != mask.shape or not mask.any():
        return value
    return value[:, mask[0] != 0]


def token_mask(sample: Sample) -> Array | None:
    """Return the mask of a text's real tokens, with a batch axis."""
    mask: Array | None = sample.details.get("token_mask", attention_mask(sample.inputs))
    return mask


def image_size(sample: Sample, least_rank: int = 4) -> tuple[int, int] | None:
    """Return the height and width of the image that the network gets, if it gets one."""
    if geometry := sample.details.get("geometry"):
        return int(geometry.network[0]), int(geometry.network[1])
    shape = max(sample.inputs.values(), key=np.size).shape
    if len(shape) < least_rank:
        return None
    return (shape[-3], shape[-2]) if shape[-1] <= 4 else (shape[-2], shape[-1])


def is_vector(value: Array) -> bool:
    """Say whether at most one axis is longer than 1."""
    return value.size == max(value.shape, default=1)


def log_softmax(logits: Array) -> Array:
    """Return the log-softmax of the last axis. SciPy's would take half a second to import."""
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def attention_mask(inputs: Mapping[str, Array]) -> Array | None:
    """Find the first two-dimensional input that is named as a mask and holds only 0 and 1."""
    for name, value in inputs.items():
        if "mask" in name.lower() and value.ndim == 2 and np.isin(value, (0, 1)).all():
            return value
    return None


def are_probabilities(scores: Array) -> bool:
    """Say whether scores sum to 1, loosely enough for a softmax that was rounded to 8 bits."""
    return bool(scores.min() >= 0 and scores.max() <= 1 and abs(scores.sum() - 1) < 0.25)


def within_unit(*values: Array) -> bool:
    """Say whether all values lie from 0 to 1, with room for a sigmoid that rounds past its ends."""
    return all(((value >= -1e-6) & (value <= 1 + 1e-6)).all() for value in values)


def describe(outputs: Outputs) -> str:
    """List each output's name and shape, for an error message."""
    return ", ".join(f"{name} {list(value.shape)}" for name, value in first_text(outputs).items())
