"""Turns text into the inputs of a transformer."""

import json
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data.fitting import fit_all
from narrowgauge.data.limits import most_tokens
from narrowgauge.data.samples import Sample
from narrowgauge.data.text_files import read_json
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array, Port

USUAL_LENGTH = 128
QUESTION_LENGTH = 384
"""The usual length of a question with its context."""

_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<|endoftext|>", "</s>")
_ROLES = {  # in the order in which they are tried, since `token_type_ids` holds `ids`
    "mask": ("mask",),
    "types": ("type", "segment"),
    "positions": ("position",),
    "ids": ("ids", "token"),
}

_UNKNOWN_REACH = 100
"""The most characters that one unknown token is taken to stand for."""


class TextEncoder:
    """Tokenizes texts for one model. It uses only what tokenizers 0.2x and 1.x share."""

    def __init__(
        self,
        file: Path,
        ports: Sequence[Port],
        outputs: Sequence[Port],
        max_length: int | None,
        usual: int,
    ) -> None:
        self._ports, self._roles = ports, {port.name: _role(port, ports) for port in ports}
        self.length = _length(ports, outputs, max_length, usual)
        # Without a mask, padding would change the model's answers, so it is added only on demand.
        self._pads = "mask" in self._roles.values() or bool(max_length or _fixed_length(ports))
        settings = read_json(file)
        try:
            self._padding = settings.get("padding") or {}
            self._subword_prefix = settings["model"].get("continuing_subword_prefix") or ""
            self._whole = tokenizer_from(settings, None)
            self._cutting = tokenizer_from(settings, self.length)
        except Exception as cause:  # the library has no error class of its own
            raise DataError(
                f"{file} is not a tokenizer.json ({cause}). Name the one saved with the model."
            ) from cause
        pad_ids = [self._padding.get("pad_id"), *map(self._whole.token_to_id, _PAD_TOKENS)]
        self._pad_id = next((pad_id for pad_id in pad_ids if pad_id is not None), 0)
        unknown = settings["model"].get("unk_token")
        self._unknown_id = self._whole.token_to_id(unknown) if unknown else None
        if self.length <= len(_encode(self._whole, [""]).ids):
            raise OptionError(f"A length of {self.length} leaves no room for text. Raise it.")

    def sample(self, name: str, texts: Sequence[str], words: Sequence[str] = ()) -> Sample:
        """Tokenize one text, or two joined in one sequence. With `words`, those are the text."""
        try:
            encoding = _encode(self._cutting, texts)
        except Exception as cause:
            raise DataError(f"The tokenizer cannot encode {name}: {cause}") from cause
        mask = self._padded(encoding.attention_mask, 0)
        values = {
            "ids": self._padded(encoding.ids, self._pad_id),
            "mask": mask,
            "types": self._padded(encoding.type_ids, self._padding.get("pad_type_id", 0)),
            "positions": np.maximum(np.arange(len(mask)) - mask.argmax(), 0),
        }
        arrays = {port: values[role] for port, role in self._roles.items()}
        details = {"text": " | ".join(texts), "texts": tuple(texts), "token_mask": mask[None] > 0}
        if len(texts) == 2:
            details["offsets"] = self._offsets(encoding.ids, texts)
        elif words:
            starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
            firsts = self._offsets(encoding.ids, texts)[:, 0]
            details["word_ids"] = np.searchsorted(starts, firsts, "right") - 1
        return Sample(name, fit_all(arrays, self._ports, name), details=details)

    def _padded(self, values: Any, fill: int) -> Array:
        """Pad one value per token to the model's length, on the side that the tokenizer pads."""
        array = np.asarray(values, np.int64)
        length = self.length if self._pads else max(1, len(array))
        padded = np.full((length, *array.shape[1:]), fill, np.int64)
        left = str(self._padding.get("direction")).lower() == "left"
        padded[length - len(array) if left else 0 :][: len(array)] = array
        return padded

    def _offsets(self, ids: list[int], texts: Sequence[str]) -> Array:
        """Return each token's span in the last text, and -1 for the tokens that are not from it."""
        own = _encode(self._whole, texts[-1:], special=False).ids[: self.length]
        end = len(ids) - self._closing_tokens(len(texts))
        kept = next(n for n in range(min(end, len(own)), -1, -1) if ids[end - n : end] == own[:n])
        offsets = np.full((len(ids), 2), -1)
        offsets[end - kept : end] = token_offsets(list(map(self._piece, own)), texts[-1])[:kept]
        return self._padded(offsets, -1)

    def _piece(self, token: int) -> str:
        """Decode one token alone. The unknown token gives an empty string."""
        if token == self._unknown_id:
            return ""
        piece: str = self._whole.decode([token], skip_special_tokens=False)
        return "" if piece == "<unk>" else piece.removeprefix(self._subword_prefix) or " "

    def _closing_tokens(self, count: int) -> int:
        """Count the special tokens that follow the last of `count` texts."""
        bare, full = (_encode(self._whole, ["", last][-count:]).ids[::-1] for last in ("", "a"))
        return next((n for n, token in enumerate(bare) if token != full[n]), len(bare))


