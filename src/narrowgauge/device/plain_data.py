"""Writes values as JSON and raw arrays. Reading them back runs no code that they name."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, BinaryIO

import numpy as np

from narrowgauge.graph.tensor import Array

TakeApart = Callable[[Any], tuple[str, Sequence[Any]]]
"""Gives the kind and the parts of any value but JSON's, tuples and numeric arrays."""
Build = Callable[[str, list[Any]], Any]

MALFORMED = (ValueError, TypeError, LookupError, MemoryError, RecursionError)
"""The errors that reading malformed data may raise."""

_NUMERIC = "biuf"


def encoded(value: Any, take_apart: TakeApart) -> tuple[dict[str, Any], list[memoryview]]:
    """Encode a value as a head for JSON, and the bytes that are to follow it."""
    arrays: list[Array] = []
    tree = _tree(value, arrays, take_apart)
    head = {"arrays": [(array.dtype.str, array.shape) for array in arrays], "value": tree}
    return head, [bytes_of(np.ascontiguousarray(array)) for array in arrays]


def read_arrays(file: BinaryIO, head: dict[str, Any]) -> list[Array]:
    """Read the arrays that a head announces."""
    arrays = []
    for dtype, shape in head["arrays"]:
        if np.dtype(dtype).kind not in _NUMERIC:
            raise ValueError("not an array of numbers")
        arrays.append(np.empty(shape, dtype))
        if file.readinto(bytes_of(arrays[-1])) != arrays[-1].nbytes:  # type: ignore[attr-defined]
            raise ValueError("an array that is cut short")
    return arrays


def decoded(tree: Any, arrays: Sequence[Array], build: Build) -> Any:
    """Rebuild a value from the head's `value` and the arrays."""
    if isinstance(tree, list):
        return [decoded(item, arrays, build) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind in ("array", "scalar"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind == "dict":
        return {key: decoded(item, arrays, build) for key, item in dict(content).items()}
    parts = decoded(content, arrays, build)
    return tuple(parts) if kind == "tuple" else build(kind, parts)


def parts_of(record: Any) -> Sequence[Any]:
    """Return the fields of a dataclass or a named tuple."""
    if isinstance(record, tuple):
        return record
    return [getattr(record, field.name) for field in fields(record)]


def bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _tree(value: Any, arrays: list[Array], take_apart: TakeApart) -> Any:
    """Turn a value into JSON, in which anything that is not JSON's own is {kind: content}."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in _NUMERIC:
        arrays.append(np.asarray(value))
        return {"array" if isinstance(value, np.ndarray) else "scalar": len(arrays) - 1}
    if kind is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _tree(item, arrays, take_apart) for key, item in value.items()}}
    if kind is list:
        return [_tree(item, arrays, take_apart) for item in value]
    name, parts = ("tuple", value) if kind is tuple else take_apart(value)
    return {name: [_tree(part, arrays, take_apart) for part in parts]}
