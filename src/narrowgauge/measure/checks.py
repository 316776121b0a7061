"""Checks of a model in uses that the samples do not cover, such as longer inputs or a KV cache.

The inputs of a check are made up from the samples and have no labels, so they cannot prove that
a model is right. They can show that it is wrong: by an output error far above its usual one.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from narrowgauge.measure.metric import Metric

CHANCE_GROWTH = 2.25
"""A few samples' errors differ by less than this factor by chance. It is 1.5 in amplitude."""
_NO_ERROR = 1e-8


class Check(NamedTuple):
    """A model's error in one such use, beside its usual error. Both are noise powers or KLs."""

    use: str
    """A phrase such as "on texts of 128 tokens"."""
    error: float
    """It is infinite if the model does not run there."""
    usual_error: float
    tolerable_error: float
    """More than this is too much, however small the drop on the samples is."""
    chance_growth: float = CHANCE_GROWTH
    is_kl: bool = False
    failure: str = "it fails or gives NaN, unlike the float model"
    """What an infinite error means."""

    def excess(self, room: float) -> float:
        """Return the error over the most that is allowed: above 1 the check fails.

        `room` is the factor by which the usual error may grow before a drop reaches its limit.
        """
        usual = max(self.usual_error, _NO_ERROR)
        allowed = max(self.chance_growth * usual, min(self.tolerable_error, room * usual))
        return self.error / allowed if math.isfinite(self.error) else math.inf

    @property
    def objection(self) -> str:
        """Return the sentence for a check that failed."""
        opening = self.use[0].upper() + self.use[1:]
        if not math.isfinite(self.error):
            return f"{opening} {self.failure}."
        if self.is_kl:
            return f"{opening} its kl is {self.error:.3g}, against {self.usual_error:.3g} usually."
        error, usual = (100 * math.sqrt(power) for power in (self.error, self.usual_error))
        return f"{opening} its output error is {error:.3g}%, against {usual:.3g}% usually."


def room_for_error(
    metrics: Sequence[Metric], drops: Iterable[float], limits: Sequence[float]
) -> float:
    """Return the factor by which the noise power may grow until some drop reaches its limit."""
    rows = zip(metrics, drops, limits, strict=True)
    factors = ((limit / drop) ** metric.noise_exponent for metric, drop, limit in rows if drop > 0)
    return min(factors, default=math.inf)


def worst_failure(checks: Iterable[Check], room: float) -> Check | None:
    """Return the check that fails by the most, or None if all pass."""
    failed = (check for check in checks if check.excess(room) > 1)
    return max(failed, key=lambda check: check.excess(room), default=None)
