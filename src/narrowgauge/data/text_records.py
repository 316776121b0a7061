"""Reads the files of a language model's data, as running text or as records."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from narrowgauge.data.arrow_tables import open_table
from narrowgauge.data.json_tables import is_json_lines, json_records
from narrowgauge.data.tables import spelling
from narrowgauge.data.text_files import MOST_TEXT_BYTES, numbered_lines, parse_json, read_text
from narrowgauge.errors import DataError

_RECORDS, _PLAIN = (".jsonl", ".ndjson", ".jl", ".json"), (".txt", ".md", ".raw", ".tokens")
_ABOUT_THE_DATA = ("readme", "license", "licence", "dataset_info", "dataset_infos")
_NOT_TEXT = (".csv", ".tsv", ".npz", ".npy", ".xlsx", ".gz", ".zip")


def read_records(path: Path, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each record, or each file of running text, with a name that says where it is.

    `fields` are the names that a record's fields may have, as `field_name` spells them.
    """
    if table := open_table(path):
        columns = [name for name in table.columns if name not in table.media_columns()]
        for number, row in enumerate(table.rows(columns, MOST_TEXT_BYTES), 1):
            yield f"{table.path}, row {number}", row
        return
    for file in _text_files(path):
        text = read_text(file)
        if file.suffix.lower() in _RECORDS or _starts_with_record(text, fields):
            yield from _records_in(text, file, fields)
        else:
            yield str(file), text


def field_name(written: object) -> str:
    """Return the name of a record's field or a speaker, however it was typed."""
    return spelling(str(written))


def _text_files(path: Path) -> list[Path]:
    """List the files that hold the data, and refuse a kind that is not text or records."""
    if path.suffix.lower() in _NOT_TEXT and path.is_file():
        raise DataError(
            f"A language model's folder takes running text as .txt, or prompts and chats as "
            f".jsonl or .parquet, and {path} is none of those. Save its texts so."
        )
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.rglob("*")
        if file.suffix.lower() in (*_PLAIN, *_RECORDS) and file.is_file()
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
        if file.stem.lower() not in _ABOUT_THE_DATA
    )


def _starts_with_record(text: str, fields: Collection[str]) -> bool:
    """Tell JSON Lines that were saved under another suffix, as Notepad does, from prose."""
    record = _first_line_as_json(text)
    return isinstance(record, dict) and any(field_name(name) in fields for name in record)


def _first_line_as_json(text: str) -> Any:
    """Parse the first line as JSON, or return None if it is not."""
    if not (text := text.lstrip()).startswith(("{", "[")):
        return None
    try:
        return json.loads(text.partition("\n")[0])
    except (ValueError, RecursionError):
        return None


def _records_in(text: str, file: Path, fields: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each record of a JSON or JSON Lines file, with a name that says where it is."""
    first = _first_line_as_json(text)
    if _is_chat(first) or is_json_lines(text, file):
        for number, line in numbered_lines(text):
            yield f"{file}, line {number}", parse_json(line, file, number)
    elif _is_one_record(whole := parse_json(text, file), fields):
        yield str(file), whole
    else:
        for number, record in json_records(text, file, lambda name: field_name(name) in fields):
            yield f"{file}, entry {number}", record


def _is_chat(value: Any) -> bool:
    """Tell a list of messages from a list of records."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, Mapping) and any(
        keys <= set(map(field_name, first)) for keys in ({"role", "content"}, {"from", "value"})
    )


def _is_one_record(value: Any, fields: Collection[str]) -> bool:
    """Tell a single sample from a table, whose fields hold a value for each sample."""
    if not isinstance(value, Mapping):
        return _is_chat(value)
    known = [content for name, content in value.items() if field_name(name) in fields]
    if known:
        return any(isinstance(content, str) or _is_chat(content) for content in known)
    # Other JSON, such as a data set's description, is then skipped by name.
    return not any(isinstance(content, list) for content in value.values())
