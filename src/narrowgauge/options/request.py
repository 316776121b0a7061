"""The options of one calibration, checked before any work starts. Like `declared`, it is light."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from narrowgauge.errors import OptionError
from narrowgauge.options.declared import Flag, positive

if TYPE_CHECKING:
    from narrowgauge.data.shapes import ShapeSpec

ALLOWABLE = ("prune", "merge-tokens", "resize")

_MOST_PERCENTILES = 50
_UNITS = {"": 1, "k": 1024, "m": 1024**2, "g": 1024**3}


@dataclass(frozen=True)
class Request:
    threshold: float | None = None
    objective: Annotated[Literal["latency", "size"], Flag("latency or size.")] = "latency"
    platform: Annotated[
        str | None,
        Flag(
            "Where it will run: host (the default), x86-avx2, x86-vnni, arm64, tensorrt, "
            "tflite-micro or ethos-u."
        ),
    ] = None
    shape: Annotated["ShapeSpec | None", Flag("The deployed input shape, such as 1,128.")] = None
    strict: Annotated[
        bool, Flag("Demand that the 95% bound is within the threshold.", kind=bool)
    ] = False
    search: bool = True
    time_budget: Annotated[float | None, Flag("Seconds, or such as 10m.")] = None
    seed: Annotated[int, Flag("For dividing the samples.", kind=int)] = 0
    batch_size: Annotated[
        int | None, Flag("The batch size to check at. Default: 1, and 16 if it matters.", kind=int)
    ] = None
    exclude: Annotated[
        tuple[str, ...],
        Flag(
            "Layers to leave in float; * matches any text.",
            *("NAME", "--exclude", "--ignore-layer-names"),
            kind=list[str],
        ),
    ] = ()
    exclude_types: Annotated[
        tuple[str, ...],
        Flag(
            "Operator types to leave in float.",
            *("TYPE", "--exclude-type", "--ignore-layer-types"),
            kind=list[str],
        ),
    ] = ()
    percentiles: tuple[float, ...] = ()
    timing_iterations: int | None = None
    export_finalists: Annotated[
        Path | None, Flag("A folder for up to three finalists.", kind=Path)
    ] = None
    ram_limit: Annotated[int | None, Flag("A microcontroller's arena, such as 256K.")] = None
    flash_limit: Annotated[int | None, Flag("Its room for the model file, such as 1M.")] = None
    candidate_timeout: Annotated[
        float | None, Flag("After this long a load or a run has hung, such as 5m.")
    ] = None
    allow: Annotated[
        tuple[str, ...],
        Flag(
            "Also spend the threshold on less work: prune, merge-tokens, resize, or all.",
            *("MOVES", "--allow"),
            kind=list[str],
        ),
    ] = ()
    standard_operators: Annotated[
        bool, Flag("Add no operator that only one runtime has.", kind=bool)
    ] = False

    @property
    def question(self) -> Self:
        """Return what it asks of a holdout, without the options that change no verdict."""
        return replace(self, export_finalists=None, candidate_timeout=None)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From `calibrate`'s arguments, as users type them."""
        parsers: dict[str, Callable[[Any], Any]] = {
            "time_budget": seconds_in,
            "batch_size": lambda count: positive(count, "--batch-size"),
            "allow": _moves_in,
            "exclude": names_in,
            "exclude_types": names_in,
            "percentiles": tuple,
            "timing_iterations": lambda count: positive(count, "-ic"),
            "export_finalists": Path,
            "ram_limit": lambda size: bytes_in(size, "--ram-limit"),
            "flash_limit": lambda size: bytes_in(size, "--flash-limit"),
            "candidate_timeout": lambda time: seconds_in(time, "candidate timeout"),
        }
        given = {f.name: keywords[f.name] for f in fields(cls) if keywords[f.name] is not None}
        return cls(**given | {key: parsers[key](given[key]) for key in given.keys() & parsers})

    def __post_init__(self) -> None:
        if self.threshold is not None and not _is_between(self.threshold, 0, math.inf):
            raise OptionError(
                f"The threshold is {self.threshold}, but it is the drop that you allow, so it must "
                "be 0 or more. --threshold 1 allows one point."
            )
        if self.objective not in ("latency", "size"):
            raise OptionError(f"Unknown objective {self.objective!r}. Use latency or size.")
        times = {"time budget": self.time_budget, "candidate timeout": self.candidate_timeout}
        for what, seconds in times.items():
            if seconds is not None and not _is_between(seconds, 1e-9, math.inf):
                raise OptionError(f"The {what} is {seconds}. Give a time above zero.")
        if not isinstance(self.seed, Integral):
            raise OptionError(f"The seed must be a whole number, not {self.seed!r}.")
        searching = ("strict", "export_finalists", "allow")
        for name in () if self.search else (each for each in searching if getattr(self, each)):
            other = "--" + name.replace("_", "-")
            raise OptionError(f"{other} needs the search, which --no-search skips. Drop one.")
        if not all(_is_between(each, 50, 100.0001) for each in self.percentiles):
            raise OptionError(f"Percentiles must be from 50 to 100, not {self.percentiles}.")


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and low <= float(value) < high


def names_in(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """Several names, or one string of names with commas or line ends between them."""
    texts = [given] if isinstance(given, str) else given or ()
    parts = (part.strip() for text in texts for part in text.replace("\n", ",").split(","))
    return tuple(part for part in parts if part)


def _moves_in(given: str | Sequence[str]) -> tuple[str, ...]:
    names = {word.lower().replace("_", "-") for each in names_in(given) for word in each.split()}
    for name in sorted(names - {*ALLOWABLE, "all"}):
        raise OptionError(f"Cannot allow {name!r}. Name {', '.join(ALLOWABLE)}, or all.")
    return tuple(each for each in ALLOWABLE if names & {each, "all"})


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
