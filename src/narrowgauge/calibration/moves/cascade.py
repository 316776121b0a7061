"""The move that puts cheap models in front of the accurate one, to answer what they are sure of."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from narrowgauge.calibration.moves.exit_early import ExitEarly
from narrowgauge.calibration.moves.restructurer import Restructurer
from narrowgauge.calibration.moves.steering import Steering
from narrowgauge.calibration.stopwatch import CANDIDATE, Speed
from narrowgauge.calibration.workbench.building import SECONDS_EACH
from narrowgauge.calibration.workbench.trials import as_a_trial
from narrowgauge.measure.gate import TensorGate
from narrowgauge.quantize.plan import Plan, Stage
from narrowgauge.quantize.planner import Config
from narrowgauge.search import cascading
from narrowgauge.search.candidates import TIE, Candidate, Candidates
from narrowgauge.search.moves import CombiningMove
from narrowgauge.search.path import Proposal
from narrowgauge.search.planning import ConfigMove
from narrowgauge.search.recipes import Choice, Offer, Recipe
from narrowgauge.search.trials import Assessment, Cost, TrialFailedError

NAME = "cascade"
_DRAFT = "draft"
_STAGE_COSTS = (0.16, 0.24, 0.35, 0.5)
"""The stages that are tried cost about these shares of the plain model."""
_LEAST_COST = 0.01
_NEAR = 1.15
"""A model that has already been tried stands for any stage whose cost is within this factor."""
_AIMS = (0.85, 0.55, 0.35)
"""The share of the limits that each finalist may use."""
_PLAIN = "plain"
_LEAST_GAIN = 1.08
"""A smaller gain over the plain model is gone once a few more inputs are hard."""
_TIMING_SHARE = 0.06


class _EarlyStage(NamedTuple):
    """The choice at one site of a cascade."""

    recipe: Recipe
    least_gap: float
    hands_over: str | None


class _Choices(NamedTuple):
    """The stages that have run, and the cascades that can be made of them."""

    recipes: Sequence[Recipe]
    runs: Sequence[cascading.StageRun]
    lasts: Sequence[int]
    """The positions of the stages that may come last."""
    cascades: Sequence[cascading.Cascade]

    def hosts_for_exits(self, drop: float) -> list[Recipe]:
        """Pick the stages that take most of the time, in the best cascade within this drop."""
        best = next((own for own in self.cascades if own.cautious_drop <= drop), None)
        cheapest_last = min(self.lasts, key=lambda number: self.runs[number].cost)
        numbers = (best.stages[0], best.stages[-1]) if best else (0, cheapest_last)
        recipes = dict.fromkeys(self.recipes[number] for number in numbers)
        return [recipe for recipe in recipes if not is_draft(recipe)]


@dataclass
class Cascade(ConfigMove, CombiningMove):
    """Builds cascades.

    A site is the number of an early stage, and the rest of the Recipe is that of the last stage.
    The Recipe of the user's draft has only the site "draft".
    """

    restructurer: Restructurer
    gate: TensorGate
    only_exits: bool = False
    """Every early stage must be an exit of the next stage, since the user allowed no others."""
    about_draft: str = ""
    """What came of running the user's draft, in words."""
    _plans: dict[Recipe, Plan] = field(default_factory=dict)

    name = NAME
    is_structural = True
    most_finalists = len(_AIMS)

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        return []

    def has_place(self) -> bool:
        if self.only_exits and not self._exits:
            return False
        if obstacle := self._obstacle():
            self.restructurer.obstacles[self.name] = obstacle
        return not obstacle

    def finalists(
        self,
        base: Candidate,
        proposals: Sequence[Proposal],
        candidates: Candidates,
        limits: Sequence[float],
        ceiling: float,
    ) -> Iterator[Candidate]:
        self._run([base.recipe, *self._stages_to_try(base, proposals, candidates)])
        choices = self._choices(base, candidates, limits[0])
        if self._exits and choices.recipes:
            hosts = choices.hosts_for_exits(_AIMS[0] * limits[0])
            self._run([stage for host in hosts for stage in self._exits.exits_of(host)])
            choices = self._choices(base, candidates, limits[0])
        recipes, runs, _, options = choices
        for aim in _AIMS:
            aimed = [aim * limit for limit in limits]
            for position, option in enumerate(options):
                if option.cost * TIE >= ceiling:
                    return
                gaps = [runs[number].gaps for number in option.stages]
                exits = cascading.exits_of(gaps, option.least_gaps)
                own = [recipes[number] for number in option.stages]
                if assessment := self._steering.within(aimed, own, exits, option.drop):
                    options = options[position + 1 :]
                    recipe = _recipe_of(own, option.least_gaps)
                    finalist = self._timed(recipe, base.recipe, assessment, exits, candidates)
                    if finalist.cost.beats_float and finalist.cost.value * TIE < ceiling:
                        yield finalist
                    break

    def _run(self, recipes: Sequence[Recipe]) -> None:
        """Run each of these stages on the samples that steer. One that fails is left out."""
        for recipe in recipes:
            self.restructurer.check_time()
            try:
                with as_a_trial(self.restructurer.workbench):
                    self._steering.run(recipe, self._plan_of(recipe))
            except TrialFailedError as failure:
                self.about_draft = str(failure) if is_draft(recipe) else self.about_draft
                continue
            if is_draft(recipe):
                self.about_draft = (
                    f"It gives the model's answer for {self._steering.agreement(recipe):.0%} of "
                    "the samples. If that is few, check its class order and its preprocessing."
                )

    def _choices(self, base: Candidate, candidates: Candidates, limit: float) -> _Choices:
        """Time the stages that have run, and work out the best cascades of them."""
        priced = candidates.price(self._steering.stages)
        costs = {stage.recipe: stage.cost.value for stage in priced if stage.cost.value < math.inf}
        if next(iter(costs), None) != base.recipe:
            return _Choices([], [], [], [])
        recipes = list(costs)
        runs = [
            run._replace(
                hands_over_to=frozenset(
                    number for number, later in enumerate(recipes) if _hand_over(recipe, later)
                )
            )
            for recipe, run in zip(recipes, self._steering.runs(costs), strict=True)
        ]
        lasts = [n for n in cascading.safe_to_end(runs, limit) if self._may_end(recipes[n])]
        options = cascading.frontier(runs, lasts, base.cost.value, self.only_exits)
        return _Choices(recipes, runs, lasts, options)

    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        return config

    def finish(self, plan: Plan, config: Config, choices: Mapping[str, Any]) -> Plan:
        if _DRAFT in choices:
            return self.restructurer.draft_plan(config)
        stages = tuple(
            Stage(
                plan=self._plan_of(recipe),
                output=self._steering.output,
                least_gap=least_gap,
                hands_over=hands_over,
            )
            for recipe, least_gap, hands_over in choices.values()
        )
        return plan.model_copy(update={"stages": stages, "format_version": 3})

    def describe(self, config: Config, choices: Mapping[str, Any]) -> str:
        if _DRAFT in choices:
            return "the draft alone"
        stages = (self.stage_in_words(stage.recipe) for stage in choices.values())
        return f"answered where sure by a stage with {', then by one with '.join(stages)}"

    def stage_in_words(self, recipe: Recipe) -> str:
        """Describe how a stage differs from the plain model."""
        if is_draft(recipe):
            return "the draft"
        structural = [move.name for move in self.planning.moves if move.is_structural]
        changes = self.planning.changes(recipe)
        return "; ".join(changes[name] for name in structural if name in changes)

    def _obstacle(self) -> str | None:
        """Say why this model cannot have a cascade, if there is a reason."""
        restructurer = self.restructurer
        if restructurer.platform.needs_integers:
            return "Its gates need float outputs."
        if restructurer.workbench.source.format == "circle":
            return "It is for ONNX, OpenVINO IR and TFLite."
        if self.planning.objective != "latency" or not restructurer.platform.is_this_machine:
            return "It is for latency, on a machine that can be timed."
        return self._steering.obstacle()

    @cached_property
    def _steering(self) -> Steering:
        return Steering(self.restructurer, self.gate)

    @cached_property
    def _exits(self) -> ExitEarly | None:
        """Return the move that adds early exits, if it is allowed and suits the model."""
        move = self.restructurer.moves.get(ExitEarly.name)
        return move if isinstance(move, ExitEarly) and move.has_place() else None

    def _plan_of(self, recipe: Recipe) -> Plan:
        if recipe not in self._plans:
            self._plans[recipe] = self.planning.plan(recipe)
        return self._plans[recipe]

    def _stages_to_try(
        self, base: Candidate, proposals: Sequence[Proposal], candidates: Candidates
    ) -> list[Recipe]:
        """Choose a few of the structural moves' proposals, from very cheap to nearly accurate."""
        tried = [proposal for proposal in proposals if candidates[proposal.recipe].assessment]
        if self.only_exits:  # then they can only be last stages
            return [proposal.recipe for proposal in tried]
        chosen = list(tried)
        shares = _STAGE_COSTS[-1:] if self._only_for_early_stages else _STAGE_COSTS
        for share in shares if proposals else ():

            def distance(proposal: Proposal, wanted: float = share * base.cost.value) -> float:
                return abs(math.log(_likely_cost(proposal, base) / wanted))

            if min(map(distance, chosen), default=math.inf) > math.log(_NEAR):
                chosen.append(min(proposals, key=distance))
        recipes = [proposal.recipe for proposal in chosen]
        recipes += [base.recipe.choosing([choice]) for choice in self._only_for_early_stages]
        if self.restructurer.workbench.draft:
            recipes.append(Recipe(base.recipe.scheme, frozenset([Choice(self.name, _DRAFT, True)])))
        return list(dict.fromkeys(recipes))

    @cached_property
    def _only_for_early_stages(self) -> list[Choice]:
        moves = self.restructurer.moves.values()
        return [choice for move in moves for choice in move.for_early_stages()]

    def _may_end(self, recipe: Recipe) -> bool:
        """Say whether a model may be the last stage, which needs moves that the user allowed."""
        return recipe.choices.isdisjoint(self._only_for_early_stages) and not any(
            move is self or move is self._exits or move.is_for_stages_only
            for move in self.planning.moves_in(recipe)
        )

    def _timed(
        self,
        recipe: Recipe,
        base: Recipe,
        assessment: Assessment,
        exits: np.ndarray,
        candidates: Candidates,
    ) -> Candidate:
        """Time a cascade as a whole, since a branch may run slower than a model by itself.

        The plain model takes its turns too. Two timings beside float differ by more than a small
        cascade gains.
        """
        workbench, progress = self.restructurer.workbench, self.restructurer.progress
        try:
            with as_a_trial(workbench), progress.step("Timing a cascade"):
                models = {CANDIDATE: recipe, _PLAIN: base}
                sessions = {n: workbench.load(self.planning.plan(r)) for n, r in models.items()}
                timer, stopwatch = self._steering.timer(exits, sessions), workbench.stopwatch
                most = self.restructurer.budget.share(_TIMING_SHARE)
                timings = stopwatch.time(
                    timer, [*stopwatch.rivals, *models], 2 * SECONDS_EACH, most
                )
        except TrialFailedError as failure:
            candidates.note_failure(recipe, failure)
            return candidates[recipe]
        ratio, gain = Speed(timings).ratio, timings.ratio(CANDIDATE, _PLAIN).value
        is_worthwhile = ratio.favoured and gain > _LEAST_GAIN
        cost = Cost(candidates[base].cost.value / gain, is_worthwhile, ratio)
        return candidates.note(recipe, cost, assessment)


