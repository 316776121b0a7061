"""Reads CoNLL files: a word on each line with its tags, and a blank line after each sentence."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from narrowgauge.data.delimited import TextRow
from narrowgauge.data.tables import TextTable
from narrowgauge.errors import DataError

CONLL_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")

_ENTITY_TAG = re.compile(r"O|[BIESLU]-\S+")
_LINES_TO_JUDGE_BY = 2000

Word = tuple[int, list[str]]
"""A word's line number, and the fields of that line."""


def is_conll(text: str, path: Path) -> bool:
    """Say whether a file is CoNLL: by its suffix, or by a column of entity tags in sentences."""
    if path.suffix.lower() in CONLL_SUFFIXES:
        return True
    sentences = list(_sentences(text.split("\n", _LINES_TO_JUDGE_BY)[:_LINES_TO_JUDGE_BY]))
    words = [word for sentence in sentences for word in sentence]
    return len(sentences) > 1 and _tag_column(words) is not None


def read_conll(text: str, path: Path) -> TextTable:
    """Read a table with a row for each sentence: its words, and its entity tags if it has any."""
    sentences = list(_sentences(text.split("\n")))
    words = [word for sentence in sentences for word in sentence]
    if not words:
        raise DataError(f"{path} holds no words. Name a file that holds samples.")
    tags = _tag_column(words)
    # CoNLL-U and its relatives number each sentence's words. 1-2 is a word that is then split.
    is_numbered = all(len(fields) > 1 and fields[0][:1].isdecimal() for _, fields in words)
    columns = [int(is_numbered), *([] if tags is None else [tags])]
    for line, fields in words:
        if len(fields) <= max(columns):
            raise DataError(f"{path}, line {line}, has a word without a tag. Correct that line.")
    rows = []
    for sentence in sentences:
        kept = [fields for _, fields in sentence if not is_numbered or fields[0].isdecimal()]
        cells = [json.dumps([fields[column] for fields in kept]) for column in columns]
        rows.append(TextRow(sentence[0][0], cells))
    return TextTable(path, ["tokens", "ner_tags"][: len(columns)], rows)


def _sentences(lines: list[str]) -> Iterator[list[Word]]:
    """Yield each sentence's words, without comments and the marks between documents."""
    sentence: list[Word] = []
    for number, line in enumerate([*lines, ""], 1):
        fields = line.strip().split("\t") if "\t" in line.strip() else line.split()
        is_comment = line.startswith(("# ", "#\t")) and not _ENTITY_TAG.fullmatch(fields[-1])
        if not fields and sentence:
            yield sentence
            sentence = []
        elif fields and not is_comment and fields[0] != "-DOCSTART-":
            sentence.append((number, fields))


def _tag_column(words: list[Word]) -> int | None:
    """Find the column of entity tags.

    CoNLL-2003 has chunk tags of the same form before it, and GermEval nested entities after it.
    """
    entities: dict[int, int] = {}
    for column in range(1, len(words[0][1]) if words else 0):
        cells = [fields[column] for _, fields in words if len(fields) > column]
        is_prefixed = sum(bool(_ENTITY_TAG.fullmatch(cell)) for cell in cells) >= 0.9 * len(words)
        is_bare = 2 * cells.count("O") > len(words) and all(cell.isupper() for cell in cells)
        if is_prefixed or is_bare:
            are_chunks = any(cell in ("B-NP", "I-NP") for cell in cells)
            entities[column] = -1 if are_chunks else len(cells) - cells.count("O")
    return max(entities, key=entities.__getitem__, default=None)
