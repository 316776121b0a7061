"""Turns a model file's Recipe into its Plan."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from narrowgauge.platforms.table import Objective
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.planner import Config, Planner
from narrowgauge.search.moves import Move
from narrowgauge.search.recipes import Recipe

_PLANS_KEPT = 12


@dataclass
class ConfigMove(Move):
    """A move whose choices change the Config that a model file's Plan is made from."""

    planning: "Planning"

    @abstractmethod
    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        """Return the Config with this move's choices, which are given by site."""

    @abstractmethod
    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        """Describe these choices in a few words, for the result."""

    def finish(self, plan: Plan, config: Config, choices: Mapping[str, Hashable]) -> Plan:
        """Return the Plan with whatever this move adds once the layers are planned."""
        return plan

    def weights_kept(self, choices: Mapping[str, Hashable]) -> Mapping[str, float]:
        """Return the share of its weights that each layer keeps, where that is not all."""
        return {}


class Restructuring(Protocol):
    """Plans a model after structural moves have edited its graph."""

    def planner(self, config: Config) -> Planner:
        """Return the Planner for the model as the Config's outline leaves it."""


class Planning:
    """One model's Planner, with the moves that may change what it is asked for."""

    def __init__(
        self,
        planner: Planner,
        moves: Sequence[Callable[["Planning"], ConfigMove]],
        objective: Objective,
        percentiles: Sequence[float] = (),
        restructuring: Restructuring | None = None,
    ) -> None:
        self._restructuring = restructuring
        self.planner, self.objective, self.percentiles = planner, objective, percentiles
        self.moves = [make_move(self) for make_move in moves]
        self._slow_plans: dict[Recipe, Plan] = {}
        """The last few Plans that took statistics of their own."""
        self.excess: Callable[[Plan], str] | None = None
        """Says what a Plan needs beyond the device's memory, where the search is to heed that."""

    def config(self, recipe: Recipe) -> Config:
        """Return the Recipe's scheme with each move's choices applied."""
        config = Config(recipe.scheme)
        for move in self.moves_in(recipe):
            config = move.apply(config, recipe.of(move.name))
        return config

    def place(self, recipe: Recipe) -> Placement:
        """Work out each layer's precision in the unedited model, which is quick."""
        return self.planner.place(self.config(recipe))

    def plan(self, recipe: Recipe) -> Plan:
        """Work out everything that a writer needs."""
        config = self.config(recipe)
        plan = self._slow_plans.pop(recipe, None)
        if plan is None:
            plan = self.planner_for(recipe).plan(config)
            for move in self.moves_in(recipe):
                plan = move.finish(plan, config, recipe.of(move.name))
        if plan.layers and self.does_less_work(recipe):
            self._slow_plans = dict([*self._slow_plans.items(), (recipe, plan)][-_PLANS_KEPT:])
        return plan

    def planner_for(self, recipe: Recipe) -> Planner:
        """Return the Recipe's Planner. An edited graph takes new statistics, which is slow."""
        config = self.config(recipe)
        if self._restructuring is None or not config.outline:
            return self.planner
        return self._restructuring.planner(config)

    def moves_in(self, recipe: Recipe) -> list[ConfigMove]:
        """List the moves that have made a choice in the Recipe."""
        return [move for move in self.moves if recipe.of(move.name)]

    def does_less_work(self, recipe: Recipe) -> bool:
        """Say whether the Recipe buys speed with accuracy by a structural move."""
        return any(move.is_structural for move in self.moves_in(recipe))

    def changes(self, recipe: Recipe) -> dict[str, str]:
        """Describe what each move changed, by the move's name."""
        config, moves = self.config(recipe), self.moves_in(recipe)
        words = {move.name: move.describe(config, recipe.of(move.name)) for move in moves}
        return {name: text for name, text in words.items() if text}

    def describe(self, recipe: Recipe) -> str:
        """Describe the Recipe in one line."""
        return "; ".join([recipe.scheme.name, *self.changes(recipe).values()])
