"""What the search varies: a quantization scheme, and the choices that moves make at its sites."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from narrowgauge.platforms.table import Scheme


class Choice(NamedTuple):
    """A move's decision for one site."""

    move: str
    site: str
    """The thing that the move decides about, such as a layer, a block or a setting."""
    value: Hashable


@dataclass(frozen=True)
class Recipe:
    """A scheme with choices on top. A site without a choice stays as the scheme has it."""

    scheme: Scheme
    choices: frozenset[Choice] = frozenset()

    def of(self, move: str) -> dict[str, Hashable]:
        """Return one move's choices, by site."""
        return dict(sorted((c.site, c.value) for c in self.choices if c.move == move))

    def choosing(self, choices: Iterable[Choice]) -> "Recipe":
        """Return a copy with these choices in place of any others at their sites."""
        by_site = {(choice.move, choice.site): choice for choice in (*self.choices, *choices)}
        return Recipe(self.scheme, frozenset(by_site.values()))


@dataclass(frozen=True)
class Offer:
    """A choice, with the changes that it is expected to make. A measurement has the last word."""

    choice: Choice
    cost: float = 0.0
    """The change in cost, as a share of the float model's cost."""
    error: float = 0.0
    borders: Mapping[str, float] = field(default_factory=dict)
    """For each neighbouring site, the further cost if this site changes and that one does not."""
