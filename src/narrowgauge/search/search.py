"""The search for the cheapest model within the limits. It has no way to reach the holdout."""

import heapq
import math
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from narrowgauge.platforms.table import FLOAT
from narrowgauge.search import structural
from narrowgauge.search.candidates import (
    TIE,
    Candidate,
    Candidates,
    budget_used,
    is_clearly_over,
    is_clearly_within,
    suspicion,
)
from narrowgauge.search.moves import CombiningMove, Move
from narrowgauge.search.path import Path, Proposal
from narrowgauge.search.recipes import Choice, Offer, Recipe
from narrowgauge.search.trials import Cost, OutOfTimeError, TrialFailedError, Trials

FIRST_ALPHA, _OTHER_ALPHAS = 0.04, 0.01
"""The finalists share the 5% chance that a bound is wrong. The first usually passes."""

_LESS_ERROR = (0.8, 0.4)
"""Each later finalist may have this share of the last one's error.

One failure may be chance, but two hardly are.
"""
_SUSPECTED = "Three finalists like it failed on the held-out samples."
_STRICT_SHARE = 0.5
"""Under --strict the search aims for this share of each limit, to leave room for the bound."""
_AIM_WITH_FEW_STEPS = 0.9
"""A walk that has few trials aims at this share of the limits, since each near miss wastes one."""
_HELPS = 0.9
"""A free choice must leave at most this share of the error, or its gain may be luck."""


@dataclass(frozen=True)
class SearchSettings:
    """What one search has to achieve."""

    limits: tuple[float, ...]
    """The drop allowed in each guarded metric."""
    strict: bool = False
    ceiling: float = 1.0
    """The cost to beat: the float model's, or infinite where that model is no answer."""
    most_steps: int | None = None
    """The most proposals that one walk tries, where a trial is slow."""
    cost_resolution: float = 0.0
    """Proposals whose costs differ by less than this are not told apart."""
    trusted_error: float = math.inf
    """With a larger output error, many samples must show a candidate to be within its limits."""


@dataclass(frozen=True)
class _Goal:
    """The accuracy that a candidate needs to become the next finalist."""

    limits: tuple[float, ...]
    most_error: float = math.inf
    gives_benefit_of_doubt: bool = False
    """A drop that is over by less than its standard error, and than its limit, is left for the
    holdout to decide."""
    trusted_error: float = math.inf

    def budget_used(self, candidate: Candidate) -> float:
        """Return the share of the allowed error that the candidate uses. Above 1, it misses."""
        if (assessment := candidate.assessment) is None:
            return math.inf
        drop = budget_used(assessment, self.limits)
        if self.gives_benefit_of_doubt:
            drop = max(drop - 1, budget_used(assessment, self.limits, -1))
        noise = max(suspicion(assessment, self.limits), assessment.error / self.most_error)
        if not is_clearly_within(assessment, self.limits):
            noise = max(noise, assessment.error / self.trusted_error)
        return max(drop, noise, assessment.excess, assessment.cautious_use)

    def passes(self, candidate: Candidate) -> bool:
        return self.budget_used(candidate) <= 1


