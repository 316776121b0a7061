"""Reads Parquet and Arrow files, as the Hugging Face Hub and its `datasets` library write them."""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from narrowgauge.data.image_files import find_files
from narrowgauge.errors import DataError
from narrowgauge.terminal import some

ARROW_SUFFIXES = (".parquet", ".arrow", ".feather")
MOST_TABLE_BYTES = 8 * 2**30

_SPLITS = ("validation", "valid", "val", "dev", "test", "train")
"""The parts of a data set, the fittest for a check first. A test set often has no labels."""
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class ArrowTable:
    """A table in one file, or in several with the same columns."""

    path: Path
    files: Sequence[Path]
    schema: Any

    @property
    def columns(self) -> list[str]:
        """Name the columns, but for dates and times, which no sample needs."""
        import pyarrow as pa

        def is_temporal(kind: Any) -> bool:
            inner = (kind.field(number).type for number in range(kind.num_fields))
            return bool(pa.types.is_temporal(kind)) or any(map(is_temporal, inner))

        return [field.name for field in self.schema if not is_temporal(field.type)]

    def media_columns(self) -> list[str]:
        """Name the columns that hold images or audio."""
        import pyarrow as pa

        def holds_media(kind: Any) -> bool:
            if pa.types.is_struct(kind):
                return any(field.name in ("bytes", "sampling_rate") for field in kind)
            return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

        return [field.name for field in self.schema if holds_media(field.type)]

    def class_names(self, column: str) -> list[str]:
        """Return the names of a column's class numbers, if `datasets` stored them."""
        try:
            feature = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"][column]
            return list(map(str, feature.get("feature", feature)["names"]))
        except (LookupError, TypeError, ValueError, AttributeError):
            return []

    def rows(self, columns: Sequence[str], most_bytes: int) -> Iterator[dict[str, Any]]:
        """Yield these columns of each row, and refuse to unpack more than so many bytes."""
        unpacked = 0
        for file in self.files:
            with _reading(file):
                for batch in _batches(file, columns):
                    if (unpacked := unpacked + batch.nbytes) > most_bytes:
                        raise _too_large(self.path, most_bytes)
                    yield from batch.to_pylist()


def open_table(path: Path) -> ArrowTable | None:
    """Open the file, or a folder's files. Return None if the path holds no Parquet or Arrow."""
    if path.is_dir():
        found = find_files(path, ARROW_SUFFIXES)
        # `datasets` leaves the results of its transformations beside a saved data set.
        files = _one_split(path, [file for file in found if not file.name.startswith("cache-")])
    else:
        files = [path] if path.suffix.lower() in ARROW_SUFFIXES else []
    if not files:
        return None
    if sum(file.stat().st_size for file in files) > MOST_TABLE_BYTES:
        raise _too_large(path, MOST_TABLE_BYTES)
    first, *others = map(_schema, files)
    if any(schema.names != first.names for schema in others):
        names = some(file.relative_to(path).as_posix() for file in files)
        raise DataError(f"The tables in {path} have different columns: {names}. Name one of them.")
    return ArrowTable(files[0] if len(files) == 1 else path, files, first)


def _one_split(folder: Path, files: list[Path]) -> list[Path]:
    """Keep the files of one part of a data set, where a folder holds several parts."""
    by_split: dict[str, list[Path]] = {}
    for file in files:
        words = re.split(r"[\W_]+", file.relative_to(folder).as_posix().lower())
        by_split.setdefault(next((name for name in _SPLITS if name in words), ""), []).append(file)
    if len(by_split) < 2:
        return files
    chosen = next(name for name in _SPLITS if name in by_split)
    logging.getLogger(__name__).warning(
        "%s holds several parts of a data set, and `%s` is used. For another, name its file.",
        folder,
        chosen,
    )
    return by_split[chosen]


def _schema(file: Path) -> Any:
    import pyarrow.parquet

    with _reading(file):
        if file.suffix.lower() == ".parquet":
            return pyarrow.parquet.read_schema(file)
        return _open_arrow(file).schema


def _batches(file: Path, columns: Sequence[str]) -> Iterator[Any]:
    import pyarrow.parquet

    if file.suffix.lower() == ".parquet":
        yield from pyarrow.parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, columns=columns)
    else:
        yield from _open_arrow(file).read_all().select(columns).to_batches(_ROWS_AT_ONCE)


def _open_arrow(file: Path) -> Any:
    """Map a file in either of Arrow's forms. `datasets` writes a stream, and pandas a file."""
    import pyarrow as pa

    mapped = pa.memory_map(str(file))
    is_stream = mapped.read_at(6, 0) != b"ARROW1"
    return pa.ipc.open_stream(mapped) if is_stream else pa.ipc.open_file(mapped)


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    import pyarrow as pa

    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as cause:
        raise DataError(
            f"Cannot read {file}: {str(cause).splitlines()[0].rstrip('.')}. "
            "Save or download it again."
        ) from cause


def _too_large(path: Path, most_bytes: int) -> DataError:
    return DataError(
        f"{path} is over the limit of {most_bytes // 2**30} GiB for such a table. "
        "Name one of its files, or save a part of it."
    )
