"""Splits delimited text into rows, and refuses stray quotes that would swallow some."""

import csv
import io
import logging
import re
from pathlib import Path
from typing import NamedTuple

from narrowgauge.errors import DataError
from narrowgauge.terminal import some

_FIX = "Remove it, or put that field in quotes and double the one in it."


class TextRow(NamedTuple):
    """The cells of one row, and the line on which it ends."""

    line: int
    cells: list[str]


def split_rows(text: str, separator: str) -> list[TextRow]:
    """Split a text into the rows that hold something."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if _plain_quote(text, separator) else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
    )
    rows = [TextRow(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return [row for row in rows if any(row.cells)]


def _opened_fields(text: str, separator: str) -> list[re.Match[str]]:
    """Match each quote that starts a field, with its text and any quote that ends it."""
    mark = re.escape(separator)
    opened = rf'(?m)(?:^|(?<={mark})) *"((?:[^"]++|"")*+)(" *(?={mark}|$))?'
    return list(re.finditer(opened, text)) if '"' in text else []


def _plain_quote(text: str, separator: str) -> re.Match[str] | None:
    """Find the first quote that starts a field without enclosing it, as in GLUE's files."""
    for field in _opened_fields(text, separator):
        # Between tabs and bars, a field that holds whole rows is two ordinary quotes.
        if not field[2] or (separator in "\t|" and separator in field[1] and "\n" in field[1]):
            return field
    return None


def check_quotes(path: Path, text: str, rows: list[TextRow], separator: str) -> None:
    """Refuse a stray quote: it swallows the rows up to the next, in a table that looks sound."""
    if separator in ",;" and (stray := _plain_quote(text, separator)):
        enclosed = [field for field in _opened_fields(text, separator) if field[2]]
        if any(not field.start() or separator in field[1] for field in enclosed):
            line = text.count("\n", 0, stray.start()) + 1
            raise DataError(f"{path}, line {line}, opens a quote that no field ends with. {_FIX}")
    spanning = {
        row.line - breaks: row
        for row in rows
        if (breaks := sum(cell.count("\n") for cell in row.cells))
    }
    ends = {end: {row.cells[end] for row in rows} for end in (0, -1)}
    for first, row in spanning.items():
        lines = [line.split(separator) for line in separator.join(row.cells).split("\n")]
        lines = [line for line in lines if any(line)]
        # Every line starts or ends with a label, as a row does.
        labelled = any(
            all(_is_label(line[end].strip(), known) for line in lines)
            for end, known in ends.items()
        )
        if len(row.cells) > 1 and labelled and all(len(line) >= len(row.cells) for line in lines):
            raise DataError(
                f"{path}, line {first}, opens a quote that takes in the rows down to line "
                f"{row.line}. {_FIX}"
            )
    if spanning:
        logging.getLogger(__name__).warning(
            "%s: a quoted field runs over several lines from line %s.", path, some(spanning)
        )


def _is_label(cell: str, known: set[str]) -> bool:
    return cell in known or bool(re.fullmatch(r"[+-]?\d[\d.,]*", cell))
