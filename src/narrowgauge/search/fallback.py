"""The move that gives layers a higher precision: for less error, or where float is faster."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from narrowgauge.platforms.table import Precision, Scheme
from narrowgauge.quantize import work
from narrowgauge.quantize.float16 import tensors_of
from narrowgauge.quantize.int16 import without_isolated
from narrowgauge.quantize.network import Layer
from narrowgauge.quantize.placement import Placement, feeders
from narrowgauge.quantize.planner import Config
from narrowgauge.search.candidates import PROXY_SAMPLES, Candidate, Candidates
from narrowgauge.search.planning import ConfigMove, Planning
from narrowgauge.search.recipes import Choice, Offer, Recipe
from narrowgauge.search.trials import TrialFailedError, Trials

FOR_SPEED = "speed"
"""The choice of float where it is faster. Any other choice is a rung of the scheme's ladder."""

_WORTH_PROFILING = 0.5
"""Only a model that takes more than this share of float's time may have a slow region to find."""
_MILLISECONDS_PER_ELEMENT = (5e-7, 3e-6)
"""These bound a conversion's time, since a profile may hold too few conversions to learn from."""
_COST_OF_FLOAT_STORAGE = 1e-4
"""This token cost keeps stored weights in 8 bits unless their error counts. They take no time."""
_ERROR_LEFT = {Precision.INT16_ACTIVATIONS: 0.15}
_LITTLE_ERROR = 0.01
"""The share of a layer's error that a rung below the top leaves. Int16 keeps the 8-bit weights."""
_LITTLE_NOISE = 1e-4
"""The modelled noise of a weightless layer in float16. Trials find those that have more."""
_SENSITIVITY_TRIALS = 24
"""A trial for each layer would be too slow.

With 16 trials, a simulated search ends 3% off the best twice as often.
"""


class _Costs(NamedTuple):
    """What falling back would cost, as shares of the float model's cost."""

    layers: Mapping[str, float]
    """The added cost of each layer, if it goes to the top of the ladder."""
    per_element: float = 0.0
    """The cost of quantizing or dequantizing one element."""
    are_measured: bool = False


