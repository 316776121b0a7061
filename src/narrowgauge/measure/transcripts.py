"""CTC decoding, and the error rates of a transcription."""

import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
from rapidfuzz.distance import Levenshtein

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, OptionError
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import Preview, Records, Scorer, SetMetric
from narrowgauge.measure.roles import Reading

Transcribe: TypeAlias = Callable[[Sample, Outputs], Sequence[Hashable]]
"""A function that gives text, or class numbers where their letters are not known."""

MOST_UNLISTED = 2
"""A vocabulary may leave out the blank, which is first or last, and PaddleOCR's space."""

_BLANKS = ("<pad>", "[PAD]", "<blank>", "<blk>", "blank", "")
_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
_NEARLY_ALL_WRONG = 90.0


@dataclass(frozen=True)
class CtcDecoder:
    """Takes the best class of each frame, merges repeats, and drops the blank."""

    reading: Reading
    blank: int
    letters: tuple[str, ...] | None
    """The letter of each class."""

    def __call__(self, sample: Sample, outputs: Outputs) -> Sequence[Hashable]:
        best = self.reading.rows(sample, outputs).argmax(axis=1)
        kept: list[int] = best[(np.diff(best, prepend=-1) != 0) & (best != self.blank)].tolist()
        if self.letters is None:
            return kept
        return "".join(self.letters[number] for number in kept).strip()

    def as_spelled(self, text: str) -> str:
        """Put a label in the model's only case, without the punctuation that it cannot write."""
        if self._alphabet.isupper() or self._alphabet.islower():
            text = text.upper() if self._alphabet.isupper() else text.lower()
        kept = (
            " " if unicodedata.category(letter) == "Pd" and letter not in self._alphabet else letter
            for letter in text
            if letter in self._alphabet or unicodedata.category(letter)[0] != "P" or letter == "-"
        )
        return " ".join("".join(kept).split())

    @cached_property
    def _alphabet(self) -> str:
        return "".join(self.letters or ())


def ctc_decoder(preview: Preview, reading: Reading, vocabulary: Sequence[str]) -> CtcDecoder:
    """Find the blank and fit the vocabulary to the classes. With none, it gives class numbers."""
    rows = [reading.rows(sample, outputs) for sample, outputs in preview]
    classes = rows[0].shape[1]
    counts = np.bincount(np.concatenate([row.argmax(axis=1) for row in rows]), minlength=classes)
    blank = 0 if counts[0] >= counts[-1] else classes - 1
    if not vocabulary:
        return CtcDecoder(reading, blank, None)
    letters, missing = list(vocabulary), classes - len(vocabulary)
    if not 0 <= missing <= MOST_UNLISTED:
        raise OptionError(
            f"The vocabulary has {len(letters)} entries, but the output {reading.output!r} has "
            f"{classes} classes. Give the model's own with --vocabulary."
        )
    if missing:
        letters += [" "] * (missing - 1)
        letters.insert(blank, "")
    else:
        blank = next((letters.index(token) for token in _BLANKS if token in letters), blank)
    letters[blank] = ""
    space = "|" if " " not in letters else " "
    return CtcDecoder(reading, blank, tuple(_spelled(letter, space) for letter in letters))


def _spelled(token: str, space: str) -> str:
    is_special = len(token) > 2 and token[0] + token[-1] in ("<>", "[]")
    return "" if is_special else token.replace("▁", " ").replace(space, " ")


def lacks_spaces(texts: Iterable[str]) -> bool:
    """Say whether most of the letters are of a script that puts no spaces between words."""
    letters = [letter for text in texts for letter in text if letter.isalpha()]
    unspaced = sum(unicodedata.name(letter, "").startswith(_UNSPACED) for letter in letters)
    return 2 * unspaced > len(letters)


class ErrorRate(SetMetric):
    """WER or CER: edits over the length of the truth, in percent, summed over all samples."""

    higher_is_better = False

    def __init__(self, transcribe: Transcribe, by_words: bool, labelled: bool) -> None:
        """Take the labels as the truth or, without them, the float model's transcription."""
        self.name = "wer" if by_words else "cer"
        self.needs_labels = labelled
        self.caveat = (
            "It counts edits, whatever they do to the meaning."
            if labelled
            else "It counts changes from the float model's text, also those for the better."
        )
        self._transcribe, self._by_words = transcribe, by_words

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[int]:
        heard = self._transcribe(sample, outputs)
        truth = self._label(sample) if self.needs_labels else self._transcribe(sample, reference)
        if not isinstance(heard, str) and (self._by_words or self.needs_labels):
            raise OptionError(
                f"{self.name} needs the model's letters. Give them with --vocabulary: a "
                "vocab.json, or a file with one on each line."
            )
        if isinstance(heard, str):  # an accent may be part of its letter, or follow it
            heard, truth = (unicodedata.normalize("NFC", str(text)) for text in (heard, truth))
        if self._by_words:
            heard, truth = str(heard).split(), str(truth).split()
        return [Levenshtein.distance(truth, heard), len(truth)]

    def _label(self, sample: Sample) -> str:
        text = sample.details.get("label_text", sample.label)
        if not isinstance(text, str):
            raise DataError(f"{self.name} needs text as the label of {sample.name}.")
        decoder = self._transcribe
        return decoder.as_spelled(text) if isinstance(decoder, CtcDecoder) else text.strip()

    def _scorer(self, records: Records) -> Scorer:
        edits, lengths = np.array(records).T
        return lambda keep: 100 * float(edits[keep].sum() / max(1, lengths[keep].sum()))

    def _worst(self, reference: Records) -> float:
        return 100.0

    def headroom(self, reference_records: Records) -> float:
        has_text = any(length for _, length in reference_records)
        return super().headroom(reference_records) if has_text else 0.0

    def doubt(self, reference_records: Records) -> str | None:
        score = self._score(reference_records)
        if score < _NEARLY_ALL_WRONG or len(reference_records) < 8:
            return None
        return (
            f"The model's {self.name} is {score:.0f}%: nearly everything is wrong. Check the "
            "labels, the preprocessing and --vocabulary."
        )
