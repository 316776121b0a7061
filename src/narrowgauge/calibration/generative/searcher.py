"""The search among mixtures of encodings, in the form in which the holdout takes finalists."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace

from narrowgauge.calibration.generative.offers import ENCODINGS
from narrowgauge.measure.metric import Estimate
from narrowgauge.platforms.encodings import INT8_DYNAMIC
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.mixed_precision import ALPHAS, Mixture, MixtureSearch, Offers, mixtures
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, Cost, TrialFailedError

_SPANS_THE_INPUT = ENCODINGS.index(INT8_DYNAMIC)
"""Its one scale covers a whole text and batch, so it is the first suspect when a check fails."""


@dataclass(frozen=True)
class Tried:
    """A mixture, as the search samples saw it."""

    estimates: tuple[Estimate, ...] = ()
    kl: float | None = None
    failure: str | None = None
    budget_used: float = math.inf
    """Above 1 it misses a limit, and by about that factor of error."""


class FolderSearcher:
    """The Searcher of a generative model."""

    alphas = ALPHAS

    def __init__(
        self,
        offers: Sequence[Offers],
        trial: Callable[[Mixture], Tried],
        recipe_of: Callable[[Mixture], Recipe],
        first_guess: float,
        needs_an_encoding: bool,
    ) -> None:
        """With `needs_an_encoding`, a model that is only fused is no answer."""
        self._offers, self._trial, self._recipe_of = offers, trial, recipe_of
        self._first_guess, self._needs_an_encoding = first_guess, needs_an_encoding
        self.tried: dict[Mixture, Tried] = {}
        self._mixtures: dict[Recipe, Mixture] = {}
        self.walk = self._new_walk()

    @property
    def ran_out_of_time(self) -> bool:
        return self.walk.ran_out_of_time

    def finalists(self) -> Iterator[Candidate]:
        walk = None
        while walk is not self.walk:
            walk = self.walk
            for mixture in walk.finalists():
                if (
                    candidate := self._candidate(mixture)
                ).cost.beats_float and not candidate.failure:
                    yield candidate
                if walk is not self.walk:
                    break

    def closest(self) -> Candidate | None:
        working = (self._candidate(mixture) for mixture in self._mixtures.copy().values())
        return next((candidate for candidate in working if not candidate.failure), None)

    def best_so_far(self, rejected: Container[Recipe]) -> Candidate | None:
        passing = (self._candidate(m) for m, tried in self.tried.items() if tried.budget_used <= 1)
        left = [c for c in passing if c.recipe not in rejected and c.cost.beats_float]
        return min(left, key=lambda candidate: candidate.cost.value, default=None)

    def note_failure(self, recipe: Recipe, failure: TrialFailedError) -> None:
        mixture = self._mixtures[recipe]
        known = self.tried.get(mixture, Tried())
        self.tried[mixture] = replace(known, failure=str(failure), budget_used=math.inf)
        if _SPANS_THE_INPUT in mixture.picks:
            self._offers = [_without(offers, _SPANS_THE_INPUT) for offers in self._offers]
            self.walk = self._new_walk()

    def mixture_of(self, recipe: Recipe) -> Mixture:
        """Return the mixture of a candidate that this search gave."""
        return self._mixtures[recipe]

    def _new_walk(self) -> MixtureSearch:
        known = [mixture for offers in self._offers for mixture in mixtures(offers)]
        return MixtureSearch(known, self._budget_used, self._first_guess)

    def _budget_used(self, mixture: Mixture) -> float:
        if mixture not in self.tried:
            self.tried[mixture] = self._trial(mixture)
        return self.tried[mixture].budget_used

    def _candidate(self, mixture: Mixture) -> Candidate:
        recipe, tried = self._recipe_of(mixture), self.tried.get(mixture, Tried())
        self._mixtures[recipe] = mixture
        cost = Cost(mixture.cost, any(mixture.picks) or not self._needs_an_encoding)
        assessment = None if tried.kl is None else Assessment(tried.kl, tried.estimates, 0)
        return Candidate(recipe, cost, assessment, tried.failure)


def _without(offers: Offers, encoding: int) -> Offers:
    error = offers.error.copy()
    error[:, encoding] = math.inf
    return replace(offers, error=error)
