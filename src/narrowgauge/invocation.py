"""How the present command was given, so that a report can say how to repeat it."""

import inspect
import os
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

COMMAND_LINE: ContextVar[Sequence[str] | None] = ContextVar("command_line", default=None)
"""The arguments after the program's name; None when called from Python."""
SHOW_RESULT: ContextVar[Callable[[Any], None] | None] = ContextVar("show_result", default=None)
"""Prints the command's result, once; a report calls it before it is built."""

_SAMPLES = ("data", "validation")
"""Arguments that may be the samples themselves, which a report must not repeat."""


def command_of(function: Callable[..., object], arguments: Mapping[str, object]) -> str:
    """`arguments` are the function's locals, before it has changed any."""
    if (words := COMMAND_LINE.get()) is not None:
        return shlex.join(["narrowgauge", *words])
    parameters = inspect.signature(function).parameters
    given = []
    for key, parameter in parameters.items():
        value: Any = arguments[key]
        if key in _SAMPLES and not isinstance(value, str | os.PathLike | None):
            value = ...
        if parameter.kind is parameter.VAR_KEYWORD:
            options = _as_given(value)
            if not isinstance(options.get("labels"), str | os.PathLike | None):
                options["labels"] = ...
            given += [f"{name}={_literal(option)}" for name, option in options.items()]
        elif parameter.kind is parameter.VAR_POSITIONAL:
            given += map(_literal, value)
        elif _literal(value) != _literal(parameter.default) or _literal(value) == "...":
            is_positional = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            given.append(f"{'' if is_positional else key + '='}{_literal(value)}")
    return f"narrowgauge.{function.__name__}({', '.join(given)})"


def flags_of(arguments: Mapping[str, object]) -> list[str]:
    """Keywords as flags. Those that only Python can give, such as arrays, are left out."""
    flags = []
    for key, given in _as_given(arguments).items():
        values = given if key == "metric" and isinstance(given, list) else [given]
        for value in values:
            if isinstance(value, str | int | float | os.PathLike):
                text = f"{value:g}" if isinstance(value, float) else str(value)
                flags += [f"--{key.replace('_', '-')}", text]
    return flags


def _as_given(arguments: Mapping[str, object]) -> dict[str, object]:
    """By now, `on` is the machine at that address."""
    return {key: str(each) if key == "on" and each else each for key, each in arguments.items()}


def _literal(value: object) -> str:
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, list | tuple) and len(value) <= 8:
        return f"[{', '.join(map(_literal, value))}]"
    return repr(value) if isinstance(value, str | int | float | None) else "..."
