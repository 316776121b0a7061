"""Holds all the passages of a data set, and makes passages from clips."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from narrowgauge.data.audio import Clip, read_clip
from narrowgauge.data.audio_features import AudioFeatures
from narrowgauge.data.audio_files import decode_parts
from narrowgauge.data.audio_parts import forget_parts, part_fingerprint, read_part
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.decoding import Decoding
from narrowgauge.data.label_values import ClassName
from narrowgauge.data.limits import MOST_SECONDS_AT_ONCE
from narrowgauge.data.passages import Passage
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array


@dataclass(frozen=True)
class Recording:
    """A clip, or the part of it that the model can hear at once."""

    path: Path
    features: AudioFeatures
    fingerprint: bytes
    is_part: bool
    """Whether the file holds further parts, which should not each decode all of it."""
    seconds: float

    def waveform(self) -> Array:
        rate, length = self.features.rate, _part_length(self.features)
        if self.is_part:
            return read_part(self.path, rate, length, self.fingerprint)
        return read_clip(self.path, rate, length)

    def read(self) -> Array:
        """Return the features that the encoder is given."""
        return self.features(self.waveform())


@dataclass
class Corpus:
    """The passages of a data set, and what was skipped."""

    passages: list[Passage]
    kind: str
    """What the passages are: "windows", "prompts" or "clips"."""
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def labelled(self) -> bool:
        return all(passage.transcript is not None for passage in self.passages)


def clip_corpus(clips: Sequence[Clip], features: AudioFeatures, decoding: Decoding) -> Corpus:
    """Make a passage of each clip, or of each part of a long one that has no transcript."""
    corpus = Corpus([], "clips")
    weakref.finalize(corpus, forget_parts)
    for clip in clips:
        try:
            corpus.passages += _clip_passages(clip, features, decoding)
        except DataError as error:
            corpus.skipped.append(Skipped(clip.name, str(error)))
    return corpus


def recording_of(passage: Passage) -> Recording:
    """Return the clip of a passage that `clip_corpus` made."""
    assert isinstance(passage.source, Recording)
    return passage.source


def _part_length(features: AudioFeatures) -> int:
    """Return how many samples the encoder is given at once."""
    return round((features.most_seconds or MOST_SECONDS_AT_ONCE) * features.rate)


def _clip_passages(clip: Clip, features: AudioFeatures, decoding: Decoding) -> list[Passage]:
    """Decode the clip, or raise a DataError with the reason for skipping it."""
    transcript = None if isinstance(clip.label, ClassName) else clip.label
    length = _part_length(features)
    seconds = length / features.rate
    parts: list[tuple[bytes, float]] = []
    for part in decode_parts(clip.path, features.rate, length):
        if parts and transcript is not None:
            raise DataError(f"over the {seconds:g} s that run at once; cut it and its transcript")
        # A last part of under half a second holds no word to judge by.
        if not parts or len(part) > features.rate // 2:
            features.check_not_too_short(len(part))
            parts.append((part_fingerprint(part), len(part) / features.rate))
    passages = []
    for number, (fingerprint, duration) in enumerate(parts):
        recording = Recording(clip.path, features, fingerprint, len(parts) > 1, duration)
        name = f"{clip.name} from {number * seconds:g} s" if number else clip.name
        passages.append(Passage(name, decoding.start, None, recording, transcript, clip.name))
    return passages
