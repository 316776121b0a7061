"""What held-out drops say about a finalist."""

from collections.abc import Sequence
from typing import Literal

from narrowgauge.measure.metric import Drop

_ROUNDING = 1e-9
"""A drop of exactly the threshold, such as 3 of 300, is within it."""


def judge(
    drops: Sequence[Drop], limits: Sequence[float], strict: bool
) -> Literal["met", "inconclusive"] | None:
    """None where the finalist is turned down.

    `met` needs every bound to hold, so guarding several metrics takes no further correction.
    """
    if any(drop.is_broken for drop in drops):
        return None
    pairs = list(zip(drops, limits, strict=True))
    if all(drop.bound <= limit + _ROUNDING for drop, limit in pairs):
        return "met"
    if not strict and all(drop.value <= limit + _ROUNDING for drop, limit in pairs):
        return "inconclusive"
    return None


def badness(drops: Sequence[Drop], limits: Sequence[float], strict: bool) -> tuple[int, float]:
    """Orders results by their verdict, and then by how far they are over a limit."""
    pairs = zip(drops, limits, strict=True)
    over = max((drop.bound if strict else drop.value) - limit for drop, limit in pairs)
    return ("met", "inconclusive", None).index(judge(drops, limits, strict)), over
