"""Works out which column of a table holds what. It never guesses where two would fit."""

import logging
from collections.abc import Sequence
from itertools import pairwise

from narrowgauge.data.tables import TextTable, is_numeric, key
from narrowgauge.errors import DataError

Column = str | int | None
"""A column as the user chose it: its name, its number from 1, or `none`."""

LABEL_COLUMNS = (
    *("label", "labels", "classid", "classindex", "labelid", "class", "target", "score"),
    *("similarityscore", "similarity", "goldlabel", "sentiment", "category", "classname", "y"),
    *("relevance", "relevant"),
)
_OUTRIGHT = ("label", "labels", "goldlabel")
_COUNTERS = ("", "id", "idx", "index", "unnamed0")


def asked_names(*choices: Column) -> list[str]:
    """Return the keys of the columns that the user chose by name."""
    return [key(str(choice)) for choice in choices if choice and not str(choice).isdecimal()]


def group_column(table: TextTable, choice: Column) -> int | None:
    """Return the column that the user chose for the groups, which are never guessed."""
    return None if choice is None else table.chosen(choice, "--group-column")


def is_counter(table: TextTable, column: int) -> bool:
    """Say whether a column only numbers the rows."""
    if table.header:
        return key(table.header[column]) in _COUNTERS
    cells = table.cells(column)
    counts = all(cell.isdecimal() for cell in cells) and cells[0] in ("0", "1")
    return counts and len(cells) > 3 and all(int(b) - int(a) == 1 for a, b in pairwise(cells))


def named_labels(table: TextTable, among: Sequence[int]) -> list[int]:
    """List the columns that are named as labels are. One called `label` leaves no doubt."""
    outright, likely = (
        [column for column in table.find_all(names) if column in among]
        for names in (_OUTRIGHT, LABEL_COLUMNS)
    )
    return outright or likely


def score_rivals(table: TextTable, named: Sequence[int], among: Sequence[int]) -> list[int]:
    """List the columns of class names, beside which a `score` may be only a confidence."""
    if list(named) != table.find_all(["score"]) or not named:
        return []
    return [column for column in among if _names_classes(table.cells(column))]


def _names_classes(cells: Sequence[str]) -> bool:
    return 1 < len(set(cells)) <= len(cells) / 2 and not is_numeric(list(cells))


def check_first_row(table: TextTable, label: int) -> None:
    """Refuse a first row that may be a header, whose label would pass for one more class."""
    first, *others = table.cells(label)
    if not table.header and first not in others and _names_classes(others):
        raise DataError(
            f"Cannot tell whether line {table.rows[0].line} of {table.path} is a header. Give "
            f"--label-column {first!r} if it is, or --label-column {label + 1} if it is a sample."
        )


def only_label(table: TextTable, options: Sequence[int]) -> int:
    """Return the only option, or the class numbers if the others only name those classes."""
    if len(options) == 1:
        return options[0]
    numeric = [column for column in options if is_numeric(table.cells(column))]
    together = len(set(zip(*map(table.cells, options), strict=True)))
    if len(numeric) == 1 and all(len(set(table.cells(c))) == together for c in options):
        cells = table.cells(numeric[0])
        if together < len(cells) and all(cell.isdecimal() for cell in cells if cell):
            return numeric[0]
    raise ask_for_label(table, options)


def ask_for_label(table: TextTable, options: Sequence[int]) -> DataError:
    """Build the error that asks the user which column is the label."""
    return DataError(
        f"Cannot tell whether the label in {table.path} is "
        f"{' or '.join(_title(table, column) for column in options)}"
        f"{'' if len(options) > 1 else ' or is missing'}. "
        f"Give --label-column, or --label-column none. {table.choices()}"
    )


def show_columns(table: TextTable, **used: int | None) -> None:
    """Say which columns were used, and which were not."""
    if table.width == 1 and table.path.suffix.lower() == ".txt":
        return
    parts = [
        f"the {role.replace('_', ' ')} from {_title(table, column)}"
        for role, column in used.items()
        if column is not None
    ]
    unused = [_title(table, c) for c in range(table.width) if c not in used.values()]
    logging.getLogger(__name__).warning(
        "%s: read %s%s.",
        table.path.name,
        ", ".join(parts),
        f"; left out {', '.join(unused)}" if unused else "",
        extra={"note": True},
    )


def _title(table: TextTable, column: int) -> str:
    if named := table.header and table.header[column]:
        return f"`{named}`"
    return f"column {column + 1}" if table.width > 1 else "each line"
