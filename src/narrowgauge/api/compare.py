"""`compare`: which layers cost a second version of a model its accuracy or its speed."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from narrowgauge import formats
from narrowgauge.comparison import diagnosis, scoring
from narrowgauge.comparison.layer_study import LAYER_SAMPLES, LayerStudy, spread, study_layers
from narrowgauge.comparison.ports import Twin
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.times import conversion_ms, timed_side_by_side
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import machine_in
from narrowgauge.execution.timing_inputs import inputs_to_time
from narrowgauge.files import PathLike, locate
from narrowgauge.invocation import flags_of
from narrowgauge.measure.gate import is_over
from narrowgauge.measure.inference import infer
from narrowgauge.measure.open_axes import Coverage, larger_size_notes, timed_batch
from narrowgauge.measure.timing import Timing
from narrowgauge.options.declared import (
    DataOptions,
    GenerationOptions,
    MetricOptions,
    RuntimeOptions,
    picked,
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
from narrowgauge.options.metrics import PREVIEW, open_gate
from narrowgauge.options.runtime import choose_runtime, runtimes_for
from narrowgauge.options.samples import Data, open_samples
from narrowgauge.progress import Progress
from narrowgauge.report.comparison import ComparedModel, Comparison
from narrowgauge.report.gallery import Collector
from narrowgauge.report.layers import Evidence, Finding, by_own_error
from narrowgauge.report.outcomes import tightest
from narrowgauge.report.writing import Report
from narrowgauge.runtimes.contract import Kernel

_WORST_LISTED = 10


class CompareOptions(DataOptions, MetricOptions, GenerationOptions, RuntimeOptions, total=False):
    pass


@opens_machine
def compare(
    float_model: PathLike,
    other_model: PathLike,
    data: Data | None = None,
    *,
    threshold: float | None = None,
    strict: bool = False,
    shape: ShapeSpec | None = None,
    batch_size: int | None = None,
    layer_samples: int | None = None,
    float_runtime: str | None = None,
    report: PathLike | None = None,
    report_samples: bool = True,
    progress: str | bool | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Compare two versions of a model on `data`: as a whole, and layer by layer.

    With `threshold` the result's `verdict` says whether the drop is within it. `runtime` runs
    both models, or only the second where it cannot read the first or `float_runtime` is given.
    """
    page = Report.wanted(report, report_samples, compare, locals())
    refuse_unknown("compare", options, CompareOptions)
    if data is None:
        raise OptionError("Both models need samples to run on. Give them with --data.")
    if threshold is not None and not 0 <= threshold < math.inf:
        raise OptionError(f"--threshold is {threshold:g}. It must be 0 or more.")
    wanted = LAYER_SAMPLES if layer_samples is None else positive(layer_samples, "--layer-samples")
    batch = None if batch_size is None else positive(batch_size, "--batch-size")
    shown = Progress(progress)
    given = {"data": data, **options, "shape": shape, "batch_size": batch, "threshold": threshold}
    if folders := _folders(
        float_model,
        other_model,
        given | {"layer_samples": layer_samples, "float_runtime": float_runtime},
    ):
        from narrowgauge.api.folders import compare_folders

        result = compare_folders(*folders, data, threshold, strict, shown)
        if page:
            page.write(result)
        return result
    refuse_for_file(given)
    reference, other = _sides(
        float_model, other_model, float_runtime, picked(RuntimeOptions, options)
    )
    session = reference.session
    shapes = parse_shapes(shape, session.inputs)
    with open_samples(
        data, session.inputs, float_model, shapes, session.outputs, **picked(DataOptions, options)
    ) as samples:
        example = inputs_to_time(session, samples, {})
        twin = Twin(session, other.session, example)
        preview = list(infer(session, samples.read(spread(len(samples), PREVIEW))))
        gate = open_gate(samples, preview, float_model, **picked(MetricOptions, options))
        if strict and not gate.has_threshold(threshold):
            raise OptionError("--strict applies to a threshold. Add --threshold.")
        shows_samples = page is not None and report_samples
        collector = (
            Collector(samples, float_model, preview, gate.metrics) if shows_samples else None
        )
        timed = inputs_to_time(session, samples, shapes) if shapes else example
        coverage = Coverage.of(session, [each for each, _ in preview], batch, timed_batch(timed))
        del preview
        batches, holds_for = coverage.of_candidate(twin)
        groups = samples.groups()
        passes = [scoring.Scoring(gate, threshold, groups, size) for size in batches or [1]]
        for each in passes:
            with shown.step("Scoring both models", len(samples)) as advance:
                every = samples.read(range(len(samples)))
                results = scoring.paired(session, twin, every, each.batch_size)
                each.add_all(results, collector if each is passes[-1] else None, advance)
        scores = max(passes, key=lambda each: each.badness(strict))
        notes = [
            *gate.sample_notes(scores.pairs()),
            *coverage.batch_notes(batches, scores.batch_size),
            *larger_size_notes(session, twin, coverage.probes, gate.error),
            *gate.notes,
        ]
        with shown.step("Timing"):
            timings = timed_side_by_side(reference, other, twin, timed)
        chosen = spread(len(samples), wanted)
        study = study_layers(
            reference, other, twin, example, timed, samples, chosen, gate.error, shown
        )
        galleries = [collector.changes()] if collector else []
        count, files = len(samples), samples.files

    verdict, outcomes = scores.verdict(strict), scores.outcomes()
    metric, speed = tightest(outcomes, gate.metrics), timings.ratio("other", "float")
    lost = is_over(metric.drop, metric.threshold)
    findings = [
        *diagnosis.accuracy_findings(study.layers, lost),
        *diagnosis.speed_findings(study, speed.faster),
    ]
    findings.sort(key=lambda each: each.kind == "sound")
    result = Comparison(
        verdict=verdict,
        summary=scoring.summary(verdict, metric, speed, count, len(set(groups))),
        float_model=_described(reference, timings["float"], study.float_kernels),
        other_model=_described(other, timings["other"], study.kernels),
        metric=metric.name,
        threshold=metric.threshold if gate.has_threshold(threshold) else None,
        drop=metric.drop,
        drop_bound=metric.drop_bound,
        metrics=tuple(outcomes),
        sqnr_db=scores.sqnr_db,
        speedup=speed.value,
        speedup_interval=(speed.low, speed.high),
        layers=tuple(study.layers),
        worst_layers=tuple(each.name for each in by_own_error(study.layers)[:_WORST_LISTED]),
        unmatched=study.unmatched,
        diagnosis=tuple(findings),
        next_command=_next_command(reference, other, given, findings, lost or not speed.faster),
        samples=count,
        layer_samples=len(chosen),
        holds_for=holds_for,
        notes=(*notes, *_notes(study, timings.noisy)),
        on=host_of(reference.machine),
    )
    if page:
        latencies = {"Float": timings["float"].runs, other.path.name: timings["other"].runs}
        evidence = Evidence(study.layers, study.histograms, findings, latencies, galleries)
        page.write(result, evidence, [reference.path, other.path, *files])
    return result


