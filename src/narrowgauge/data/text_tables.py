"""Reads the texts and labels of a table: single texts, pairs, questions, or tagged words."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from narrowgauge.data import columns
from narrowgauge.data.columns import Column
from narrowgauge.data.conll import CONLL_SUFFIXES, is_conll, read_conll
from narrowgauge.data.dataset import Skipped
from narrowgauge.data.delimited import TextRow
from narrowgauge.data.label_values import LabelCell, column_cells
from narrowgauge.data.tables import JSON_SUFFIXES, TextTable, is_numeric, key, read_table
from narrowgauge.data.text_files import numbered_lines, read_text
from narrowgauge.data.texts import Texts
from narrowgauge.errors import DataError

TEXT_SUFFIXES = (".txt", ".csv", ".tsv", ".tab", *JSON_SUFFIXES, *CONLL_SUFFIXES)

_PAIRS = (
    *((f"{stem}1", f"{stem}2") for stem in ("sentence", "text", "question", "string")),
    *((f"{stem}a", f"{stem}b") for stem in ("sentence", "text")),
    *(("query", second) for second in ("passage", "document", "text")),
    *(("question", second) for second in ("sentence", "answer", "passage", "context")),
    ("text", "textpair"),
    ("premise", "hypothesis"),
)
_TEXTS = ("text", "sentence", "review", "content", "tweet", "comment", "prompt", "question")
_ANSWERS = ("answers", "answer")
_WORDS = ("tokens", "words")
_TAGS = ("nertags", "tags", "labels")
_NAMES = {*_TEXTS, *_ANSWERS, *_WORDS, *_TAGS, *columns.LABEL_COLUMNS}.union(*_PAIRS)


def read_texts(
    source: Path | TextTable, text: Column, pair: Column, label: Column, group: Column
) -> Texts:
    """Read a file's or a table's samples. Each other argument is a chosen column, or None."""
    table = source if isinstance(source, TextTable) else _table(source, (text, pair, label, group))
    grouping = columns.group_column(table, group)
    target = None if label is None else table.chosen(label, "--label-column")
    free = [column for column in range(table.width) if column not in (grouping, target)]
    sources = _text_columns(table, text, pair, free)
    free = [column for column in free if column not in sources]
    texts = Texts(groups=None if grouping is None else [])
    texts.are_questions = sources == [table.find(["question"]), table.find(["context"])]
    texts.words = [] if len(sources) == 1 and _holds_words(table, sources[0]) else None
    if label is None:
        target = _label_column(table, free, texts, len(sources) == 2)
    answered = target in table.find_all(_ANSWERS)
    texts.are_questions = (texts.are_questions and target is None) or (
        len(sources) == 2 and answered and _are_answers(table, target, texts.are_questions)
    )
    if texts.words is None and all(
        isinstance(_literal(cell), list | dict) for cell in table.cells(sources[0])
    ):
        raise DataError(
            f"{table.path} holds lists or records where the text should be. Give --text-column, or "
            f"read it with --reader. {table.choices()}"
        )
    second = sources[1] if len(sources) > 1 else None
    columns.show_columns(table, text=sources[0], second_text=second, label=target, group=grouping)
    _fill(texts, table, sources, target, grouping)
    return texts


def _fill(
    collected: Texts, table: TextTable, sources: list[int], target: int | None, group: int | None
) -> None:
    """Add each row's texts, label and group to the samples, and skip incomplete rows."""
    firsts = column_cells(table, sources[0])
    cells = None if target is None else column_cells(table, target)
    labels = []
    for index, row in enumerate(table.rows):
        name, texts = f"{table.path.name}:{row.line}", tuple(row.cells[c] for c in sources)
        if not all(texts) or texts == ("[]",) or (cells and not cells[index]):
            collected.skipped.append(Skipped(name, "no label" if all(texts) else "no text"))
            continue
        label: Any = cells and cells[index]
        if collected.words is not None:
            collected.words.append(tuple(map(str, _listed(firsts[index]))))
            texts, label = (
                (" ".join(collected.words[-1]),),
                label and _tags(label, collected.words[-1]),
            )
        elif collected.are_questions and label:
            label = _answers(label)
        collected.texts.append(texts)
        collected.names.append(name)
        labels.append(label)
        if collected.groups is not None and group is not None:
            collected.groups.append(row.cells[group])
    collected.labels = labels if cells else None


def _table(path: Path, chosen: Sequence[Column]) -> TextTable:
    """Read a file as a table. A plain .txt file has one text on each line."""
    suffix = path.suffix.lower()
    text = read_text(path) if suffix in (".txt", ".tsv", *CONLL_SUFFIXES) else ""
    if is_conll(text, path):
        return read_conll(text, path)
    if suffix == ".txt" and all(column is None for column in chosen):
        lines = numbered_lines(text)
        tabbed = 2 * sum("\t" in line for _, line in lines) > len(lines)
        if lines and not tabbed and not _is_header(lines[0][1]):
            return TextTable(path, None, [TextRow(number, [line]) for number, line in lines])
    return read_table(path, {*columns.asked_names(*chosen), *_NAMES})


def _is_header(line: str) -> bool:
    return sum(key(cell) in _NAMES for cell in re.split("[,;|]", line)) > 1


