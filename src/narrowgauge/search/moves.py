"""The contract of a move, and the way from a Recipe to its Plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

from narrowgauge.platforms.table import Objective
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.planner import Config, Outline, Planner
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.recipes import Offer, Recipe


@dataclass
class Move(ABC):
    """One kind of change to a model. The search knows it only by its offers."""

    planning: "Planning"

    name: ClassVar[str]
    is_free: ClassVar[bool] = False
    """Its choices cost nothing, so each is simply tried, and kept if it helps."""
    spends: ClassVar[bool] = False
    """It buys speed with accuracy, so it has its turn once a model is within the limits."""

    @abstractmethod
    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> Sequence[Offer]:
        """Changes to `base`. Trials to find less error are worth it only where it `missed`."""

    @abstractmethod
    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        """`choices` are its own, by site."""

    @abstractmethod
    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        """A few words for the result."""

    def weights_kept(self, config: Config) -> Mapping[str, float]:
        """The share of its weights that a layer keeps, where that is not all."""
        return {}


class Restructuring(Protocol):
    def planner(self, config: Config) -> Planner:
        """For the model as the Config's outline leaves it."""


class Planning:
    """One model's Planner, with the moves that may change what it is asked for."""

    def __init__(
        self,
        planner: Planner,
        moves: Sequence[Callable[["Planning"], Move]],
        objective: Objective,
        percentiles: Sequence[float] = (),
        restructuring: Restructuring | None = None,
    ) -> None:
        self._restructuring = restructuring
        self.planner, self.objective, self.percentiles = planner, objective, percentiles
        self.moves = [each(self) for each in moves]
        self.excess: Callable[[Plan], str] | None = None
        """Says what a Plan needs beyond the device's memory, where the search is to heed that."""

    def config(self, recipe: Recipe) -> Config:
        """The scheme, after each move's choices."""
        config = Config(recipe.scheme)
        for move in self.moves:
            if choices := recipe.of(move.name):
                config = move.apply(config, choices)
        return config

    def place(self, recipe: Recipe) -> Placement:
        """Each layer's precision in the whole model, which is quick to work out."""
        return self.planner.place(self.config(recipe))

    def plan(self, recipe: Recipe) -> Plan:
        """Everything that a writer needs."""
        return self.planner_for(recipe).plan(self.config(recipe))

    def planner_for(self, recipe: Recipe) -> Planner:
        """A change of structure takes a refit and new statistics, which is slow."""
        config = self.config(recipe)
        if self._restructuring is None or config.outline == Outline():
            return self.planner
        return self._restructuring.planner(config)

    def spends(self, recipe: Recipe) -> bool:
        """Whether it buys speed with accuracy, by doing less of the model's work."""
        return any(each.spends and recipe.of(each.name) for each in self.moves)

    def changes(self, recipe: Recipe) -> dict[str, str]:
        """In words, by move."""
        config, made = self.config(recipe), (m for m in self.moves if recipe.of(m.name))
        words = {move.name: move.describe(config, recipe.of(move.name)) for move in made}
        return {name: text for name, text in words.items() if text}

    def describe(self, recipe: Recipe) -> str:
        """In one line."""
        return "; ".join([recipe.scheme.name, *self.changes(recipe).values()])
