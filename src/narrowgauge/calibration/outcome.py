"""Turns a decision into the written model, the result and the report, for any kind of model."""

from dataclasses import replace
from typing import Any

from narrowgauge import __version__
from narrowgauge.calibration import headline, notes
from narrowgauge.calibration.contract import Calibrator, Checked, Decision, Description, Job
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.frontier import Frontier
from narrowgauge.calibration.next_step import next_step
from narrowgauge.calibration.stopwatch import DEFAULT, FLOAT, Speed
from narrowgauge.errors import NarrowgaugeError
from narrowgauge.options.machine import host_of
from narrowgauge.report.calibration import CalibrationResult, Reuse, SampleCounts, Setting
from narrowgauge.report.layers import Evidence
from narrowgauge.report.outcomes import binding, outcomes_of
from narrowgauge.report.writing import Report
from narrowgauge.search.search import Search


def deliver(
    job: Job, calibrator: Calibrator, search: Search | None, decision: Decision
) -> CalibrationResult:
    """Write the model where the verdict calls for it, and then any report. Return the result."""
    description = calibrator.describe(decision)
    is_only_too_large = bool(description.over_limits) and decision.verdict != "missed"
    if description.over_limits and decision.delivers:
        decision = replace(decision, verdict="missed", spot_check=None)
    fields = {**description.fields, **_figures(calibrator, decision)}
    if search:
        frontier = Frontier(calibrator, search, decision, job.options.objective == "latency")
        fields["attempts"] = frontier.attempts()
        if decision.finalists and not decision.interrupted:
            fields["frontier"] = frontier.rows(description.float_size)
    if decision.chosen and decision.delivers:
        place = _place_for(decision, calibrator.destination)
        written = place.deliver(calibrator, decision.chosen.candidate.recipe)
        fields |= {"output": written.model, "plan": written.plan, "size": written.size}
    result = _result(job, calibrator, decision, description, fields)

    summary = "The target was missed."
    if not is_only_too_large:
        summary = headline.summary(result, decision, calibrator.stopwatch.left_doubt)
    warnings = notes.warnings(result, decision, description, calibrator)
    words = {
        "summary": f"{summary} {description.over_limits}".strip(),
        "notes": (*notes.remarks(result, decision, description, calibrator), *warnings),
        "next_step": warnings[0] if warnings else next_step(result, description),
    }
    result = result.model_copy(update=words)
    if job.report:
        _write_report(job.report, result, calibrator, decision)
    return result


def _place_for(decision: Decision, destination: Destination) -> Destination:
    """Choose where to write. A failed or unchecked model never replaces an earlier one."""
    if decision.verdict == "missed":
        return destination.marked("missed")
    return destination.if_free("unchecked") if decision.interrupted else destination


def _result(
    job: Job,
    calibrator: Calibrator,
    decision: Decision,
    description: Description,
    fields: dict[str, Any],
) -> CalibrationResult:
    """Build the result, but for its sentences, which are worded from its figures."""
    options, place, used = job.options, description.circumstances, description.samples
    scores, recalled = decision.chosen and decision.chosen.scores, job.run_folder.recalled
    return CalibrationResult(
        verdict=decision.verdict,
        summary="",
        model=calibrator.name,
        float_size=description.float_size,
        finalists=tuple(decision.exported),
        samples=SampleCounts(
            calibration=used.calibration,
            search=used.search,
            holdout=scores.count if scores else 0,
            repeated=used.split.repeats,
            unreadable=tuple(used.skipped),
            holdout_groups=scores.group_count if scores else None,
        ),
        setting=Setting(
            narrowgauge=__version__,
            runtime=place.target.runtime.name,
            runtime_version=place.target.runtime.version,
            device=place.settings.device,
            threads=place.settings.threads,
            cpu=place.target.machine.cpu.name,
            platform=place.platform,
            objective=options.objective,
            strict=options.strict,
            seed=options.seed,
            timed_shapes=dict(place.timed_shapes),
        ),
        reused=Reuse(
            run_dir=job.run_folder.path,
            **{kind: bool(recalled[kind]) for kind in ("statistics", "scores", "timings")},
        ),
        holdout_used_before=bool(
            calibrator.holdout_record and calibrator.holdout_record.used_before
        ),
        interrupted=decision.interrupted,
        on=host_of(job.machine),
        seconds=job.budget.elapsed,
        **fields,
    )


def _figures(calibrator: Calibrator, decision: Decision) -> dict[str, Any]:
    """Return the fields for what was measured of the chosen model."""
    figures: dict[str, Any] = {}
    if (chosen := decision.chosen) and chosen.speed:
        figures |= _speed(chosen.speed)
    if chosen and chosen.scores:
        figures |= _accuracy(chosen, calibrator.limits_for(chosen.candidate.recipe))
    if decision.spot_check:
        figures["sqnr_db"] = decision.spot_check.sqnr_db
    return figures


def _speed(speed: Speed) -> dict[str, Any]:
    timings, ratio = speed.timings, speed.over_f32
    return {
        "speedup": ratio.value,
        "speedup_interval": (ratio.low, ratio.high),
        "speed_confirmed": speed.is_proof,
        "latency_ms": timings[speed.name].median_ms,
        "float_latency_ms": timings[FLOAT].median_ms,
        "default_precision_latency_ms": timings[DEFAULT].median_ms if DEFAULT in timings else None,
    }


def _accuracy(checked: Checked, limits: tuple[float, ...]) -> dict[str, Any]:
    assert checked.scores is not None
    outcomes = outcomes_of(checked.scores, checked.drops, limits)
    nearest = binding(outcomes)
    return {
        "metric": nearest.name,
        "threshold": nearest.threshold,
        "drop": nearest.drop,
        "drop_bound": nearest.drop_bound,
        "metrics": outcomes,
        "sqnr_db": checked.scores.sqnr_db,
        "holds_for": checked.coverage.holds_for,
    }


def _write_report(
    report: Report, result: CalibrationResult, calibrator: Calibrator, decision: Decision
) -> None:
    with report.following(result):
        evidence, chosen = Evidence(), decision.chosen
        if chosen and not decision.interrupted:
            try:
                evidence = calibrator.evidence(result, decision, report)
            except NarrowgaugeError as error:  # the model is written, and its verdict stands
                evidence = Evidence(notes=[f"The layers could not be compared. {error}"])
        if chosen and (speed := chosen.speed):  # the very runs that the result's figures are from
            name = result.output.name if result.output else "Closest attempt"
            runs = {"Float": speed.timings[FLOAT].runs, name: speed.timings[speed.name].runs}
            evidence = replace(evidence, latencies=runs)
        report.write(result, evidence)
