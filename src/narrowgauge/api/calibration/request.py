"""The user's wishes for one calibration, checked before any work starts."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import get_args

from narrowgauge.data.shapes import ShapeSpec
from narrowgauge.errors import OptionError
from narrowgauge.platforms.table import Objective
from narrowgauge.quantize.ranges import METHODS, RangeMethod

_MOST_PERCENTILES = 50
_UNITS = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3}


@dataclass(frozen=True)
class Request:
    threshold: float | None
    objective: Objective
    platform: str | None
    shape: ShapeSpec | None
    strict: bool
    search: bool
    time_budget: float | None
    seed: int
    batch_size: int | None
    exclude: tuple[str, ...]
    exclude_types: tuple[str, ...]
    percentiles: tuple[float, ...]
    timing_iterations: int | None
    export_finalists: Path | None
    ram_limit: int | None = None
    flash_limit: int | None = None
    candidate_timeout: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and not _is_between(self.threshold, 0, math.inf):
            raise OptionError(
                f"The threshold is {self.threshold}, but it is the drop that you allow, so it must "
                "be 0 or more. --threshold 1 allows one point."
            )
        if self.objective not in get_args(Objective):
            raise OptionError(f"Unknown objective {self.objective!r}. Use latency or size.")
        times = {"time budget": self.time_budget, "candidate timeout": self.candidate_timeout}
        for what, seconds in times.items():
            if seconds is not None and not _is_between(seconds, 1e-9, math.inf):
                raise OptionError(f"The {what} is {seconds}. Give a time above zero.")
        if not isinstance(self.seed, Integral):
            raise OptionError(f"The seed must be a whole number, not {self.seed!r}.")
        if not self.search and (self.strict or self.export_finalists):
            other = "--strict" if self.strict else "--export-finalists"
            raise OptionError(f"{other} needs the search, which --no-search skips. Drop one.")
        if not all(_is_between(each, 50, 100.0001) for each in self.percentiles):
            raise OptionError(f"Percentiles must be from 50 to 100, not {self.percentiles}.")

    @property
    def ranges(self) -> tuple[RangeMethod, ...]:
        return (*METHODS, *self.percentiles)


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) < high


def names_in(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Several names, or one string of names with commas or line ends between them."""
    texts = [given] if isinstance(given, str) else given or ()
    parts = (part.strip() for text in texts for part in text.replace("\n", ",").split(","))
    return tuple(part for part in parts if part)


def seconds_in(budget: float | str | None, what: str = "time budget") -> float | None:
    """Seconds, or a text such as 90s, 10m or 1.5h."""
    if not isinstance(budget, str):
        return budget
    number = budget.strip().lower().rstrip("abcdefghijklmnopqrstuvwxyz")
    unit = budget.strip().lower()[len(number) :]
    units = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
    try:
        return float(number) * units[unit]
    except (KeyError, ValueError):
        raise OptionError(f"Cannot read the {what} {budget!r}. Write 90s, 10m or 2h.") from None


def percentile_sweep(step: float | None, floor: float | None) -> tuple[float, ...]:
    """The old tool's sweep: down from 100 by `step`, as far as `floor`."""
    if step is None and floor is None:
        return ()
    step, floor = 0.5 if step is None else step, 95 if floor is None else floor
    if not (step > 0 and 50 <= floor <= 100 and (100 - floor) / step <= _MOST_PERCENTILES):
        raise OptionError(
            f"Cannot sweep percentiles down to {floor:g} in steps of {step:g}. The boundary "
            f"must be from 50 to 100, and be reached in at most {_MOST_PERCENTILES} steps."
        )
    return tuple(100 - step * count for count in range(1, int((100 - floor) / step + 1e-9) + 1))


def bytes_in(size: int | str | None, flag: str) -> int | None:
    """K, M and G count in 1024s, with or without B or iB, as chip makers and linkers do."""
    if size is None:
        return None
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) *(?:([kmg])i?)?b?", str(size).strip().lower())
    amount = int(float(match[1]) * _UNITS[match[2] or ""]) if match else 0
    if amount < 1:
        raise OptionError(f"Cannot read {flag} {size!r}. Write bytes, or such as 256K or 2M.")
    return amount
