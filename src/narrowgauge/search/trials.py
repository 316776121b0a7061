"""The one thing that the search is handed: it builds and measures Plans on the search samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Ratio
from narrowgauge.quantize.plan import Plan


class TrialFailedError(Exception):
    """The runtime could not load or run one candidate. The search goes on without it."""


class OutOfTimeError(Exception):
    """Only the time kept back for checking the best candidate is left."""


@dataclass(frozen=True)
class Assessment:
    error: float
    """Output noise over signal: continuous, and so fit for ranking."""
    estimates: tuple[Estimate, ...]
    """Of the drop in each guarded metric."""
    samples: int


@dataclass(frozen=True)
class LayerTimes:
    """Milliseconds, from the runtime's profile."""

    layers: Mapping[str, float]
    conversions: float


class Trials(Protocol):
    def size(self, plan: Plan | None) -> int:
        """Bytes on disk. None stands for the float model, here and below."""

    def speedups(self, plans: Sequence[Callable[[], Plan]]) -> list[Ratio | TrialFailedError]:
        """Timed together, against the quickest way to run the float model."""

    def layer_times(self, plan: Plan | None) -> LayerTimes: ...

    def error(self, plan: Plan, samples: int) -> float:
        """`Assessment.error` on the first few samples."""

    def assess(self, plan: Plan, is_clear: Callable[[Assessment], bool]) -> Assessment:
        """On all the search samples, or on as many as it takes until `is_clear`."""