def _folders(
    first: PathLike, second: PathLike, given: Mapping[str, Any]
) -> tuple[GenerativeModel, GenerativeModel] | None:
    """Both, if they are generative models' folders."""
    ours, theirs = (
        find_folder(each, given, holds_arrays(given["data"])) for each in (first, second)
    )
    if not (ours or theirs):
        return None
    if not (ours and theirs):
        folder, other = (first, second) if ours else (second, first)
        raise OptionError(f"{folder} is a generative model's folder, so {other} must be one too.")
    refuse_for_folder(given, ("data", "threshold", "metric", "float_runtime"))
    own = {**given, "runtime": given["float_runtime"] or given.get("runtime")}
    return GenerativeModel(os.fspath(first), ours, own), GenerativeModel(
        os.fspath(second), theirs, given
    )


def _sides(
    first: PathLike, second: PathLike, float_runtime: str | None, options: RuntimeOptions
) -> tuple[Side, Side]:
    """`--weights` belongs to the float model, as in `calibrate`."""
    paths = locate(first, "float model"), locate(second, "second model")
    wanted = str(options.get("runtime")).strip().lower()
    if float_runtime is None and wanted in runtimes_for(formats.detect(paths[0])):
        float_runtime = wanted
    ours = choose_runtime(paths[0], **picked(RuntimeOptions, {**options, "runtime": float_runtime}))
    theirs = choose_runtime(paths[1], **picked(RuntimeOptions, {**options, "weights": None}))
    machine = machine_in(options)
    return (
        Side(os.fspath(first), paths[0], *ours, machine),
        Side(os.fspath(second), paths[1], *theirs, machine),
    )


def _described(side: Side, timing: Timing, kernels: Sequence[Kernel]) -> ComparedModel:
    return ComparedModel(
        model=side.name,
        runtime=side.runtime.name,
        runtime_version=side.runtime.version,
        device=side.session.settings.device,
        threads=side.session.settings.threads,
        size=side.size,
        latency_ms=timing.median_ms,
        conversion_ms=conversion_ms(kernels),
        profiled_ms=sum(kernel.milliseconds for kernel in kernels),
    )


def _next_command(
    reference: Side, other: Side, given: Mapping[str, Any], findings: Sequence[Finding], poor: bool
) -> str:
    """Calibrate anew where the model is worse or no faster. Otherwise time it properly."""
    if not poor and all(each.kind == "sound" for each in findings):
        shared = ("runtime", "device", "threads", "shape", "on")
        flags = flags_of({key: given.get(key) for key in shared})
        return shlex.join(["narrowgauge", "benchmark", reference.name, other.name, *flags])
    data = given["data"] if isinstance(given["data"], str | os.PathLike) else "PATH"
    able = other.runtime.name in runtimes_for(formats.detect(reference.path))
    moves = able and other.runtime.name != runtimes_for(formats.detect(reference.path))[0]
    flags = flags_of({**given, "data": data, "runtime": other.runtime.name if moves else None})
    return shlex.join(["narrowgauge", "calibrate", reference.name, *flags])


def _notes(study: LayerStudy, noisy: bool) -> tuple[str, ...]:
    notes = list(study.notes)
    if rescaled := sum(layer.rescaled for layer in study.layers):
        notes.append(
            f"In {rescaled} of the layers the channels are rescaled, and the next layers undo it. "
            "That is not counted as error."
        )
    if noisy:
        notes.append(scoring.NOISY)
    return tuple(notes)