class Fallback(ConfigMove):
    """Moves single layers up their scheme's ladder of precisions. A site is a layer.

    Layers that share their weights fall back together, so that those are still stored once.
    """

    name = "fallback"

    def offers(self, base: Candidate, candidates: Candidates, missed: bool) -> list[Offer]:
        placement, scheme = self.planning.place(base.recipe), base.recipe.scheme
        able = self._able_to_fall_back(placement, scheme)
        costs = self._costs(base, able, placement, candidates.trials, missed)
        layers, costs = self._with_shared_weights_joined(able, costs, placement)
        borders, saved = self._conversions(placement, costs.per_element)
        if not costs.are_measured:
            saved = {}  # a count is too rough to promise that float is faster
        errors: Mapping[str, float] = {}
        if base.assessment:
            noisy = [layer.name for layer in layers if _has_own_error(layer, placement)]
            measuring = candidates if missed else None
            shares = self._error_shares(base.recipe, noisy, placement, measuring)
            errors = {name: -base.error * shares[name] for name in shares}
            layers = self._that_fit(base.recipe, layers, errors) if missed else layers
        offers = []
        for layer in layers:
            name, now = layer.name, placement.precisions[layer.name]
            *lower, top = scheme.rungs_above(now)
            casts = costs.per_element * self._elements_cast(layer, placement)
            cost, error = costs.layers[name] - saved.get(name, 0.0) + casts, errors.get(name, 0.0)
            for rung in (rung for rung in lower if error and rung in layer.precisions):
                share = self._share_of_cost(layer, rung, top, placement)
                left = _ERROR_LEFT.get(rung, _LITTLE_ERROR)
                choice = Choice(self.name, name, rung)
                offers.append(Offer(choice, share * costs.layers[name], (1 - left) * error))
            choice = Choice(self.name, name, top if base.assessment else FOR_SPEED)
            offers.append(Offer(choice, cost, error, borders[name]))
        return offers

    def is_suspect(self, choice: Choice) -> bool:
        """Suspect float on the HTP, whose float16 is coarser than the float32 that scores it."""
        platform = self.planning.planner.platform
        return choice.value is Precision.FLOAT and platform.is_npu and bool(platform.emulator)

    def apply(self, config: Config, choices: Mapping[str, Hashable]) -> Config:
        sharers, unreached = (
            self.planning.planner.network.weight_sharers,
            self.planning.planner.unreached,
        )
        choices = {
            sharer: choices[name]
            for name in choices
            for sharer in sharers.get(name, [name])
            if sharer not in unreached
        }
        slow = {
            name: "measured to be faster in float" for name in choices if choices[name] == FOR_SPEED
        }
        rungs = {name: rung for name, rung in choices.items() if isinstance(rung, Precision)}
        config = replace(config, fallbacks=rungs, kept={**config.kept, **slow})
        if in_int16 := {name for name in rungs if rungs[name] is Precision.INT16_ACTIVATIONS}:
            planner = self.planning.planner
            network = planner.network
            if planner.platform.integers_only:  # where each 16-bit tensor costs scarce memory
                float_ports = not planner.platform.integer_ports
                isolated = in_int16 - without_isolated(network, in_int16, float_ports)
                rungs = {name: rung for name, rung in rungs.items() if name not in isolated}
            else:  # a layer's input is only finer if it is made in 16 bits
                inputs = (tensor for name in in_int16 for tensor in network.by_name[name].inputs)
                before = feeders(inputs, network, planner.place(config))
                rungs = dict.fromkeys(before, Precision.INT16_ACTIVATIONS) | rungs
        return replace(config, fallbacks=rungs)

    def describe(self, config: Config, choices: Mapping[str, Hashable]) -> str:
        layers, scheme = self.planning.planner.network.by_name, config.scheme
        counted = (name for name in config.fallbacks if layers[name].is_heavy or scheme.float16)
        rungs = Counter(config.fallbacks[name] for name in counted)
        counts = {
            "in float for speed": sum(choice == FOR_SPEED for choice in choices.values()),
            **{f"in {rung} for accuracy": rungs[rung] for rung in scheme.ladder},
        }
        return "; ".join(f"{count} {what}" for what, count in counts.items() if count)

    def _able_to_fall_back(self, placement: Placement, scheme: Scheme) -> list[Layer]:
        """List the layers that have a rung above them."""
        planner, top = self.planning.planner, scheme.ladder[-1]
        follows_for_speed = top is Precision.FLOAT and self._is_for_latency
        return [
            layer
            for layer in planner.network.layers
            if scheme.rungs_above(placement.precisions.get(layer.name, Precision.FLOAT))
            and (_has_own_error(layer, placement) or follows_for_speed)
            and (top in layer.precisions or not planner.platform.integers_only)
        ]

    def _share_of_cost(
        self, layer: Layer, rung: Precision, top: Precision, placement: Placement
    ) -> float:
        """Return what a lower rung adds to a layer's cost, as a share of what the top one adds."""
        steps = placement.precisions[layer.name], rung, top
        if self._is_for_latency and steps[0].computes_in_integers:
            now, middle, most = (work.cost_of(precision, placement) for precision in steps)
        else:
            now, middle, most = (work.weight_bytes(layer, precision) for precision in steps)
        return (middle - now) / (most - now) if most > now else 0.0

    def _elements_cast(self, layer: Layer, placement: Placement) -> float:
        """Count the elements that would be cast if a layer went from float16 to float32."""
        statistics = self.planning.planner.statistics
        tensors = tensors_of(layer) if placement.in_float16 else ()
        return sum(statistics[name].size for name in tensors if name in statistics)

    def _that_fit(
        self, base: Recipe, layers: list[Layer], errors: Mapping[str, float]
    ) -> list[Layer]:
        """Pick as many layers as fit the device's memory together, the most harmful first."""
        planning, names = self.planning, [layer.name for layer in layers]
        if (excess := planning.excess) is None:
            return layers

        def fits(chosen: Iterable[str]) -> bool:
            return not excess(planning.plan(falling_back(base, chosen)))

        if fits(names):
            return layers
        chosen: frozenset[str] = frozenset()
        names.sort(key=lambda name: errors.get(name, 0.0))
        # A lone 16-bit layer is dropped from the plan, so it costs nothing but crowds out its
        # neighbours. The second pass leaves such layers out.
        for _ in range(2):
            for name in names:
                chosen |= {name} if name not in chosen and fits({*chosen, name}) else set()
            kept = planning.config(falling_back(base, chosen)).fallbacks
            names, chosen = (
                [name for name in names if name not in chosen],
                chosen.intersection(kept),
            )
        return [layer for layer in layers if layer.name in chosen]

    def _with_shared_weights_joined(
        self, layers: list[Layer], costs: _Costs, placement: Placement
    ) -> tuple[list[Layer], _Costs]:
        """Let the first of the layers that share weights stand for all, with their joint cost."""
        network, firsts, joined = self.planning.planner.network, dict[object, Layer](), {}
        for layer in layers:
            first = firsts.setdefault(
                network.weight_sharers.get(layer.name, layer.name), layer
            ).name
            cost = costs.layers[layer.name]
            if not self._is_for_latency:
                joined[first] = cost
            elif placement.precisions[layer.name].computes_in_integers or placement.in_float16:
                joined[first] = joined.get(first, 0.0) + cost
            else:
                joined[first] = joined.get(first, 0.0) + _COST_OF_FLOAT_STORAGE
        return list(firsts.values()), costs._replace(layers=joined)

    @property
    def _is_for_latency(self) -> bool:
        return self.planning.objective == "latency"

    def _costs(
        self,
        base: Candidate,
        layers: Sequence[Layer],
        placement: Placement,
        trials: Trials,
        missed: bool,
    ) -> _Costs:
        """Estimate what each layer's fallback costs: in bytes, from a profile, or in work."""
        planner, fallback = self.planning.planner, base.recipe.scheme.ladder[-1]
        network, statistics, now = planner.network, planner.statistics, placement.precisions
        if not self._is_for_latency:
            more = {
                layer.name: work.weight_bytes(layer, fallback)
                - work.weight_bytes(layer, now[layer.name])
                for layer in layers
            }
            per_byte = base.cost.value / (base.cost.size or 1)
            return _Costs({name: amount * per_byte for name, amount in more.items()})
        if base.cost.speedup and (missed or base.cost.value > _WORTH_PROFILING):
            with suppress(TrialFailedError):
                return self._profiled(base.recipe, placement, trials)
        shares = work.work_shares(network, statistics)

        def saving(layer: Layer) -> float:
            counted = work.cost_of(fallback, placement) - work.cost_of(now[layer.name], placement)
            return 1 - base.cost.value if base.cost.speedup else counted

        total = sum(work.multiply_accumulates(network, statistics).values()) or 1.0
        more = {layer.name: shares[layer.name] * max(saving(layer), 0) for layer in layers}
        return _Costs(more, work.CONVERSION_COST / total)

    def _profiled(self, recipe: Recipe, placement: Placement, trials: Trials) -> _Costs:
        """Take the cost of each fallback from the runtime's profiles of this model and of float."""
        planner = self.planning.planner
        free = {move.name for move in self.planning.moves if move.is_free}
        plain = Recipe(recipe.scheme, frozenset(c for c in recipe.choices if c.move not in free))
        in_float, now = trials.layer_times(None).layers, trials.layer_times(plain)
        converted = work.converted_tensors(planner.network, placement)
        elements = sum(planner.statistics[name].size for name in converted)
        rate = np.clip(now.conversions / max(elements, 1), *_MILLISECONDS_PER_ELEMENT)
        if not (total := sum(in_float.values())):
            raise TrialFailedError("the profile names no layer")
        more = {
            name: (in_float.get(name, 0) - now.layers.get(name, 0)) / total
            for name in placement.precisions
        }
        return _Costs(more, float(rate) / total, are_measured=True)

    def _conversions(
        self, placement: Placement, per_element: float
    ) -> tuple[Mapping[str, Mapping[str, float]], Mapping[str, float]]:
        """Work out the conversions that each layer's fallback would add and save.

        The first mapping has the added cost towards each neighbour that stays in integers. The
        second has the cost of the conversions that would go.
        """
        network, statistics = self.planning.planner.network, self.planning.planner.statistics
        borders: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        saved: dict[str, float] = defaultdict(float)
        for tensor in dict.fromkeys(placement.scaled_tensors(network)):
            producer = network.producers.get(tensor)
            producer_name = (
                producer.name if producer and placement.gives_integers(producer) else None
            )
            readers = [
                layer.name if placement.is_static(layer) else None
                for layer in network.consumers(tensor)
            ]
            if tensor in network.outputs:
                readers.append(None)
            for reader in () if tensor in network.constants else readers:
                cost = per_element * statistics[tensor].size / len(readers)
                if producer_name and reader:
                    borders[producer_name][reader] += cost
                    borders[reader][producer_name] += cost
                elif integer_end := producer_name or reader:
                    saved[integer_end] += cost
        return borders, saved

    def _error_shares(
        self, recipe: Recipe, layers: list[str], placement: Placement, measuring: Candidates | None
    ) -> Mapping[str, float]:
        """Return each layer's share of the output error: measured if `measuring`, else modelled."""
        noise, floor = self.planning.planner.local_noises(placement), 0.0
        errors = {name: noise.get(name, _LITTLE_NOISE) + sys.float_info.min for name in layers}
        if measuring and layers:
            measuring.trials.note("Finding the layers that cost the most accuracy")
            # GPTQ would be redone for each trial, and changes no layer's place in the order.
            plain = Recipe(
                recipe.scheme, frozenset(c for c in recipe.choices if c.site != "compensate")
            )

            def alone(run: Iterable[str]) -> float:
                others = falling_back(plain, set(layers).difference(run))
                # A weightless layer among float32 ones would follow them, to save its casts.
                pinned = (name for name in run if placement.precisions[name] is Precision.FLOAT16)
                others = others.choosing(Choice(self.name, n, Precision.FLOAT16) for n in pinned)
                error = measuring.proxy_error(others, PROXY_SAMPLES // 2)
                return error if error < math.inf else 1.0  # as much noise as signal

            if recipe.scheme.ladder[-1] is not Precision.FLOAT or recipe.scheme.everywhere:
                floor = alone(())  # what no fallback removes
            errors = error_by_layer(errors, lambda run: max(alone(run) - floor, 0.0))
        total = floor + sum(errors.values()) or 1.0
        return {name: float(error / total) for name, error in errors.items()}


def _has_own_error(layer: Layer, placement: Placement) -> bool:
    """Say whether a layer can cost accuracy by itself. In integers, light ones only follow."""
    return layer.is_heavy or placement.precisions.get(layer.name) is Precision.FLOAT16


def falling_back(recipe: Recipe, layers: Iterable[str], rung: int = -1) -> Recipe:
    """Return the Recipe with these layers on a rung of its scheme's ladder, by default the top."""
    precision = recipe.scheme.ladder[rung]
    return recipe.choosing(Choice(Fallback.name, name, precision) for name in layers)


def safeguarded(planning: Planning, recipe: Recipe) -> Recipe:
    """Return the Recipe with a fallback for each layer that the statistics show to be ruinous."""
    planner = planning.planner
    if planner.platform.integers_only:
        return recipe
    safer = falling_back(recipe, planner.fragile_layers(recipe.scheme), rung=0)
    return safer if planning.place(safer).precisions else recipe


def error_by_layer(
    noise: Mapping[str, float], error_alone: Callable[[Sequence[str]], float]
) -> dict[str, float]:
    """Share the output error among the layers, whose modelled `noise` is in running order.

    Runs of layers are quantized alone, and the worst runs are halved and measured again. Within a
    run, the error is shared by the modelled noise.
    """

    def measured(run: Sequence[str], parts: int) -> dict[tuple[str, ...], float]:
        pieces = np.array_split(np.arange(len(run)), min(parts, len(run)))
        runs = [tuple(run[index] for index in piece) for piece in pieces]
        return {subrun: error_alone(subrun) for subrun in runs}

    # Half of the trials go to a first pass, unless there are enough for a trial for each layer.
    first = len(noise) if len(noise) <= _SENSITIVITY_TRIALS else _SENSITIVITY_TRIALS // 2
    errors = measured(list(noise), first)
    for _ in range(first, _SENSITIVITY_TRIALS, 2):
        if divisible := [run for run in errors if len(run) > 1]:
            worst = max(divisible, key=errors.__getitem__)
            whole, halves = errors.pop(worst), measured(worst, 2)
            # Error that needs both halves, such as a bad scale between them, must not get lost.
            missing = max(0.0, whole - sum(halves.values()))
            errors |= {run: error + missing / 2 for run, error in halves.items()}
    return {
        name: error * noise[name] / sum(noise[member] for member in run)
        for run, error in errors.items()
        for name in run
    }
