"""The frontier as the result gives it: a row for each of a few thresholds."""

import math
from collections.abc import Sequence

from narrowgauge.calibration.contract import Checked
from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.calibration.stopwatch import FLOAT
from narrowgauge.measure.metric import Metric
from narrowgauge.quantize.work import stored_bytes_saved
from narrowgauge.report.calibration import FrontierPoint
from narrowgauge.search.candidates import trusted_drops
from narrowgauge.search.frontier import Point, cheapest_within, points_of
from narrowgauge.search.moves import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search

_THRESHOLDS = (0.5, 1, 2, 3)
"""As multiples of the metric's default, which is one point for most."""


def frontier(
    search: Search,
    finalists: Sequence[Checked],
    metrics: Sequence[Metric],
    planning: Planning,
    runner: TrialRunner,
) -> list[FrontierPoint]:
    """Return for each threshold the best model that the search knows of, or else the float one."""
    (main, *others), platform = metrics, planning.planner.platform
    checked = {each.candidate.recipe: _point(each, planning, len(metrics)) for each in finalists}
    points, rows = points_of(search, checked), []
    for threshold in (multiple * main.default_threshold for multiple in _THRESHOLDS):
        limits = [threshold, *(metric.limit(threshold) for metric in others)]
        if point := cheapest_within(points, limits, math.inf if platform.needs_integers else 1.0):
            rows.append(
                FrontierPoint(
                    threshold=threshold,
                    recipe=planning.describe(point.recipe),
                    speedup=_speedup(point, search, finalists, planning),
                    size=_size(point, finalists[-1].candidate.recipe, planning, runner),
                    drop=point.drops[0],
                )
            )
        elif not platform.needs_integers:
            speedup = 1.0 if platform.is_this_machine else None
            rows.append(FrontierPoint(threshold=threshold, speedup=speedup, size=runner.float_size))
    return rows


def _point(finalist: Checked, planning: Planning, metric_count: int) -> Point:
    """Return a finalist as the holdout and the last timing saw it."""
    cost, assessment = finalist.candidate.cost.value, finalist.assessment
    if finalist.speed and planning.objective == "latency":
        cost = 1 / finalist.speed.ratio.value
    drops = trusted_drops(assessment) if assessment else (math.inf,) * metric_count
    return Point(finalist.candidate.recipe, cost, drops)


def _speedup(
    point: Point, search: Search, finalists: Sequence[Checked], planning: Planning
) -> float | None:
    """Return the speed-up over f32, although costs are shares of the quickest float model's."""
    speed = next((finalist.speed for finalist in reversed(finalists) if finalist.speed), None)
    rival = speed.timings.ratio(speed.rival, FLOAT).value if speed else 1.0
    if planning.objective == "latency" and planning.planner.platform.is_this_machine:
        return rival / point.cost
    timed = search.candidates[point.recipe].cost.speedup
    return rival * timed.value if timed else None


def _size(point: Point, finalist: Recipe, planning: Planning, runner: TrialRunner) -> int:
    """Estimate a size between the float file's and a finalist's, by the weights in integers."""
    if planning.objective == "size":
        return round(point.cost * runner.float_size)

    def saved_by(recipe: Recipe) -> float:
        config = planning.config(recipe)
        kept = {
            name: share for e in planning.moves for name, share in e.weights_kept(config).items()
        }
        return stored_bytes_saved(planning.planner.network, planning.place(recipe), kept)

    saved, by_finalist = saved_by(point.recipe), saved_by(finalist)
    known = runner.float_size - runner.size(planning.plan(finalist))
    return max(round(runner.float_size - known * saved / (by_finalist or 1)), 0)
