"""The move that merges a vision transformer's least attended tokens, on a searched schedule."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import PositiveInt

from narrowgauge.calibration.moves.structural import StructuralMove
from narrowgauge.graph.editor import Editor
from narrowgauge.graph.tensor import Array
from narrowgauge.passes.blocks import Block, blocks_of
from narrowgauge.passes.merging import MARK, merge_tokens, merging_sites, tokens_after
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import PlanVersion
from narrowgauge.quantize.planner import Config, Planner
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.recipes import Choice, Offer

_SLICES = 16
"""The tokens, sorted by attention, are cut into this many equal slices.

The last is never merged.
"""
_MOST_MERGES = 6
"""Merging takes time of its own, which a merge after every block would not earn back."""
_SAMPLES = 12
_HALVINGS = np.log2(_SLICES / (_SLICES - np.arange(_SLICES)))
"""How many times the token count has halved, for each number of merged slices."""
_POWERS = (1.0, 4.0)
"""The error grows as a power of the halvings, with an exponent between these."""


class MergeTokens(StructuralMove):
    """Merges tokens.

    A site is a slice of them, and its choice is the block after which it is merged.

    Put so, savings add up: each slice spares its share of the work after its block.
    """

    name = "merge-tokens"
    plan_key, record_type = "tokens", dict[str, PositiveInt]
    mark, reason = MARK, "merges tokens"

    @classmethod
    def suits(cls, view: Editor, planner: Planner, inputs: Mapping[str, Array]) -> bool:
        return bool(merging_sites(view, blocks_of(view, planner.network)))

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        planner, sites = self.planning.planner, self._sites
        if not sites or self.planning.objective == "size" or planner.platform.integers_only:
            return []
        candidates.trials.note("Finding where tokens can be merged")

        def error(place: int, slices: int) -> float:
            choices = (Choice(self.name, f"{index:02}", place) for index in range(slices))
            return self.probed(candidates, choices, _SAMPLES)

        spread = np.linspace(0, len(sites), _MOST_MERGES + 1, endpoint=False)[1:]
        places = range(len(sites)) if len(sites) <= _MOST_MERGES else np.unique(spread.astype(int))
        after, offers = self._costs_after(self.layer_costs(base, candidates)), []
        for place in map(int, places):
            # Each is also probed near where it is of use: early ones merge few, and late ones most.
            slices = _SLICES // 8 if 2 * place < len(sites) else 3 * _SLICES // 4
            half, other = error(place, _SLICES // 2), error(place, slices)
            if 0 < half < math.inf and 0 < other < math.inf:
                power = np.clip(math.log(other / half, _HALVINGS[slices]), *_POWERS)
                offers += [
                    Offer(Choice(self.name, f"{position:02}", place), -after[place] / _SLICES, more)
                    for position, more in enumerate(np.diff(half * _HALVINGS**power).tolist())
                ]
        return offers

    def record(self, choices: Mapping[str, Any]) -> dict[str, int]:
        """Return how many tokens are left after each attention block that merges some."""
        total, merged, left = self._tokens, 0, {}
        for place, slices in sorted(Counter(choices.values()).items()):
            merged += slices
            left[self._sites[place].name] = max(2, round(total * (1 - merged / _SLICES)))
        return left

    @staticmethod
    def edit(editor: Editor, network: Network, record: Mapping[str, int]) -> None:
        merge_tokens(editor, network, record)

    @staticmethod
    def format_version(record: object) -> PlanVersion:
        return 2

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        numbers = {block.name: position for position, block in enumerate(self._attending, 1)}
        steps = (
            f"{count} in block {numbers[name]}" for name, count in self.record(choices).items()
        )
        return f"{self._tokens} tokens merged to {', '.join(steps)}"

    def _costs_after(self, costs: Mapping[str, float]) -> list[float]:
        """Return for each merging site the cost of all the layers after it."""
        layers = self.planning.planner.network.layers
        places = {layer.name: position for position, layer in enumerate(layers)}
        return [
            sum(costs[layer.name] for layer in layers[places[site.name] + 1 :])
            for site in self._sites
        ]

    @cached_property
    def _attending(self) -> list[Block]:
        source = self.restructurer.workbench.source
        return [block for block in blocks_of(source.view(), source.network) if block.attention]

    @cached_property
    def _sites(self) -> list[Block]:
        return merging_sites(self.restructurer.workbench.source.view(), self._attending)

    @cached_property
    def _tokens(self) -> int:
        return tokens_after(self.restructurer.workbench.source.view(), self._sites[0])
