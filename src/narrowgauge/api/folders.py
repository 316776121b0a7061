"""`calibrate`, `apply`, `evaluate` and `compare`, for the folder of a generative model."""

import math
import os
import random
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.destination import Destination, origin_of_applied
from narrowgauge.calibration.generative.calibrator import FolderCalibrator
from narrowgauge.calibration.generative.trials import SECONDS_EACH, FolderTrials
from narrowgauge.calibration.output_paths import folder_for
from narrowgauge.calibration.run import calibrate_with
from narrowgauge.comparison import generation, generation_checks, scoring
from narrowgauge.comparison.generation import PassageRunner
from narrowgauge.data.passages import originals
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.execution.run_folder import Cache, RunFolder
from narrowgauge.files import PathLike, scratch_folder
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.measure import divergence
from narrowgauge.measure.timing import TimingMethod
from narrowgauge.options.folders import GenerativeModel, refuse_for_folder
from narrowgauge.options.machine import host_of
from narrowgauge.progress import Progress
from narrowgauge.quantize.folder_plan import FolderPlan
from narrowgauge.quantize.plan import read_stored
from narrowgauge.report.calibration import ApplyResult, CalibrationResult
from narrowgauge.report.comparison import ComparedModel, Comparison, Unmatched
from narrowgauge.report.evaluation import EvaluationRun, SkippedSample
from narrowgauge.report.outcomes import outcomes_of, tightest

_NOWHERE = Cache(RunFolder(None), None)
_OF_A_REQUEST = (
    *("threshold", "objective", "strict", "search", "time_budget", "seed", "batch_size"),
    *("exclude", "exclude_types", "candidate_timeout", "standard_operators", "metric"),
    "timing_iterations",
)


def calibrate_folder(
    job: Job,
    source: FolderSource,
    data: Any,
    validation: Any,
    given: Mapping[str, Any],
    output: Path,
    delivery: Delivery,
    isolate: bool,
) -> CalibrationResult:
    """`given` are the options other than the request's."""
    name, request, shown = job.name, job.request, job.progress
    asked = {each.name: getattr(request, each.name) for each in fields(request)}
    is_host = str(request.platform).strip().lower() == "host"
    refuse_for_folder({**given, **asked, **({"platform": None} if is_host else {})}, _OF_A_REQUEST)
    model = GenerativeModel(name, source, given)
    if model.runtime.name != {"onnx": "onnxruntime"}.get(source.layout.format, "openvino"):
        raise OptionError(
            f"A folder keeps its format, so leave out --runtime {model.runtime.name}. For an IR, "
            "calibrate what `optimum-cli export openvino` writes."
        )
    delivery.protect([source.root, *source.model_files])
    place = delivery.reserve(Output(output, source.sha256, is_folder=True, has_plan=True))
    destination = Destination(
        delivery, place, source.companions([data, validation, given.get("labels")])
    )
    with shown.step("Reading the model and the samples"):
        corpus, others = model.read(data), None if validation is None else model.read(validation)
        if all(each.is_embedding for each in source.sites):
            raise ModelError(
                f"{name} multiplies by no float32 matrix. Export the model in float32, as "
                "`optimum-cli export` does without --dtype or --weight-format."
            )
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        how = model.runtime.name, isolate, request.candidate_timeout
        client = stack.enter_context(closing(model.machine.client(*how)))
        local = stack.enter_context(closing(Client(*how))) if client.is_remote else None
        runner = PassageRunner(model, shown, chunk=2 if request.time_budget else 8)
        calibrator = FolderCalibrator(
            job, FolderTrials(job, runner, client, scratch), corpus, others, local
        )
        return calibrate_with(calibrator, job, destination)[0]


def apply_folder(
    name: str, source: FolderSource, plan_path: Path, output: PathLike, delivery: Delivery
) -> ApplyResult:
    """Write the folder that `calibrate` wrote, byte for byte."""
    plan = read_stored(FolderPlan, plan_path)
    if plan.folder_sha256 != source.sha256:
        raise OptionError(
            f"The plan {plan_path} was made for another model than {name}. "
            "Give the float folder that was calibrated, or calibrate this one."
        )
    delivery.protect([source.root, *source.model_files])
    path = folder_for(name, output, None)
    place = Output(path, origin_of_applied(source.sha256, plan_path, path), is_folder=True)
    written = Destination(delivery, place, source.companions()).write(partial(source.write, plan))
    return ApplyResult(model=name, plan=plan_path, output=written.model, size=written.size)