def _likely_cost(proposal: Proposal, base: Candidate) -> float:
    """Correct a proposal's cost, which takes savings to compound, where one move makes them all."""
    if len({choice.move for choice in proposal.recipe.choices - base.recipe.choices}) > 1:
        return proposal.cost
    return base.cost.value * max(1 + math.log(proposal.cost / base.cost.value), _LEAST_COST)


def likely_speedup(accuracy: float, shrinks_an_image: bool) -> float:
    """Estimate what a cascade gains at a threshold of one point, without building any stage.

    The cheap stage's cost and the share that it passes on are fitted to the benchmark's models.
    """
    first_stage = 0.5 if shrinks_an_image else 0.4
    return 1 / (first_stage + 1.4 * (1 - accuracy / 100))


def is_draft(stage: Recipe) -> bool:
    """Say whether a stage's Recipe stands for the user's draft."""
    return _DRAFT in stage.of(NAME)


def stages_of(recipe: Recipe) -> list[Recipe]:
    """List the Recipes of a cascade's stages. Any other model is its own only stage."""
    choices: Mapping[str, Any] = recipe.of(NAME)
    last = replace(recipe, choices=frozenset(c for c in recipe.choices if c.move != NAME))
    return [*(stage.recipe for stage in choices.values()), last]


def _hand_over(stage: Recipe, later: Recipe) -> str | None:
    """Name the place from which a later stage can go on, if both are parts of one model."""
    after = stage.of(ExitEarly.name).get("after")
    are_one_model = all(choice.move == ExitEarly.name for choice in stage.choices ^ later.choices)
    return str(after) if after and are_one_model else None


def _recipe_of(stages: Sequence[Recipe], least_gaps: Sequence[float]) -> Recipe:
    early = map(_EarlyStage, stages, least_gaps, map(_hand_over, stages, stages[1:]))
    return stages[-1].choosing(Choice(NAME, str(n), stage) for n, stage in enumerate(early))
