"""Turns text into the inputs of a transformer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from narrowgauge.data.fitting import fit_all
from narrowgauge.data.limits import most_tokens
from narrowgauge.data.samples import Sample
from narrowgauge.data.tokenizer import Tokenizer
from narrowgauge.errors import DataError, OptionError
from narrowgauge.graph.tensor import Array, Port

USUAL_LENGTH = 128
QUESTION_LENGTH = 384
"""The usual length of a question with its context."""

_ROLES = {  # in the order in which they are tried, since `token_type_ids` holds `ids`
    "mask": ("mask",),
    "types": ("type", "segment"),
    "positions": ("position",),
    "ids": ("ids", "token"),
}


@dataclass(frozen=True)
class TextRules:
    """What a model's own library does to a text before its tokenizer."""

    length: int | None = None
    """The most tokens that it keeps."""
    prompt: str = ""
    pair_prompts: tuple[str, str] = ("", "")
    """The prompts for a query and for its document, where the two run separately."""
    is_lowered: bool = False


class Encoder(Protocol):
    """Turns texts into a model's inputs."""

    def sample(
        self, name: str, texts: Sequence[str], words: Sequence[str] = (), side: int | None = None
    ) -> Sample:
        """Encode one text, or two joined in one sequence.

        With `words`, those are the text. `side` says which text of a separate pair it is.
        """


class TextEncoder:
    """Tokenizes texts, and pads them to fit one model's inputs."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        ports: Sequence[Port],
        outputs: Sequence[Port],
        max_length: int | None,
        usual: int,
        rules: TextRules,
    ) -> None:
        self._tokenizer, self._rules = tokenizer, rules
        self._ports, self._roles = ports, {port.name: _role(port, ports) for port in ports}
        self.length = _length(ports, outputs, max_length, usual)
        is_given = bool(max_length or _fixed_length(ports))
        # Without a mask, padding would change the model's answers, so it is added only on demand.
        self._padded_length = self.length if is_given or "mask" in self._roles.values() else 1
        if rules.length and not is_given:
            self.length = min(rules.length, most_tokens(1))
            self._padded_length = min(self._padded_length, self.length)
        if self.length <= len(tokenizer.encode([""], special=True).ids):
            raise OptionError(f"A length of {self.length} leaves no room for text. Raise it.")

    def sample(
        self, name: str, texts: Sequence[str], words: Sequence[str] = (), side: int | None = None
    ) -> Sample:
        prompt = self._rules.prompt if side is None else self._rules.pair_prompts[side]
        given = [prompt + texts[0], *texts[1:]]
        given = [text.lower() for text in given] if self._rules.is_lowered else given
        try:
            encoding = self._tokenizer.encode(given, special=True, length=self.length)
        except Exception as cause:  # the libraries have no error class of their own
            raise DataError(f"The tokenizer cannot encode {name}: {cause}") from cause
        mask = self._padded([1] * len(encoding.ids), 0)
        values = {
            "ids": self._padded(encoding.ids, self._tokenizer.padding.id),
            "mask": mask,
            "types": self._padded(encoding.types, self._tokenizer.padding.type),
            "positions": np.maximum(np.arange(len(mask)) - mask.argmax(), 0),
        }
        arrays = {port: values[role] for port, role in self._roles.items()}
        details: dict[str, Any] = {
            "text": " | ".join(texts),
            "texts": tuple(texts),
            "token_mask": mask[None] > 0,
        }
        if prompt:  # all but the token that closes it
            details["prompt_tokens"] = len(self._tokenizer.encode([prompt], special=True).ids) - 1
        if encoding.spans is not None and (words or len(texts) == 2):
            offsets = self._padded(_trimmed(encoding.spans, texts[-1]), -1)
            if len(texts) == 2:
                details["offsets"] = offsets
            else:
                starts = np.cumsum([0, *(len(word) + 1 for word in words[:-1])])
                details["word_ids"] = np.searchsorted(starts, offsets[:, 0], "right") - 1
        return Sample(name, fit_all(arrays, self._ports, name), details=details)

    def _padded(self, values: Any, fill: int) -> Array:
        """Pad one value per token to the usual length, on the side that the tokenizer pads."""
        array = np.asarray(values, np.int64)
        length = max(self._padded_length, len(array))
        padded = np.full((length, *array.shape[1:]), fill, np.int64)
        padded[length - len(array) if self._tokenizer.padding.is_left else 0 :][: len(array)] = (
            array
        )
        return padded


def _trimmed(spans: Sequence[tuple[int, int] | None], text: str) -> Array:
    """Return each token's span without the space before it, and -1 where it has no span."""
    rows = [
        (span[1] - len(text[span[0] : span[1]].lstrip()), span[1]) if span else (-1, -1)
        for span in spans
    ]
    return np.array(rows, np.int64).reshape(-1, 2)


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
