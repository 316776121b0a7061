"""`tune`: time the real choices, and write the fastest as a hints file."""

from pathlib import Path
from typing import Unpack

from narrowgauge import formats
from narrowgauge.api.benchmark import check_objective, check_seconds
from narrowgauge.api.run import RunOptions
from narrowgauge.benchmarking.cases import sample_opener
from narrowgauge.benchmarking.subject import speedup_of
from narrowgauge.benchmarking.tuner import Deployer, Search
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import machine_in
from narrowgauge.execution.timing_inputs import timing_feeds
from narrowgauge.files import PathLike, locate, scratch_folder
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.options.declared import RuntimeOptions, picked, refuse_unknown
from narrowgauge.options.machine import host_of, opens_machine
from narrowgauge.options.runtime import choose_runtime
from narrowgauge.options.samples import Data
from narrowgauge.progress import Progress
from narrowgauge.report.tuning import Tuning
from narrowgauge.tuning.context import GraphContext


@opens_machine
def tune(
    model: PathLike,
    output: PathLike,
    *,
    data: Data | None = None,
    shape: ShapeSpec | None = None,
    objective: str = "latency",
    seconds: float = 1.0,
    force: bool = False,
    progress: str | bool | None = None,
    **options: Unpack[RunOptions],
) -> Tuning:
    """Choose the runtime, threads, streams, and each layer's method and target.

    A runtime or thread count that is given stays as it is. Each choice is timed for `seconds`.
    The file holds the defaults unless something else is clearly faster with the same outputs.
    """
    delivery = Delivery.for_command(locals())
    refuse_unknown("tune", options, RunOptions)
    shown, path, saved = Progress(progress), locate(model, "model"), Path(output).expanduser()
    if saved.suffix.lower() in (*SUFFIXES.values(), ".bin", ".json"):
        raise OptionError(f"Hints are written as YAML. End {saved.name} in .yaml.")
    place, given = delivery.reserve(Output(saved)), picked(RuntimeOptions, options)
    runtime, load = choose_runtime(path, **given)
    graph = formats.load(path, load.weights)
    opener = sample_opener(data, model, options)
    feeds = timing_feeds(graph.inputs, parse_shapes(shape, graph.inputs), None, opener)
    default = GraphContext(runtime=runtime.name, threads=load.threads)
    if load.device != "cpu":
        default.hints.target = load.device
    parallel = check_objective(objective) == "throughput"
    with scratch_folder() as scratch:
        deployer = Deployer(path, graph, given, feeds, parallel, scratch)
        found = Search(deployer, check_seconds(seconds), shown.note, machine_in(given)).run(default)
        with deployer.deployed(found.context) as hinted:
            kernels = hinted.profile(feeds[0], runs=1) if hinted.has_hints else []
            outcomes = hinted.outcomes(kernels)
    saved = delivery.deliver(place, found.context._write).path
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
        on=host_of(hinted.machine),
    )
