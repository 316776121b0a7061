"""Turns a runtime's failures into one clear line."""

import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from narrowgauge.data.shapes import describe, fits
from narrowgauge.errors import DataError, InternalError, ModelError, NarrowgaugeError, OptionError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : "
    r"|Load model from .*? failed:"
    r"|(Exception from|Check '.*?' failed at) \S+:\d+:"
    r"|\S+\.(cc|cpp|h):\d+ (?:[\w:<>*&, ]+\(.*?\)(?: const)?(?: \[with .*?\])? )?"
)
_LONGEST_REASON = 400
_stderr_lock = threading.RLock()


class CopyError(InternalError, ModelError):
    """The user's model is sound, and what narrowgauge made of it is not."""


class RefusalError(ModelError):
    """A runtime would not load or run a model. The arguments are what happened, and the fix."""

    def __str__(self) -> str:
        return " ".join(self.args)


def our_fault(original: Path, copy: str, what: str, way_out: str = "") -> CopyError:
    """Return the error for a failed `copy`, such as "quantized copy", of a sound model."""
    return CopyError(
        f"{original.name} is sound, but narrowgauge's {copy} of it is not: {what} "
        f"This is a fault in narrowgauge; please report it. {way_out}".rstrip()
    )


@contextmanager
def own_copy(original: Path, copy: str, way_out: str = "") -> Iterator[None]:
    """Take the blame if the runtime refuses our copy of a model that it has accepted."""
    try:
        yield
    except RefusalError as cause:
        raise our_fault(original, copy, cause.args[0], way_out) from cause


def reason(cause: BaseException) -> str:
    """Return a runtime's message without its source locations."""
    text = " ".join(_NOISE.sub("", str(cause)).split()).rstrip(". ")
    return (text or type(cause).__name__)[:_LONGEST_REASON]


@contextmanager
def loading(runtime: str, model: Path) -> Iterator[None]:
    """Turn whatever the runtime raises on this model into a RefusalError with a fix."""
    try:
        yield
    except NarrowgaugeError:
        raise
    except Exception as cause:  # no runtime has a common base for its errors
        if re.search("[\ud800-\udfff]", str(model)):
            raise ModelError(
                f"{runtime} takes only paths in UTF-8, which {model} is not. Rename it."
            ) from cause
        why = reason(cause)
        custom = re.search("custom op|not a registered|No conversion rule|unsupported opset", why)
        fix = (
            "If it has custom operators, give their library with --cpu-extension."
            if custom
            else "Check the file, or try another --runtime or --device."
        )
        raise RefusalError(f"{runtime} cannot load {model.name}: {why}.", fix) from cause


@contextmanager
def extending(runtime: str, library: Path, wanted: str) -> Iterator[None]:
    """Turn a failure to load an extension into an OptionError that says what is `wanted`."""
    try:
        yield
    except Exception as cause:
        raise OptionError(
            f"{runtime} cannot load the extension {library}: {reason(cause)}. "
            f"It takes {wanted}. {libraries_beside(library)}"
        ) from cause


def libraries_beside(library: Path) -> str:
    """Return a sentence that lists the shared libraries in the same folder."""
    names = sorted(
        file.name
        for suffix in ("so", "dll", "dylib")
        for file in library.parent.glob(f"*.{suffix}")
    )
    return f"Libraries available in {library.parent}: {', '.join(names[:20]) or 'none'}."


def run_failure(
    runtime: str, ports: Sequence[Port], inputs: Mapping[str, Array], cause: Exception
) -> NarrowgaugeError:
    """Blame the inputs where they do not fit the ports, and otherwise the model."""
    if isinstance(cause, NarrowgaugeError):
        return cause
    if misfit := first_misfit(ports, inputs):
        return misfit
    given = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
    return RefusalError(
        f"{runtime} failed to run the model on {given or 'no inputs'}: {reason(cause)}.",
        "Check the inputs' shapes and values.",
    )


def first_misfit(ports: Sequence[Port], inputs: Mapping[str, Array]) -> DataError | None:
    """Return the error for the first input that is missing or has the wrong type or shape."""
    for port in ports:
        if port.name not in inputs:
            names = ", ".join(wanted.name for wanted in ports)
            return DataError(f"The input {port.name!r} is missing. The model takes: {names}.")
        array = inputs[port.name]
        if not port.quantization and array.dtype != port.dtype:
            return DataError(f"The input {port.name!r} must be {port.dtype}, not {array.dtype}.")
        if not fits(array.shape, port):
            return DataError(f"The model takes {describe(port)}, not {list(array.shape)}.")
    return None


@contextmanager
def native_logs_muted(descriptor: int = 2) -> Iterator[Callable[[], str]]:
    """Hide what a native library writes to stderr or stdout, and yield a function that reads it."""
    with _stderr_lock, tempfile.TemporaryFile() as sink:
        (sys.stderr if descriptor == 2 else sys.stdout).flush()
        saved = os.dup(descriptor)
        os.dup2(sink.fileno(), descriptor)

        def read() -> str:
            sink.seek(0)
            return sink.read().decode(errors="replace")

        try:
            yield read
        finally:
            os.dup2(saved, descriptor)
            os.close(saved)
