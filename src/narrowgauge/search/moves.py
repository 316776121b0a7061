"""The contract of a move, as the search knows it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.path import Proposal
from narrowgauge.search.recipes import Choice, Offer


class Move(ABC):
    """One kind of change to a model. The search knows it only by its offers."""

    name: ClassVar[str]
    is_free: ClassVar[bool] = False
    """Its choices cost nothing, so each is simply tried, and kept if it helps."""
    is_structural: ClassVar[bool] = False
    """It buys speed with accuracy, so it has its turn once a model is within the limits."""
    is_for_stages_only = False
    """It may change only the early stages of a cascade, since the user allowed nothing else."""

    @abstractmethod
    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> Sequence[Offer]:
        """Propose changes to `base`. Trials to find less error pay only if it `missed` a limit."""

    def is_suspect(self, choice: Choice) -> bool:
        """Say whether this choice is the likely cause when a finalist that has it fails a check."""
        return False


class CombiningMove(Move):
    """A move that makes one model of several candidates, and so finds its own finalists."""

    most_finalists: ClassVar[int]

    @abstractmethod
    def has_place(self) -> bool:
        """Say whether the model suits it at all."""

    @abstractmethod
    def finalists(
        self,
        base: Candidate,
        proposals: Sequence[Proposal],
        candidates: Candidates,
        limits: Sequence[float],
        ceiling: float,
    ) -> Iterator[Candidate]:
        """Yield finalists that cost less than the ceiling, from the base and cheaper proposals."""
