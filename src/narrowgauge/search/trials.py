"""All that the search can measure: Recipes, built and run on the search samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Ratio
from narrowgauge.search.recipes import Recipe


class TrialFailedError(Exception):
    """The runtime could not load or run one candidate. The search goes on without it."""


class OutOfTimeError(Exception):
    """Only the time kept back for checking the best candidate is left."""


@dataclass(frozen=True)
class Cost:
    value: float
    """On the objective, as a share of the float model's."""
    beats_float: bool
    speedup: Ratio | None = None
    size: int | None = None
    """Under the size objective."""


@dataclass(frozen=True)
class Assessment:
    error: float
    """Output noise over signal: continuous, and so fit for ranking."""
    estimates: tuple[Estimate, ...]
    """Of the drop in each guarded metric."""
    samples: int
    excess: float = 0.0
    """Above 1 it fails a check beside the metrics, and by about that factor of error."""
    cautious_use: float = 0.0
    """The share of the allowed error that it uses, with any margin that the trials keep."""


@dataclass(frozen=True)
class LayerTimes:
    """Milliseconds, from the runtime's profile."""

    layers: Mapping[str, float]
    conversions: float

    @property
    def total(self) -> float:
        """Of the whole model."""
        return sum(self.layers.values()) + self.conversions

    def scaled_to(self, total: float) -> "LayerTimes":
        """The same shares of another total."""
        factor = total / (self.total or 1.0)
        layers = {name: factor * layer for name, layer in self.layers.items()}
        return LayerTimes(layers, factor * self.conversions)


class Trials(Protocol):
    def costs(self, recipes: Sequence[Recipe]) -> list[Cost | TrialFailedError]:
        """Measured side by side."""

    def layer_times(self, recipe: Recipe | None) -> LayerTimes:
        """None stands for the float model."""

    def error(self, recipe: Recipe, samples: int) -> float:
        """`Assessment.error` on the first few samples."""

    def assess(self, recipe: Recipe, is_clear: Callable[[Assessment], bool]) -> Assessment:
        """On twice as many samples each time, until `is_clear` or there are no more."""

    def note(self, text: str) -> None:
        """Tell the user what is going on."""
