"""Moving as few layers as will reach a goal to their scheme's fallback precision."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate

import numpy as np

from narrowgauge.platforms.table import Objective, Precision
from narrowgauge.quantize.int16 import without_isolated
from narrowgauge.quantize.planner import Planner, Recipe
from narrowgauge.quantize.work import weight_bytes, work_shares
from narrowgauge.search.candidates import Candidate, Candidates
from narrowgauge.search.trials import TrialFailedError, Trials

_FINE_ENOUGH = 0.02
"""Bisection stops when this share of the saving is all that is left to decide."""
_CLEAR_OF_FLOAT = 0.97
"""A cost above this share of the float model's is a tie, which float wins."""
_SENSITIVITY_SAMPLES = 12
_UNMISSED, _MOST_LOWERINGS = 1.5, 24
"""The growth in error that 16-bit layers may be lowered for, and how many of them are tried."""

Goal = Callable[[Candidate], bool]

_GROUPS = 6
_MOST_TRIALS = 18
_WORTH_SPLITTING = 0.15


class PrecisionFallback:
    def __init__(
        self,
        planner: Planner,
        trials: Trials,
        candidates: Candidates,
        objective: Objective,
        note: Callable[[str], None],
    ) -> None:
        self._planner = planner
        self._trials = trials
        self._candidates = candidates
        self._objective = objective
        self._note = note
        self._orders: dict[Recipe, list[tuple[str, float]]] = {}

    def fallbacks(self, base: Candidate, goal: Goal, rival: Candidate | None) -> Candidate | None:
        """The fewest layers, in order of error removed for what it costs, that reach the goal."""
        order = self._order(base.recipe)
        lost = [0.0, *accumulate(saving for _, saving in order)]
        # Raising more than this could not beat the rival, or float.
        ceiling = rival.cost.value if rival else _CLEAR_OF_FLOAT
        all_fallen_back = 1.0
        if base.recipe.scheme.fallback is not Precision.FLOAT:
            everything = replace(base.recipe, fallbacks=base.recipe.fallbacks.union(dict(order)))
            all_fallen_back = min(self._candidates.price([everything])[0].cost.value, 1.0)
        room = (ceiling - base.cost.value) / max(all_fallen_back - base.cost.value, 1e-9)
        if rival is None and self._planner.platform.integers_only:
            room = math.inf
        fails, passes = 0, sum(amount < room * lost[-1] for amount in lost)
        best = None
        self._note("Raising the precision of the layers that cost the most accuracy")
        while passes - fails > 1 and (
            best is None or lost[passes] - lost[fails + 1] > _FINE_ENOUGH * lost[-1]
        ):
            # Few layers are usually enough, so the first cuts fall early in the order.
            count = (fails + passes) // 2 if best else min(3 * fails + 1, passes - 1)
            names = base.recipe.fallbacks | {name for name, _ in order[:count]}
            candidate = self._tried(self._falling_back(base.recipe, names))
            if goal(candidate):
                best, passes = self._candidates.price([candidate.recipe])[0], count
            else:
                fails = count
        if best and _falls_back_to_int16(base.recipe):
            return self._thinned(best, dict(order), goal)
        return best

    def _thinned(self, found: Candidate, savings: dict[str, float], goal: Goal) -> Candidate:
        """16-bit layers help only in company, so a prefix of the order holds some that do not."""
        recipe, proxy_error = found.recipe, self._candidates.proxy_error
        allowed = _UNMISSED * proxy_error(recipe)
        dearest = sorted(recipe.fallbacks, key=lambda name: (-savings[name], name))
        for name in dearest[:_MOST_LOWERINGS]:
            fewer = self._falling_back(recipe, recipe.fallbacks - {name})
            recipe = fewer if proxy_error(fewer) <= allowed else recipe
        thinned = self._tried(recipe)
        return thinned if goal(thinned) else found

    def _tried(self, recipe: Recipe) -> Candidate:
        """With no float to go back to, even a candidate that misses may be the one delivered."""
        if self._planner.platform.integers_only:
            self._candidates.price([recipe])
        return self._candidates.assess(recipe)

    def _falling_back(self, recipe: Recipe, names: frozenset[str]) -> Recipe:
        if _falls_back_to_int16(recipe):
            planner = self._planner
            names = without_isolated(planner.network, names, not planner.platform.integer_ports)
        return replace(recipe, fallbacks=names)

    def _order(self, recipe: Recipe) -> list[tuple[str, float]]:
        """The layers that can be raised, each with the saving that it would give up."""
        plain = replace(recipe, recovery=replace(recipe.recovery, compensate=False))
        if plain not in self._orders:
            self._note("Finding the layers that cost the most accuracy")
            savings = self._savings(plain)

            def error_alone(group: frozenset[str]) -> float:
                alone = replace(plain, fallbacks=plain.fallbacks | (frozenset(savings) - group))
                return min(self._candidates.proxy_error(alone, _SENSITIVITY_SAMPLES), 1e6)

            noise = self._planner.local_noises(self._planner.place(plain))
            floor = 0.0
            if _falls_back_to_int16(plain):
                floor = error_alone(frozenset())  # the weights' error, which raising leaves

            def error_added(group: frozenset[str]) -> float:
                return max(error_alone(group) - floor, 0.0)

            errors = error_by_layer(list(savings), noise, error_added) if savings else {}
            self._orders[plain] = sorted(
                savings.items(), key=lambda each: -errors[each[0]] / each[1]
            )
        return self._orders[plain]

    def _savings(self, recipe: Recipe) -> dict[str, float]:
        planner, fallback = self._planner, recipe.scheme.fallback
        placed = planner.place(recipe).precisions
        layers = [
            layer
            for layer in planner.network.layers
            if layer.is_heavy
            and placed.get(layer.name, fallback) not in (fallback, Precision.FLOAT)
            and (fallback in layer.precisions or not planner.platform.integers_only)
        ]
        if self._objective == "size":
            found = {
                each.name: weight_bytes(each, fallback) - weight_bytes(each, placed[each.name])
                for each in layers
            }
        else:
            work = dict(work_shares(planner.network, planner.statistics))
            if planner.platform.is_this_machine:
                with suppress(TrialFailedError):
                    times = self._trials.layer_times(None).layers
                    total = sum(times.values()) or 1.0
                    work = {name: (work[name] + times.get(name, 0) / total) / 2 for name in work}
            found = {each.name: work[each.name] for each in layers}
        # Even a tiny layer costs two conversions when it is raised.
        floor = 0.2 * sum(found.values()) / max(len(found), 1) or 1.0
        return {name: saving + floor for name, saving in found.items()}


