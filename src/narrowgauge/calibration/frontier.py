"""The frontier as the result gives it: a row for each of a few thresholds."""

import math

from narrowgauge.calibration.holdout import CANDIDATE, HoldoutValidator
from narrowgauge.calibration.runner import FLOAT, rival_in
from narrowgauge.quantize.work import stored_bytes_saved
from narrowgauge.report.calibration import FrontierPoint
from narrowgauge.search.candidates import trusted_drops
from narrowgauge.search.frontier import Point, cheapest_within, points_of
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search

_THRESHOLDS = (0.5, 1, 2, 3)
"""As multiples of the metric's default, which is one point for most."""


def frontier(search: Search, validator: HoldoutValidator) -> list[FrontierPoint]:
    """For each threshold, the best model that the search knows of, or else the float one."""
    planning, (main, *others) = validator.planning, validator.holdout.metrics
    platform, ceiling = planning.planner.platform, validator.settings.ceiling
    points, rows = points_of(search, _checked(validator)), []
    for threshold in (each * main.default_threshold for each in _THRESHOLDS):
        limits = [threshold, *(each.limit(threshold) for each in others)]
        if point := cheapest_within(points, limits, ceiling):
            rows.append(
                FrontierPoint(
                    threshold=threshold,
                    recipe=planning.describe(point.recipe),
                    speedup=_speedup(point, search, validator),
                    size=_size(point, validator),
                    drop=point.drops[0],
                )
            )
        elif not platform.needs_integers:
            speedup, size = 1.0 if platform.is_this_machine else None, validator.runner.float_size
            rows.append(FrontierPoint(threshold=threshold, speedup=speedup, size=size))
    return rows


def _checked(validator: HoldoutValidator) -> dict[Recipe, Point]:
    """The finalists, as the holdout and the last timing saw them."""
    points = {}
    for each in validator.checked:
        recipe, cost = each.candidate.recipe, each.candidate.cost.value
        if each.timings and validator.planning.objective == "latency":
            cost = 1 / each.timings.ratio(CANDIDATE, rival_in(each.timings)).value
        unscored = (math.inf,) * len(validator.holdout.metrics)
        drops = trusted_drops(each.assessment) if each.assessment else unscored
        points[recipe] = Point(recipe, cost, drops)
    return points


def _speedup(point: Point, search: Search, validator: HoldoutValidator) -> float | None:
    """Against f32, although a cost is a share of the quickest float model's, which may be bf16."""
    timings = next((each.timings for each in reversed(validator.checked) if each.timings), None)
    rival = timings.ratio(rival_in(timings), FLOAT).value if timings else 1.0
    planning, timed = validator.planning, search.candidates[point.recipe].cost.speedup
    if planning.objective == "latency" and planning.planner.platform.is_this_machine:
        return rival / point.cost
    return rival * timed.value if timed else None


def _size(point: Point, validator: HoldoutValidator) -> int:
    """Between the float file's and a finalist's, by the weights that are in integers."""
    planning, runner = validator.planning, validator.runner
    if planning.objective == "size":
        return round(point.cost * runner.float_size)
    finalist = validator.checked[-1].candidate.recipe

    def saved_by(recipe: Recipe) -> float:
        config = planning.config(recipe)
        kept = {
            name: share for e in planning.moves for name, share in e.weights_kept(config).items()
        }
        return stored_bytes_saved(planning.planner.network, planning.place(recipe), kept)

    saved, by_finalist = saved_by(point.recipe), saved_by(finalist)
    known = runner.float_size - runner.size(planning.plan(finalist))
    return max(round(runner.float_size - known * saved / (by_finalist or 1)), 0)
