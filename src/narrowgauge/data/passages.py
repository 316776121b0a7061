"""The samples of a generative model: windows of text, prompts, chats and clips."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from narrowgauge.data.audio import Clip, read_clip
from narrowgauge.data.audio_features import AudioFeatures
from narrowgauge.data.audio_files import decode_parts
from narrowgauge.data.audio_parts import forget_parts, part_fingerprint, read_part
from narrowgauge.data.chat import Tokens
from narrowgauge.data.dataset import Skipped, hash_arrays
from narrowgauge.data.decoding import Decoding
from narrowgauge.data.label_values import ClassName
from narrowgauge.data.limits import MOST_SECONDS_AT_ONCE
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

_PHRASE = 8
"""Tokens in a row that seldom recur by chance."""


@dataclass(frozen=True)
class Recording:
    """A clip, or the part of it that the model can hear at once."""

    path: Path
    features: AudioFeatures
    fingerprint: bytes
    is_part: bool
    """Whether the file holds further parts, which should not each decode all of it."""

    def read(self) -> Array:
        """Return the features that the encoder is given."""
        rate, length = self.features.rate, _part_length(self.features)
        if self.is_part:
            return self.features(read_part(self.path, rate, length, self.fingerprint))
        return self.features(read_clip(self.path, rate, length))


@dataclass(frozen=True)
class ReadRecording:
    """A Recording as it is sent to a device, which can read no audio."""

    features: Array

    def read(self) -> Array:
        return self.features


@dataclass(frozen=True)
class Passage:
    name: str
    prompt: Tokens
    """What the decoder is given."""
    reply: Tokens | None
    """The tokens that are scored. None until the float model has given its own."""
    source: Tokens | Recording | ReadRecording | None = None
    """What the encoder is given."""
    transcript: str | None = None
    document: str = ""
    """Passages of one document are not independent."""
    is_window: bool = False

    @property
    def tokens(self) -> Tokens:
        """The decoder's input for scoring the reply in one pass."""
        return (*self.prompt, *(self.reply or ())[:-1])

    @property
    def text(self) -> Tokens:
        """What the encoder reads, or else all that the decoder does."""
        if isinstance(self.source, tuple):
            return self.source
        return (*self.prompt, *(self.reply or ()))

    @property
    def fingerprint(self) -> bytes:
        heard = self.source.fingerprint if isinstance(self.source, Recording) else self.source
        return hash_arrays({repr((self.prompt, self.reply, heard)): np.zeros(0)})


def originals(passages: Iterable[Passage]) -> Iterator[Passage]:
    """For each passage, the first that it is a copy of, or itself.

    Running text that recurs is cut in other places, so a window is a copy if half of it was seen.
    """
    firsts, phrases = dict[bytes, Passage](), dict[Tokens, Passage]()
    for passage in passages:
        text, first = passage.text, firsts.get(passage.fingerprint, passage)
        starts = range(len(text) - _PHRASE + 1 if passage.is_window else 0)
        seen = {at: found for at in starts if (found := phrases.get(text[at : at + _PHRASE]))}
        if 2 * len({at + step for at in seen for step in range(_PHRASE)}) > len(text):
            first = next(iter(seen.values()))
        for at in starts[::_PHRASE]:
            phrases.setdefault(text[at : at + _PHRASE], first)
        yield firsts.setdefault(passage.fingerprint, first)


@dataclass
class Corpus:
    passages: list[Passage]
    kind: str
    """windows, prompts or clips."""
    skipped: list[Skipped] = field(default_factory=list)

    @property
    def labelled(self) -> bool:
        return all(each.transcript is not None for each in self.passages)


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


def _part_length(features: AudioFeatures) -> int:
    """Return how many samples the encoder is given at once."""
    return round((features.most_seconds or MOST_SECONDS_AT_ONCE) * features.rate)


def _clip_passages(clip: Clip, features: AudioFeatures, decoding: Decoding) -> list[Passage]:
    """Decode the clip, or raise a DataError with the reason for skipping it."""
    transcript = None if isinstance(clip.label, ClassName) else clip.label
    length = _part_length(features)
    seconds = length / features.rate
    fingerprints: list[bytes] = []
    for part in decode_parts(clip.path, features.rate, length):
        if fingerprints and transcript is not None:
            raise DataError(f"over the {seconds:g} s that run at once; cut it and its transcript")
        # A last part of under half a second holds no word to judge by.
        if not fingerprints or len(part) > features.rate // 2:
            features.check_not_too_short(len(part))
            fingerprints.append(part_fingerprint(part))
    passages = []
    for number, fingerprint in enumerate(fingerprints):
        recording = Recording(clip.path, features, fingerprint, is_part=len(fingerprints) > 1)
        name = f"{clip.name} from {number * seconds:g} s" if number else clip.name
        passages.append(Passage(name, decoding.start, None, recording, transcript, clip.name))
    return passages
