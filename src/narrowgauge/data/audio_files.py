"""Decoding audio files."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

# libsndfile cannot read the last two; they are listed so that they are reported.
AUDIO_SUFFIXES = frozenset(
    (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".m4a", ".aac")
)
MOST_SECONDS = 3600

_BLOCK = 2**16
_UNKNOWN_FRAMES = 2**62
_UNKNOWN_BYTES = 0x7FFF0000
"""A program that writes to a pipe cannot go back to the header, and puts at least this there."""


def decode(path: Path) -> tuple[Array, int]:
    """Mono float32 samples and their rate. A DataError's text is a reason, to follow the name."""
    import soundfile

    try:
        if not path.stat().st_size:
            raise DataError("the file is empty")
        with soundfile.SoundFile(path) as file:
            _check_length(file)
            blocks, rate = [], file.samplerate
            while len(block := file.read(_BLOCK, "float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise DataError("it holds NaN or infinite values")
                blocks.append(block.mean(axis=1))
    except OSError as cause:
        raise DataError(cause.strerror or str(cause)) from cause
    except soundfile.SoundFileError as cause:
        raise DataError("damaged, or not WAV, FLAC, MP3, Ogg or AIFF") from cause
    if not blocks:
        raise DataError("it holds no sound")
    return np.concatenate(blocks), rate


def _check_length(file: Any) -> None:
    if file.frames > _UNKNOWN_FRAMES:
        raise DataError("its header gives no length; encode it again, into a file and not a pipe")
    if file.frames > MOST_SECONDS * file.samplerate:
        raise DataError(f"over the limit of {MOST_SECONDS // 60} minutes; cut it into clips")
    # libsndfile reads what is left of a WAV file, and mentions the loss only in its log.
    sizes = re.search(r"(?m)^data : (\d+) \(should be (\d+)\)", file.extra_info)
    if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_BYTES:
        raise DataError(f"cut short: it holds {int(sizes[2]):,} of {int(sizes[1]):,} bytes")


def resampled(waveform: Array, rate: int, wanted: int) -> Array:
    """With soxr's high quality, which is librosa's default."""
    if rate == wanted:
        return waveform
    import soxr

    if not len(result := np.asarray(soxr.resample(waveform, rate, wanted), np.float32)):
        raise DataError("it holds no sound")
    return result
