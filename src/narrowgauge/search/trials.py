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
    """What a candidate costs on the objective: its latency or its size."""

    value: float
    """The cost as a share of the float model's."""
    beats_float: bool
    speedup: Ratio | None = None
    size: int | None = None
    """The bytes of its files, under the size objective."""


@dataclass(frozen=True)
class Assessment:
    """How accurate a candidate is on the search samples."""

    error: float
    """The outputs' noise power ÷ their signal power.

    Unlike a drop it is continuous, so it ranks well.
    """
    estimates: tuple[Estimate, ...]
    """The estimated drop in each guarded metric."""
    samples: int
    excess: float = 0.0
    """Above 1, it fails a check other than the metrics, and by about that factor of error."""
    cautious_use: float = 0.0
    """The share of the allowed error that it uses, with any margin that the trials keep."""
    rules_out_luck: bool = False
    """Its drop was predicted from every changed answer, so a low SQNR raises no further doubt."""


@dataclass(frozen=True)
class LayerTimes:
    """Each layer's time and that of all conversions, in milliseconds, from the profile."""

    layers: Mapping[str, float]
    conversions: float

    @property
    def total(self) -> float:
        """Return the time of the whole model."""
        return sum(self.layers.values()) + self.conversions

    def scaled_to(self, total: float) -> "LayerTimes":
        """Return the same shares of another total."""
        factor = total / (self.total or 1.0)
        layers = {name: factor * layer for name, layer in self.layers.items()}
        return LayerTimes(layers, factor * self.conversions)


class Trials(Protocol):
    """Builds and measures Recipes for the search."""

    def costs(self, recipes: Sequence[Recipe]) -> list[Cost | TrialFailedError]:
        """Measure the costs of these Recipes side by side."""

    def layer_times(self, recipe: Recipe | None) -> LayerTimes:
        """Profile a Recipe's model, or the float model for None."""

    def error(self, recipe: Recipe, samples: int) -> float:
        """Return the output error on the first few samples."""

    def assess(self, recipe: Recipe, is_clear: Callable[[Assessment], bool]) -> Assessment:
        """Score on twice as many samples each time, until `is_clear` or there are no more."""

    def note(self, text: str) -> None:
        """Tell the user what is going on."""