def evaluate_folder(
    name: str, source: FolderSource, data: Any, given: Mapping[str, Any], shown: Progress
) -> EvaluationRun:
    """Perplexity on text, or the error rates of transcripts."""
    refuse_for_folder(given, ["metric"])
    model = GenerativeModel(name, source, given)
    corpus, runner = model.read(data), PassageRunner(model, shown)
    metrics = model.scored_metrics(corpus)
    with closing(model.machine.client(model.runtime.name, isolated=False)) as client:
        loaded = [model.load(client)]
        passages = runner.with_replies(corpus.passages, lambda: loaded, _NOWHERE)
        found = generation.as_float(passages)
        if any(each.name == "perplexity" for each in metrics.metrics):
            found = runner.each("Evaluating", divergence.paired, lambda: loaded, _NOWHERE, passages)
    pairs = metrics.scores(passages, found).pairs()
    return EvaluationRun(
        model=name,
        dataset=os.fspath(data) if isinstance(data, str | os.PathLike) else "the given samples",
        runtime=model.runtime.name,
        device=model.options.device,
        samples=len(passages),
        metrics={metric.name: metric.score(own) for metric, own, _ in pairs},
        skipped=tuple(SkippedSample(name=each.name, reason=each.reason) for each in corpus.skipped),
    )


def compare_folders(
    first: GenerativeModel,
    second: GenerativeModel,
    data: Any,
    threshold: float | None,
    strict: bool,
    shows_samples: bool,
    shown: Progress,
) -> Comparison:
    """As a whole: their layers have other names in each tool's files, and are not compared."""
    if first.conventions != second.conventions:
        raise OptionError(
            f"{first.name} and {second.name} have other configs or tokenizers, so they are not "
            "two versions of one model. Give the second folder those files of the first."
        )
    corpus, runner = first.read(data), PassageRunner(first, shown)
    with ExitStack() as stack:
        ours, theirs = (
            stack.enter_context(closing(each.machine.client(each.runtime.name, isolated=False)))
            for each in (first, second)
        )
        reference = first.load(ours, trusted=True)
        narrower = second.runtime.default_precision(second.options.device) != "float32"
        others = [
            second.load(theirs, route=route, default_precision=narrower)
            for route in second.source.layout.routes
        ]
        pairs: list[generation.Models] = [partial(list, (reference, each)) for each in others]
        copies = zip(corpus.passages, originals(corpus.passages), strict=True)
        passages = [replace(each, document=original.document) for each, original in copies]
        passages = runner.with_replies(passages, lambda: [reference], _NOWHERE)
        gate = runner.gate_for(passages, threshold)
        is_gate = threshold is not None or first.has_own_thresholds
        if strict and not is_gate:
            raise OptionError("--strict applies to a threshold. Add --threshold.")
        limits, passes = gate.limits(None), [pairs[0]]
        if narrower:  # as on a CPU without that type
            passes.append(partial(list, (reference, second.load(theirs))))
        all_divergences = [
            runner.each("Scoring both models", divergence.paired, pair, _NOWHERE, passages)
            for pair in passes
        ]
        drawn = random.Random(0).sample(passages, len(passages))
        checks = generation_checks.run_checks(runner, pairs, _NOWHERE, drawn)
        judged = scoring.worst_of(
            [gate.scores(passages, divergences) for divergences in all_divergences],
            checks.as_checks(limits),
            gate,
            limits,
            strict,
            is_gate,
        )
        replies = []
        if shows_samples:
            replies = runner.replies(pairs[0], _NOWHERE, passages, all_divergences[0])
        with shown.step("Timing"):
            request, models = (
                first.timed_request(drawn, like=corpus.passages),
                {"float": reference, "other": others[0]},
            )
            timings = generation.time_generators(models, request, TimingMethod(2 * SECONDS_EACH))
        sides = ((first, reference, "float"), (second, others[0], "other"))
        described = [_described(m, e, timings[key].median_ms) for m, e, key in sides]
    outcomes = outcomes_of(judged.scores, judged.drops, limits)
    metric, speed = tightest(outcomes, gate.metrics), timings.ratio("other", "float")
    return Comparison(
        verdict=judged.verdict,
        summary=scoring.summary(judged, metric, speed, timings.busy),
        float_model=described[0],
        other_model=described[1],
        metric=metric.name,
        threshold=metric.threshold if is_gate and math.isfinite(metric.threshold) else None,
        drop=metric.drop,
        drop_bound=metric.drop_bound,
        metrics=tuple(outcomes),
        sqnr_db=None,
        speedup=speed.value,
        speedup_interval=(speed.low, speed.high),
        layers=(),
        worst_layers=(),
        unmatched=Unmatched(),
        diagnosis=(),
        next_command=None,
        samples=len(passages),
        layer_samples=0,
        holds_for=checks.holds_for(passages, first.is_speech, any_batch=False),
        generation=generation_checks.generation_of(
            request, timings["float"], timings["other"], checks, replies
        ),
        notes=scoring.timing_notes(timings),
        on=host_of(first.machine),
    )


def _described(model: GenerativeModel, loaded: WorkerGenerator, latency_ms: float) -> ComparedModel:
    return ComparedModel(
        model=model.name,
        runtime=model.runtime.name,
        runtime_version=model.runtime.version,
        device=loaded.settings.device,
        threads=loaded.settings.threads,
        size=model.source.size,
        latency_ms=latency_ms,
        conversion_ms=0,
        profiled_ms=0,
    )