def _falls_back_to_int16(recipe: Recipe) -> bool:
    return recipe.scheme.fallback is Precision.INT16_ACTIVATIONS


def error_by_layer(
    layers: Sequence[str],
    local_noise: Mapping[str, float],
    error_alone: Callable[[frozenset[str]], float],
) -> dict[str, float]:
    """Share the output error among the layers, which are in running order.

    Runs of layers are quantized alone, and the worst runs are halved and measured again. Within a
    run, the error is shared by each layer's modelled noise.
    """

    def measured(run: Sequence[str], parts: int) -> dict[tuple[str, ...], float]:
        pieces = np.array_split(np.arange(len(run)), min(parts, len(run)))
        groups = [tuple(run[index] for index in piece) for piece in pieces]
        return {group: error_alone(frozenset(group)) for group in groups}

    errors = measured(layers, _GROUPS)
    for _ in range((_MOST_TRIALS - len(errors)) // 2):
        worst = max((run for run in errors if len(run) > 1), key=errors.__getitem__, default=None)
        if worst is None or errors[worst] < _WORTH_SPLITTING * sum(errors.values()):
            break
        whole, halves = errors.pop(worst), measured(worst, 2)
        # Error that needs both halves, such as a bad scale between them, must not get lost.
        missing = max(0.0, whole - sum(halves.values()))
        errors |= {run: error + missing / 2 for run, error in halves.items()}
    shares: dict[str, float] = {}
    for run, error in errors.items():
        total = sum(local_noise[name] for name in run) + 1e-30 * len(run)
        shares |= {name: error * (local_noise[name] + 1e-30) / total for name in run}
    return shares
