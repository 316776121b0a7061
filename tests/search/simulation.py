"""A chain of layers whose true costs and errors are known, behind noisy instruments."""

from types import SimpleNamespace

import numpy as np
from scipy.optimize import LinearConstraint, milp

from narrowgauge.calibration.file.calibrator import MOVES
from narrowgauge.graph import Kind
from narrowgauge.measure.metric import Estimate
from narrowgauge.measure.timing import Ratio
from narrowgauge.platforms.table import Platform, Precision, Scheme
from narrowgauge.quantize.network import Layer, Network, Role, Weights
from narrowgauge.quantize.planner import Planner
from narrowgauge.quantize.statistics import Observer, describe
from narrowgauge.search.planning import Planning
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search, SearchSettings
from narrowgauge.search.trials import Assessment, Cost, LayerTimes

SCHEME = Scheme("static", {Kind.CONVOLUTION: Precision.INT8})
LIMIT, SAMPLES, ELEMENTS = 1.0, 500, 20_000
CLOCK_NOISE, PROFILE_NOISE = 0.01, 0.1
GPTQ = 0.7
"""The share of the error that compensated rounding leaves."""


def chain(count):
    values = np.random.default_rng(0).standard_normal((ELEMENTS // 4, 4), np.float32)
    weights = Weights("w", (4, 4), 0, 1, lambda: values[:4])
    layers = tuple(
        Layer(
            f"layer{at}",
            "Conv",
            Role.WEIGHTED,
            (f"t{at}",),
            (f"t{at + 1}",),
            Kind.CONVOLUTION,
            weights=weights,
        )
        for at in range(count)
    )
    source = SimpleNamespace(network=Network(layers, ("t0",), (f"t{count}",)))
    statistics = {f"t{at}": describe(values, Observer(-1)) for at in range(count + 1)}
    platform = Platform("host", "simulated", {"latency": (SCHEME,)}, "uint8")
    return Planner(source, "", platform, statistics, {})


class Simulation:
    """The search's `Trials`. The output error is a hundredth of the drop in points."""

    def __init__(self, seed, count=14, moves=MOVES):
        self.random = random = np.random.default_rng(seed)
        self.planning = Planning(chain(count), moves, "latency")
        self.names = [each.name for each in self.planning.planner.network.layers]
        self.in_float = random.lognormal(0, 0.7, count)
        slowness = np.where(random.random(count) < 0.1, 1.3, random.uniform(0.25, 0.5, count))
        self.in_integers, self.conversion = self.in_float * slowness, 0.03
        # The statistics tell a layer's own noise roughly, and not how much of it reaches the end.
        noise = random.lognormal(0, 1.3, count)
        reach = np.exp(np.cumsum(random.normal(0, 0.3, count)))
        modelled = dict(zip(self.names, self._noisy(noise, 0.5), strict=True))
        self.planning.planner.local_noises = lambda placement: modelled
        errors = noise * reach
        self.errors = errors / errors.sum() * random.uniform(1.5, 8)
        self.scored = 0

    def search(self, **settings):
        starts = [Recipe(SCHEME)]
        return Search(starts, self.planning.moves, self, SearchSettings((LIMIT,), **settings))

    def true_cost(self, recipe):
        return float(self._cost(self._integers(recipe)))

    def true_drop(self, recipe):
        gptq = self.planning.config(recipe).compensate
        return float(self._integers(recipe) @ self.errors) * (GPTQ if gptq else 1)

    def best_cost(self):
        """Of all the models within the limit, by integer programming."""
        count = len(self.names)
        steps, borders = np.diff(np.eye(count), axis=0, prepend=0, append=0), np.eye(count + 1)
        drop = np.append(GPTQ * self.errors, np.zeros(count + 1))
        best = milp(
            np.append(self.in_integers - self.in_float, np.full(count + 1, self.conversion)),
            integrality=1,
            bounds=(0, 1),
            constraints=[
                LinearConstraint(np.block([[steps, -borders], [-steps, -borders]]), ub=0),
                LinearConstraint(drop, ub=LIMIT),
            ],
        )
        return 1 + best.fun / self.in_float.sum()

    def _integers(self, recipe):
        config = self.planning.config(recipe)
        return np.array([name not in {*config.fallbacks, *config.kept} for name in self.names], int)

    def _conversions(self, integers):
        return self.conversion * np.abs(np.diff(integers, prepend=0, append=0)).sum(axis=-1)

    def _cost(self, integers):
        layers = integers @ self.in_integers + (1 - integers) @ self.in_float
        return (layers + self._conversions(integers)) / self.in_float.sum()

    def _noisy(self, value, spread):
        return value * self.random.lognormal(0, spread, np.shape(value))

    def costs(self, recipes):
        seen = [float(self._noisy(self.true_cost(each), CLOCK_NOISE)) for each in recipes]
        ratios = [Ratio(1 / each, 0.97 / each, 1.03 / each) for each in seen]
        return [Cost(1 / each.value, each.faster, each) for each in ratios]

    def layer_times(self, recipe):
        integers = self._integers(recipe) if recipe else np.zeros(len(self.names))
        times = self._noisy(np.where(integers, self.in_integers, self.in_float), PROFILE_NOISE)
        return LayerTimes(dict(zip(self.names, times, strict=True)), self._conversions(integers))

    def error(self, recipe, samples):
        self.scored += samples
        return float(self._noisy(self.true_drop(recipe) / 100, 0.2 / samples**0.5))

    def assess(self, recipe, is_clear):
        samples = 24
        while True:
            spread = self.true_drop(recipe) / samples**0.5
            drop = Estimate(self.random.normal(self.true_drop(recipe), spread), spread)
            found = Assessment(self.error(recipe, samples), (drop,), samples)
            if samples == SAMPLES or is_clear(found):
                return found
            samples = min(2 * samples, SAMPLES)

    def note(self, text):
        pass
