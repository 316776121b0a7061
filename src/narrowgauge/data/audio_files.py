"""Decodes audio files a block at a time, so that memory does not grow with their length.

The text of a DataError from here is a reason, to follow the file's name.
"""

import io
import mmap
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data import mp3_frames
from narrowgauge.data.audio_containers import after_id3_tags, check_container, check_samples
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

# libsndfile cannot read the last two; they are listed so that they are reported.
AUDIO_SUFFIXES = frozenset(
    (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff", ".m4a", ".aac")
)
MOST_SECONDS = 3600

_BLOCK = 2**16
_UNKNOWN_FRAMES = 2**62
"""libsndfile gives more than this for a FLAC file that was written to a pipe."""


@dataclass
class Sound:
    """An open audio file, which is read once from start to end."""

    file: Any
    frames: int | None
    """Its length, which decoding must reach, or None if only decoding can tell."""

    @property
    def rate(self) -> int:
        return int(self.file.samplerate)

    def blocks(self) -> Iterator[Array]:
        """Yield mono float32 samples at the file's own rate."""
        done = 0
        while len(block := self._read(done)):
            done += len(block)
            _check_duration(done, self.rate)
            if not np.isfinite(block).all():
                raise DataError("it holds NaN or infinite values")
            yield block.mean(axis=1)
        check_samples(done, self.frames or 0)
        if not done:
            raise DataError("it holds no sound")

    def blocks_at(self, rate: int) -> Iterator[Array]:
        """Yield the blocks resampled with soxr's high quality, which is librosa's default."""
        if rate == self.rate:
            yield from self.blocks()
            return
        import soxr

        resampler = soxr.ResampleStream(self.rate, rate, 1, "float32")
        yield from map(resampler.resample_chunk, self.blocks())
        yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)

    def _read(self, done: int) -> Any:
        # Asked for more than is left, the FLAC decoder fails on a tag that follows the sound.
        return self.file.read(min(_BLOCK, self.file.frames - done), "float32", always_2d=True)


@contextmanager
def open_sound(path: Path) -> Iterator[Sound]:
    """Open a file that is whole and not too long. A failure to decode it becomes a DataError."""
    import soundfile

    try:
        if not path.stat().st_size:
            raise DataError("the file is empty")
        with ExitStack() as stack:
            file = stack.enter_context(_open_forwards(path))
            raw = stack.enter_context(path.open("rb"))
            content = stack.enter_context(mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ))
            start = after_id3_tags(content)
            if file.format == "MP3":
                sound = _whole_mp3(file, content, start, stack)
            else:
                check_container(content, start, file.frames)
                is_exact = file.format == "FLAC" and file.frames < _UNKNOWN_FRAMES
                sound = Sound(file, file.frames if is_exact else None)
                if file.frames < _UNKNOWN_FRAMES:
                    _check_duration(file.frames, sound.rate)
            yield sound
    except OSError as cause:
        raise DataError(cause.strerror or str(cause)) from cause
    except soundfile.SoundFileError as cause:
        raise DataError("damaged, or not WAV, FLAC, MP3, Ogg or AIFF") from cause


def decode_parts(path: Path, rate: int, length: int) -> Generator[Array]:
    """Yield the sound at this rate, in consecutive parts of `length` samples and then the rest."""
    with open_sound(path) as sound:
        parts = _regrouped(sound.blocks_at(rate), length)
        if (first := next(parts, None)) is None:
            raise DataError("it holds no sound")
        yield first
        yield from parts


def _regrouped(blocks: Iterable[Array], length: int) -> Iterator[Array]:
    """Regroup blocks of any size into parts of `length` samples, and then the rest."""
    waiting, count = [], 0
    for block in blocks:
        waiting.append(block)
        count += len(block)
        if count >= length:
            *parts, rest = np.split(np.concatenate(waiting), range(length, count + 1, length))
            waiting, count = [rest], len(rest)
            yield from parts
    if count:
        yield np.concatenate(waiting)


def _open_forwards(source: Path | io.BytesIO) -> Any:
    """Open an audio file in a way that never seeks."""
    import soundfile

    class ForwardFile(soundfile.SoundFile):  # type: ignore[misc]
        """soundfile seeks after each read if it can, which empties the MP3 bit reservoir."""

        def seekable(self) -> bool:
            return False

    return ForwardFile(source)


def _whole_mp3(file: Any, content: mmap.mmap, start: int, stack: ExitStack) -> Sound:
    """Return a Sound that reads to the last frame. `stack` closes whatever is opened for that."""
    frames = mp3_frames.count_frames(content, start)
    if frames is None:
        is_exact = mp3_frames.announced_frames(content, start) is not None
        return Sound(file, file.frames if is_exact else None)
    samples = file.frames if frames.are_announced else frames.count * frames.samples_each
    _check_duration(samples, file.samplerate)
    if file.frames >= samples:
        return Sound(file, None)
    # libsndfile would stop early. Its estimate is long enough if the first frame is a small one.
    silence = mp3_frames.smallest_silent_frame(content[frames.start : frames.start + 4])
    file = stack.enter_context(_open_forwards(io.BytesIO(silence + content[frames.start :])))
    file.read(frames.samples_each, "float32")
    return Sound(file, None)


def _check_duration(frames: int, rate: int) -> None:
    if frames > MOST_SECONDS * rate:
        raise DataError(f"over the limit of {MOST_SECONDS // 60} minutes; cut it into clips")
