"""`benchmark`: time models side by side."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any, Unpack

from narrowgauge.benchmarking.cases import Sweep, cases_of, counts_in, items_in, swept
from narrowgauge.benchmarking.generative import FolderSubject, timed_requests
from narrowgauge.benchmarking.hinting import Hints, context_of
from narrowgauge.benchmarking.subject import Subject, latency_of, speedup_of
from narrowgauge.configuration import BenchmarkConfiguration
from narrowgauge.data.shapes import ShapeSpec
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import Machine, machine_in
from narrowgauge.files import PathLike, scratch_folder
from narrowgauge.measure.generation import time_requests
from narrowgauge.measure.timing import TimingMethod, Timings, time_interleaved
from narrowgauge.options.declared import (
    CheckerOptions,
    DataOptions,
    GenerationOptions,
    LoadingOptions,
    positive,
    refuse_unknown,
)
from narrowgauge.options.folders import (
    GenerativeModel,
    find_folder,
    holds_arrays,
    refuse_for_file,
    refuse_for_folder,
)
from narrowgauge.options.machine import host_of, opens_machine
from narrowgauge.options.samples import Data
from narrowgauge.progress import Progress
from narrowgauge.report.benchmark import Benchmark, DefaultPrecision, LayerTime, TimedModel, as_csv
from narrowgauge.report.layers import Evidence
from narrowgauge.report.writing import Report

_log = logging.getLogger(__name__)

_SECONDS_EACH = 3.0
_AT_DEFAULT = " at its default precision"


class BenchmarkOptions(LoadingOptions, DataOptions, GenerationOptions, CheckerOptions, total=False):
    pass


@dataclass(frozen=True)
class _Method:
    seconds: float
    iterations: int | None
    requests: int
    percentile: float | None
    profile: bool


@opens_machine
def benchmark(
    model: PathLike | Sequence[PathLike] | BenchmarkConfiguration | None = None,
    *others: PathLike,
    data: Data | None = None,
    shape: ShapeSpec | None = None,
    batch: Sweep = None,
    runtime: str | Sequence[str] | None = None,
    threads: Sweep = None,
    hints: Hints | None = None,
    target: str | None = None,
    convolution_method: str | None = None,
    strict: bool = False,
    benchmark_iterations_count: int | None = None,
    seconds: float | None = None,
    objective: str = "latency",
    requests: int | None = None,
    streams: int | None = None,
    latency_percentile: float | None = None,
    profile: bool = False,
    csv: PathLike | None = None,
    report: PathLike | None = None,
    samples: bool = False,
    report_samples: bool = False,
    force: bool = False,
    progress: str | bool | None = None,
    **options: Unpack[BenchmarkOptions],
) -> Benchmark:
    """Time one or several models, taking turns, and compare each with the first.

    `runtime`, `threads` and `batch` each take several values; every combination is timed, for
    `seconds` or for `benchmark_iterations_count` runs. Without `data` the inputs are generated.
    """
    arguments = dict(locals())
    delivery = Delivery.for_command(arguments)
    page = Report.wanted(benchmark, arguments, delivery)
    refuse_unknown("benchmark", options, BenchmarkOptions)
    shown, machine = Progress(progress), machine_in(options)
    keywords: dict[str, Any] = dict(options)
    iterations = benchmark_iterations_count
    if isinstance(model, BenchmarkConfiguration):
        keywords = asdict(model) | {k: v for k, v in keywords.items() if v is not None}
        configured, model = keywords.pop("benchmark_iterations_count"), keywords.pop("model")
        iterations = configured if iterations is None and seconds is None else iterations
    context = context_of(hints, target, convolution_method)
    if streams is not None:
        context.streams = positive(streams, "--streams")
    if check_objective(objective) == "throughput":
        context.streams = context.streams or machine.cores
    method = _Method(
        check_seconds(_SECONDS_EACH if seconds is None else seconds),
        None if iterations is None else positive(iterations, "The number of iterations"),
        (context.streams or 1) if requests is None else positive(requests, "--requests"),
        _check_percentile(latency_percentile),
        profile,
    )
    models = [*_listed(model), *others]
    of_files = {"shape": shape, "batch": batch, "hints": hints, "target": target}
    of_files |= {"convolution_method": convolution_method, "streams": context.streams}
    given = {**keywords, **of_files, "requests": method.requests > 1, "data": data}
    cases = []
    if not (folders := _folders(models, given, runtime, threads)):
        refuse_for_file(keywords)
        cases = swept(cases_of(models, data, shape, keywords), runtime, threads, batch)
    read = (*(case.model for case in cases), data, hints, keywords.get("config"))
    delivery.protect(read)
    table = None if csv is None else delivery.reserve(Output(Path(csv).expanduser()))

    with scratch_folder() as scratch:
        if folders:
            result, timings = _timed_folders(machine, folders, data, method, shown)
        else:
            subjects = []
            with shown.step("Loading", len(cases)) as advance:
                for case in cases:
                    subjects.append(Subject(case, context, strict, scratch))
                    advance()
            shown.note("Timing")
            named = dict(zip(_names(subjects), subjects, strict=True))
            result, timings = _timed(machine, named, method)
    if table:
        text = as_csv(result)
        delivery.deliver(table, lambda file: file.write_text(text, "utf-8", "backslashreplace", ""))
    if page:
        runs = {name: timing.runs for name, timing in timings.items()}
        page.write(result, Evidence(latencies=runs))
    return result


def check_objective(objective: str) -> str:
    """Refuse any but latency and throughput, for `benchmark` and `tune` alike."""
    if objective not in ("latency", "throughput"):
        raise OptionError(f"Unknown objective {objective!r}. Use latency or throughput.")
    return objective


def check_seconds(seconds: float) -> float:
    """Refuse a time to measure for that is not positive and finite."""
    if not 0 < seconds < math.inf:
        raise OptionError(f"--seconds must be more than 0, not {seconds}.")
    return seconds


def _check_percentile(percentile: float | None) -> float | None:
    if percentile is not None and not 0 < percentile <= 100:
        raise OptionError(f"--latency-percentile must be from 1 to 100, not {percentile:g}.")
    return percentile


def _listed(model: Any) -> Sequence[PathLike]:
    return model if isinstance(model, list | tuple) else [model] if model else []


def _names(subjects: Sequence[Subject]) -> list[str]:
    """Each file's name, with whatever else tells the cases apart."""
    columns = [
        [each.hinted.runtime.name for each in subjects],
        [each.device for each in subjects],
        [f"threads={each.case.options.get('threads')}" for each in subjects],
        [f"batch={each.batch}" for each in subjects],
    ]
    files = [each.case.model.name for each in subjects]
    if len(set(files)) < len({each.case.given for each in subjects}):
        files = [each.case.given for each in subjects]
    return _told_apart(files, columns)


