"""Records how the present command was given, so that a report can say how to repeat it."""

import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

COMMAND_LINE: ContextVar[Sequence[str] | None] = ContextVar("command_line", default=None)
"""The arguments after the program's name; None when called from Python."""
SHOW_RESULT: ContextVar[Callable[[Any], None] | None] = ContextVar("show_result", default=None)
"""Prints the command's result, once; a report calls it before it is built."""

_SAMPLES = ("data", "validation", "labels")
"""Arguments that may be the samples themselves, which a report must not repeat."""
_MODELS = ("model", "float_model", "other_model")


def command_of(function: str, given: Mapping[str, object]) -> str:
    """Return the command line, or else the Python call with these arguments."""
    if (words := COMMAND_LINE.get()) is not None:
        return shlex.join(["narrowgauge", *words])
    models = [_literal(given[name]) for name in _MODELS if name in given]
    keywords = [
        f"{name}={_literal(... if name in _SAMPLES and not _is_path(value) else value)}"
        for name, value in given.items()
        if name not in _MODELS
    ]
    return f"narrowgauge.{function}({', '.join([*models, *keywords])})"


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def flags_of(arguments: Mapping[str, object]) -> list[str]:
    """Turn keywords into flags, leaving out those that only Python can give, such as arrays."""
    flags = []
    for key, given in arguments.items():
        values = given if key == "metric" and isinstance(given, list) else [given]
        for value in values:
            if isinstance(value, str | int | float | os.PathLike):
                text = f"{value:g}" if isinstance(value, float) else str(value)
                flags += [f"--{key.replace('_', '-')}", text]
    return flags


def _literal(value: object) -> str:
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, list | tuple) and len(value) <= 8:
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value) if isinstance(value, str | int | float | None) else "..."
