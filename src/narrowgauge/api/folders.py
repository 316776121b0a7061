"""`calibrate`, `apply`, `evaluate` and `compare`, for the folder of a generative model."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from narrowgauge.calibration.cache_keys import HoldoutRecord
from narrowgauge.calibration.destination import check_folder, folder_for, plan_beside
from narrowgauge.calibration.generative.outcome import FolderOutcome
from narrowgauge.calibration.generative.run import FolderCalibration
from narrowgauge.calibration.generative.trials import FolderTrials
from narrowgauge.comparison import generation, scoring
from narrowgauge.comparison.generation import FLOAT, OTHER, PassageRunner
from narrowgauge.data.passages import originals
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.execution.run_folder import Cache, RunFolder
from narrowgauge.files import (
    PathLike,
    bytes_in_folder,
    check_output,
    scratch_folder,
    staged_folder,
)
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.measure import divergence
from narrowgauge.measure.gate import judge
from narrowgauge.options.folders import GenerativeModel, refuse_for_folder
from narrowgauge.options.machine import host_of
from narrowgauge.options.request import Request
from narrowgauge.progress import Progress
from narrowgauge.quantize.folder_plan import FolderPlan
from narrowgauge.quantize.plan import read_stored
from narrowgauge.report.calibration import ApplyResult, CalibrationResult
from narrowgauge.report.comparison import ComparedModel, Comparison, Unmatched
from narrowgauge.report.evaluation import EvaluationRun, SkippedSample
from narrowgauge.report.outcomes import tightest
from narrowgauge.report.writing import Report

_NOWHERE = Cache(RunFolder(None), None)
_OF_A_REQUEST = (
    *("threshold", "objective", "strict", "search", "time_budget", "seed", "batch_size"),
    *("exclude", "exclude_types", "candidate_timeout", "standard_operators", "metric"),
    "timing_iterations",
)


class FolderTask(NamedTuple):
    name: str
    source: FolderSource
    data: Any
    validation: Any
    given: Mapping[str, Any]
    """The options other than the request's."""
    request: Request


def calibrate_folder(
    task: FolderTask,
    output: Path,
    page: Report | None,
    runs: RunFolder,
    isolate: bool,
    shown: Progress,
    started: float,
) -> CalibrationResult:
    name, source, data, validation, given, request = task
    if page and page.path.resolve().is_relative_to(output.resolve()):
        raise OptionError(f"The folder {output} is for the model alone. Put the report beside it.")
    asked = {each.name: getattr(request, each.name) for each in fields(request)}
    is_host = str(request.platform).strip().lower() == "host"
    refuse_for_folder({**given, **asked, **({"platform": None} if is_host else {})}, _OF_A_REQUEST)
    model = GenerativeModel(name, source, given)
    if model.runtime.name != {"onnx": "onnxruntime"}.get(source.layout.format, "openvino"):
        raise OptionError(
            f"A folder keeps its format, so leave out --runtime {model.runtime.name}. For an IR, "
            "calibrate what `optimum-cli export openvino` writes."
        )
    read = [Path(e).expanduser() for e in (data, validation) if isinstance(e, str | os.PathLike)]
    source.leave_out(read)
    check_folder(output, source.root, source.file_names, read)
    check_output(plan_beside(output), read)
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
        runner = PassageRunner(model, shown, request.timing_iterations)
        trials = FolderTrials(runner, client, scratch, runs, request.standard_operators)
        run = FolderCalibration(trials, request, started, corpus, others, local)
        question = request.as_recorded(), run.gate.limits, [e.name for e in run.gate.metrics]
        lengths = run.timed_request.prompt_length, run.timed_request.reply_length
        identities = [each.fingerprint for each in (others or corpus).passages]
        setting = *question, lengths, *filter(None, [run.model.machine.address])
        record = HoldoutRecord(runs, source.sha256, identities, setting)
        checked = run.decided(record.note_use) if request.search else run.unchecked()
        skipped = [each.name for own in (corpus, others) if own for each in own.skipped]
        result = FolderOutcome(run, output, record).result(checked, skipped)
    if page:
        page.write(result)
    return result


def apply_folder(name: str, source: FolderSource, plan_path: Path, output: PathLike) -> ApplyResult:
    """The folder that `calibrate` wrote, byte for byte."""
    target = folder_for(name, output, None)
    check_folder(target, source.root, source.file_names, [plan_path])
    plan = read_stored(FolderPlan, plan_path)
    if plan.folder_sha256 != source.sha256:
        raise OptionError(
            f"The plan {plan_path} was made for another model than {name}. "
            "Give the float folder that was calibrated, or calibrate this one."
        )
    with staged_folder(target) as folder:
        source.write(plan, folder)
        size = bytes_in_folder(folder)
        source.copy_companions(folder)
    return ApplyResult(model=name, plan=plan_path, output=target, size=size)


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
    pairs = metrics.scores(passages, found).pairs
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
        others = [second.load(theirs, route=each) for each in second.source.layout.routes]
        pairs: list[generation.Models] = [partial(list, (reference, each)) for each in others]
        copies = zip(corpus.passages, originals(corpus.passages), strict=True)
        passages = [replace(each, document=original.document) for each, original in copies]
        passages = runner.with_replies(passages, lambda: [reference], _NOWHERE)
        gate = runner.gate_for(passages, threshold)
        is_gate = threshold is not None or first.has_own_thresholds
        if strict and not is_gate:
            raise OptionError("--strict applies to a threshold. Add --threshold.")
        found = runner.each("Scoring both models", divergence.paired, pairs[0], _NOWHERE, passages)
        scores = gate.scores(passages, found)
        if is_gate:
            scores.require_missable(gate.limits)
        checks = runner.checks(pairs, _NOWHERE, passages, found)
        with shown.step("Timing"):
            request = first.timed_request(passages)
            timed = runner.timed([FLOAT, OTHER], pairs[0], _NOWHERE, request)
        sides = ((first, reference, FLOAT), (second, others[0], OTHER))
        described = [_described(m, e, timed.timings[key].median_ms) for m, e, key in sides]
    drops, objection = scores.drops(scoring.ALPHA), generation.strays(checks, scores, gate)
    passed = None if objection else judge(drops, gate.limits, strict)
    verdict: scoring.Verdict = (passed or "keep-float") if is_gate else "unchecked"
    outcomes = generation.outcomes_of(scores, drops, gate)
    metric, speed = tightest(outcomes, gate.metrics), timed.timings.ratio(OTHER, FLOAT)
    told = "unchecked" if objection else verdict
    summary = scoring.summary(told, metric, speed, len(passages), len(set(scores.groups)))
    return Comparison(
        verdict=verdict,
        summary=f"{summary} {objection or ''}".strip(),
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
        holds_for=generation.holds_for(first, passages),
        generation=generation.generation_of(request, timed, checks),
        notes=(scoring.NOISY,) * timed.timings.noisy,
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