def _told_apart(files: Sequence[str], columns: Sequence[Sequence[str]]) -> list[str]:
    names, seen = [], Counter[str]()
    for row in zip(files, *(each for each in columns if len(set(each)) > 1), strict=True):
        name = " ".join(row)
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def _folders(
    models: Sequence[PathLike], given: Mapping[str, Any], runtime: object, threads: Sweep
) -> list[GenerativeModel]:
    """Each with every runtime and thread count, if they are generative models' folders."""
    as_file = bool(given["shape"] or given["batch"] or holds_arrays(given["data"]))
    sources = [find_folder(each, {"runtime": runtime}, as_file) for each in models]
    if not any(sources):
        return []
    if not all(sources):
        raise OptionError(
            "A generative model's folder is timed by whole requests, and a file by single runs. "
            "Time them in separate commands."
        )
    refuse_for_folder(given, ["data"])
    names = [None if each.lower() == "all" else each for each in items_in(runtime)] or [None]
    return [
        GenerativeModel(str(model), source, {**given, "runtime": name, "threads": count})
        for model, source in zip(models, filter(None, sources), strict=True)
        for name, count in product(names, counts_in(threads, "--threads"))
    ]


def _timed_folders(
    machine: Machine, models: Sequence[GenerativeModel], data: Any, method: _Method, shown: Progress
) -> tuple[Benchmark, Timings]:
    requests, subjects = timed_requests(models, data), []
    with shown.step("Loading", len(models)) as advance:
        for model, request in zip(models, requests, strict=True):
            subjects.append(FolderSubject(model, request))
            advance()
    shown.note("Timing")
    columns = [[e.runtime.name for e in models], [f"threads={e.options.threads}" for e in models]]
    names = _told_apart([each.name for each in models], columns)
    generators, seconds = [each.generator for each in subjects], method.seconds * len(models)
    timings = machine.call(
        time_requests, generators, names, requests, TimingMethod(seconds, method.iterations)
    )
    rows = (
        each.row(name, timings, method.percentile, method.profile)
        for name, each in zip(names, subjects, strict=True)
    )
    return _result(machine, timings, rows), timings


