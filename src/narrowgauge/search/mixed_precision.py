"""An encoding for each site of a generative model: the cheapest mixture within the limits.

Each site's KL divergence is estimated alone, and they add nearly enough to rank mixtures. How much
of it the limits allow is then found by measuring.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.search.candidates import TIE
from narrowgauge.search.search import FIRST_ALPHA
from narrowgauge.search.trials import OutOfTimeError

ALPHAS = (FIRST_ALPHA, 0.005, 0.005)
"""One for each finalist."""

_LESS_ERROR = (0.6, 0.25)
_MOST_TRIALS = 5
_AIM = 0.95
"""Of the error that should just pass, since a miss costs a trial."""
_FIRST_TOKEN_WEIGHTS = (0, 0.5, 1.5, 4, 10)
_LATE_FIRST_TOKEN = (0.8, 1.0), (1.0, 1.25)
"""As a first token nears float's, the cost counts this much more. Estimates are off by a tenth."""


@dataclass(frozen=True)
class Offers:
    """(sites, encodings). Summed over the sites, costs are shares of the float model's."""

    cost: Array
    first_token: Array
    """On the same scale as `cost`."""
    error: Array
    """Infinite where a site cannot take an encoding."""
    float_first_token: float = math.inf


class Mixture(NamedTuple):
    picks: tuple[int, ...]
    cost: float
    error: float
    first_token: float
    """Its time, over the float model's."""


def mixtures(offers: Offers) -> list[Mixture]:
    """Those with the least cost + λ·error, for many λ."""
    sites, able = np.arange(len(offers.cost)), np.isfinite(offers.error)
    error, found = np.where(able, offers.error, 0), set[tuple[int, ...]]()
    # The output layer can be half of the model, which leaves a gap that no λ fills.
    largest = np.ptp(np.where(able, offers.cost, offers.cost[:, :1]), axis=1).argmax()
    for weight in _FIRST_TOKEN_WEIGHTS if math.isfinite(offers.float_first_token) else (0,):
        cost = np.where(able, offers.cost + weight * offers.first_token, np.inf)
        for price in np.geomspace(1e-6, 1e9, 700):
            picks = (cost + price * error).argmin(axis=1)
            for pick in np.flatnonzero(able[largest]):
                picks[largest] = pick
                found.add(tuple(picks.tolist()))
    return [
        Mixture(
            each,
            float(offers.cost[sites, each].sum()),
            float(error[sites, each].sum()),
            float(offers.first_token[sites, each].sum() / offers.float_first_token),
        )
        for each in sorted(found)
    ]


class MixtureSearch:
    def __init__(
        self, known: Sequence[Mixture], load: Callable[[Mixture], float], first_guess: float
    ) -> None:
        """`load` measures one: above 1 it misses a limit, and by about that factor of error."""
        self._known, self._load, self._first_guess = known, load, first_guess
        self.loads: dict[Mixture, float] = {}
        self.ran_out_of_time = False

    def within(self, error: float) -> Mixture | None:
        """The best whose estimated error is no greater."""
        allowed = [each for each in self._known if each.error <= error]
        return min(allowed, key=lambda each: (_rank(each), each.error), default=None)

    def finalists(self) -> Iterator[Mixture]:
        """Best first, each with less error. Nothing that the holdout shows can come back in."""
        try:
            self._walk()
        except OutOfTimeError:
            self.ran_out_of_time = True
        if best := self._best() or self._most_cautious():
            later = (self.within(best.error * share) for share in _LESS_ERROR)
            yield from dict.fromkeys([best, *filter(None, later)])

    def _walk(self) -> None:
        budget = self._first_guess
        for _ in range(_MOST_TRIALS):
            mixture, best = self.within(budget), self._best()
            if not mixture or mixture in self.loads:
                return
            if best and _rank(mixture) * math.sqrt(TIE) >= _rank(best):
                return
            self.loads[mixture] = load = self._load(mixture)
            missed = [each.error for each, load in self.loads.items() if load > 1]
            # A mixture that does not run says only that it is too much.
            growth = _AIM / max(load, 0.05) if math.isfinite(load) else 0.1
            budget = min(
                [max(mixture.error * growth, budget * (load <= 1)), *(_AIM * e for e in missed)]
            )

    def _best(self) -> Mixture | None:
        return min((e for e, load in self.loads.items() if load <= 1), key=_rank, default=None)

    def _most_cautious(self) -> Mixture | None:
        """Where no trial passed, one with half of the error that the trials point to."""
        errors = (e.error / min(load, 10) for e, load in self.loads.items())
        return self.within(min(errors, default=self._first_guess) / 2)


def _rank(mixture: Mixture) -> float:
    return mixture.cost * float(np.interp(mixture.first_token, *_LATE_FIRST_TOKEN))
