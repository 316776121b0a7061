"""The file format of a run folder: a line of JSON, the bytes of its arrays, and a checksum.

Reading one runs no code: it builds arrays, containers and a few plain record types. The format has
no version, since an entry's key holds a digest of the code that wrote it.
"""

import json
import sys
import zlib
from collections.abc import Iterable, Sequence
from functools import reduce
from pathlib import Path
from typing import Any, BinaryIO

from narrowgauge.data.samples import Boxes
from narrowgauge.device import plain_data
from narrowgauge.measure.timing import Ratio, Timing, WarmUp
from narrowgauge.quantize.statistics import Channels, TensorStatistics
from narrowgauge.runtimes.contract import Kernel

_RECORDS = {
    record.__name__: record
    for record in (Boxes, Channels, Kernel, Ratio, TensorStatistics, Timing, WarmUp)
}
_METRICS = "narrowgauge.measure."


class DamagedEntryError(Exception):
    """An entry is cut short or altered."""


class NotStorableError(Exception):
    """The value is of a type that entries cannot hold."""


def write_entry(file: BinaryIO, value: Any) -> None:
    """Write a value, or raise NotStorableError if it could not be read back."""
    head, pieces = plain_data.encoded(value, _taken_apart)
    line = json.dumps(head, separators=(",", ":")).encode()
    file.writelines([line + b"\n", *pieces, _checksum([line + b"\n", *pieces])])


def read_entry(path: Path) -> Any:
    """Read a value, or raise DamagedEntryError if the entry is not whole."""
    with path.open("rb") as file:
        try:
            head = json.loads(line := file.readline())
            arrays = plain_data.read_arrays(file, head)
            if file.read(5) != _checksum([line, *map(plain_data.bytes_of, arrays)]):
                raise ValueError("a wrong checksum")
            return plain_data.decoded(head["value"], arrays, _built)
        except plain_data.MALFORMED as cause:
            raise DamagedEntryError(str(cause)) from cause


def _checksum(pieces: Iterable[bytes | memoryview]) -> bytes:
    return reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0).to_bytes(4, "big")


def _taken_apart(value: Any) -> tuple[str, Sequence[Any]]:
    kind = type(value)
    if _RECORDS.get(kind.__name__) is kind:
        return kind.__name__, plain_data.parts_of(value)
    if isinstance(value, tuple) and kind.__module__.startswith(_METRICS):
        return f"{kind.__module__}:{kind.__name__}", value
    raise NotStorableError(kind.__name__)


def _built(kind: str, parts: list[Any]) -> Any:
    return _record_type(kind)(*parts)


def _record_type(name: str) -> Any:
    """Return one of the listed dataclasses, or the named tuple in which a metric keeps a sample."""
    if name in _RECORDS:
        return _RECORDS[name]
    module, _, own_name = name.partition(":")
    kind = vars(sys.modules[module])[own_name] if module.startswith(_METRICS) else None
    if not (isinstance(kind, type) and issubclass(kind, tuple)):
        raise ValueError(f"an unknown type, {name}")
    return kind
