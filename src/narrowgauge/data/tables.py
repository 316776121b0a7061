"""Reads tables in text files, and finds their separator, their header and their rows."""

import json
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from narrowgauge.data.arrow_tables import ArrowTable
from narrowgauge.data.audio_files import AUDIO_SUFFIXES
from narrowgauge.data.delimited import TextRow, check_quotes, split_rows
from narrowgauge.data.image_files import IMAGE_SUFFIXES
from narrowgauge.data.json_tables import is_json_lines, json_records
from narrowgauge.data.text_files import MOST_TEXT_BYTES, numbered_lines, read_text
from narrowgauge.errors import DataError, OptionError
from narrowgauge.terminal import some

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SEPARATORS = "\t|;,"
SAMPLE_SUFFIXES = IMAGE_SUFFIXES | AUDIO_SUFFIXES | {".npy", ".npz"}

_HEADER_WITHIN = 12
_SUFFIX = "(?i:" + "|".join(re.escape(suffix) for suffix in sorted(SAMPLE_SUFFIXES)) + ")"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextTable:
    """A table of text cells, with its header if it has one."""

    path: Path
    header: list[str] | None
    rows: list[TextRow]
    counted_in: str = "line"
    """What a row's number counts in messages, such as lines or records."""

    @property
    def width(self) -> int:
        return len(self.rows[0].cells)

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def place(self, row: TextRow) -> str:
        return f"{self.path}, {self.counted_in} {row.line}"

    def find(self, names: Collection[str]) -> int | None:
        """Find the column that has the earliest of these names."""
        keys = [key(cell) for cell in self.header or ()]
        return next((keys.index(name) for name in names if name in keys), None)

    def find_all(self, names: Collection[str]) -> list[int]:
        """Find the columns that have any of these names."""
        return [column for column, cell in enumerate(self.header or ()) if key(cell) in names]

    def chosen(self, choice: str | int, flag: str) -> int | None:
        """Find the column that the user named, or numbered from 1."""
        if (column := self.find([key(str(choice))])) is not None or key(str(choice)) == "none":
            return column
        if str(choice).isdecimal() and 1 <= int(choice) <= self.width:
            return int(choice) - 1
        raise OptionError(f"{self.path} has no column {choice!r} for {flag}. {self.choices()}")

    def choices(self) -> str:
        names = f": {', '.join(self.header)}" if self.header else ", with no header"
        return f"Its columns are numbered 1 to {self.width}{names}."


def key(name: str) -> str:
    """Normalize a column's name, whatever its case and spacing."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def spelling(name: str) -> str:
    """Normalize a class's name, however it was typed. Signs stay, since C and C++ differ."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")


def numbers(cells: list[str]) -> list[float | None]:
    """Parse a column's numbers. One sure decimal comma settles what 1,234 means."""
    if any("," in cell and number(cell) is not None for cell in cells):
        cells = [cell.replace(",", ".") for cell in cells]
    return [number(cell) for cell in cells]


def number(cell: str) -> float | None:
    """Parse a finite number, or return None. A decimal comma is read, but 1,234 is ambiguous."""
    text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
    if "_" in text or re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
        return None
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def is_file_name(cell: str) -> bool:
    """Say whether a cell ends as the name of a sample's file does."""
    return cell[cell.rfind(".") :].lower() in SAMPLE_SUFFIXES


def is_numeric(cells: list[str]) -> bool:
    """Say whether at least half of the filled cells are numbers, so that a typo cannot decide."""
    filled = [cell for cell in cells if cell]
    numeric = sum(number(cell.replace(",", ".")) is not None for cell in filled)
    return 2 * numeric >= max(len(filled), 1)


def read_table(path: Path, names: Collection[str], separators: str = SEPARATORS) -> TextTable:
    """Read a delimited or JSON table, whose header is known by these `names`.

    A space among the `separators` splits each line only once.
    """
    text = read_text(path)
    if not text.strip():
        raise DataError(f"{path} is empty. Name a file that holds samples.")
    if path.suffix.lower() in JSON_SUFFIXES:
        return _from_json(text, path, names)
    if hint := re.match(r'"?sep=(.)"?\n', text):  # Excel's note of the separator
        text, separators = text[hint.end() - 1 :], hint[1]
    elif " " in separators:
        separators = _after_file_names(text) or separators
    separator, rows = _best_split(text, separators, names)
    if not rows:
        raise DataError(f"{path} has no rows. Name a file that holds samples.")
    if separator != " ":
        check_quotes(path, text, rows, separator)
    width = _usual_width(rows)
    start, has_header = _first_row(rows, width, names)
    if ignored := rows[: start - has_header]:
        log.warning(
            "%s: ignored %d line(s) above the table, from line %d.",
            path,
            len(ignored),
            rows[0].line,
        )
    if start == len(rows):
        raise DataError(f"{path} has a header and no rows. Name a file that holds samples.")
    header = rows[start - 1].cells if has_header else None
    if header and not _known(rows[start - 1], names):
        log.warning("%s: took line %d for the header.", path, rows[start - 1].line)
    body = [row for row in rows[start:] if row.cells != header]
    if repeats := [row.line for row in rows[start:] if row.cells == header]:
        log.warning("%s: ignored the header repeated in line %s.", path, some(repeats))
    if _ends_with_total(body):
        log.warning("%s: ignored the total in line %d.", path, body.pop().line)
    return _rectangular(path, header, body or rows[start:], width)


