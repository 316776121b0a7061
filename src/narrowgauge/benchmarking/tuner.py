"""Chooses hints by timing one kind of choice after another, keeping only clear gains."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.benchmarking.hinting import Hinted, deploy
from narrowgauge.device.timed_work import requests_for, runner_for
from narrowgauge.errors import ModelError
from narrowgauge.execution.machine import HERE, Machine
from narrowgauge.execution.timing_inputs import Feed, shapes_of
from narrowgauge.graph import Graph
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import (
    Ratio,
    TimedCall,
    TimingMethod,
    first_times,
    in_parallel,
    time_interleaved,
)
from narrowgauge.options.groups import RuntimeOptions
from narrowgauge.options.target import runtimes_for
from narrowgauge.report.tuning import Trial
from narrowgauge.tuning.context import GraphContext
from narrowgauge.tuning.resolution import is_convolution

Candidates = Iterator[tuple[str, GraphContext]]

TOLERANCE = 1e-3
"""Outputs may differ by this share of their largest value.

Summing in another order stays well within it.
"""
_HOPELESS = 4
_LAYER_FACTOR = 0.9
_RUNS_FOR_EACH_CORE = 4
_SPLITS = (0.25, 0.5, 0.75)


@dataclass(frozen=True)
class Loaded:
    runner: TimedCall
    outputs: Sequence[Mapping[str, Array]]


class Deployer:
    """Builds and runs the model under a context, so that the search needs no runtime."""

    def __init__(
        self,
        model: Path,
        graph: Graph,
        options: RuntimeOptions,
        machine: Machine,
        feeds: Sequence[Feed],
        parallel: bool,
        scratch: Path,
    ) -> None:
        self._model, self._graph, self._options = model, graph, options
        self._feeds, self._parallel, self._scratch = feeds, parallel, scratch
        self.layers = [operator.name for operator in graph.operators]
        self._machine = machine
        self.runs_each = _RUNS_FOR_EACH_CORE * self._machine.cores if parallel else 1

    @contextmanager
    def deployed(self, context: GraphContext) -> Iterator[Hinted]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            shapes = shapes_of(self._feeds[0])
            yield deploy(
                self._model,
                self._graph,
                context,
                self._options,
                self._machine,
                Path(folder),
                shapes,
            )

    @contextmanager
    def load(self, context: GraphContext) -> Iterator[Loaded]:
        with self.deployed(context) as hinted:
            session, make = hinted.load(), self._machine.make
            outputs = [session.run(feed) for feed in self._feeds]
            if self._parallel:
                requests = make(requests_for, session, self._feeds, context.streams or 1)
                yield Loaded(make(in_parallel, requests, self.runs_each), outputs)
            else:
                yield Loaded(make(runner_for, session, self._feeds), outputs)

    def settings(self, context: GraphContext) -> Sequence[Sequence[dict[str, Any]]]:
        """List groups of alternatives, each a change to the context's runtime, threads or streams.

        Threads come first: a runtime that defaults to one would lose to any other.
        """
        cores = self._options.threads or self._machine.cores
        counts = sorted({cores, max(1, cores // 2), max(1, cores // 4), 1}, reverse=True)
        with self.deployed(context) as hinted:
            usual = hinted.load().settings.threads
        threads = [{"threads": n} for n in counts if n != usual and context.threads is None]
        streams = [{"threads": cores, "streams": count} for count in counts if count > 1]
        others = [
            {"runtime": name}
            for name in runtimes_for(self._graph.format)
            if name != context.runtime and self._machine.has_runtime(name)
        ]
        # Extensions and device names belong to one runtime.
        tied = bool(self._options.given().keys() - {"threads", "on"})
        return [threads, streams if self._parallel else [], [] if tied else others]

    def devices(self, context: GraphContext) -> Sequence[str]:
        """Name the devices besides the one where the model runs by default."""
        available = self._machine.runtime(context.runtime or "").devices()
        own = "cpu" if context.hints.target == "any" else context.hints.target
        # An NPU's emulator takes seconds for one run.
        usable = (d for d in available if not (d.is_emulated and d.kind == "npu"))
        return [device.name for device in usable if device.name != own]

    def convolution_times(self, context: GraphContext) -> Mapping[str, Mapping[str, float]]:
        """Return for `default` and each method the time of the layers where it took effect."""
        convolutions = {
            operator.name for operator in self._graph.operators if is_convolution(operator)
        }
        times = {}
        for method in ("default", *self._machine.runtime(context.runtime or "").methods):
            uniform = copy.deepcopy(context)
            uniform.hints.convolution_method = method
            try:
                times[method] = self._layer_times(uniform, convolutions) if convolutions else {}
            except ModelError:
                continue
        return {method: time for method, time in times.items() if time}

    def _layer_times(self, context: GraphContext, layers: set[str]) -> dict[str, float]:
        with self.deployed(context) as hinted:
            kernels = hinted.profile(self._feeds[0], runs=3)
            missed = {
                outcome.layer for outcome in hinted.outcomes(kernels) if outcome.status != "applied"
            }
        totals: dict[str, float] = defaultdict(float)
        for kernel in kernels:
            for layer in filter(layers.__contains__, kernel.layers):
                totals[layer] += kernel.milliseconds
        return {layer: time for layer, time in totals.items() if layer not in missed}


@dataclass(frozen=True)
class Outcome:
    context: GraphContext
    speedup: Ratio | None
    default_ms: float
    tuned_ms: float
    trials: Sequence[Trial]


class Tuner:
    """Tries changes to the hints one at a time, and keeps those that are clearly faster."""

    def __init__(
        self,
        deployer: Deployer,
        seconds: float,
        note: Callable[[str], None],
        machine: Machine = HERE,
    ) -> None:
        self._deployer, self._seconds, self._note = deployer, seconds, note
        self._machine = machine
        self._trials: list[Trial] = []

    def run(self, default: GraphContext) -> Outcome:
        with self._deployer.load(default) as loaded:
            self._reference = loaded.outputs
        best = default
        for group in self._deployer.settings(default):
            best = self._contest(best, _with_settings(best, group))
        best = self._contest(best, self._methods(best))
        best = self._contest(best, self._targets(best))
        return self._confirmed(default, best)

    def _confirmed(self, default: GraphContext, best: GraphContext) -> Outcome:
        """Time the winner again in fresh sessions, since winning many timings is partly luck."""
        self._note("Confirming")
        contexts = {"default": default} | ({} if best is default else {"tuned": best})
        with ExitStack() as stack:
            runners = {
                k: stack.enter_context(self._deployer.load(v)).runner for k, v in contexts.items()
            }
            method = TimingMethod(self._seconds * len(runners))
            timings = self._machine.call(time_interleaved, runners, method)
        before = timings["default"].median_ms
        if best is default or not (ratio := timings.ratio("tuned", "default")).faster:
            return Outcome(default, None, before, before, self._trials)
        return Outcome(best, ratio, before, timings["tuned"].median_ms, self._trials)

    def _contest(self, best: GraphContext, candidates: Candidates) -> GraphContext:
        """Put each candidate against the best so far, and return the winner."""
        for choice, context in candidates:
            self._note(f"Trying {choice}")
            self._trials.append(self._trial(choice, context, best))
            if self._trials[-1].outcome == "kept":
                best = context
        return best

    def _trial(self, choice: str, context: GraphContext, best: GraphContext) -> Trial:
        try:
            with self._deployer.load(best) as holder, self._deployer.load(context) as challenger:
                if differing := _first_difference(self._reference, challenger.outputs):
                    return Trial(choice=choice, outcome="outputs differ", reason=differing)
                runners = {"best": holder.runner, "new": challenger.runner}
                held, new = self._machine.call(first_times, list(runners.values()))
                if new > _HOPELESS * held:
                    return Trial(choice=choice, outcome="no gain", speedup=held / new)
                method = TimingMethod(2 * self._seconds)
                timings = self._machine.call(time_interleaved, runners, method)
                ratio = timings.ratio("new", "best")
        except ModelError as error:
            return Trial(choice=choice, outcome="cannot run", reason=str(error))
        return Trial(
            choice=choice, outcome="kept" if ratio.faster else "no gain", speedup=ratio.value
        )

    def _methods(self, best: GraphContext) -> Candidates:
        """Yield the hints that give each convolution its fastest method."""
        self._note("Timing each convolution by each method")
        times = dict(self._deployer.convolution_times(best))
        default = times.pop("default", {})
        context, changed = copy.deepcopy(best), 0
        for layer, usual in default.items():
            options = [(time[layer], method) for method, time in times.items() if layer in time]
            if options and min(options)[0] < _LAYER_FACTOR * usual:
                context.override(layer, convolution_method=min(options)[1])
                changed += 1
        if changed:
            yield f"another method on {changed} of {len(default)} convolutions", context
        elif default and times:
            choice = f"{' or '.join(times)} on any convolution"
            self._trials.append(Trial(choice=choice, outcome="no gain"))

    def _targets(self, best: GraphContext) -> Candidates:
        """Yield hints that put the whole model, its start or its end on each other device."""
        layers = self._deployer.layers
        borders = dict.fromkeys(layers[int(len(layers) * share)] for share in _SPLITS if layers)
        for device in self._deployer.devices(best):
            whole = copy.deepcopy(best)
            whole.hints.target = device
            yield f"everything on {device}", whole
            if self._trials[-1].speedup and self._trials[-1].speedup < 1 / _HOPELESS:
                continue
            for border in (layer for layer in borders if layer != layers[0]):
                yield (
                    f"{device} from {border}",
                    copy.deepcopy(best).hint_from(border, target=device),
                )
                yield (
                    f"{device} until {border}",
                    copy.deepcopy(whole).hint_from(border, target=best.hints.target),
                )


def _first_difference(
    expected: Sequence[Mapping[str, Array]], actual: Sequence[Mapping[str, Array]]
) -> str | None:
    for wanted, given in zip(expected, actual, strict=True):
        for name, value in wanted.items():
            if name not in given or not _matches(np.asarray(value), np.asarray(given[name])):
                return f"{name} changed"
    return None


def _matches(expected: Array, actual: Array) -> bool:
    if expected.dtype.kind != "f" or expected.shape != actual.shape:
        return np.array_equal(expected, actual)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=0, atol=TOLERANCE * largest, equal_nan=True)


def _with_settings(best: GraphContext, changes: Sequence[dict[str, Any]]) -> Candidates:
    for change in changes:
        context = copy.deepcopy(best)
        vars(context).update(change)
        yield ", ".join(f"{key} {value}" for key, value in change.items()), context
