"""The time that a calibration may take, and how much work fits into a share of it."""

import math
import time
from dataclasses import dataclass, field

_NEGLIGIBLE_SECONDS = 1.0
"""No work is cut to save less than this, however small the budget."""
_SEARCH_SHARE = 0.4
"""The search may always use the budget up to here. Otherwise the holdout comes first."""
_GRACE = 0.04
"""The share by which the budget may be passed to finish a step that cannot be left out."""


@dataclass
class Budget:
    """Tracks --time-budget, which counts from the start of the command."""

    seconds: float = math.inf
    started: float = field(default_factory=lambda: time.monotonic())
    seconds_to_check: float = 0.0
    """What the first finalist's timing, checks and holdout are expected to take."""
    seconds_to_deliver: float = 0.0
    has_cut_work: bool = False
    """Something that the search builds on was left out for want of time."""

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @property
    def left_to_search(self) -> float:
        """Return the seconds until the search must end, to leave room for the holdout."""
        end = self.seconds - self.seconds_to_check - self.seconds_to_deliver
        return max(end, _SEARCH_SHARE * self.seconds) - self.elapsed

    @property
    def left_to_check(self) -> float:
        """Return the seconds until the holdout must end, to leave room for writing the model."""
        return self.seconds - self.seconds_to_deliver - self.elapsed

    @property
    def is_past_its_grace(self) -> bool:
        """Say whether even a step that cannot be left out must now be cut to its minimum."""
        return self.left_to_check < -self.share(_GRACE)

    def share(self, share: float) -> float:
        """Return the seconds that a step with this share of the budget may take."""
        return max(share * self.seconds, _NEGLIGIBLE_SECONDS)

    def has_spent(self, share: float) -> bool:
        return self.elapsed > self.share(share)

    def count(self, share: float, seconds_each: float, most: int, fewest: int = 2) -> int:
        """Return how many items of work fit into a share of the budget."""
        return int(min(most, max(fewest, self.share(share) / max(seconds_each, 1e-9))))
