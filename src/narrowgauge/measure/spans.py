"""Metrics of parts of a text: the answer to a question, and named entities."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, OptionError
from narrowgauge.measure.inference import Outputs
from narrowgauge.measure.metric import MeanMetric, Records, Scorer, SetMetric
from narrowgauge.measure.roles import Reading

Answer: TypeAlias = Callable[[Sample, Outputs], str]

_LONGEST_ANSWER = 30
"""The most tokens in an answer, as in BERT's recipe for SQuAD."""
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSCORED = -100
"""Hugging Face's label for a token that is not the first of its word."""


def best_span(start: str, end: str, may_abstain: bool) -> Answer:
    """Return a decoder for the part of the second text whose start and end score most together."""

    def answer(sample: Sample, outputs: Outputs) -> str:
        offsets = sample.details.get("offsets")
        if offsets is None:
            raise DataError(
                "Answers are scored on a table with the columns question, context and answers."
            )
        first, last = (outputs[name].ravel().astype(np.float64) for name in (start, end))
        inside = np.flatnonzero(offsets[:, 0] >= 0)
        lengths = inside - inside[:, None]
        fits = (lengths >= 0) & (lengths < _LONGEST_ANSWER)
        scores = np.where(fits, first[inside, None] + last[inside], -np.inf)
        if not scores.size or (may_abstain and first[0] + last[0] > scores.max()):
            return ""
        begin, stop = inside[list(divmod(scores.argmax(), len(inside)))]
        return str(sample.details["texts"][1][offsets[begin, 0] : offsets[stop, 1]])

    return answer


def _words(text: str) -> list[str]:
    """Split an answer as SQuAD does: without case, punctuation and English articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


class ExactMatch(MeanMetric):
    """The share of the answers that equal an accepted one."""

    name = "exact-match"
    caveat = "An answer with one word too many counts as wrong."

    def __init__(self, answer: Answer) -> None:
        self._answer = answer

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> float:
        label = sample.details.get("label_text", sample.label)
        accepted = (label,) if isinstance(label, str) else label
        if not isinstance(accepted, tuple) or not all(
            isinstance(answer, str) for answer in accepted
        ):
            raise DataError(f"{self.name} needs text as the label of {sample.name}.")
        words = _words(self._answer(sample, outputs))
        return 100 * max(self._credit(words, _words(answer)) for answer in accepted or ("",))

    def _credit(self, words: list[str], truth: list[str]) -> float:
        return float(words == truth)


class SpanF1(ExactMatch):
    """The F1 of an answer's words against the closest accepted answer."""

    name = "span-f1"
    caveat = "It sees only the part of each context that fits in --max-length."

    def _credit(self, words: list[str], truth: list[str]) -> float:
        shared = (Counter(words) & Counter(truth)).total()
        return 2 * shared / (len(words) + len(truth)) if words or truth else 1.0


def _entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Return each entity's kind, first word and last word, from IOB, IOBES, BILOU or bare tags."""
    entities: list[tuple[str, int, int]] = []
    is_open = False
    for position, tag in enumerate(tags):
        place, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("I", tag)
        if is_open and place in "IEL" and entities[-1][0] == kind:
            entities[-1] = kind, entities[-1][1], position
        elif tag != "O":
            entities.append((kind, position, position))
        is_open = tag != "O" and place in "BI"
    return set(entities)


class EntityF1(SetMetric):
    """The F1 of whole entities of all kinds together. A word's tag is that of its first token."""

    name = "entity-f1"
    caveat = "Common kinds of entity weigh most, so it hardly shows damage to a rare one."

    def __init__(self, reading: Reading, tags: Sequence[str]) -> None:
        """Take the names of the model's classes as `tags`. Without names, class 0 is no entity."""
        self._reading, self._tags = reading, tags

    def _observe(self, sample: Sample, outputs: Outputs, reference: Outputs) -> list[int]:
        best = outputs[self._reading.output][0].argmax(axis=-1)
        if (words := sample.details.get("word_ids")) is not None:
            labels = sample.label
            firsts = dict(zip(words[::-1].tolist(), best[::-1].tolist(), strict=True))
            predicted = [
                self._tag(firsts[position]) if position in firsts else "O"
                for position in range(len(labels))
            ]
        elif np.size(sample.label) == len(best):
            scored = np.ravel(sample.label) != _UNSCORED
            labels, predicted = np.ravel(sample.label)[scored], list(map(self._tag, best[scored]))
        else:
            raise DataError(f"entity-f1 needs a tag for each word or token of {sample.name}.")
        if not self._tags and any(isinstance(label, str) for label in labels):
            raise OptionError(
                "The tags are names, and no config.json beside the model numbers them. Put the "
                "model's own there, or list the tags in the model's order with --vocabulary."
            )
        truth, given = _entities(list(map(self._tag, labels))), _entities(predicted)
        return [len(truth & given), len(truth), len(given)]

    def _tag(self, label: str | int) -> str:
        if isinstance(label, str):
            return label
        return self._tags[int(label)] if 0 <= label < len(self._tags) else str(int(label) or "O")

    def _scorer(self, records: Records) -> Scorer:
        right, wanted, given = np.array(records).T
        return lambda keep: 200 * float(right[keep].sum() / max(1, (wanted + given)[keep].sum()))

    def doubt(self, reference_records: Records) -> str | None:
        wanted = sum(record[1] for record in reference_records)
        if wanted < 20 or (score := self._score(reference_records)) >= 30:
            return None
        return (
            f"The model's entity-f1 is {score:.1f} on {wanted} entities. The tags look wrong: "
            "check that they are numbered as the model numbers them, or give them as names."
        )
