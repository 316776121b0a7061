"""The user's own functions, named as `file.py:function`."""

import hashlib
import importlib.util
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from narrowgauge.errors import NarrowgaugeError, OptionError
from narrowgauge.files import locate

_REFERENCE = re.compile(r"(?P<file>.+\.py)(::?(?P<name>[\w.]*))?", re.IGNORECASE)


def is_reference(value: object) -> bool:
    """Say whether `value` names a Python file, rather than something built in."""
    return isinstance(value, str | os.PathLike) and bool(_REFERENCE.fullmatch(os.fspath(value)))


def source_file(value: object) -> Path | None:
    """Return the file that a reference names."""
    match = _REFERENCE.fullmatch(str(value))
    return Path(match["file"]).expanduser() if match else None


def load_function(reference: str | Callable[..., Any], what: str) -> Callable[..., Any]:
    """Load the function that `reference` is or names. `what` is its role, such as "reader"."""
    if callable(reference):
        return reference
    match = _REFERENCE.fullmatch(str(reference))
    if not match or not match["name"]:
        raise OptionError(f"The {what} {reference} names no function. Write file.py:function.")
    # Passing a Path keeps `locate` from fetching code from the Hub.
    path = locate(Path(match["file"]), f"{what} file", OptionError).resolve()
    with blamed(f"Loading {path.name}", OptionError):
        module = _import(path)
    function: Any = module
    for part in match["name"].split("."):
        function = getattr(function, part, None)
    if not callable(function):
        own = [
            name
            for name, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise OptionError(
            f"{path.name} has no function {match['name']}. It has: {', '.join(own) or 'none'}."
        )
    return function  # type: ignore[no-any-return]


@contextmanager
def blamed(who: str, error: type[NarrowgaugeError]) -> Iterator[None]:
    """Turn a failure in the user's code into one message, with the line where it happened."""
    try:
        yield
    except NarrowgaugeError:
        raise
    except (Exception, SystemExit) as cause:  # their exit status could pass for a verdict
        ours = str(Path(__file__).parent)
        frames = traceback.extract_tb(cause.__traceback__)
        theirs = [
            frame
            for frame in frames
            if not frame.filename.startswith((ours, "<frozen", contextmanager.__code__.co_filename))
        ]
        place = f" at {Path(theirs[0].filename).name}, line {theirs[0].lineno}" if theirs else ""
        raise error(f"{who} failed{place}: {type(cause).__name__}: {cause}") from cause


def _import(path: Path) -> ModuleType:
    source = path.read_bytes()
    name = f"narrowgauge_plugin_{hashlib.sha256(bytes(path) + source).hexdigest()[:16]}"
    if name in sys.modules:
        return sys.modules[name]
    module = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours, as a script can
    sys.modules[name] = module  # dataclasses look their module up while it is being run
    try:
        exec(compile(importlib.util.decode_source(source), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
