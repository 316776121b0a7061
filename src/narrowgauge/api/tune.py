"""`tune`: time the real choices, and write the fastest as a hints file."""

import copy
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from narrowgauge import formats, runtimes
from narrowgauge.api.benchmark import check_objective, check_seconds
from narrowgauge.api.run import RunOptions
from narrowgauge.benchmarking.cases import sample_opener
from narrowgauge.benchmarking.hinting import Hinted, deploy
from narrowgauge.benchmarking.subject import speedup_of
from narrowgauge.benchmarking.tuner import Loaded, Search
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.timing_inputs import Feed, runner_for, shapes_of, timing_feeds
from narrowgauge.files import PathLike, check_output, locate, scratch_folder
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.graph import Graph
from narrowgauge.measure.timing import in_parallel
from narrowgauge.options.declared import (
    RuntimeOptions,
    picked,
    refuse_unknown,
)
from narrowgauge.options.runtime import choose_runtime, runtimes_for
from narrowgauge.options.samples import Data
from narrowgauge.platforms.cpu import usable_cores
from narrowgauge.progress import Progress
from narrowgauge.report.tuning import Tuning
from narrowgauge.tuning.context import GraphContext
from narrowgauge.tuning.resolution import is_convolution

_RUNS_FOR_EACH_CORE = 4


def tune(
    model: PathLike,
    output: PathLike,
    *,
    data: Data | None = None,
    shape: ShapeSpec | None = None,
    objective: str = "latency",
    seconds: float = 1.0,
    progress: str | bool | None = None,
    **options: Unpack[RunOptions],
) -> Tuning:
    """Choose the runtime, threads, streams, and each layer's method and target.

    A runtime or thread count that is given stays as it is. Each choice is timed for `seconds`.
    The file holds the defaults unless something else is clearly faster with the same outputs.
    """
    refuse_unknown("tune", options, RunOptions)
    shown, path, saved = Progress(progress), locate(model, "model"), Path(output).expanduser()
    check_output(saved, [each for each in (path, data) if isinstance(each, str | Path)])
    if saved.suffix.lower() in (*SUFFIXES.values(), ".bin", ".json"):
        raise OptionError(f"Hints are written as YAML. End {saved.name} in .yaml.")
    given = picked(RuntimeOptions, options)
    runtime, load = choose_runtime(path, **given)
    graph = formats.load(path, load.weights)
    opener = sample_opener(data, model, options)
    feeds = timing_feeds(graph.inputs, parse_shapes(shape, graph.inputs), None, opener)
    default = GraphContext(runtime=runtime.name, threads=load.threads)
    if load.device != "cpu":
        default.hints.target = load.device
    parallel = check_objective(objective) == "throughput"
    with scratch_folder() as scratch:
        deployer = _Deployer(path, graph, given, feeds, parallel, scratch)
        found = Search(deployer, check_seconds(seconds), shown.note).run(default)
        with deployer.deployed(found.context) as hinted:
            kernels = hinted.deployment.profile(feeds[0], runs=1) if hinted.has_hints else []
            outcomes = hinted.outcomes(kernels)
    found.context.save(saved)
    return Tuning(
        model=str(model),
        output=str(saved),
        objective="throughput" if parallel else "latency",
        improved=found.speedup is not None,
        runtime=hinted.runtime.name,
        threads=found.context.threads,
        streams=found.context.streams,
        default_ms=found.default_ms / deployer.runs_each,
        tuned_ms=found.tuned_ms / deployer.runs_each,
        speedup=speedup_of(found.speedup) if found.speedup else None,
        trials=tuple(found.trials),
        hints=outcomes,
    )


class _Deployer:
    def __init__(
        self,
        model: Path,
        graph: Graph,
        options: RuntimeOptions,
        feeds: Sequence[Feed],
        parallel: bool,
        scratch: Path,
    ) -> None:
        self._model, self._graph, self._options = model, graph, options
        self._feeds, self._parallel, self._scratch = feeds, parallel, scratch
        self.layers = [each.name for each in graph.operators]
        self.runs_each = _RUNS_FOR_EACH_CORE * usable_cores() if parallel else 1

    @contextmanager
    def deployed(self, context: GraphContext) -> Iterator[Hinted]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            shapes = shapes_of(self._feeds[0])
            yield deploy(self._model, self._graph, context, self._options, Path(folder), shapes)

    @contextmanager
    def load(self, context: GraphContext) -> Iterator[Loaded]:
        with self.deployed(context) as hinted:
            session = hinted.deployment.load()
            outputs = [session.run(feed) for feed in self._feeds]
            if not self._parallel:
                yield Loaded(runner_for(session, self._feeds), outputs)
                return
            sessions = [session, *(session.fork() for _ in range((context.streams or 1) - 1))]
            requests = [runner_for(each, self._feeds) for each in sessions]
            with in_parallel(requests, self.runs_each) as burst:
                yield Loaded(burst, outputs)

    def settings(self, context: GraphContext) -> Sequence[Sequence[dict[str, Any]]]:
        """Threads come first: a runtime that defaults to one would lose to any other."""
        cores = self._options.get("threads") or usable_cores()
        counts = sorted({cores, max(1, cores // 2), max(1, cores // 4), 1}, reverse=True)
        with self.deployed(context) as hinted:
            usual = hinted.deployment.load().settings.threads
        threads = [{"threads": n} for n in counts if n != usual and context.threads is None]
        streams = [{"threads": cores, "streams": each} for each in counts if each > 1]
        others = [
            {"runtime": name}
            for name in runtimes_for(self._graph.format)
            if name != context.runtime and runtimes.installed(name)
        ]
        # Extensions and device names belong to one runtime.
        tied = any(value for key, value in self._options.items() if key != "threads")
        return [threads, streams if self._parallel else [], [] if tied else others]

    def devices(self, context: GraphContext) -> Sequence[str]:
        available = runtimes.get(context.runtime or "").devices()
        own = "cpu" if context.hints.target == "any" else context.hints.target
        return [each.name for each in available if each.name != own]

    def convolution_times(self, context: GraphContext) -> Mapping[str, Mapping[str, float]]:
        convolutions = {each.name for each in self._graph.operators if is_convolution(each)}
        times = {}
        for method in ("default", *runtimes.get(context.runtime or "").methods):
            uniform = copy.deepcopy(context)
            uniform.hints.convolution_method = method
            try:
                times[method] = self._layer_times(uniform, convolutions) if convolutions else {}
            except ModelError:
                continue
        return {method: each for method, each in times.items() if each}

    def _layer_times(self, context: GraphContext, layers: set[str]) -> dict[str, float]:
        with self.deployed(context) as hinted:
            kernels = hinted.deployment.profile(self._feeds[0], runs=3)
            missed = {each.layer for each in hinted.outcomes(kernels) if each.status != "applied"}
        totals: dict[str, float] = defaultdict(float)
        for kernel in kernels:
            for layer in filter(layers.__contains__, kernel.layers):
                totals[layer] += kernel.milliseconds
        return {layer: time for layer, time in totals.items() if layer not in missed}
