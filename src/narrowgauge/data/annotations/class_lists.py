"""Reads class lists, which give a model's class names in order or with their numbers."""

import re
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path
from typing import Any

from narrowgauge.data.json_tables import is_json_lines
from narrowgauge.data.tables import key
from narrowgauge.data.text_files import numbered_lines, parse_json
from narrowgauge.errors import DataError
from narrowgauge.terminal import some

Classes = list[tuple[str, int]]
"""Each class's name and number."""

_HEADERS = ("class", "classes", "classname", "classnames", "name", "names", "label", "labels")
_NUMBER = r"""["']?(?P<number>\d+)(?:\.0+)?["']?"""
_NUMBERED = (
    rf"{_NUMBER}[\s,;:|=.]+(?P<name>.+)",
    rf"(?P<name>.+?)[\s,;:|=]+{_NUMBER}[,;]*",
    rf"(?P<name>[^\s,;]+)[\s,;]+{_NUMBER}[\s,;].*",
)


def class_names(text: str, path: Path) -> tuple[str, ...]:
    """Read the names, in the order of their numbers if those count from 0, and else as listed."""
    lines = _lines(text, path, ())
    for classes in _numbered(lines):
        numbered = {number: name for name, number in classes}
        whole = len(classes) >= max(2, len(lines) - 1)  # all but a header
        if whole and len(set(numbered.values())) == len(classes) == max(numbered) + 1:
            return tuple(numbered[number] for number in range(len(classes)))
    return tuple(lines)


def folder_classes(text: str, path: Path, folders: Collection[str]) -> Classes | None:
    """Read a class list, if it names all these folders. Lines may add a number or more words."""
    if not folders:
        return None
    wanted = {key(folder) for folder in folders}
    lines = _lines(text, path, wanted)

    in_order = [(line, number) for number, line in enumerate(lines)]
    if _names_all(in_order, wanted):
        return in_order
    numbered = _numbered(lines)
    readings = _fitting(numbered, wanted) or _fitting([in_order], wanted)
    if len(readings) > 1:
        raise DataError(
            f"Cannot tell which numbers in {path} are the folders and which are the classes. "
            "Give --labels a list of the folders alone, in the model's order."
        )
    if not readings:
        _refuse_if_incomplete([in_order, *numbered], folders, path)
    return readings[0] if readings else None


def _fitting(readings: list[Classes], wanted: set[str]) -> list[Classes]:
    """Keep the readings that name all the folders, whole or by first word, one per numbering."""
    shortened = [[(re.split(r"[\s,;]", name)[0], n) for name, n in reading] for reading in readings]
    by_numbering: dict[tuple[int, ...], Classes] = {}
    for classes in readings + shortened:
        if _names_all(classes, wanted):
            by_numbering.setdefault(tuple(number for _, number in classes), classes)
    return list(by_numbering.values())


def _names_all(classes: Classes, wanted: set[str]) -> bool:
    keys = {key(name) for name, _ in classes}
    return wanted <= keys and len(keys) == len(classes)


def _refuse_if_incomplete(readings: list[Classes], folders: Collection[str], path: Path) -> None:
    """Refuse a list that names most folders but not all, unless the folders are just numbers."""
    named = sorted(folder for folder in folders if not folder.isdecimal())
    for classes in readings:
        keys = {key(name) for name, _ in classes}
        absent = [folder for folder in named if key(folder) not in keys]
        if len(keys) == len(classes) and 0 < 2 * len(absent) <= len(named):
            raise DataError(
                f"{path} lists classes, but not the folder {some(absent)}. Add it, spelled so."
            )


def _lines(text: str, path: Path, wanted: Collection[str]) -> list[str]:
    """Return one line for each class, without comments or a header."""
    if path.suffix.lower() == ".json" and text.strip() and not is_json_lines(text, path):
        return _json_lines(parse_json(text, path))
    lines = [line for _, line in numbered_lines(text) if line.strip(",;") and line[:2] != "# "]
    first = key(lines[0]) if lines else ""
    return lines[1:] if first in _HEADERS and first not in wanted else lines


def _json_lines(whole: Any) -> list[str]:
    """Flatten a JSON class list into one line for each class."""

    def words(value: Any) -> str:
        values = value.values() if isinstance(value, dict) else value
        return " ".join(map(str, values)) if isinstance(value, list | dict) else str(value)

    if isinstance(whole, dict):
        inner = [value for name, value in whole.items() if key(name) in (*_HEADERS, "id2label")]
        if len(inner) == 1 and isinstance(inner[0], list | dict):
            return _json_lines(inner[0])
        return [f"{name} {words(value)}" for name, value in whole.items()]
    return [words(item) for item in whole] if isinstance(whole, list) else []


def _numbered(lines: list[str]) -> list[Classes]:
    """List each way to read the lines as a name and a number, below any title and header."""
    readings = []
    for pattern in _NUMBERED:
        matches = takewhile(bool, (re.fullmatch(pattern, line) for line in reversed(lines)))
        classes = [
            (match["name"].strip("\"',; "), int(match["number"])) for match in matches if match
        ]
        if 2 * len(classes) >= len(lines) > 0:
            readings.append(classes[::-1])
    return readings