def _timed(
    machine: Machine, subjects: dict[str, Subject], method: _Method
) -> tuple[Benchmark, Timings]:
    runners = {name: each.runner for name, each in subjects.items()}
    precisions = {}
    for name, subject in subjects.items():
        if default := subject.at_default_precision():
            precisions[name], runners[name + _AT_DEFAULT] = default
    how = TimingMethod(method.seconds * len(runners), method.iterations, exhaust=True)
    timings = machine.call(time_interleaved, runners, how)
    if timings.noisy:
        _log.warning(
            "%s is noisy: the rounds differ by up to %.0f%%. Trust the ratios more "
            "than the times, or stop other work and run again.",
            machine.address or "This machine",
            100 * max(each.spread for each in timings.values()),
        )
    baselines = {each.batch: name for name, each in reversed(subjects.items())}
    rows = (
        _row(name, each, timings, baselines[each.batch], precisions.get(name), method)
        for name, each in subjects.items()
    )
    return _result(machine, timings, rows), timings


def _result(machine: Machine, timings: Timings, rows: Iterable[TimedModel]) -> Benchmark:
    return Benchmark(
        models=tuple(rows), cpu=machine.cpu.name, noisy=timings.noisy, on=host_of(machine)
    )


def _row(
    name: str,
    subject: Subject,
    timings: Timings,
    baseline: str,
    default_precision: str | None,
    method: _Method,
) -> TimedModel:
    timing, settings = timings[name], subject.session.settings
    load, first, memory = subject.cold
    return TimedModel(
        name=name,
        model=subject.case.given,
        runtime=subject.hinted.runtime.name,
        runtime_version=subject.hinted.runtime.version,
        device=subject.device,
        threads=settings.threads,
        streams=settings.streams,
        precision=subject.precision,
        inputs="real" if subject.has_real_inputs else "generated",
        shapes=subject.shapes,
        batch=subject.batch,
        load_ms=load,
        first_inference_ms=first,
        peak_memory_mb=memory,
        warm_up_runs=timing.warm_up.runs,
        steady=timing.warm_up.steady,
        iterations=len(timing.runs),
        latency_ms=latency_of(timing, method.percentile),
        requests=method.requests,
        throughput=subject.throughput(method.requests, sum(timing.runs) / 1000)
        if method.requests > 1
        else subject.batch * 1000 / timing.mean_ms,
        speedup=None if name == baseline else speedup_of(timings.ratio(name, baseline)),
        baseline=None if name == baseline else baseline,
        default_precision=DefaultPrecision(
            precision=default_precision, median_ms=timings[name + _AT_DEFAULT].median_ms
        )
        if default_precision
        else None,
        hints=subject.outcomes,
        profile=tuple(LayerTime(**vars(each)) for each in subject.kernels if method.profile),
    )
