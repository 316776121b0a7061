"""What a calibration's report shows of a model file: `compare`, on the held-out samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from narrowgauge.calibration.workbench.workload import Workload
from narrowgauge.comparison import diagnosis, scoring
from narrowgauge.comparison.layer_study import LAYER_SAMPLES, study_layers
from narrowgauge.comparison.ports import AlignedModel
from narrowgauge.comparison.sides import Side
from narrowgauge.data.samples import spread_positions
from narrowgauge.execution.timing_inputs import inputs_to_time
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.gate import is_over
from narrowgauge.measure.inference import infer
from narrowgauge.options.metrics import PREVIEW
from narrowgauge.progress import Progress
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.gallery import GalleryCollector
from narrowgauge.report.layers import Evidence

_MOST_SEARCHED_FOR_CHANGES = 512
_MOST_WITHOUT_A_HOLDOUT = 64


def evidence_of(
    original: Side,
    path: Path,
    result: CalibrationResult,
    workload: Workload,
    holdout: Sequence[int],
    timed_inputs: Mapping[str, Array],
    shows_samples: bool,
    progress: Progress,
) -> Evidence:
    """Compare the model at `path` with the original, layer by layer and answer by answer."""
    samples, target = workload.checking, original.target
    load_options = replace(target.load_options, weights=None)
    other = Side(path.name, path, replace(target, load_options=load_options))
    scored = min(result.samples.holdout, _MOST_SEARCHED_FOR_CHANGES)
    among, positions = "held-out samples", list(holdout[:scored])
    if not positions:
        among, positions = "samples", spread_positions(len(samples), _MOST_WITHOUT_A_HOLDOUT)
    example = inputs_to_time(original.session, samples, {})
    aligned, galleries = AlignedModel(original.session, other.session, example), []
    preview = list(infer(original.session, samples.read(positions[:PREVIEW])))
    gate = workload.gate_for(preview)
    if shows_samples:
        with progress.step("Looking for changed answers"):
            collector = GalleryCollector(samples, original.name, preview, gate.metrics)
            for answers in scoring.paired(original.session, aligned, samples.read(positions)):
                collector.compare(*answers)
            galleries = [collector.changes(among)]
    del preview
    chosen = [positions[position] for position in spread_positions(len(positions), LAYER_SAMPLES)]
    study = study_layers(
        original, other, aligned, example, timed_inputs, samples, chosen, gate.error, progress
    )
    has_lost = is_over(result.drop or 0, result.threshold or 0)
    findings = diagnosis.accuracy_findings(study.layers, has_lost)
    if result.verdict == "keep-float" and result.speedup is not None:
        findings += diagnosis.speed_findings(study, faster=has_lost and result.speedup > 1)
    elif not has_lost and result.verdict != "unchecked":
        findings = []  # a noisy layer that the holdout has cleared needs no warning
    notes = [*study.notes, *([] if result.output else ["The layers are the closest attempt's."])]
    return Evidence(study.layers, study.histograms, findings, galleries=galleries, notes=notes)