def tokenizer_from(settings: dict[str, Any], length: int | None) -> Any:
    """Build a tokenizer from a tokenizer.json's content. It never pads, and cuts at `length`."""
    from tokenizers import Tokenizer

    cut = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
    changed = {**settings, "padding": None, "truncation": cut if length else None}
    tokenizer: Any = Tokenizer.from_str(json.dumps(changed))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1


def _encode(tokenizer: Any, texts: Sequence[str], special: bool = True) -> Any:
    one = texts[0] if len(texts) == 1 else tuple(texts)
    return tokenizer.encode_batch([one], add_special_tokens=special)[0]


def _role(port: Port, ports: Sequence[Port]) -> str:
    """Say what an input takes, such as token ids or a mask, going by its name."""
    if len(port.shape or ()) <= 2:
        for role, words in _ROLES.items():
            if any(word in port.name.lower() for word in words):
                return role
        if port is ports[0] and (port.dtype.kind in "iu" or len(ports) == 1):
            return "ids"
    raise DataError(
        f"The data is text, and a tokenizer gives nothing for the model's input {port.name}. "
        "Give all its inputs as an .npz file, or with --reader."
    )


def _fixed_length(ports: Sequence[Port]) -> int | None:
    return next((port.shape[-1] for port in ports if port.shape and port.shape[-1]), None)


def _length(ports: Sequence[Port], outputs: Sequence[Port], asked: int | None, usual: int) -> int:
    """Choose the most tokens in a sample: the model's fixed length, the user's, or the usual."""
    fixed = _fixed_length(ports)
    if asked is None:
        return fixed or usual
    if asked < 1:
        raise OptionError(f"--max-length must be positive, not {asked}.")
    if fixed and fixed != asked:
        raise OptionError(
            f"--max-length is {asked}, but the model or --shape fixes the length at {fixed}. "
            "Leave --max-length out."
        )
    # A language model gives a score for each word of its vocabulary at each token.
    widths = (port.shape[-1] or 1 for port in outputs if port.shape and len(port.shape) == 3)
    if not fixed and asked > (most := most_tokens(max(widths, default=1))):
        raise OptionError(
            f"--max-length is {asked:,}, but over {most:,} tokens the model's outputs or attention "
            f"may exceed 2 GiB. Give at most {most:,}, or fix a longer input with --shape."
        )
    return asked


def token_offsets(pieces: Sequence[str], text: str) -> Array:
    """Find the start and end of each piece in the text. A piece is a token decoded alone."""
    places = [position for position, character in enumerate(text) for _ in _folded(character)]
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
        runs = groupby(enumerate(places), lambda numbered: numbered[1] - numbered[0])
        words = [[place for _, place in run] for _, run in runs]
        spans = [(word[0], word[-1] + 1) for word in words]
    for position, token in enumerate(tokens):
        offsets[token] = spans[position * len(spans) // len(tokens)]


@lru_cache(maxsize=4096)
def _folded(character: str) -> str:
    """Strip a character of what a tokenizer may change: case, accents, spaces and controls."""
    parts = unicodedata.normalize("NFKD", character.casefold()).casefold().replace("▁", "")
    dropped = ("Mn", "Cc", "Cf", "Zs", "Zl", "Zp")
    return "".join(part for part in parts if unicodedata.category(part) not in dropped)
