"""Tells from its container that an audio file is cut short.

libsndfile reads what is left of such a file. It mentions the loss only in its log, which has room
for 2 KB and so may be filled by the file's tags alone.
"""

import re
from mmap import mmap
from typing import Literal, NamedTuple

from narrowgauge.errors import DataError

_UNKNOWN_BYTES = 0x7E000000
"""A program that writes to a pipe cannot correct the header, and puts 0 or over this there."""
_OGG_HEADER, _OGG_FIRST_PAGE, _OGG_LAST_PAGE = 27, 0x02, 0x04


class _Chunks(NamedTuple):
    """The layout of a format that is a list of chunks, each with a name and a size."""

    first: int
    byte_order: Literal["little", "big"]
    sound_name: bytes = b"data"
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    size_counts_header: bool = False


_CHUNKS_BY_MAGIC = {
    b"RIFF": _Chunks(12, "little"),
    b"RIFX": _Chunks(12, "big"),
    b"RF64": _Chunks(12, "little"),
    b"FORM": _Chunks(12, "big", sound_name=b"SSND"),
    b"caff": _Chunks(8, "big", size_bytes=8, alignment=1),
    b"riff": _Chunks(
        40, "little", name_bytes=16, size_bytes=8, alignment=8, size_counts_header=True
    ),
}
"""The chunk layouts of WAV in both byte orders, RF64, AIFF, CAF and Wave64."""


def after_id3_tags(content: mmap) -> int:
    """Return the offset at which the file proper starts."""
    start = 0
    while len(header := content[start : start + 10]) == 10 and header.startswith(b"ID3"):
        start += 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
    return start


def check_container(content: mmap, start: int, frames: int) -> None:
    """Raise a DataError with a reason if sound is missing. `frames` is libsndfile's length."""
    magic = content[start : start + 4]
    if magic == b"OggS":
        _check_ogg(content, start)
    elif magic in _CHUNKS_BY_MAGIC:
        _check_chunks(content, start, _CHUNKS_BY_MAGIC[magic])
    elif magic == b".snd":
        offset, size = (
            int.from_bytes(content[position : position + 4]) for position in (start + 4, start + 8)
        )
        _check_bytes(len(content) - start - offset, size)
    elif magic == b"NIST":  # TIMIT's .WAV files are in this format
        count = re.search(rb"sample_count -i (\d+)", content[start : start + 1024])
        check_samples(frames, int(count[1]) if count else 0)


def check_samples(present: int, announced: int) -> None:
    """Raise a DataError with a reason if a file has fewer samples than its header announces."""
    if present < announced:
        raise DataError(f"cut short: it holds {present:,} of {announced:,} samples")


def _check_bytes(present: int, announced: int) -> None:
    if present < announced < _UNKNOWN_BYTES:
        raise DataError(f"cut short: it holds {present:,} of {announced:,} bytes")


def _check_chunks(content: mmap, start: int, layout: _Chunks) -> None:
    """Check that the chunk of sound is as long as its header says."""
    position, header_bytes = start + layout.first, layout.name_bytes + layout.size_bytes
    rf64_size = None
    while (body := position + header_bytes) <= len(content):
        name = content[position : position + 4]
        size = int.from_bytes(content[body - layout.size_bytes : body], layout.byte_order)
        if layout.size_counts_header:
            size = max(0, size - header_bytes)
        if name == b"ds64":
            rf64_size = int.from_bytes(content[body + 8 : body + 16], "little")
        if name == layout.sound_name:
            _check_bytes(len(content) - body, rf64_size or size)
            return
        position = body + size + -size % layout.alignment


def _check_ogg(content: mmap, position: int) -> None:
    """Check that each stream in an Ogg file has its last page, since no length is announced."""
    open_streams, has_ended = set[bytes](), False
    while position >= 0 and position + _OGG_HEADER <= len(content):
        header, body = content[position : position + _OGG_HEADER], position + _OGG_HEADER
        flags, stream, segments = header[5], header[14:18], header[26]
        end = body + segments + sum(content[body : body + segments])
        if flags & _OGG_FIRST_PAGE:
            if has_ended and not open_streams:
                raise DataError("several Ogg files joined, of which only one decodes; split it")
            open_streams.add(stream)
        if flags & _OGG_LAST_PAGE and end <= len(content):
            open_streams.discard(stream)
            has_ended = True
        position = content.find(b"OggS", end)
    if open_streams:
        raise DataError("cut short: its last Ogg page is missing")
