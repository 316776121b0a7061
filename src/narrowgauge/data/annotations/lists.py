"""Reads label lists, which give an image's name and its label on each line, or labels alone."""

from pathlib import Path
from typing import Any, NamedTuple

from narrowgauge.data.arrow_tables import open_table
from narrowgauge.data.columns import (
    LABEL_COLUMNS,
    Column,
    asked_names,
    group_column,
    is_counter,
    named_labels,
    only_label,
    score_rivals,
    show_columns,
)
from narrowgauge.data.label_values import cell_values, column_cells
from narrowgauge.data.samples import Annotations
from narrowgauge.data.tables import (
    SEPARATORS,
    TextTable,
    from_arrow,
    is_file_name,
    number,
    read_table,
)
from narrowgauge.errors import DataError

TEXT_COLUMNS = ("text", "transcription", "transcript", "sentence", "words", "groundtruth")
_NAME_COLUMNS = (
    *("filename", "file", "filepath", "path", "image", "imagepath", "imagename", "imageid"),
    *("img", "name", "id"),
)


class Columns(NamedTuple):
    """The columns that the user chose."""

    label: Column = None
    group: Column = None


def read_label_table(path: Path, columns: Columns) -> TextTable:
    """Read a label list's rows, and its header if it has one."""
    if table := open_table(path):
        return from_arrow(table, plain_only=True)
    names = {*asked_names(*columns), *_NAME_COLUMNS, *LABEL_COLUMNS, *TEXT_COLUMNS}
    return read_table(path, names, SEPARATORS + " ")


def read_label_list(path: Path) -> dict[str, Any]:
    """Read each image's label by its name. Labels that are numbers come as numbers."""
    cells = labels_by_name(read_label_table(path, Columns()), Columns()).labels
    return dict(zip(cells, cell_values(list(cells.values())), strict=True))


def labels_by_name(table: TextTable, columns: Columns) -> Annotations:
    """Read labels and groups from a table that names each sample's file."""
    named = name_column(table)
    label, group = _label_column(table, columns, named), group_column(table, columns.group)
    show_columns(table, file=named, label=label, group=group)
    names = table.cells(named)
    groups = None if group is None else dict(zip(names, table.cells(group), strict=True))
    if label is None:
        return Annotations(dict.fromkeys(names), files=[table.path], groups=groups)
    values = column_cells(table, label)
    labels: dict[str, Any] = {}
    for row, value in zip(table.rows, values, strict=True):
        name = row.cells[named]
        if not name:
            raise DataError(f"{table.place(row)}, names no file. Add its name.")
        if (
            value
            and (first := labels.setdefault(name, value)) != value
            and not _equal(first, value)
        ):
            raise DataError(
                f"{table.place(row)}, gives {name} a second, different label. Keep one."
            )
    if not labels:
        raise DataError(f"The labels in {table.path} are all empty. Give --label-column another.")
    return Annotations(labels, files=[table.path], groups=groups)


def _equal(first: str, second: str) -> bool:
    return number(first) is not None and number(first) == number(second)


def labels_in_order(table: TextTable, columns: Columns, count: int) -> list[Any] | None:
    """Read the labels of a table with a row for each sample, or return None if it has none."""
    column = _label_column(table, columns, table.find(_NAME_COLUMNS) if table.width > 1 else None)
    show_columns(table, label=column, group=group_column(table, columns.group))
    if column is None:
        check_count(table.rows, count, table.path)
        return None
    cells = column_cells(table, column)
    if bare := [cell for cell in cells if not cell]:
        raise DataError(f"{bare[0].place}, has no label. Give one for each sample, in order.")
    return check_count(cells, count, table.path)


def check_count(labels: list[Any], count: int, source: Path | str) -> list[Any]:
    """Return the labels if there is one for each sample, and raise DataError if not."""
    if len(labels) != count:
        raise DataError(
            f"{source} has {len(labels)} labels for {count} samples. Give one for each, in order."
        )
    return labels


def name_column(table: TextTable) -> int:
    """Find the column that names the samples' files."""
    filed = [c for c in range(table.width) if any(map(is_file_name, table.cells(c)[:20]))]
    named = table.find(_NAME_COLUMNS)
    return (named or 0) if named in filed or not filed else filed[0]


def _label_column(table: TextTable, columns: Columns, named: int | None) -> int | None:
    """Find the column of labels, or ask the user where several would fit."""
    if columns.label is not None:
        return table.chosen(columns.label, "--label-column")
    taken = (named, group_column(table, columns.group))
    free = [column for column in range(table.width) if column not in taken]
    others = [c for c in free if not is_counter(table, c)] or free
    if not others:
        return None
    if options := named_labels(table, free):
        return only_label(table, options + score_rivals(table, options, others))
    return only_label(table, [c for c in table.find_all(TEXT_COLUMNS) if c in free] or others)
