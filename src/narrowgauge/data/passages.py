"""The samples of a generative model: windows of text, prompts, chats and clips."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from narrowgauge.data.audio import Clip, read_clip
from narrowgauge.data.audio_features import AudioFeatures
from narrowgauge.data.chat import Tokens
from narrowgauge.data.dataset import Skipped, hash_arrays
from narrowgauge.data.decoding import Decoding
from narrowgauge.data.label_values import ClassName
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

_PHRASE = 8
"""Tokens in a row that seldom recur by chance."""


@dataclass(frozen=True)
class Recording:
    """A clip, or the part of it that the model can hear at once."""

    path: Path
    features: AudioFeatures
    span: tuple[int, int]
    fingerprint: bytes

    def read(self) -> Array:
        return self.features(read_clip(self.path, self.features.rate)[slice(*self.span)])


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
    """A long clip is cut into parts, unless it has a transcript, which cannot be."""
    corpus = Corpus([], "clips")
    for clip in clips:
        try:
            sound = read_clip(clip.path, features.rate)
        except DataError as error:
            corpus.skipped.append(Skipped(clip.name, str(error.__cause__)))
            continue
        most = round((features.most_seconds or 0) * features.rate) or len(sound)
        text = None if isinstance(clip.label, ClassName) else clip.label
        if text is not None and len(sound) > most:
            reason = f"over the model's {features.most_seconds:g} s; cut it and its transcript"
            corpus.skipped.append(Skipped(clip.name, reason))
            continue
        for start in range(0, max(1, len(sound) - features.rate // 2), most):
            digest = hash_arrays({"sound": sound[start : start + most]})
            heard = Recording(clip.path, features, (start, start + most), digest)
            name = f"{clip.name} from {start / features.rate:g} s" if start else clip.name
            corpus.passages.append(Passage(name, decoding.start, None, heard, text, clip.name))
    return corpus
