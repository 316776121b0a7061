"""The file format of a run folder: a line of JSON, the bytes of its arrays, and a checksum.

Reading one runs no code: it builds arrays, containers and a few plain record types.
"""

import json
import sys
import zlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from narrowgauge.data.samples import Boxes
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import Ratio, Timing, WarmUp
from narrowgauge.quantize.statistics import Channels, TensorStatistics
from narrowgauge.runtimes.contract import Kernel

FORMAT_VERSION = 1

_RECORDS = {
    each.__name__: each
    for each in (Boxes, Channels, Kernel, Ratio, TensorStatistics, Timing, WarmUp)
}
_METRICS = "narrowgauge.measure."
_NUMERIC = "biuf"


class DamagedEntryError(Exception):
    """It is cut short, altered, or of another format."""


class NotStorableError(Exception):
    """The value is of a type that entries cannot hold."""


def write_entry(file: BinaryIO, value: Any) -> None:
    """Raises NotStorableError for a value that could not be read back."""
    arrays: list[Array] = []
    tree = _encoded(value, arrays)
    layout = [(each.dtype.str, each.shape) for each in arrays]
    head = {"format_version": FORMAT_VERSION, "arrays": layout, "value": tree}
    line = json.dumps(head, separators=(",", ":")).encode() + b"\n"
    file.write(line)
    checksum = zlib.crc32(line)
    for array in arrays:
        data = _bytes_of(np.ascontiguousarray(array))
        file.write(data)
        checksum = zlib.crc32(data, checksum)
    file.write(checksum.to_bytes(4, "big"))


def read_entry(path: Path) -> Any:
    """The stored value. Raises DamagedEntryError unless it is whole."""
    with path.open("rb") as file:
        try:
            line = file.readline()
            head, checksum, arrays = json.loads(line), zlib.crc32(line), []
            if head["format_version"] != FORMAT_VERSION:
                raise ValueError("another format_version")
            for dtype, shape in head["arrays"]:
                if np.dtype(dtype).kind not in _NUMERIC:
                    raise ValueError("not an array of numbers")
                arrays.append(np.empty(shape, dtype))
                file.readinto(data := _bytes_of(arrays[-1]))
                checksum = zlib.crc32(data, checksum)
            if file.read(5) != checksum.to_bytes(4, "big"):
                raise ValueError("a wrong checksum")
            return _decoded(head["value"], arrays)
        except (ValueError, TypeError, LookupError, MemoryError, RecursionError) as cause:
            raise DamagedEntryError(str(cause)) from cause


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _encoded(value: Any, arrays: list[Array]) -> Any:
    """JSON's own values stand for themselves, and anything else is {its kind: its content}."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in _NUMERIC:
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
    if kind is dict:
        return {"dict": {key: _encoded(each, arrays) for key, each in value.items()}}
    if _RECORDS.get(kind.__name__) is kind and is_dataclass(value):
        return {kind.__name__: [_encoded(getattr(value, f.name), arrays) for f in fields(value)]}
    if kind is list:
        return [_encoded(each, arrays) for each in value]
    if kind is tuple or (isinstance(value, tuple) and kind.__module__.startswith(_METRICS)):
        name = "tuple" if kind is tuple else f"{kind.__module__}:{kind.__name__}"
        return {name: [_encoded(each, arrays) for each in value]}
    raise NotStorableError(kind.__name__)


def _decoded(tree: Any, arrays: list[Array]) -> Any:
    if isinstance(tree, list):
        return [_decoded(each, arrays) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("array", "scalar"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind == "dict":
        return {key: _decoded(each, arrays) for key, each in dict(content).items()}
    parts = _decoded(content, arrays)
    return tuple(parts) if kind == "tuple" else _record_type(kind)(*parts)


def _record_type(name: str) -> Any:
    """One of the listed dataclasses, or the named tuple in which a metric keeps a sample."""
    if name in _RECORDS:
        return _RECORDS[name]
    module, _, own_name = name.partition(":")
    found = vars(sys.modules[module])[own_name] if module.startswith(_METRICS) else None
    if not (isinstance(found, type) and issubclass(found, tuple)):
        raise ValueError(f"an unknown type, {name}")
    return found
