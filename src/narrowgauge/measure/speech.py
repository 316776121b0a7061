"""Compares generated audio with the float model's, by its spectrum and its duration.

Two waveforms that sound the same can differ in phase and timing, so they are never subtracted.
"""

import numpy as np

from narrowgauge.data import audio_spectra
from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import MeanMetric, Records

_RATE, _WINDOW, _HOP, _BANDS = 22050, 1024, 256, 40
"""The analysis is that of speech at 22 kHz. At another rate its bands shift, for both models."""
_RANGE_DB = 50.0
"""Sound this far below a clip's loudest band is hardly heard, and counts as silence."""


def log_mel(waveform: Array, floor_db: float = -200.0) -> Array:
    """Return a waveform's levels in decibels, as frames by mel bands."""
    samples = waveform.ravel()
    samples = np.pad(samples, (0, max(0, _WINDOW - len(samples))))
    power = audio_spectra.kaldi_power(samples, _WINDOW, _HOP)
    mel = power @ audio_spectra.kaldi_filters(_BANDS, power.shape[1], _RATE).T
    return np.asarray(np.maximum(10 * np.log10(mel + 1e-20), floor_db))


def aligned_levels(waveform: Array, reference: Array) -> tuple[Array, Array]:
    """Return both models' levels, with the other's frames warped onto the float model's."""
    expected = log_mel(reference)
    floor = float(expected.max()) - _RANGE_DB
    expected = np.maximum(expected, floor)
    if waveform is reference:
        return expected, expected
    own = log_mel(waveform, floor)
    return own[_warping(expected, own)], expected


def _warping(expected: Array, own: Array) -> Array:
    """Pick one of `own`'s frames for each expected one, by dynamic time warping.

    Each step repeats a frame, takes the next or skips one, so no sound can be dropped for free.
    """
    if len(own) >= 2 * len(expected):
        return np.linspace(0, len(own) - 1, len(expected)).astype(int)
    squares = (expected**2).sum(axis=1)[:, None] + (own**2).sum(axis=1) - 2 * expected @ own.T
    distances = np.sqrt(np.maximum(squares, 0))
    totals, steps = np.full(len(own) + 2, np.inf), np.zeros(distances.shape, np.int8)
    totals[2] = distances[0, 0]
    for frame in range(1, len(expected)):
        options = np.stack([totals[2:], totals[1:-1], totals[:-2]])
        steps[frame] = options.argmin(axis=0)
        totals[2:] = options.min(axis=0) + distances[frame]
    path = np.full(len(expected), len(own) - 1)
    for frame in range(len(expected) - 1, 0, -1):
        path[frame - 1] = path[frame] - steps[frame, path[frame]]
    return path


class _AudioMetric(MeanMetric):
    needs_labels = False
    higher_is_better = False
    span = None

    def __init__(self, name: str) -> None:
        self._output = name

    def headroom(self, reference_records: Records) -> float:
        return np.inf


class SpectralDistance(_AudioMetric):
    """The RMS difference of the aligned log-mel spectra, in decibels, as a mean over frames."""

    name = "spectral-distance"
    default_threshold = 3.0
    caveat = "Its points are decibels. It shows whether speech stays clear, not how pleasant it is."

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        own, expected = aligned_levels(outputs[self._output], reference[self._output])
        return float(np.sqrt(((own - expected) ** 2).mean(axis=1)).mean())


class DurationError(_AudioMetric):
    """How much longer or shorter the audio is than the float model's, in percent."""

    name = "duration-error"
    default_threshold = 5.0

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        own, expected = (side[self._output].size for side in (outputs, reference))
        return 100 * abs(own - expected) / max(expected, 1)
