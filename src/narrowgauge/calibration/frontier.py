"""Lists what the search saw besides its winner: every candidate, and the frontier."""

import math

from narrowgauge.calibration.contract import Calibrator, Checked, Decision
from narrowgauge.calibration.stopwatch import FLOAT
from narrowgauge.report.calibration import Attempt, FrontierPoint
from narrowgauge.search.candidates import Candidate, trusted_drops
from narrowgauge.search.frontier import Point, cheapest_within, points_of
from narrowgauge.search.search import Search

_THRESHOLDS = (0.5, 1, 2, 3)
"""The frontier's thresholds, as multiples of the metric's default, which is usually one point."""


class Frontier:
    """Builds a result's `attempts` and `frontier`. Every speed-up is over the f32 model."""

    def __init__(
        self, calibrator: Calibrator, search: Search, decision: Decision, is_for_speed: bool
    ) -> None:
        self._calibrator, self._search, self._is_for_speed = calibrator, search, is_for_speed
        self._chosen = decision.chosen
        self._finalists = {checked.candidate.recipe: checked for checked in decision.finalists}
        timed = (checked for checked in (self._chosen, *decision.finalists) if checked)
        self._timed = next((checked for checked in timed if checked.speed), None)

    def attempts(self) -> list[Attempt]:
        """List every candidate, in the order of their first trials."""
        return [self._attempt(candidate) for candidate in self._search.tried()]

    def rows(self, float_size: int) -> list[FrontierPoint]:
        """Return for each threshold the best model that the search knows of, or else float."""
        calibrator, rows = self._calibrator, []
        checked = {recipe: self._point(finalist) for recipe, finalist in self._finalists.items()}
        points, known = points_of(self._search, checked), list(self._finalists)[-1]
        for multiple in _THRESHOLDS:
            threshold = multiple * calibrator.gate.metrics[0].default_threshold
            limits = calibrator.gate.limits_at(threshold)
            if point := cheapest_within(
                points, limits, math.inf if calibrator.needs_integers else 1
            ):
                rows.append(
                    FrontierPoint(
                        threshold=threshold,
                        recipe=calibrator.in_words(point.recipe),
                        speedup=self._speedup(self._search.candidates[point.recipe], point.cost),
                        size=calibrator.estimated_size(point.recipe, point.cost, known),
                        drop=point.drops[0],
                    )
                )
            elif not calibrator.needs_integers:
                speedup = 1.0 if self._timed else None
                rows.append(FrontierPoint(threshold=threshold, speedup=speedup, size=float_size))
        return rows

    def _attempt(self, candidate: Candidate) -> Attempt:
        assessment = candidate.assessment
        return Attempt(
            description=self._calibrator.in_words(candidate.recipe),
            speedup=self._speedup(candidate, candidate.cost.value),
            size=candidate.cost.size,
            estimated_drop=assessment.estimates[0].value if assessment else None,
            output_error=assessment.error if assessment else None,
            failure=candidate.failure,
            chosen=self._chosen is not None and candidate.recipe == self._chosen.candidate.recipe,
        )

    def _point(self, finalist: Checked) -> Point:
        """Return a finalist as the holdout saw it."""
        unknown = (math.inf,) * len(self._calibrator.limits)
        drops = trusted_drops(finalist.assessment) if finalist.assessment else unknown
        return Point(finalist.candidate.recipe, self._cost(finalist), drops)

    def _cost(self, finalist: Checked) -> float:
        """Return its cost by the last timing, unless the others' costs are only predictions."""
        if finalist.speed and finalist.candidate.cost.speedup and self._is_for_speed:
            return 1 / finalist.speed.ratio.value
        return finalist.candidate.cost.value

    def _speedup(self, candidate: Candidate, cost: float) -> float | None:
        """Return a candidate's speed-up, on the scale of the finalist's last timing."""
        if (finalist := self._finalists.get(candidate.recipe)) and finalist.speed:
            return finalist.speed.over_f32.value
        if self._timed is None or (speed := self._timed.speed) is None:
            return candidate.cost.speedup.value if candidate.cost.speedup else None
        if self._is_for_speed and cost < math.inf:
            return speed.over_f32.value * self._cost(self._timed) / cost
        # The search's timings are against the quickest float model, which may be in bf16.
        rival = speed.timings.ratio(speed.rival, FLOAT).value
        return rival * candidate.cost.speedup.value if candidate.cost.speedup else None
