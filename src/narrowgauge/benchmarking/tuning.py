"""The course of `tune`: time the real choices, and write the fastest as a hints file."""

from pathlib import Path

from narrowgauge import formats
from narrowgauge.benchmarking.figures import speedup_of
from narrowgauge.benchmarking.tuner import Deployer, Tuner
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.delivery import Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.timing_inputs import timing_feeds
from narrowgauge.files import locate
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.options.benchmark import TuneOptions
from narrowgauge.options.context import Context
from narrowgauge.options.groups import ModelOptions, RuntimeOptions
from narrowgauge.options.machine import host_of
from narrowgauge.options.samples import sample_opener
from narrowgauge.options.target import choose_target
from narrowgauge.report.tuning import Tuning
from narrowgauge.scratch import scratch_folder
from narrowgauge.tuning.context import GraphContext


def tune(options: TuneOptions, context: Context) -> Tuning:
    """Search for the fastest hints, and save them."""
    model, delivery, machine = options.model, context.delivery, context.machine
    path, saved = locate(model, "model"), Path(options.output).expanduser()
    if saved.suffix.lower() in (*SUFFIXES.values(), ".bin", ".json"):
        raise OptionError(f"Hints are written as YAML. End {saved.name} in .yaml.")
    place, target = delivery.reserve(Output(saved)), choose_target(path, options, machine)
    graph = formats.load(path, target.load_options.weights)
    opener = sample_opener(options.data, model, ModelOptions.among(options))
    feeds = timing_feeds(graph.inputs, parse_shapes(options.shape, graph.inputs), None, opener)
    default = GraphContext(runtime=target.runtime.name, threads=target.load_options.threads)
    if target.load_options.device != "cpu":
        default.hints.target = target.load_options.device
    parallel, fixed = options.objective == "throughput", RuntimeOptions.among(options)
    with scratch_folder() as scratch:
        deployer = Deployer(path, graph, fixed, machine, feeds, parallel, scratch)
        outcome = Tuner(deployer, options.seconds, context.progress.note, machine).run(default)
        with deployer.deployed(outcome.context) as hinted:
            kernels = hinted.profile(feeds[0], runs=1) if hinted.has_hints else []
            outcomes = hinted.outcomes(kernels)
    saved = delivery.deliver(place, outcome.context._write).path
    return Tuning(
        model=str(model),
        output=str(saved),
        objective="throughput" if parallel else "latency",
        improved=outcome.speedup is not None,
        runtime=hinted.runtime.name,
        threads=outcome.context.threads,
        streams=outcome.context.streams,
        default_ms=outcome.default_ms / deployer.runs_each,
        tuned_ms=outcome.tuned_ms / deployer.runs_each,
        speedup=speedup_of(outcome.speedup) if outcome.speedup else None,
        trials=tuple(outcome.trials),
        hints=outcomes,
        on=host_of(hinted.machine),
    )
