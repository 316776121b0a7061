"""Reads counts, times, sizes and lists of names as users type them."""

import math
import re
from collections.abc import Sequence
from numbers import Real

from narrowgauge.errors import OptionError

_BYTES_IN = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3}
_SECONDS_IN = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def positive(count: object, what: str) -> int:
    """Return the count as an int, or raise an OptionError about `what` unless it is 1 or more."""
    if isinstance(count, bool) or not hasattr(count, "__index__") or count.__index__() < 1:
        raise OptionError(f"{what} must be a whole number of at least 1, not {count!r}.")
    return int(count.__index__())


def check_counts(**counts: object) -> None:
    """Refuse any of these options that is given, but is not a whole number of at least 1."""
    for name, count in counts.items():
        if count is not None:
            positive(count, f"--{name.replace('_', '-')}")


def check_threshold(threshold: object) -> None:
    """Refuse a threshold that is given, but is negative or not a finite number."""
    if threshold is not None and not is_between(threshold, 0, math.inf):
        raise OptionError(
            f"The threshold is {threshold}, but it is the drop that you allow, so it must "
            "be 0 or more. --threshold 1 allows one point."
        )


def is_between(value: object, low: float, high: float) -> bool:
    """Say whether the value is a number from `low` up to, but not including, `high`."""
    return isinstance(value, Real) and low <= float(value) < high


def names_in(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Split several names, or one string with commas or line ends between the names."""
    texts = [given] if isinstance(given, str) else given or ()
    parts = (part.strip() for text in texts for part in text.replace("\n", ",").split(","))
    return tuple(part for part in parts if part)


def seconds_in(time: float | str | None, what: str) -> float | None:
    """Read a time above zero: a number of seconds, or a text such as 90s, 10m or 1.5h."""
    if isinstance(time, str):
        text = time.strip().lower()
        number = text.rstrip("abcdefghijklmnopqrstuvwxyz")
        try:
            time = float(number) * _SECONDS_IN[text[len(number) :]]
        except (KeyError, ValueError):
            raise OptionError(f"Cannot read the {what} {time!r}. Write 90s, 10m or 2h.") from None
    if time is not None and not is_between(time, 1e-9, math.inf):
        raise OptionError(f"The {what} is {time}. Give a time above zero.")
    return time


def bytes_in(size: int | str | None, flag: str) -> int | None:
    """Read a size. K, M and G count in 1024s, with or without B or iB, as linkers do."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([kmg])i?)?b?", str(size).strip().lower())
    amount = int(float(match[1]) * _BYTES_IN[match[2] or ""]) if match else 0
    if amount < 1:
        raise OptionError(f"Cannot read {flag} {size!r}. Write bytes, or such as 256K or 2M.")
    return amount
