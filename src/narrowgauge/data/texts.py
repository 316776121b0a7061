"""Presents texts as samples."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from narrowgauge.data.dataset import Dataset, Skipped
from narrowgauge.data.limits import MOST_CHARACTERS
from narrowgauge.data.samples import Sample
from narrowgauge.data.tokenizing import Encoder


@dataclass
class Texts:
    """Holds one text or a pair for each sample, with the labels."""

    texts: list[tuple[str, ...]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    labels: list[Any] | None = None
    skipped: list[Skipped] = field(default_factory=list)
    groups: list[str] | None = None
    words: list[tuple[str, ...]] | None = None
    """The words of each text, where they are tagged."""
    are_questions: bool = False
    """Whether each pair is a question and the context that answers it."""

    def are_ranked(self) -> bool:
        """Say whether these are queries with passages, where most pairs share their first text."""
        queries = Counter(texts[0] for texts in self.texts if len(texts) == 2)
        shared = sum(count for count in queries.values() if count > 1)
        return not self.are_questions and 2 * shared > len(self.texts)


class TextSamples(Dataset):
    """Texts as samples, which are tokenized when they are read."""

    def __init__(self, texts: Texts, encoder: Encoder, separate: bool) -> None:
        super().__init__()
        # A tokenizer goes through all of a text before it cuts it to the model's length.
        self._texts = [tuple(text[:MOST_CHARACTERS] for text in row) for row in texts.texts]
        self._names = texts.names
        self._encoder, self._separate = encoder, separate
        self.labels, self.skipped = texts.labels, texts.skipped
        self._words, self._ranked = texts.words, texts.are_ranked()
        self.named_groups += [texts.groups] if texts.groups else []

    def __len__(self) -> int:
        return len(self._texts)

    def fingerprint(self, index: int) -> bytes:
        return hashlib.sha256(repr(self._texts[index]).encode()).digest()

    def likenesses(self) -> Iterator[tuple[Hashable, None]]:
        return ((tuple(map(_bare, texts)), None) for texts in self._texts)

    def group_names(self) -> Sequence[Sequence[Hashable]]:
        if self.named_groups or not self._ranked:
            return self.named_groups
        return [[("query", texts[0]) for texts in self._texts]]

    def prepare(self, index: int) -> Sample:
        sample = self._encoded(index)
        query = {"query": self._texts[index][0]} if self._ranked else {}
        return replace(sample, details={**sample.details, **query})

    def _encoded(self, index: int) -> Sample:
        """Tokenize a sample. The texts of a pair are joined, unless they run separately."""
        name, texts, encode = self._names[index], self._texts[index], self._encoder.sample
        if self._separate and len(texts) == 2:
            first = encode(name, texts[:1], side=0)
            details = {**first.details, "texts": texts}
            return replace(first, details=details, second=encode(name, texts[1:], side=1))
        return encode(name, texts, self._words[index] if self._words else ())


def _bare(text: str) -> str:
    """Strip a text of case, spacing and punctuation, unless it has nothing else."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return "".join(c for c in folded if unicodedata.category(c)[0] not in "PZC") or text
