"""Defines the samples of a generative model: windows of text, prompts, chats and clips."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from narrowgauge.graph.tensor import Array

if TYPE_CHECKING:
    from narrowgauge.data.corpus import Recording

Tokens = tuple[int, ...]

_PHRASE = 8
"""This many tokens in a row seldom recur by chance."""


@dataclass(frozen=True, eq=False)
class ReadRecording:
    """A clip's features: those of a made-up one, or a Recording's for a device to take."""

    features: Array

    def read(self) -> Array:
        return self.features


@dataclass(frozen=True)
class Passage:
    """One sample of a generative model."""

    name: str
    prompt: Tokens
    """What the decoder is given."""
    reply: Tokens | None
    """The tokens that are scored. It is None until the float model has generated them."""
    source: "Tokens | Recording | ReadRecording | None" = None
    """What the encoder is given."""
    transcript: str | None = None
    document: str = ""
    """The document that it is from. Passages of one document are not independent."""
    is_window: bool = False

    @property
    def tokens(self) -> Tokens:
        """Return the decoder's input for scoring the reply in one pass."""
        return (*self.prompt, *(self.reply or ())[:-1])

    @property
    def text(self) -> Tokens:
        """Return the tokens that the encoder reads, or else all that the decoder reads."""
        if isinstance(self.source, tuple):
            return self.source
        return (*self.prompt, *(self.reply or ()))

    @property
    def fingerprint(self) -> bytes:
        heard = getattr(self.source, "fingerprint", self.source)
        return hashlib.sha256(repr((self.prompt, self.reply, heard)).encode()).digest()


def originals(passages: Iterable[Passage]) -> Iterator[Passage]:
    """Yield, for each passage, the first one that it is a copy of, or else itself.

    Running text that recurs is cut in other places, so a window is a copy if half of it was seen.
    """
    firsts, phrases = dict[bytes, Passage](), dict[Tokens, Passage]()
    for passage in passages:
        text, first = passage.text, firsts.get(passage.fingerprint, passage)
        starts = range(len(text) - _PHRASE + 1 if passage.is_window else 0)
        seen = {
            index: earlier
            for index in starts
            if (earlier := phrases.get(text[index : index + _PHRASE]))
        }
        if 2 * len({index + step for index in seen for step in range(_PHRASE)}) > len(text):
            first = next(iter(seen.values()))
        for position in starts[::_PHRASE]:
            phrases.setdefault(text[position : position + _PHRASE], first)
        yield firsts.setdefault(passage.fingerprint, first)