def _after_file_names(text: str) -> str | None:
    """Find the separator by what follows the file names, whatever the transcripts hold."""
    matches = re.findall(rf'(?m)^.*?{_SUFFIX}"?(?: *([{SEPARATORS}])|( +)(?=\S))', text)
    after = {mark or " " for mark, _ in matches}
    return after.pop() if len(after) == 1 else None


def _ends_with_total(rows: list[TextRow]) -> bool:
    """Say whether the last row is a spreadsheet's total: that word, and then sums or nothing."""
    if len(rows) < 3 or len(rows[-1].cells) < 2:
        return False
    *body, last = rows
    words = [key(cell) for cell in last.cells if cell and not is_numeric([cell])]
    if words not in (["total"], ["totals"], ["grandtotal"], ["sum"]):
        return False
    # A sample may be that word too. Its label is then one that other rows have, and is no sum.
    for column, cell in enumerate(last.cells):
        above = [number(row.cells[column]) for row in body if column < len(row.cells)]
        value = number(cell)
        if value is not None and value in above and value != sum(filter(None, above)):
            return False
    return True


def _rectangular(
    path: Path, header: list[str] | None, rows: list[TextRow], width: int
) -> TextTable:
    """Pad the rows to one width, and refuse a row with too many or too few fields."""
    width = min(width, len(header)) if header and _filled_width(header) > 1 else width
    for line, cells in rows:
        if len(cells) < width - 1 or any(cells[max(width, len(header or ())) :]):
            raise DataError(
                f"{path}, line {line}, has {len(cells)} field(s) where the table has {width}. "
                "Correct or remove it, and put quotes around any field that holds the separator."
            )
    width = max(width, len(header or ()))
    rows = [TextRow(line, (cells + [""] * width)[:width]) for line, cells in rows]
    header = header and (header + [""] * width)[:width]
    used = [c for c in range(width) if (header and header[c]) or any(r.cells[c] for r in rows)]
    rows = [TextRow(line, [cells[column] for column in used]) for line, cells in rows]
    return TextTable(path, header and [header[column] for column in used], rows)


def _filled_width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _best_split(text: str, separators: str, names: Collection[str]) -> tuple[str, list[TextRow]]:
    """Split by the separator that divides a known header, or gives most rows the same width."""
    lines = [TextRow(line, [cell]) for line, cell in numbered_lines(text)]
    if not lines:
        return " ", lines

    def merit(rows: list[TextRow]) -> tuple[bool, float]:
        named = any(len(row.cells) > 1 and _known(row, names) for row in rows[:_HEADER_WITHIN])
        width = _usual_width(rows)
        return named, (width > 1) * sum(len(row.cells) == width for row in rows) / len(rows)

    splits = {separator: _split(text, separator) or lines for separator in separators}
    best = max(splits, key=lambda separator: merit(splits[separator]))
    named, share = merit(splits[best])
    if named or (share > 0.5 and not _known(lines[0], names)):
        return best, splits[best]
    undivided = splits.get(",", lines)  # one column, with its quotes undone
    return (" ", lines) if any(len(row.cells) > 1 for row in undivided) else (",", undivided)


def _split(text: str, separator: str) -> list[TextRow]:
    if separator == " ":
        lines = numbered_lines(text)
        return [TextRow(n, [_unquoted(cell) for cell in _split_once(line)]) for n, line in lines]
    return split_rows(text, separator)


def _unquoted(cell: str) -> str:
    quoted = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return quoted[1].replace('""', '"') if quoted else cell


def _split_once(line: str) -> list[str]:
    """Split a line after the file's name, which may hold spaces, as a class's name may."""
    match = re.fullmatch(rf'(.+?{_SUFFIX}"?)\s+(.+)', line)
    return list(match.groups()) if match else line.split(None, 1)


def _usual_width(rows: list[TextRow]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width))


def _known(row: TextRow, names: Collection[str]) -> int:
    return sum(key(cell) in names for cell in row.cells)


