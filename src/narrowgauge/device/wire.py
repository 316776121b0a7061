"""Messages between a client and a device: plain data, and the few other values that both know."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from narrowgauge.device import plain_data
from narrowgauge.errors import ModelError, NarrowgaugeError
from narrowgauge.measure.timing import Timings

Resolve = Callable[[str], Callable[..., Any]]
"""A function that gives the class or function of a name, or raises LookupError if it is not
allowed.
"""


def name_of(known: Any) -> str:
    """Return the importable name of a class or a function."""
    return f"{known.__module__}:{known.__qualname__}"


def packed(value: Any, take_apart: plain_data.TakeApart) -> list[memoryview]:
    """Encode a message as the pieces of a frame. `take_apart` falls back on `common_parts`."""
    head, pieces = plain_data.encoded(value, take_apart)
    return [memoryview(json.dumps(head, separators=(",", ":")).encode() + b"\n"), *pieces]


def unpacked(payload: bytes, resolve: Resolve) -> Any:
    """Decode a message, calling nothing but what `resolve` gives."""
    file = io.BytesIO(payload)
    head = json.loads(file.readline())

    def build(kind: str, parts: list[Any]) -> Any:
        if kind == "error":
            error = resolve(parts[0])(*parts[1])
            error.__notes__ = parts[2]
            return error
        return (_BUILDERS.get(kind) or resolve(kind))(*parts)

    return plain_data.decoded(head["value"], plain_data.read_arrays(file, head), build)


def common_parts(value: Any) -> tuple[str, Sequence[Any]]:
    """Return the kind and the parts of a value that either end may send."""
    if isinstance(value, NarrowgaugeError):
        return "error", [name_of(type(value)), value.args, getattr(value, "__notes__", [])]
    if isinstance(value, Enum):
        return name_of(type(value)), [value.value]
    if is_dataclass(value) or hasattr(value, "_fields"):
        return name_of(type(value)), plain_data.parts_of(value)
    if isinstance(value, Mapping):
        return "timings" if isinstance(value, Timings) else "pairs", list(value.items())
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSU":
        return "objects", [value.shape, value.dtype.str, value.reshape(-1).tolist()]
    if isinstance(value, bytes):
        return "bytes", [np.frombuffer(value, np.uint8)]
    if isinstance(value, np.dtype):
        return "dtype", [value.str]
    if isinstance(value, frozenset):
        return "frozenset", list(value)
    if isinstance(value, str):
        return "str", [str(value)]
    what = getattr(value, "dtype", type(value).__name__)
    raise ModelError(f"Values of the type {what} cannot be sent to or from a device.")


def _objects(shape: tuple[int, ...], dtype: str, items: list[Any]) -> Any:
    if np.dtype(dtype).kind not in "OSU":
        raise ValueError("not an array of objects")
    return np.fromiter(items, object, len(items)).astype(dtype).reshape(shape)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "bytes": lambda array: np.ndarray.tobytes(array),
    "dtype": lambda name: np.dtype(str(name)),
    "frozenset": lambda *items: frozenset(items),
    "objects": _objects,
    "pairs": lambda *pairs: dict(pairs),
    "str": lambda text: str(text),
    "timings": lambda *pairs: Timings(pairs),
}
