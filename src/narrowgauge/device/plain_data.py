"""Values as JSON and raw arrays. Reading them back runs no code that they name."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, BinaryIO

import numpy as np

from narrowgauge.graph.tensor import Array

TakeApart = Callable[[Any], tuple[str, Sequence[Any]]]
"""Gives the kind and the parts of anything but JSON's values, tuples and arrays of numbers."""
Build = Callable[[str, list[Any]], Any]

MALFORMED = (ValueError, TypeError, LookupError, MemoryError, RecursionError)
"""What reading may raise."""

_NUMERIC = "biuf"


def encoded(value: Any, take_apart: TakeApart) -> tuple[dict[str, Any], list[memoryview]]:
    """A head for JSON, and the bytes that are to follow it."""
    arrays: list[Array] = []
    tree = _tree(value, arrays, take_apart)
    head = {"arrays": [(array.dtype.str, array.shape) for array in arrays], "value": tree}
    return head, [bytes_of(np.ascontiguousarray(array)) for array in arrays]


def read_arrays(file: BinaryIO, head: dict[str, Any]) -> list[Array]:
    arrays = []
    for dtype, shape in head["arrays"]:
        if np.dtype(dtype).kind not in _NUMERIC:
            raise ValueError("not an array of numbers")
        arrays.append(np.empty(shape, dtype))
        if file.readinto(bytes_of(arrays[-1])) != arrays[-1].nbytes:  # type: ignore[attr-defined]
            raise ValueError("an array that is cut short")
    return arrays


def decoded(tree: Any, arrays: Sequence[Array], build: Build) -> Any:
    """The value, from the head's `value`."""
    if isinstance(tree, list):
        return [decoded(each, arrays, build) for each in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("array", "scalar"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind == "dict":
        return {key: decoded(each, arrays, build) for key, each in dict(content).items()}
    parts = decoded(content, arrays, build)
    return tuple(parts) if kind == "tuple" else build(kind, parts)


def parts_of(record: Any) -> Sequence[Any]:
    """Of a dataclass or a named tuple."""
    if isinstance(record, tuple):
        return record
    return [getattr(record, field.name) for field in fields(record)]


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _tree(value: Any, arrays: list[Array], take_apart: TakeApart) -> Any:
    """JSON's own values stand for themselves, and anything else is {its kind: its content}."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in _NUMERIC:
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
    if kind is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _tree(each, arrays, take_apart) for key, each in value.items()}}
    if kind is list:
        return [_tree(each, arrays, take_apart) for each in value]
    name, parts = ("tuple", value) if kind is tuple else take_apart(value)
    return {name: [_tree(part, arrays, take_apart) for part in parts]}
