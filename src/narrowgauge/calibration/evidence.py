"""What a calibration's report shows of its model: `compare`, on the held-out samples."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from narrowgauge.calibration.contract import Decision
from narrowgauge.calibration.file_calibrator import FileCalibrator
from narrowgauge.comparison import diagnosis, scoring
from narrowgauge.comparison.layer_study import LAYER_SAMPLES, spread, study_layers
from narrowgauge.comparison.ports import Twin
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.times import timed_side_by_side
from narrowgauge.errors import NarrowgaugeError
from narrowgauge.execution.timing_inputs import inputs_to_time
from narrowgauge.measure.gate import is_over
from narrowgauge.measure.inference import infer
from narrowgauge.options.metrics import PREVIEW
from narrowgauge.progress import Progress
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.gallery import Collector
from narrowgauge.report.layers import Evidence
from narrowgauge.report.writing import Report

_MOST_SEARCHED_FOR_CHANGES = 512
_MOST_WITHOUT_A_HOLDOUT = 64


def report_calibration(
    report: Report,
    result: CalibrationResult,
    calibrator: FileCalibrator,
    decision: Decision,
    reference: Side,
    shapes: Mapping[str, tuple[int, ...]],
    progress: Progress,
) -> None:
    """Write the report, with the layers compared where there is a model to compare."""
    with report.following(result):
        evidence = Evidence()
        if decision.chosen and not result.interrupted:
            try:
                path = result.output or calibrator.built(decision.chosen.candidate.recipe)
                evidence = _evidence(report, result, calibrator, path, reference, shapes, progress)
            except NarrowgaugeError as error:  # the model is written, and its verdict stands
                evidence = Evidence(notes=[f"The layers could not be compared. {error}"])
        report.write(result, evidence)


def _evidence(
    report: Report,
    result: CalibrationResult,
    calibrator: FileCalibrator,
    path: Path,
    reference: Side,
    shapes: Mapping[str, tuple[int, ...]],
    progress: Progress,
) -> Evidence:
    samples, split = calibrator.workload.checking, calibrator.samples
    other = replace(
        reference, name=path.name, path=path, options=replace(reference.options, weights=None)
    )
    among, indices = "held-out samples", list(split.holdout[:_MOST_SEARCHED_FOR_CHANGES])
    if not indices:
        among, indices = "samples", spread(len(samples), _MOST_WITHOUT_A_HOLDOUT)
    example, timed = (inputs_to_time(reference.session, samples, each) for each in ({}, shapes))
    twin, galleries, latencies = Twin(reference.session, other.session, example), [], {}
    preview = list(infer(reference.session, samples.read(indices[:PREVIEW])))
    gate = calibrator.workload.gate_for(preview)
    if report.shows_samples:
        with progress.step("Looking for changed answers"):
            collector = Collector(samples, reference.name, preview, gate.metrics)
            for seen in scoring.paired(reference.session, twin, samples.read(indices)):
                collector.compare(*seen)
            galleries = [collector.changes(among)]
    del preview
    if result.speedup is not None and report.is_html:
        timings = timed_side_by_side(reference, other, twin, calibrator.runner.feeds)
        name = result.output.name if result.output else "Closest attempt"
        latencies = {"Float": timings["float"].runs, name: timings["other"].runs}
    chosen = [indices[at] for at in spread(len(indices), LAYER_SAMPLES)]
    study = study_layers(
        reference, other, twin, example, timed, samples, chosen, gate.error, progress
    )
    lost = is_over(result.drop or 0, result.threshold or 0)
    findings = diagnosis.accuracy_findings(study.layers, lost)
    if result.verdict == "keep-float" and result.speedup is not None:
        findings += diagnosis.speed_findings(study, faster=lost and result.speedup > 1)
    elif not lost and result.verdict != "unchecked":
        findings = []  # a noisy layer that the holdout has cleared needs no warning
    notes = [*study.notes, *([] if result.output else ["The layers are the closest attempt's."])]
    return Evidence(study.layers, study.histograms, findings, latencies, galleries, notes)
