"""The move that wins back accuracy for free: other ranges, other corrections, and GPTQ."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from narrowgauge.quantize.planner import Config
from narrowgauge.quantize.ranges import METHODS
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.planning import ConfigMove
from narrowgauge.search.recipes import Choice, Offer

_WORDS = {
    "correct_bias": "no bias correction",
    "equalize": "no equalization",
    "compensate": "compensated rounding",
}


class Recovery(ConfigMove):
    """Tries settings that cost no speed. Its sites are the fields of `Config`."""

    name = "recovery"
    is_free = True

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        """Offer the other range methods and corrections, which seldom help, and then GPTQ.

        GPTQ comes last because it would have to be redone for each of the others.
        """
        ranges = [("ranges", method) for method in (*METHODS[1:], *self.planning.percentiles)]
        seldom = [*ranges, ("equalize", False), ("correct_bias", False)] if missed else []
        settings = [] if base.recipe.of(self.name) else [*seldom, ("compensate", True)]
        return [Offer(Choice(self.name, *setting)) for setting in settings]

    def apply(self, config: Config, choices: Mapping[str, Any]) -> Config:
        return replace(config, **choices)

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        method = config.ranges
        ranges = (
            f"{method} ranges" if isinstance(method, str) else f"{method:g}th percentile ranges"
        )
        return "; ".join(_WORDS.get(site, ranges) for site in choices)
