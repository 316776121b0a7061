"""Refuses a file that is too large or damaged. Readers count as they go, to refuse early."""

import struct
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from narrowgauge.errors import ModelError

FILE_BYTES = {"onnx": 2**31, "openvino": 2**27, "tflite": 2**36, "circle": 2**36}
MOST = {"operators": 500_000, "tensors": 1_000_000}
DEEPEST = 30  # protobuf parses ONNX graphs no deeper

_FIXES = {"onnx": "Save it with its weights as external data."}

# What parsers raise when offsets, indices, types or text in a file are not what they should be.
_SYMPTOMS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
)


def check_file_size(path: Path, format: str) -> None:
    """Refuse a file that is too large for its format, before any of it is parsed."""
    size, limit = path.stat().st_size, FILE_BYTES[format]
    if size > limit:
        raise ModelError(
            f"{path} takes {size:,} bytes, past the limit of {limit:,} for its format. "
            + _FIXES.get(format, "Export the model in parts.")
        )


class Tally:
    """Counts what one file's graphs hold, and raises ModelError past a limit."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._counts = Counter[str]()

    def add(self, what: str, count: int = 1) -> None:
        """Count more operators or tensors."""
        self._counts[what] += count
        if self._counts[what] > MOST[what]:
            raise ModelError(
                f"{self._path} is past the limit of {MOST[what]:,} {what}. "
                "Export the model in parts, or with its loops not unrolled."
            )

    def descend(self, depth: int) -> None:
        """Check the depth of a subgraph. The main graph is at depth 0."""
        if depth > DEEPEST:
            raise ModelError(
                f"{self._path} is nested past the limit of {DEEPEST} levels. "
                "Export the model with flatter control flow."
            )


@contextmanager
def reading(path: Path | str, *symptoms: type[Exception]) -> Iterator[None]:
    """Turn a failure to make sense of `path` into a ModelError."""
    expected: tuple[type[Exception], ...] = (*_SYMPTOMS, *symptoms)
    try:
        yield
    except OSError as cause:
        raise ModelError(
            f"Cannot read {cause.filename or path}: {cause.strerror or cause}. "
            "Check the path and its permissions."
        ) from cause
    except expected as cause:
        reason = (str(cause).strip().splitlines() or [type(cause).__name__])[0][:200].rstrip(".")
        raise ModelError(
            f"{path} is truncated or corrupt ({reason}). Export or download it again."
        ) from cause
