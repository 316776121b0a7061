"""`compare`: which layers cost a second version of a model its accuracy or its speed."""

import math
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Unpack

from narrowgauge import formats
from narrowgauge.comparison import diagnosis, scoring
from narrowgauge.comparison.layer_study import LAYER_SAMPLES, LayerStudy, spread, study_layers
from narrowgauge.comparison.ports import Twin
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.times import conversion_ms, timed_side_by_side
from narrowgauge.data.samples import Sample
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.data.streams import is_reset, refuse_blank_state, state_ports
from narrowgauge.delivery import Delivery
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import machine_in
from narrowgauge.execution.timing_inputs import feeds_to_time, inputs_to_time, work_depends_on_data
from narrowgauge.files import PathLike, locate
from narrowgauge.invocation import flags_of
from narrowgauge.measure.gate import is_over
from narrowgauge.measure.inference import infer
from narrowgauge.measure.open_axes import Batching, batch_notes, longest_sample, timed_batch
from narrowgauge.measure.probes import MOST_SAMPLES, Probes, tolerance_of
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
from narrowgauge.report.outcomes import outcomes_of, tightest
from narrowgauge.report.writing import Report, wants_samples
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
    samples: bool = False,
    report_samples: bool = False,
    force: bool = False,
    progress: str | bool | None = None,
    **options: Unpack[CompareOptions],
) -> Comparison:
    """Compare two versions of a model on `data`: as a whole, and layer by layer.

    With `threshold` the result's `verdict` says whether the drop is within it. `runtime` runs
    both models, or only the second where it cannot read the first or `float_runtime` is given.
    """
    arguments = dict(locals())
    delivery = Delivery.for_command(arguments)
    page = Report.wanted(compare, arguments, delivery)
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

        result = compare_folders(*folders, data, threshold, strict, wants_samples(arguments), shown)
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
    ) as dataset:
        delivery.protect(dataset.files)
        example = inputs_to_time(session, dataset, {})
        as_deployed = _at_default_precision(other)
        in_f32 = Twin(session, other.session, example)
        twin = in_f32 if as_deployed is other else Twin(session, as_deployed.session, example)
        preview = list(infer(session, dataset.read(spread(len(dataset), PREVIEW))))
        gate = open_gate(dataset, preview, float_model, **picked(MetricOptions, options))
        if strict and not gate.has_threshold(threshold):
            raise OptionError("--strict applies to a threshold. Add --threshold.")
        collector = None
        if page and page.shows_samples:
            collector = Collector(dataset, float_model, preview, gate.metrics)
        types = (op.type for part in reference.cutter.graph.subgraphs for op in part.operators)
        keeps_padding = options.get("max_length") is not None
        feeds = feeds_to_time(
            session, dataset, shapes, None, keeps_padding, work_depends_on_data(types)
        )
        timed, seen = feeds[len(feeds) // 2], [sample for sample, _ in preview]
        del preview
        limits, batching = (
            gate.limits(threshold),
            Batching.of(session, seen, batch, timed_batch(timed)),
        )
        longest = longest_sample(session.inputs, dataset)
        probes = Probes(
            session,
            seen[:MOST_SAMPLES],
            gate.error,
            tolerance_of(gate, limits),
            seen[0] if longest is None else dataset.load(longest),
            None
            if is_reset(options.get("state")) or seen[0].stream
            else _state_of(reference, seen),
        )
        if probes.state and not probes.carries_state and gate.has_threshold(threshold):
            refuse_blank_state(probes.state, seen)
        sizes, groups = batching.sizes_for(twin), dataset.groups()
        ways = [(twin, size) for size in sizes or [1]]
        if twin is not in_f32:  # as on a CPU without the narrower type
            ways.insert(0, (in_f32, ways[-1][1]))
        passes = []
        for model, size in ways:
            results = scoring.paired(session, model, dataset.read(range(len(dataset))), size)
            is_last = (model, size) == ways[-1]
            with shown.step("Scoring both models", len(dataset)) as advance:
                passes.append(
                    scoring.scored(gate, groups, results, collector if is_last else None, advance)
                )
        checks = probes.checks(lambda: twin)
        judged = scoring.worst_of(
            passes, checks, gate, limits, strict, gate.has_threshold(threshold)
        )
        worst_size = next(
            size for s, (_, size) in zip(passes, ways, strict=True) if s is judged.scores
        )
        notes = [*gate.sample_notes(judged.scores), *batch_notes(sizes, worst_size), *gate.notes]
        holds_for = (*batching.holds_for(sizes), *probes.holds_for)
        with shown.step("Timing"):
            timings = timed_side_by_side(reference, as_deployed, twin, feeds)
        chosen = spread(len(dataset), wanted)
        study = study_layers(
            reference, other, in_f32, example, timed, dataset, chosen, gate.error, shown
        )
        galleries = [collector.changes()] if collector else []

    outcomes = outcomes_of(judged.scores, judged.drops, limits)
    metric, speed = tightest(outcomes, gate.metrics), timings.ratio("other", "float")
    lost = is_over(metric.drop, metric.threshold)
    findings = [
        *diagnosis.accuracy_findings(study.layers, lost),
        *diagnosis.speed_findings(study, speed.faster),
    ]
    findings.sort(key=lambda each: each.kind == "sound")
    result = Comparison(
        verdict=judged.verdict,
        summary=scoring.summary(judged, metric, speed, timings.busy),
        float_model=_described(reference, timings["float"], study.float_kernels),
        other_model=_described(other, timings["other"], study.kernels),
        metric=metric.name,
        threshold=metric.threshold if gate.has_threshold(threshold) else None,
        drop=metric.drop,
        drop_bound=metric.drop_bound,
        metrics=tuple(outcomes),
        sqnr_db=judged.scores.sqnr_db,
        speedup=speed.value,
        speedup_interval=(speed.low, speed.high),
        layers=tuple(study.layers),
        worst_layers=tuple(each.name for each in by_own_error(study.layers)[:_WORST_LISTED]),
        unmatched=study.unmatched,
        diagnosis=tuple(findings),
        next_command=_next_command(reference, other, given, findings, lost or not speed.faster),
        samples=judged.scores.count,
        layer_samples=len(chosen),
        holds_for=holds_for,
        notes=(*notes, *_notes(study), *scoring.timing_notes(timings)),
        on=host_of(reference.machine),
    )
    if page:
        latencies = {"Float": timings["float"].runs, other.path.name: timings["other"].runs}
        evidence = Evidence(study.layers, study.histograms, findings, latencies, galleries)
        page.write(result, evidence)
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


def _at_default_precision(side: Side) -> Side:
    """Return the model as users load it, which on some CPUs is not in f32."""
    if side.runtime.default_precision(side.options.device) == "float32":
        return side
    return replace(side, options=replace(side.options, default_precision=True))


def _state_of(side: Side, samples: Sequence[Sample]) -> Mapping[str, str] | None:
    """Return the ports of the model's state: none for variables, and None if it has no state."""
    ports = state_ports(side.session.inputs, side.session.outputs, samples)
    main = side.cutter.graph.main
    has_variables = any(tensor.is_variable for tensor in main.tensors) or any(
        operator.is_stateful for operator in main.operators
    )
    return ports if ports or has_variables else None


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


def _notes(study: LayerStudy) -> tuple[str, ...]:
    notes = list(study.notes)
    if rescaled := sum(layer.rescaled for layer in study.layers):
        notes.append(
            f"In {rescaled} of the layers the channels are rescaled, and the next layers undo it. "
            "That is not counted as error."
        )
    return tuple(notes)
