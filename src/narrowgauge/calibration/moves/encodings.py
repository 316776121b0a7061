"""The move that gives each site of a generative model an encoding, such as INT4 in groups of 32.

Each site's KL divergence is measured alone. They add up nearly enough to rank mixtures of
encodings, and the search then measures how much of that sum the limits allow.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.encodings import BY_NAME, FLOAT, INT4_BLOCKS, INT4_TIED, INT8_DYNAMIC
from narrowgauge.platforms.table import Scheme
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.moves import Move
from narrowgauge.search.path import Path, Proposal
from narrowgauge.search.recipes import Choice, Offer, Recipe

ENCODINGS = (FLOAT, *BY_NAME.values())
"""The columns of an EncodingTable. A site's pick is an index into these."""
MIXED = Scheme("mixed precision", {})
"""This scheme leaves every site in float, so that the move's choices decide everything."""
COST_RESOLUTION = 0.002
"""Mixtures whose predicted costs are closer than this share are not told apart."""

_FIRST_TOKEN_WEIGHTS = (0, 0.5, 1.5, 4, 10)
_LATE_FIRST_TOKEN = (0.8, 1.0), (1.0, 1.25)
"""As the first token's time goes from 0.8 to 1 of float's, the cost is weighted from 1 to 1.25.

The ramp is there because the estimates are off by a tenth.
"""
_TIED, _INT4, _DYNAMIC = map(ENCODINGS.index, (INT4_TIED, INT4_BLOCKS, INT8_DYNAMIC))


@dataclass(frozen=True)
class EncodingTable:
    """What each encoding would do at each site. The arrays are (sites, encodings)."""

    cost: Array
    """The cost. Summed over the sites, it is a share of the float model's."""
    error: Array
    """The KL divergence. It is infinite where a site cannot take an encoding."""
    first_token: Array
    """The time to the first token, on the same scale as `cost`."""
    float_first_token: float = math.inf
    ties: Mapping[int, int] = field(default_factory=dict)
    """For each embedding that could read its output layer's weights, that layer's site."""


class Encodings(Move):
    """Chooses each site's encoding.

    A choice has one pick, or two for a tied embedding and its layer.
    """

    name = "encodings"

    def __init__(self, table: EncodingTable, first_guess: float) -> None:
        """Choose the starting mixture.

        `first_guess` is the KL divergence that the limits might allow.
        """
        self._table = table
        tied = {site for pair in table.ties.items() for site in pair}
        alone = ((site,) for site in range(len(table.cost)) if site not in tied)
        self._groups: list[tuple[int, ...]] = [*alone, *table.ties.items()]
        # 4-bit weights speed up a reply and slow down the prompt, so the first token may need to
        # count for more than its share of the time.
        weights = _FIRST_TOKEN_WEIGHTS if math.isfinite(table.float_first_token) else (0,)
        starts = {weight: self._cheapest_within(first_guess, weight) for weight in weights}
        self._weight, self.start = min(starts.items(), key=lambda pair: self._rank(pair[1]))

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        predicted = self.error(base.recipe)
        correction = base.error / predicted if base.assessment and predicted else 1.0
        return list(self._offers(base.recipe, self._weight, correction))

    def is_suspect(self, choice: Choice) -> bool:
        """Suspect dynamic quantization: its one scale spans a batch, so padding or length can ruin
        it.
        """
        return isinstance(choice.value, tuple) and _DYNAMIC in choice.value

    def picks(self, recipe: Recipe) -> list[int]:
        """Return each site's pick in the Recipe."""
        picks = [0] * len(self._table.cost)
        for group, chosen in recipe.of(self.name).items():
            assert isinstance(chosen, tuple)
            for site, pick in zip(self._groups[int(group)], chosen, strict=True):
                picks[site] = pick
        return picks

    def cost(self, recipe: Recipe) -> float:
        """Predict the Recipe's cost, as a share of that of leaving every site in float."""
        return self._sum(self._costs(self._weight), recipe)

    def error(self, recipe: Recipe) -> float:
        """Predict the Recipe's KL divergence."""
        return self._sum(self._table.error, recipe)

    def _sum(self, values: Array, recipe: Recipe) -> float:
        return float(values[range(len(values)), self.picks(recipe)].sum())

    def _costs(self, first_token_weight: float) -> Array:
        costs = self._table.cost + first_token_weight * self._table.first_token
        return np.asarray(costs / costs[:, 0].sum())

    def _cheapest_within(self, error: float, first_token_weight: float) -> Recipe:
        in_float = Recipe(MIXED)
        offers = list(self._offers(in_float, first_token_weight, 1.0))
        proposals = Path(Proposal(in_float, 1.0, 0.0), offers, COST_RESOLUTION).proposals
        return next((p.recipe for p in proposals if p.error <= error), in_float)

    def _rank(self, recipe: Recipe) -> float:
        """Return the Recipe's cost, with a penalty where its first token is nearly as late as
        float's.
        """
        lateness = self._sum(self._table.first_token, recipe) / self._table.float_first_token
        return self._sum(self._table.cost, recipe) * float(np.interp(lateness, *_LATE_FIRST_TOKEN))

    def _offers(
        self, base: Recipe, first_token_weight: float, correction: float
    ) -> Iterator[Offer]:
        """Offer every other encoding at each site. `correction` scales the predicted errors."""
        costs, errors, now = self._costs(first_token_weight), self._table.error, self.picks(base)
        for number, sites in enumerate(self._groups):
            before = sites, tuple(now[site] for site in sites)
            for picks in self._possible_picks(sites):
                if picks != before[1]:
                    yield Offer(
                        Choice(self.name, str(number), picks),
                        float(costs[sites, picks].sum() - costs[before].sum()),
                        correction * float(errors[sites, picks].sum() - errors[before].sum()),
                    )

    def _possible_picks(self, sites: Sequence[int]) -> list[tuple[int, ...]]:
        """List the picks for a group of sites.

        An embedding is only tied to a 4-bit output layer.
        """
        able = (np.flatnonzero(np.isfinite(self._table.error[site])).tolist() for site in sites)
        return [picks for picks in product(*able) if _TIED not in picks or picks == (_TIED, _INT4)]
