"""Keys by content, for settings and arrays. Code has none: what it does depends on too much."""

import hashlib
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from typing import Any

import numpy as np

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range)


class _OpaqueError(Exception):
    """There is no telling whether it is what it was in an earlier run."""


def key_of(*parts: Any) -> str | None:
    """None where some part, such as a function, has no content that could be compared."""
    digest = hashlib.sha256()
    try:
        for piece in _pieces(parts):
            data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
            digest.update(len(data).to_bytes(8, "big") + data)
    except (_OpaqueError, RecursionError):
        return None
    return digest.hexdigest()[:32]


@cache
def own_code() -> str:
    """The version number alone would not tell two commits apart."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[str | bytes]:
    yield type(value).__qualname__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, (*_PLAIN, np.generic, np.dtype, Enum, PurePath)):
        yield repr(value)
    else:
        parts = _parts(value)
        yield str(len(parts))
        for part in parts:
            yield from _pieces(part)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value).__module__.startswith("narrowgauge.") and hasattr(value, "__dict__"):
        return [vars(value)]
    raise _OpaqueError
