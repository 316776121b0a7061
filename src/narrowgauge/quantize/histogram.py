"""Counts of values in fixed logarithmic bins, so that they merge exactly and in any order."""

import numpy as np

from narrowgauge.graph.tensor import Array

# A bin is the exponent and the top four mantissa bits of a float32: 16 bins to an octave.
_SHIFT = 19
_FIRST = (127 - 30) << 4
_PER_SIGN = 64 << 4

BINS = 2 * _PER_SIGN

_EDGES = ((np.arange(_PER_SIGN + 1, dtype=np.uint32) + _FIRST) << _SHIFT).view(np.float32)
MAGNITUDES = (_EDGES[:-1].astype(np.float64) + _EDGES[1:]) / 2
MAGNITUDES[0] = 0.0
"""The middle of each bin, for either sign. The first holds zero and all below 2^-30."""

_LEADING = np.arange(1 << (32 - _SHIFT))
_SIGN, _MAGNITUDE = np.divmod(_LEADING, len(_LEADING) // 2)
_BIN_OF = np.clip(_MAGNITUDE - _FIRST, 0, _PER_SIGN - 1) + _SIGN * _PER_SIGN
"""By a float's leading bits."""


def empty() -> Array:
    return np.zeros((2, _PER_SIGN), np.int64)


def count(sampled: Array, weight: int, singles: Array) -> Array:
    """Counts with shape (2, bins of a sign): those of positive values, then of negative ones.

    Each of the `sampled` values stands for `weight`, and each of the `singles` for itself.
    """
    counts = np.bincount(_bins(sampled), minlength=BINS)
    counts *= weight
    np.add.at(counts, _bins(singles), 1)
    return counts.reshape(2, _PER_SIGN)


def _bins(values: Array) -> Array:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return np.asarray(_BIN_OF.take(bits >> _SHIFT))
