"""Reads the records of a JSON file, whichever way round its table was saved."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from narrowgauge.data.text_files import numbered_lines, parse_json
from narrowgauge.errors import DataError


def is_json_lines(text: str, path: Path) -> bool:
    """Tell JSON Lines from one JSON document. Either is often saved under the other's suffix."""
    if path.suffix.lower() == ".json":
        return bool(re.match(r"\s*{.*}[ \t]*\n\s*{", text))
    return not re.match(r"\s*\[\s*{", text)


def json_records(text: str, path: Path, is_column: Callable[[str], bool]) -> list[tuple[int, Any]]:
    """List the records, each with its line or its number. `is_column` knows columns' names."""
    if is_json_lines(text, path):
        return [(line, parse_json(content, path, line)) for line, content in numbered_lines(text)]
    whole = parse_json(text, path)
    if isinstance(whole, dict):
        whole = _of_mapping(whole, path, is_column)
    return list(enumerate(whole if isinstance(whole, list) else [], 1))


def _of_mapping(whole: dict[str, Any], path: Path, is_column: Callable[[str], bool]) -> list[Any]:
    """Read the records of a document that is one mapping."""
    values = list(whole.values())
    if _holds(whole.get("columns"), str) and _holds(whole.get("data"), list):  # pandas' `split`
        return [dict(zip(whole["columns"], row, strict=False)) for row in whole["data"]]
    if not any(isinstance(value, list | dict) for value in values):
        one_record = len(whole) < 10 and sum(map(is_column, whole)) > min(1, len(whole) - 1)
        return [whole] if one_record else [list(pair) for pair in whole.items()]
    if _holds(values, dict):
        return _of_mappings(whole, path, is_column)
    nested = [name for name, value in whole.items() if _holds(value, dict)]
    lists = [name for name, value in whole.items() if isinstance(value, list)]
    if len(nested) == 1 and not any(map(is_column, lists)):
        return list(_unnested(whole[nested[0]]))
    if _holds(values, list) and not nested[1:] and len(set(map(len, values))) == 1:
        if len(whole) > 1 and not any(map(is_column, whole)):  # as likely a list for each class
            raise _rows_or_columns(path)
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    sizes = ", ".join(f"{name} has {len(whole[name])}" for name in list(whole)[:8] if name in lists)
    raise DataError(
        f"Cannot tell which part of {path} holds the rows ({sizes or 'it has no list'}). "
        "Save a list of records, or columns of one length, or read it with --reader."
    )


def _of_mappings(whole: dict[str, Any], path: Path, is_column: Callable[[str], bool]) -> list[Any]:
    """Read a mapping of mappings, whose outer keys may be either rows or columns."""
    inner = list(dict.fromkeys(name for value in whole.values() for name in value))
    by_column = any(map(is_column, whole)) or all(name.isdecimal() for name in inner)
    by_row = any(map(is_column, inner)) or all(name.isdecimal() for name in whole)
    if by_column == by_row:
        raise _rows_or_columns(path)
    if by_row:
        return [{"id": name, **record} for name, record in whole.items()]
    return [{"id": row} | {name: whole[name].get(row) for name in whole} for row in inner]


def _rows_or_columns(path: Path) -> DataError:
    """Build the error that asks the user whether the keys name columns."""
    return DataError(
        f"Cannot tell whether the keys of {path} name columns. If they do, give one as "
        "--text-column or --label-column; if not, save a list of records."
    )


def _unnested(records: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Flatten SQuAD's own layout, in which articles hold paragraphs that hold questions."""
    for record in records:
        if _holds(record.get("paragraphs"), dict) and "qas" in record["paragraphs"][0]:
            yield from _unnested(record["paragraphs"])
        elif "context" in record and _holds(record.get("qas"), dict):
            yield from ({"context": record["context"], **question} for question in record["qas"])
        else:
            yield record


def _holds(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, kind) for v in values)
