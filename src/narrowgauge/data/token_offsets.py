"""Where each token lies in its text. From version 1, the tokenizers library does not say."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

import numpy as np

from narrowgauge.graph.tensor import Array

_UNKNOWN_REACH = 100
"""The most characters that one unknown token is taken to stand for."""


def token_offsets(pieces: Sequence[str], text: str) -> Array:
    """Start and end of each piece: a token decoded alone, and empty for the unknown token."""
    places = [at for at, character in enumerate(text) for _ in _folded(character)]
    folded = "".join(map(_folded, text))
    offsets = np.zeros((len(pieces), 2), np.int64)
    unknown: list[int] = []
    blank: list[int] = []
    done = 0
    for index, piece in enumerate(pieces):
        letters = "".join(map(_folded, piece))
        if piece and not letters:  # a space or an accent on its own
            blank.append(index)
            continue
        reach = done + _UNKNOWN_REACH * len(unknown) + len(letters) + 1
        start = folded.find(letters, done + bool(unknown), reach)
        if start < 0 or not letters or "\ufffd" in letters:  # the last is a part of a character
            unknown.append(index)
            continue
        _share(offsets, unknown, places[done:start], len(text))
        unknown, done = [], start + len(letters)
        offsets[index] = places[start], places[done - 1] + 1
    _share(offsets, unknown, places[done : done + _UNKNOWN_REACH * len(unknown)], len(text))
    for index in reversed(blank):
        offsets[index] = offsets[index + 1, 0] if index + 1 < len(pieces) else len(text)
    return offsets


def _share(offsets: Array, tokens: list[int], places: list[int], end: int) -> None:
    """Divide the characters that no piece spelled among the tokens that stand for them."""
    places = sorted(set(places))
    spans = [(place, place + 1) for place in places] or [(end, end)]
    if len(places) > len(tokens):
        runs = groupby(enumerate(places), lambda each: each[1] - each[0])
        words = [[place for _, place in run] for _, run in runs]
        spans = [(word[0], word[-1] + 1) for word in words]
    for position, token in enumerate(tokens):
        offsets[token] = spans[position * len(spans) // len(tokens)]


@lru_cache(maxsize=4096)
def _folded(character: str) -> str:
    """Without what a tokenizer may change: case, accents, spaces and control characters."""
    parts = unicodedata.normalize("NFKD", character.casefold()).casefold().replace("▁", "")
    dropped = ("Mn", "Cc", "Cf", "Zs", "Zl", "Zp")
    return "".join(part for part in parts if unicodedata.category(part) not in dropped)