class Search:
    """Proposes finalists, cheapest first, by trying Recipes on the search samples."""

    def __init__(
        self,
        starts: Sequence[Recipe],
        moves: Sequence[Move],
        trials: Trials,
        settings: SearchSettings,
    ) -> None:
        self._share = _STRICT_SHARE if settings.strict else 1.0
        self._limits = tuple(self._share * limit for limit in settings.limits)
        self.candidates = Candidates(trials, self._limits)
        self.ran_out_of_time = False
        self.walks: dict[object, list[Proposal]] = {}
        """For each walk along a Path: its starting point, and then the proposals."""
        self.walk: structural.Walk | None = None
        """The walk of the structural moves, once they have had their turn."""
        self._starts, self._trials, self._settings = starts, trials, settings
        self._moves = [move for move in moves if not move.is_structural]
        self._structural = [move for move in moves if move.is_structural]
        self._combining = [move for move in moves if isinstance(move, CombiningMove)]
        self._bases: list[Recipe] = []
        self._paths: dict[tuple[Recipe, bool], Path] = {}
        self._distrusted: set[str] = set()
        """The moves whose suspect choices the search now does without."""

    @property
    def alphas(self) -> tuple[float, ...]:
        """Return each possible finalist's share of the 5% chance that a bound is wrong."""
        later = len(_LESS_ERROR) + (structural.FINALISTS if self._structural else 0)
        later += sum(move.most_finalists for move in self._combining)
        later += any(map(self._suspected_moves, self._starts))
        return FIRST_ALPHA, *[_OTHER_ALPHAS / later] * later

    def finalists(self) -> Iterator[Candidate]:
        """Yield the finalists, best first, each with less error than the one before.

        A later one is worked out only when it is asked for. That is the same as fixing them all
        first, since nothing learned from the holdout can come back in.
        """
        whole = self._unpruned_finalists()
        first = list(islice(whole, 1))
        try:
            if self._structural and (base := self._structural_base(first)):
                yield from self._structural_finalists(base)
        except OutOfTimeError:
            self.ran_out_of_time = True
        yield from first
        yield from whole

    def _structural_finalists(self, base: Candidate) -> Iterator[Candidate]:
        """Yield the finalists that do less work than the base, cheapest first."""
        candidates, limits = self.candidates, self._limits
        combining = [move for move in self._combining if move.has_place()]
        moves = [move for move in self._structural if combining or not move.is_for_stages_only]
        offers = [(move, offer) for move in moves for offer in move.offers(base, candidates, False)]
        has_room = structural.budget_with_margin(base, limits) < 1
        allowed = [offer for move, offer in offers if has_room and not move.is_for_stages_only]
        self.walk = structural.Walk(structural.proposals_from(base, allowed), candidates, limits)
        self.walks[self.walk] = self.walk.proposals
        ceiling = min(base.cost.value, self._settings.ceiling)
        walked = self.walk.finalists(ceiling)
        first = list(islice(walked, 1))
        _, *stages = structural.proposals_from(base, [offer for _, offer in offers])
        combined = (move.finalists(base, stages, candidates, limits, ceiling) for move in combining)
        yield from heapq.merge(
            chain(first, walked), *map(self._in_time, combined), key=lambda own: own.cost.value
        )

    def _in_time(self, finalists: Iterator[Candidate]) -> Iterator[Candidate]:
        """Yield finalists until the time runs out, which must not cost the other moves theirs."""
        try:
            yield from finalists
        except OutOfTimeError:
            self.ran_out_of_time = True

    def _structural_base(self, first: Sequence[Candidate]) -> Candidate | None:
        """Pick the candidate that the structural moves start from.

        If no quantized model beats float, take the cheapest accurate one, float included.
        """
        if first and any(move.has_place() for move in self._combining):
            return first[0]  # such a move judges the room for itself, on more samples
        options = list(first)
        if not first and self._settings.ceiling < math.inf:
            priced = self.candidates.price([*self._starts, Recipe(FLOAT)])
            options = sorted(priced, key=lambda candidate: candidate.cost.value)
        assessed = (self.candidates.assess(option.recipe) for option in options)
        return next(
            (
                candidate
                for candidate in assessed
                if structural.budget_with_margin(candidate, self._limits) < 1
            ),
            None,
        )

    def _unpruned_finalists(self) -> Iterator[Candidate]:
        """Yield up to three finalists that use no structural move, or four if they had suspects."""
        firm = _Goal(self._limits, trusted_error=self._settings.trusted_error)
        goal = replace(firm, gives_benefit_of_doubt=not self._settings.strict)
        shrinks = iter(_LESS_ERROR)
        while goal.most_error:
            try:
                self._explore(goal)
            except OutOfTimeError:
                self.ran_out_of_time = True
            doubtful = _Goal(self._settings.limits, goal.most_error, gives_benefit_of_doubt=True)
            if not (candidate := self._best(goal) or self._most_accurate(doubtful)):
                return
            yield candidate
            if not self.candidates[candidate.recipe].failure:  # or the next best takes its place
                shrink = next(shrinks, 0)
                goal = replace(firm, most_error=candidate.error * shrink * self._share)
                if not shrink and (suspected := self._suspected_moves(candidate.recipe)):
                    # Less noise did not help, so one more finalist does without the suspects.
                    self._distrust(suspected, TrialFailedError(_SUSPECTED))
                    goal = replace(firm, most_error=candidate.error * self._share)

    def tried(self) -> list[Candidate]:
        """List every candidate, in the order of their first trials."""
        return self.candidates.tried()

    def note_failure(self, recipe: Recipe, failure: TrialFailedError) -> None:
        """Rule out a finalist that failed before any held-out sample was scored."""
        self.candidates.note_failure(recipe, failure)
        self._distrust(self._suspected_moves(recipe)[:1], failure)

    def _suspected_moves(self, recipe: Recipe) -> list[str]:
        """Name the moves that have a suspect choice in the Recipe, in the order of the moves."""
        return [move.name for move in self._moves if self._suspects(recipe, [move.name])]

    def _distrust(self, moves: Sequence[str], failure: TrialFailedError) -> None:
        """From here on, do without these moves' choices that are the likely cause of a failure."""
        if self._distrusted.issuperset(moves):
            return
        self._distrusted.update(moves)
        self._paths = {}
        for candidate in self.candidates.tried():
            if self._suspects(candidate.recipe, moves):
                self.candidates.note_failure(candidate.recipe, failure)
        self._bases = [
            replace(base, choices=base.choices - self._suspects(base, moves))
            for base in self._bases
        ]
        self.candidates.price(self._bases)

    def _suspects(self, recipe: Recipe, names: Container[str]) -> set[Choice]:
        moves = {move.name: move for move in self._moves if move.name in names}
        own = (choice for choice in recipe.choices if choice.move in moves)
        return {choice for choice in own if moves[choice.move].is_suspect(choice)}

    def best_so_far(self, rejected: Container[Recipe]) -> Candidate | None:
        """Return the best candidate of an interrupted search, preferring one not in doubt."""
        firm, doubtful = _Goal(self._limits), _Goal(self._settings.limits, math.inf, True)
        left = [
            candidate for candidate in self._passing(doubtful) if candidate.recipe not in rejected
        ]
        return min(
            left, key=lambda candidate: (not firm.passes(candidate), candidate.rank), default=None
        )

    def closest(self) -> Candidate | None:
        """Return the nearest miss: the most accurate that beats float, or else the cheapest."""
        tried = [candidate for candidate in self._unpruned() if candidate.cost.value < math.inf]
        if better := [candidate for candidate in tried if candidate.cost.beats_float]:
            return min(better, key=lambda candidate: (candidate.error, candidate.cost.value))
        cheapest = min(tried, key=lambda candidate: candidate.cost.value, default=None)
        with suppress(OutOfTimeError):
            return cheapest and self.candidates.assess(cheapest.recipe)
        return cheapest

    def _passing(self, goal: _Goal) -> list[Candidate]:
        return [
            candidate
            for candidate in self._unpruned()
            if candidate.cost.beats_float and goal.passes(candidate)
        ]

    def _unpruned(self) -> list[Candidate]:
        """List the candidates without a structural move.

        The others are judged by their own walk.
        """
        tried = (
            candidate for candidate in self.candidates.tried() if candidate.recipe.scheme != FLOAT
        )
        return [
            candidate
            for candidate in tried
            if not any(candidate.recipe.of(m.name) for m in self._structural)
        ]

    def _best(self, goal: _Goal) -> Candidate | None:
        """Return the best passing candidate, if any.

        The platform's first scheme is usually the fastest, so another must beat it by a tie.
        """

        def rank(candidate: Candidate) -> float:
            return candidate.rank * (
                1 if candidate.recipe.scheme == self._starts[0].scheme else TIE
            )

        return min(self._passing(goal), key=rank, default=None)

    def _most_accurate(self, goal: _Goal) -> Candidate | None:
        return min(self._passing(goal), key=lambda candidate: candidate.error, default=None)

    def _ceiling(self, goal: _Goal) -> float:
        """Return the cost that a new candidate has to beat."""
        costs = (candidate.cost.value for candidate in self._passing(goal))
        return min(costs, default=self._settings.ceiling)

    def _explore(self, goal: _Goal) -> None:
        """Score the bases that could win, recover their accuracy, and walk on from them.

        A base is a starting Recipe with whatever free choices have helped it.
        """
        self._bases = self._bases or self._worthwhile_starts()
        for recipe in self._bases:
            if self.candidates[recipe].cost.value <= self._ceiling(goal) * TIE:
                self.candidates.assess(recipe)
        if missed := self._missed(goal):
            self._recover(missed, goal)
        for base in self._missed(goal):  # other schemes may need other settings
            if not is_clearly_over(base.assessment, goal.limits):
                self._recover([base], goal)
        if (leader := self._best(goal)) and leader.recipe in self._bases:
            if not is_clearly_within(leader.assessment, goal.limits):
                self._recover([leader], goal)
            self._walk(self._best(goal) or leader, goal)
        worthwhile = math.inf
        for base in self._missed(goal):
            could_win = base.cost.value * TIE < min(worthwhile, self._ceiling(goal))
            # Once a walk has reached the ceiling, a noisier base needs more room to stand a chance.
            if could_win and self._walk(base, goal)[-1].cost * TIE >= self._ceiling(goal):
                worthwhile = 0 if self._passing(goal) else base.cost.value

    def _worthwhile_starts(self) -> list[Recipe]:
        """List the starts that beat float, cheapest first, and one without its slow layers."""
        self._trials.note("Comparing quantization schemes")
        candidates = self.candidates.price(self._starts)
        quickest = min(candidates, key=lambda candidate: candidate.cost.value, default=None)
        if quickest and quickest.cost.value < math.inf:
            offers = [offer for offer in self._offers(quickest, missed=False) if offer.error <= 0]
            trimmed = Path(Proposal(quickest.recipe, quickest.cost.value, 0), offers).cheapest()
            if trimmed.cost * TIE < min(quickest.cost.value, self._settings.ceiling):
                candidates += self.candidates.price([trimmed.recipe])
        candidates.sort(key=lambda candidate: candidate.cost.value)
        return list(
            dict.fromkeys(
                candidate.recipe for candidate in candidates if candidate.cost.beats_float
            )
        )

    def _missed(self, goal: _Goal) -> list[Candidate]:
        """List the bases that could win if they had less error, the most accurate first."""
        ceiling = self._ceiling(goal) / (TIE if self._passing(goal) else 1)
        bases = (self.candidates[base] for base in self._bases)
        candidates = [
            base
            for base in bases
            if base.assessment and not goal.passes(base) and base.cost.value < ceiling
        ]
        return sorted(candidates, key=lambda candidate: candidate.error)

    def _offers(self, base: Candidate, missed: bool, free: bool = False) -> list[Offer]:
        moves = (move for move in self._moves if move.is_free == free)
        return [
            offer
            for move in moves
            for offer in move.offers(base, self.candidates, missed)
            if not (move.name in self._distrusted and move.is_suspect(offer.choice))
        ]

    def _recover(self, bases: Sequence[Candidate], goal: _Goal) -> None:
        """Try each free choice on the first base, and give those that help to the other bases."""
        first, error = bases[0], self.candidates.proxy_error
        best, offers = first.recipe, self._offers(first, not goal.passes(first), free=True)
        if offers:
            self._trials.note(f"Recovering accuracy ({first.recipe.scheme.name})")
        for offer in offers:
            if error(trial := best.choosing([offer.choice])) < _HELPS * error(best):
                best = trial
        kept: frozenset[Choice] = best.choices - first.recipe.choices
        for base in bases if kept else ():
            may_pass = goal.budget_used(base) * error(best) <= error(first.recipe)
            if base is first or (may_pass and base.cost.value * TIE < self._ceiling(goal)):
                recovered = self.candidates.assess(base.recipe.choosing(kept), base.cost)
                if recovered.error < math.inf:
                    self._bases[self._bases.index(base.recipe)] = recovered.recipe

    def _walk(self, base: Candidate, goal: _Goal) -> list[Proposal]:
        """Search the Path from this base for the cheapest proposal that passes. Return them all."""
        missed, start = not goal.passes(base), Proposal(base.recipe, base.cost.value, base.error)
        if (key := (base.recipe, missed)) not in self._paths:
            self._paths[key] = Path(
                start, self._offers(base, missed), self._settings.cost_resolution
            )
        path, firm = self._paths[key], replace(goal, gives_benefit_of_doubt=False)
        self.walks[base.recipe] = [start, *path.proposals]
        left = [
            p for p in path.proposals if (p.error < base.error if missed else p.error > base.error)
        ]
        passed: list[Proposal] = []
        try:
            passed += self._passes(start, left, firm, self._ceiling(goal))
            if passed:
                self.candidates.price([self._thinned(passed[-1], path, firm)])
        except (OutOfTimeError, KeyboardInterrupt):
            for proposal in passed[-1:]:  # its predicted cost must do, until the holdout's timing
                self.candidates.assess(proposal.recipe, Cost(proposal.cost, beats_float=True))
            raise
        return path.proposals

    def _passes(
        self, last: Proposal, left: list[Proposal], goal: _Goal, ceiling: float
    ) -> Iterator[Proposal]:
        """Yield ever cheaper proposals that pass, aiming each trial by the last one's error."""
        base = self.candidates[last.recipe]
        budgets_used = [goal.budget_used(base)]
        # Predictions have none of the clock's noise, so half a tie is worth a trial.
        while left := [proposal for proposal in left if proposal.cost * math.sqrt(TIE) < ceiling]:
            if len(budgets_used) - 1 == self._settings.most_steps:
                return
            last = self._next_trial(last, left, budgets_used)
            if not base.cost.speedup:  # with no clock to wait for, even a miss is worth pricing
                self.candidates.price([last.recipe])
            budgets_used.append(goal.budget_used(self.candidates.assess(last.recipe)))
            if budgets_used[-1] <= 1:
                ceiling, left = last.cost, left[: left.index(last)]
                yield last
            else:
                left = [proposal for proposal in left if proposal.cost > last.cost]

    def _next_trial(
        self, last: Proposal, left: Sequence[Proposal], budgets_used: Sequence[float]
    ) -> Proposal:
        """Choose the proposal that should just pass, or bisect where the predictions lag."""

        def using(share: float) -> Proposal:
            fitting = (p for p in left if p.error * budgets_used[-1] <= share * last.error)
            return next(fitting, left[-1])

        has_few_steps, has_missed = self._settings.most_steps is not None, budgets_used[-1] > 1
        if len(budgets_used) == 1 or has_missed != (budgets_used[-2] > 1):
            return using(_AIM_WITH_FEW_STEPS if has_few_steps else 1)
        halfway = (left[0].cost + left[-1].cost) / 2
        middle = next(proposal for proposal in left if proposal.cost >= halfway)
        if has_few_steps and has_missed:
            # The last of the error costs the most, so the middle may be too far to come back from.
            return min(middle, using(0.5), key=lambda proposal: proposal.cost)
        return middle

    def _thinned(self, passing: Proposal, path: Path, goal: _Goal) -> Recipe:
        """Undo the proposal's costly choices that turn out to do little for its error."""
        error, best = self.candidates.proxy_error, passing
        known, needed = self.candidates[passing.recipe], set[Choice]()
        # A drop that is low by luck must not pass for room to spare.
        used = min(max(goal.budget_used(known), budget_used(known.assessment, goal.limits, 1)), 1)
        while fewer := path.cheapest_without_one(best.recipe, needed):
            if fewer.cost * TIE >= best.cost:
                break
            if used * error(fewer.recipe) <= error(passing.recipe):
                best = fewer
            else:
                needed |= best.recipe.choices - fewer.recipe.choices
        return best.recipe if goal.passes(self.candidates.assess(best.recipe)) else passing.recipe
