"""The course of a benchmark, for any kind of model: load, time in turns, describe."""

import logging
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from narrowgauge.benchmarking.figures import latency_of, precision_of, speedup_of
from narrowgauge.benchmarking.hinting import context_of
from narrowgauge.benchmarking.subject import Conditions, Subject
from narrowgauge.benchmarking.sweeps import counts_in
from narrowgauge.delivery import Output
from narrowgauge.measure.timing import Timings
from narrowgauge.models.contract import Model
from narrowgauge.options.benchmark import BenchmarkOptions
from narrowgauge.options.context import Context
from narrowgauge.options.machine import host_of
from narrowgauge.report.benchmark import Benchmark, LayerTime, TimedModel, as_csv
from narrowgauge.report.layers import Evidence
from narrowgauge.runtimes.devices import emulation_note, is_emulated
from narrowgauge.scratch import scratch_folder

_SECONDS_EACH = 3.0


def benchmark(models: Sequence[Model], options: BenchmarkOptions, context: Context) -> Benchmark:
    """Time the models at every batch size, and write any table and report."""
    machine, delivery = context.machine, context.delivery
    delivery.protect(model.name for model in models)
    table = options.csv and delivery.reserve(Output(Path(options.csv).expanduser()))
    with scratch_folder() as scratch:
        subjects = _loaded(models, options, context, scratch)
        context.progress.note("Timing")
        named = dict(zip(_names(subjects), subjects, strict=True))
        seconds, iterations = options.seconds or _SECONDS_EACH, options.benchmark_iterations_count
        timings = subjects[0].time_in_turns(named, seconds, iterations)
        _warn_of_noise(timings, machine.address)
        for device in {own.device for own in subjects if is_emulated(own.runtime, own.device)}:
            logging.getLogger(__name__).warning(emulation_note(device))
        baselines = {subject.batch: name for name, subject in reversed(named.items())}
        by_means = any(subject.work_varies for subject in subjects)
        rows = tuple(
            _row(name, subject, timings, baselines[subject.batch], options, by_means)
            for name, subject in named.items()
        )
    result = Benchmark(models=rows, cpu=machine.cpu.name, noisy=timings.noisy, on=host_of(machine))
    if table:
        text = as_csv(result)
        delivery.deliver(table, lambda file: file.write_text(text, "utf-8", "backslashreplace", ""))
    if context.report:
        runs = {name: timing.runs for name, timing in timings.items()}
        context.report.write(result, Evidence(latencies=runs))
    return result


def _loaded(
    models: Sequence[Model], options: BenchmarkOptions, context: Context, scratch: Path
) -> list[Subject]:
    hints = context_of(options)
    hints.streams = options.streams or hints.streams
    if options.objective == "throughput":
        hints.streams = hints.streams or context.machine.cores
    requests = options.requests or hints.streams or 1
    cases, subjects = list(product(counts_in(options.batch, "--batch"), models)), []
    with context.progress.step("Loading", len(cases)) as advance:
        for batch, model in cases:
            subjects.append(model.subject(Conditions(options, hints, batch, requests, scratch)))
            advance()
    return subjects


def _names(subjects: Sequence[Subject]) -> list[str]:
    """Return each model's file name, with whatever else tells the subjects apart."""
    models = [subject.model for subject in subjects]
    files = [subject.short_name for subject in subjects]
    if len(set(files)) < len({model.name for model in models}):
        files = [model.name for model in models]
    columns = [
        [subject.runtime.name for subject in subjects],
        [subject.device for subject in subjects],
        [f"threads={model.options.threads}" for model in models],
        [f"batch={subject.batch}" for subject in subjects],
    ]
    names, seen = [], Counter[str]()
    for row in zip(files, *(column for column in columns if len(set(column)) > 1), strict=True):
        name = " ".join(row)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _warn_of_noise(timings: Timings, address: str | None) -> None:
    if timings.noisy:
        logging.getLogger(__name__).warning(
            "%s is noisy: the rounds differ by up to %.0f%%. Trust the ratios more "
            "than the times, or stop other work and run again.",
            address or "This machine",
            100 * max(timing.spread for timing in timings.values()),
        )


def _row(
    name: str,
    subject: Subject,
    timings: Timings,
    baseline: str,
    options: BenchmarkOptions,
    by_means: bool,
) -> TimedModel:
    timing, ratio = timings[name], timings.ratio_of_means if by_means else timings.ratio
    return TimedModel(
        name=name,
        model=subject.model.name,
        runtime=subject.runtime.name,
        runtime_version=subject.runtime.version,
        device=subject.device,
        threads=subject.settings.threads,
        streams=subject.settings.streams,
        precision=precision_of(subject.kernels),
        inputs="real" if subject.has_real_inputs else "generated",
        shapes=subject.shapes,
        batch=subject.batch,
        load_ms=subject.cold_start.load_ms,
        first_inference_ms=subject.cold_start.first_inference_ms,
        peak_memory_mb=subject.cold_start.peak_memory_mb,
        warm_up_runs=timing.warm_up.runs,
        steady=timing.warm_up.steady,
        iterations=len(timing.runs),
        latency_ms=latency_of(timing, options.latency_percentile),
        speedup=None if name == baseline else speedup_of(ratio(name, baseline)),
        baseline=None if name == baseline else baseline,
        profile=tuple(LayerTime(**vars(kernel)) for kernel in subject.kernels if options.profile),
        **subject.own_figures(name, timings),
    )