def _first_row(rows: list[TextRow], width: int, names: Collection[str]) -> tuple[int, bool]:
    """Find the row where the data starts, and say whether the row above it is the header."""
    full = [row.cells for row in rows if len(row.cells) == width]
    numeric = [c for c in range(width) if is_numeric([cells[c] for cells in full[-200:]])]

    filed = any(map(is_file_name, full[-1]))
    typed = bool(numeric) or filed

    def is_data(row: TextRow) -> bool:
        """Say whether a row looks like a sample, and not like a title or a header."""
        if len(row.cells) == width and any(map(is_file_name, row.cells)):
            return True
        if len(row.cells) < width or _filled_width(row.cells) < min(width, 2):
            return False
        values = [row.cells[column] for column in numeric if row.cells[column]]
        return all(is_numeric([value]) for value in values) and (bool(values) or not typed)

    top = rows[: _HEADER_WITHIN if width > 1 or numeric else 1]
    scores = [0 if typed and is_data(row) else _known(row, names) for row in top]
    best = max(scores)
    if best > 1 or (best and (typed or scores[0])):
        return scores.index(best) + 1, True
    start = next((index for index, row in enumerate(top) if is_data(row)), 0)
    above = rows[start - 1].cells if start else []
    indexed = above[:1] == [""] and 0 in numeric  # pandas gives its index no name
    return start, start > 0 and _filled_width(above) + indexed >= _filled_width(full[-1])


def _from_json(text: str, path: Path, names: Collection[str]) -> TextTable:
    """Build a table from the records of a JSON file."""
    records = json_records(text, path, lambda name: key(name) in names)
    if not records:
        raise DataError(f"{path} holds no records. Name a file that holds samples.")
    named = [(line, _fields(record)) for line, record in records]
    header = list(dict.fromkeys(name for _, fields in named for name in fields))
    rows = [TextRow(line, [_cell(fields.get(name)) for name in header]) for line, fields in named]
    counted_in = "line" if is_json_lines(text, path) else "record"
    return TextTable(path, header if isinstance(records[0][1], dict) else None, rows, counted_in)


def from_arrow(
    table: ArrowTable, model_classes: Collection[str] = (), plain_only: bool = False
) -> TextTable:
    """Read a Parquet or Arrow table, but for its images and audio.

    `plain_only` leaves out lists and records too. Class numbers become names where the model has
    the same names, since it may number them in another order.
    """
    header = [name for name in table.columns if name not in table.media_columns()]
    records = list(table.rows(header or table.columns[:1], MOST_TEXT_BYTES))
    if not records:
        raise DataError(f"{table.path} has no rows. Name a file that holds samples.")
    columns, known = {}, {spelling(name): name for name in model_classes}
    for name in header:
        values = [record[name] for record in records]
        if classes := table.class_names(name):
            values = _with_model_classes(values, classes, known)
        is_nested = any(isinstance(value, list | dict) for value in values)
        is_vector = any(isinstance(v, list) and v and isinstance(v[0], float) for v in values)
        is_wanted = not (is_nested if plain_only else is_vector)
        if is_wanted and any(value is not None for value in values):
            columns[name] = list(map(_cell, values))
    if not columns and not plain_only:
        raise DataError(
            f"{table.path} has no column of text among {', '.join(table.schema.names)}. "
            "Save the texts as strings."
        )
    rows = [
        TextRow(index + 1, [cells[index] for cells in columns.values()])
        for index in range(len(records))
    ]
    return TextTable(table.path, list(columns), rows, "row")


def _with_model_classes(
    values: list[object], classes: Sequence[str], known: Mapping[str, str]
) -> list[object]:
    """Give class numbers the model's names, if it knows every class that occurs."""
    listed = (value if isinstance(value, list) else [value] for value in values)
    used = {_class_of(number, classes) for numbers in listed for number in numbers} - {None}
    is_known = all(spelling(str(name)) in known for name in used)
    own = [known.get(spelling(name)) for name in classes] if is_known else range(len(classes))
    return [_class_of(value, own) for value in values]


def _class_of(value: object, classes: Sequence[object]) -> object:
    """Look up a class number, or a list of them. `datasets` writes -1 for a missing label."""
    if isinstance(value, list):
        return [_class_of(each, classes) for each in value]
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else None


def _fields(record: object) -> dict[str, object]:
    """Return a record's fields by name, or by position where it is a list."""
    if isinstance(record, dict):
        return {str(name).strip().casefold(): value for name, value in record.items()}
    values = record if isinstance(record, list) else [record]
    return {str(column): value for column, value in enumerate(values)}


def _cell(value: object) -> str:
    if value is None:
        return ""
    return (
        value.strip()
        if isinstance(value, str)
        else json.dumps(value, ensure_ascii=False, default=str)
    )
