"""States how large one sample may be where the model leaves its size open.

A model's memory grows with its input, and attention's with the square of it. These limits keep the
largest tensor of a typical model to about 2 GiB. The table in docs/data.md lists them for users.
"""

import math

from narrowgauge.graph.tensor import Array

MOST_SECONDS_AT_ONCE = 64
"""wav2vec 2.0's attention then takes 0.5 GiB for each layer, and calibration holds every layer."""
MOST_PIXELS_AT_ONCE = 4096 * 4096
"""ResNet's first layer gives 1 GiB for such an image."""
MOST_CHARACTERS = 1_000_000
"""No more than this is given to a tokenizer, which needs about 100 bytes for each character."""

_MOST_VALUES = 2**29
_USUAL_HEADS = 32
_USUAL_SAMPLING_RATE = 16_000


def most_tokens(vocabulary: int, heads: int | None = None) -> int:
    """Return the longest sequence whose logits, and whose attention scores, take at most 2 GiB."""
    by_logits = _MOST_VALUES // max(vocabulary, 1)
    by_attention = math.isqrt(_MOST_VALUES // max(heads or _USUAL_HEADS, 1))
    return min(by_logits, by_attention)


def longest_axis(value: Array, axis: int) -> int:
    """Return the length to which this axis of an input may be grown for a check."""
    if value.dtype.kind == "f" and value.size == value.shape[axis]:  # a waveform
        return MOST_SECONDS_AT_ONCE * _USUAL_SAMPLING_RATE
    return math.isqrt(_MOST_VALUES // _USUAL_HEADS)  # tokens, frames, or an image's side
