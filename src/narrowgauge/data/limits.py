"""How large one sample may be where the model leaves its size open.

A model's memory grows with its input, and attention's with the square of it. These limits keep the
largest tensor of a typical model to about 2 GiB. The table in docs/data.md lists them for users.
"""

import math

MOST_SECONDS_AT_ONCE = 64
"""wav2vec 2.0's attention then takes 0.5 GiB for each layer, and calibration holds every layer."""
MOST_PIXELS_AT_ONCE = 4096 * 4096
"""ResNet's first layer gives 1 GiB for such an image."""
MOST_CHARACTERS = 1_000_000
"""No more than this is given to a tokenizer, which needs about 100 bytes for each character."""

_MOST_VALUES = 2**29
_USUAL_HEADS = 32


def most_tokens(vocabulary: int, heads: int | None = None) -> int:
    """Return the longest sequence whose logits, and whose attention scores, take at most 2 GiB."""
    by_logits = _MOST_VALUES // max(vocabulary, 1)
    by_attention = math.isqrt(_MOST_VALUES // max(heads or _USUAL_HEADS, 1))
    return min(by_logits, by_attention)