def _text_columns(table: TextTable, text: Column, pair: Column, free: list[int]) -> list[int]:
    """Choose the columns of the texts, or ask the user where several would fit."""
    second = None if pair is None else table.chosen(pair, "--pair-column")
    if text is not None and (first := table.chosen(text, "--text-column")) is not None:
        return [first] if second is None else [first, second]
    readings = _readings(table, [column for column in free if column != second], pair is None)
    if len(readings) != 1:
        raise DataError(
            f"Cannot tell which columns of {table.path} hold the text. Give --text-column, and "
            f"--pair-column for pairs. {table.choices()}"
        )
    return readings[0] if second is None else [readings[0][0], second]


def _readings(table: TextTable, free: list[int], may_pair: bool) -> list[list[int]]:
    """List every way in which these columns could give a text or a pair."""
    words = [column for column in table.find_all(_WORDS) if _holds_words(table, column)]
    if words and (table.find(_TAGS) is not None or table.find(_TEXTS) is None):
        return [[column] for column in words]
    labels = columns.named_labels(table, free)
    worded = [c for c in free if c not in labels and _is_worded(table.cells(c))]
    pairs = [[table.find([name]) for name in names] for names in _PAIRS]
    fitting = [[a, b] for a, b in pairs if a in worded and b in worded]
    if [table.find(["question"]), table.find(["context"])] in fitting:
        fitting = [pair for pair in fitting if pair[1] == table.find(["context"])]
    if fitting:
        return [[c for c in pair if c is not None][: 2 if may_pair else 1] for pair in fitting]
    prose = [c for c in worded if _is_prose(table.cells(c)) and not columns.is_counter(table, c)]
    if named := [column for column in table.find_all(_TEXTS) if column in free]:
        rivals = [column for column in prose if may_pair and column not in named]
        return [[column] for column in (*named, *rivals)]
    texts = prose or worded
    return [texts[: 2 if may_pair else 1]] if 0 < len(texts) <= 2 else []


def _is_worded(cells: list[str]) -> bool:
    return not is_numeric(cells) and not {cell.lower() for cell in cells} <= {"true", "false", ""}


def _is_prose(cells: Sequence[str]) -> bool:
    """Tell prose from class names, which are few, and from identifiers, which are one word."""
    wordy = sum(
        (" " in cell or not cell.isascii()) and 2 * sum(map(str.isalpha, cell)) > len(cell)
        for cell in cells
    )
    return 2 * wordy > len(cells) and (len(set(cells)) > 20 or 2 * len(set(cells)) > len(cells))


def _label_column(table: TextTable, free: list[int], collected: Texts, paired: bool) -> int | None:
    """Choose the column of labels, or ask the user where several would fit."""
    own = _TAGS if collected.words is not None else _ANSWERS if collected.are_questions else ()
    options = [column for column in table.find_all(own) if column in free]
    if options := options or columns.named_labels(table, free):
        rivals = [] if paired else columns.score_rivals(table, options, free)
        return columns.only_label(table, options + rivals)
    others = [
        column
        for column in free
        if not columns.is_counter(table, column) and not _is_prose(table.cells(column))
    ]
    if not others:
        return None
    if table.header:
        raise columns.ask_for_label(table, others)
    label = columns.only_label(table, others)
    columns.check_first_row(table, label)
    return label


def _holds_words(table: TextTable, column: int) -> bool:
    filled = (cell for cell in table.cells(column) if cell and cell != "[]")
    first = _literal(next(filled, ""))
    return isinstance(first, list) and all(isinstance(word, str) for word in first)


def _are_answers(table: TextTable, column: int | None, has_context: bool) -> bool:
    """Say whether a column holds a question's answers, and not just yes or no."""
    cells = [] if column is None else table.cells(column)
    if {cell.lower() for cell in cells} <= {"true", "false", ""}:
        return False
    return has_context or any(isinstance(_literal(cell), list | dict) for cell in cells)


def _literal(cell: str) -> Any:
    """Parse a list or dict, as JSON or as pandas writes it in a CSV. Return None for others."""
    for parse in (json.loads, ast.literal_eval) if cell.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return None


def _listed(cell: LabelCell) -> list[Any]:
    """Parse a cell that must hold a list of words or numbers."""
    values = _literal(cell)
    if not isinstance(values, list) or not all(isinstance(value, str | int) for value in values):
        raise DataError(f'{cell.place}: {cell[:40]!r} is not a list. Write it as ["a", "b"].')
    return values


def _tags(cell: LabelCell, words: Sequence[str]) -> tuple[Any, ...]:
    """Parse a cell of tags, of which there must be one for each word."""
    tags = tuple(_listed(cell))
    if len(tags) != len(words):
        raise DataError(
            f"{cell.place}, has {len(words)} words and {len(tags)} tags. Give one for each word."
        )
    return tags


def _answers(cell: LabelCell) -> tuple[str, ...]:
    """Parse a question's accepted answers, which are none if it has no answer."""
    value = _literal(cell)
    if value is None and not cell.startswith(("{'", '{"', "['", '["')):
        return (str(cell),)
    value = value.get("text") if isinstance(value, dict) else value
    listed = value if isinstance(value, list) else [value]
    answers = [answer.get("text") if isinstance(answer, dict) else answer for answer in listed]
    if not all(isinstance(answer, str | int | float) for answer in answers):
        raise DataError(
            f'{cell.place}: cannot read the answers. Write a text, ["a", "b"] or {{"text": ["a"]}}.'
        )
    return tuple(map(str, answers))
