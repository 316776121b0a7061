"""Reads text files, however they were saved."""

import json
import logging
from pathlib import Path
from typing import Any

import chardet
import yaml

from narrowgauge.errors import DataError

MOST_TEXT_BYTES = 2 * 2**30
MOST_YAML_BYTES = 8 * 2**20
MOST_YAML_VALUES = 200_000
MOST_YAML_DEPTH = 64


def read_text(path: Path, limit: int = MOST_TEXT_BYTES) -> str:
    """Read a text file, with Unix line ends and without a byte-order mark."""
    try:
        if path.stat().st_size > limit:
            raise DataError(
                f"{path} is over the limit of {limit // 2**20:,} MiB for such a file. "
                "Check the path, or use a part of it."
            )
        content = path.read_bytes()
    except OSError as cause:
        raise DataError(f"Cannot read {path}: {cause.strerror}. Check the path.") from cause
    return _decode(content, path).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(content: bytes, path: Path) -> str:
    """Decode bytes in the encoding that chardet detects."""
    # These two are ASCII throughout, so plain text could pass for them.
    detected = chardet.detect(content, max_bytes=MOST_TEXT_BYTES, exclude_encodings=("utf-7", "hz"))
    encoding = detected["encoding"] or ""
    try:
        text = content.decode(encoding)
    except (LookupError, UnicodeError) as cause:
        raise DataError(
            f"{path} is not plain text in a known encoding. Save it as UTF-8, without control "
            "characters."
        ) from cause
    if not encoding.lower().startswith(("utf", "ascii")):
        _refuse_damaged_utf8(content, path)
        logging.getLogger(__name__).warning(
            "%s is not UTF-8 and was read as %s, which is a guess. Save it as UTF-8 to be sure.",
            path,
            encoding,
        )
    return text


def _refuse_damaged_utf8(content: bytes, path: Path) -> None:
    """Refuse UTF-8 with a stray byte, which would pass for another encoding and garble accents."""
    text = content.decode(errors="replace")
    damaged = text.count("\ufffd")
    sound = len(text) - len(text.encode("ascii", "ignore")) - damaged
    if 0 < 2 * damaged < sound:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise DataError(
            f"{path}, line {line}, is not UTF-8 as the rest is. Correct or remove that line."
        )


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse JSON, or raise a DataError that names the line. `text` starts at `first_line`."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as cause:
        line = first_line + cause.lineno - 1
        problem = cause.msg.removesuffix(" at").removesuffix(" starting")
        raise DataError(f"{path}, line {line}, is not valid JSON: {problem}.") from cause
    except RecursionError as cause:
        raise DataError(f"{path} is nested too deeply to be data. Check the path.") from cause
    except ValueError as cause:
        raise DataError(f"{path} is not usable JSON: {cause}.") from cause


def read_json(path: Path) -> Any:
    """Read a JSON file, in whatever encoding it was saved."""
    return parse_json(read_text(path), path)


class YamlLoader(yaml.SafeLoader):
    """Builds plain values only, and counts them as they would be with every alias written out."""

    def __init__(self, text: str, file: Path) -> None:
        super().__init__(text)
        self.file = file
        self._depth = self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        self._depth += 1
        if self._depth > MOST_YAML_DEPTH:
            raise DataError(
                f"{self.file}:{self.line + 1}: nested more than {MOST_YAML_DEPTH} deep. Flatten it."
            )
        node = super().compose_node(parent, index)
        self._depth -= 1
        # A node that has no size yet contains itself.
        self._values += self._sizes.get(id(node), MOST_YAML_VALUES) if is_alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MOST_YAML_VALUES:
            raise DataError(
                f"{self.file} expands to more than {MOST_YAML_VALUES:,} values. Use fewer aliases."
            )
        return node


def parse_yaml(text: str, path: Path, loader: type[YamlLoader] = YamlLoader) -> Any:
    """Parse YAML within the limits on depth and aliases, or raise a DataError that says where."""
    try:
        return loader(text, path).get_single_data()
    except yaml.MarkedYAMLError as cause:
        line = cause.problem_mark.line + 1 if cause.problem_mark else 1
        raise DataError(f"{path}:{line}: not valid, plain YAML: {cause.problem}.") from cause
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, LookupError) as cause:
        raise DataError(f"{path} is not valid YAML: {str(cause).splitlines()[0]}.") from cause


def read_yaml(path: Path) -> Any:
    """Read a YAML file's plain values, if it is no larger than settings can be."""
    return parse_yaml(read_text(path, MOST_YAML_BYTES), path)


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """List the lines that hold something, each with its number."""
    lines = enumerate(text.split("\n"), 1)
    return [(number, line.strip()) for number, line in lines if line.strip()]
