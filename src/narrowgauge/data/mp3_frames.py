"""Counts an MP3 file's frames, because libsndfile's idea of its length cannot be trusted.

An MP3 is a chain of frames, each with a header that gives its own size. Only the optional Xing
frame at the start says how many follow. Without one, libsndfile estimates the length from the size
of the first frame and stops there, which loses the end of a file with a variable bit rate.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from mmap import mmap
from typing import NamedTuple

from narrowgauge.errors import DataError

_MPEG_1, _LAYER_2, _LAYER_3 = 3, 2, 1
"""The codes that a frame's header has for these versions and layers."""
_RATES = {_MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_MPEG_1_KILOBITS = {
    _LAYER_2: (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384),
    _LAYER_3: (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320),
}
_MPEG_2_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_SYNC = re.compile(rb"\xff(?=[\xe0-\xff])")
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)", re.DOTALL)
_XING_WITHIN = 52
"""The bytes from a frame's start that hold its header, its side information and the tag."""
_CHAIN = 4
"""This many headers in a row are sound, and not a chance pattern in a tag's cover image."""


class _Frame(NamedTuple):
    """One frame's size in bytes, and the number of samples in it."""

    size: int
    samples: int


@dataclass(frozen=True)
class Frames:
    """The frames of sound in an MP3 file."""

    start: int
    """The offset of the first frame."""
    count: int
    samples_each: int
    are_announced: bool
    """Whether a Xing frame accounts for all of them. Joined files have that of the first part."""


def count_frames(content: mmap, start: int) -> Frames | None:
    """Walk the frames from `start`, or raise a DataError with a reason if the file is cut short.

    Returns None for the free format and for Layer I, which are left to the decoder.
    """
    first = position = _next_chain(content, start)
    if not (first_frame := _frame(content[first : first + 3])):
        return None
    count = 0
    while position < len(content):
        if frame := _frame(content[position : position + 3]):
            position, count = position + frame.size, count + 1
        else:
            position = _next_chain(content, position)
    announced = announced_frames(content, first)
    if announced is not None and count < announced:
        raise DataError(f"cut short: it holds {count:,} of {announced:,} frames")
    if position > len(content):
        raise DataError("cut short: it ends within a frame")
    # Encoders differ in whether the Xing frame counts itself.
    are_announced = announced is not None and count <= announced + 1
    return Frames(first, count, first_frame.samples, are_announced)


def announced_frames(content: mmap, start: int) -> int | None:
    """Return the count in the Xing frame at `start`, or None if there is no such frame."""
    tag = _XING.search(content[start : start + _XING_WITHIN])
    return int.from_bytes(tag[1], "big") if tag else None


def smallest_silent_frame(header: bytes) -> bytes:
    """Return a frame of silence in the format of this header, at the lowest bit rate."""
    no_checksum, lowest_bit_rate, sample_rate_bits = 0x01, 0x10, 0x0C
    own = bytes(
        [0xFF, header[1] | no_checksum, header[2] & sample_rate_bits | lowest_bit_rate, header[3]]
    )
    frame = _frame(own[:3])
    return own.ljust(frame.size if frame else 0, b"\0")


def _next_chain(content: mmap, start: int) -> int:
    """Skip tags and padding: return where the next run of frames starts, or the file's size."""
    while sync := _SYNC.search(content, start):
        position, length = sync.start(), 0
        while length < _CHAIN and (frame := _frame(content[position : position + 3])):
            position, length = position + frame.size, length + 1
        if length == _CHAIN:
            return sync.start()
        start = sync.end()
    return len(content)


@lru_cache(maxsize=1024)
def _frame(header: bytes) -> _Frame | None:
    """Read the first three bytes of a Layer II or III header. Returns None for anything else."""
    if not _SYNC.match(header) or len(header) < 3:
        return None
    version, layer = header[1] >> 3 & 3, header[1] >> 1 & 3
    bit_rate, sample_rate, padding = header[2] >> 4, header[2] >> 2 & 3, header[2] >> 1 & 1
    if version not in _RATES or layer not in _MPEG_1_KILOBITS:
        return None
    if bit_rate in (0, 15) or sample_rate == 3:
        return None
    kilobits = (_MPEG_1_KILOBITS[layer] if version == _MPEG_1 else _MPEG_2_KILOBITS)[bit_rate - 1]
    samples = 576 if layer == _LAYER_3 and version != _MPEG_1 else 1152
    return _Frame(samples * kilobits * 125 // _RATES[version][sample_rate] + padding, samples)
