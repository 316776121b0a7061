"""Computes Kaldi's short-time power spectra, and the mel filters that are laid over them."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from narrowgauge.graph.tensor import Array

_PRE_EMPHASIS = 0.97
_KALDI_LOWEST_HZ = 20


def kaldi_power(waveform: Array, window: int, hop: int) -> Array:
    """Return power as frames by bins. Each frame loses its mean, and is pre-emphasised alone."""
    frames = sliding_window_view(waveform.astype(np.float64), window)[::hop]
    frames = frames - frames.mean(axis=1, keepdims=True)
    frames -= _PRE_EMPHASIS * np.concatenate([frames[:, :1], frames[:, :-1]], axis=1)
    return _power(frames * np.hanning(window), 1 << (window - 1).bit_length())


def _power(frames: Array, size: int) -> Array:
    spectrum = np.fft.rfft(frames, size)
    return np.asarray(spectrum.real**2 + spectrum.imag**2)


@cache
def kaldi_filters(bands: int, bins: int, rate: int) -> Array:
    """Return Kaldi's mel filters as bands by bins. They are triangles of height 1 in mels."""
    places = np.log1p(np.linspace(0, rate / 2, bins) / 700)
    return _triangles(places, np.linspace(np.log1p(_KALDI_LOWEST_HZ / 700), places[-1], bands + 2))


def _triangles(places: Array, edges: Array) -> Array:
    """Evaluate at these places one triangle for each three neighbouring edges."""
    return np.array(
        [
            np.interp(places, edges[position : position + 3], (0, 1, 0))
            for position in range(len(edges) - 2)
        ]
    )
