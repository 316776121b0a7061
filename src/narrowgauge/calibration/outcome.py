"""From a decision to the written model and the result, for any kind of model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowgauge.calibration import messages
from narrowgauge.calibration.contract import Calibrator, Checked, Decision, Job
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.stopwatch import DEFAULT, FLOAT, Speed
from narrowgauge.options.machine import host_of
from narrowgauge.report.calibration import CalibrationResult, Reuse
from narrowgauge.report.outcomes import outcomes_of, tightest


def deliver(
    job: Job,
    calibrator: Calibrator,
    decision: Decision,
    destination: Destination,
    exported: Sequence[Path] = (),
) -> CalibrationResult:
    """Write the model where the verdict calls for it, and return the result."""
    description, chosen, record = (
        calibrator.describe(decision),
        decision.chosen,
        calibrator.holdout_record,
    )
    fields = dict(description.fields)
    is_only_too_large = bool(description.over_limits) and decision.verdict != "missed"
    if description.over_limits and decision.delivers:
        decision = replace(decision, verdict="missed", spot_check=None)
    if chosen:
        fields |= _speed(chosen.speed) | _accuracy(calibrator, chosen)
    if decision.spot_check:
        fields["sqnr_db"] = decision.spot_check.sqnr_db
    if chosen and decision.delivers:
        written = _place_for(decision, destination).deliver(calibrator, chosen.candidate.recipe)
        fields |= {"output": written.model, "plan": written.plan, "size": written.size}
    recalled = job.run_folder.recalled
    result = CalibrationResult(
        verdict=decision.verdict,
        summary="",
        model=job.name,
        finalists=tuple(exported),
        reused=Reuse(
            run_dir=job.run_folder.path,
            **{kind: bool(recalled[kind]) for kind in ("statistics", "scores", "timings")},
        ),
        holdout_used_before=bool(record and record.used_before),
        interrupted=decision.interrupted,
        on=host_of(job.machine),
        seconds=job.budget.elapsed,
        **fields,
    )
    summary = "The target was missed."
    if not is_only_too_large:
        summary = messages.summary(result, decision, calibrator.stopwatch.left_doubt)
    notes = (
        *(chosen.coverage.notes if chosen else ()),
        *(calibrator.gate.sample_notes(chosen.scores) if chosen and chosen.scores else ()),
        *description.notes,
        *messages.left_over(result, destination.earlier_files),
        *messages.deployment(result, description.is_at_hand),
        *messages.timing(decision, calibrator.stopwatch.is_on_cpu),
        *messages.budget(result, decision, calibrator.holdout_size),
        *messages.history(result, record.other_uses if record else 0),
    )
    summary = f"{summary} {description.over_limits}".strip()
    return result.model_copy(update={"summary": summary, "notes": notes})


def _place_for(decision: Decision, destination: Destination) -> Destination:
    """A model that failed, or whose check was interrupted, never takes an earlier one's place."""
    if decision.verdict == "missed":
        return destination.marked("missed")
    return destination.if_free("unchecked") if decision.interrupted else destination


def _speed(speed: Speed | None) -> dict[str, Any]:
    if speed is None:
        return {}
    timings = speed.timings
    ratio = timings.ratio(speed.name, FLOAT)
    return {
        "speedup": ratio.value,
        "speedup_interval": (ratio.low, ratio.high),
        "speed_confirmed": speed.is_proof,
        "latency_ms": timings[speed.name].median_ms,
        "float_latency_ms": timings[FLOAT].median_ms,
        "default_precision_latency_ms": timings[DEFAULT].median_ms if DEFAULT in timings else None,
    }


def _accuracy(calibrator: Calibrator, checked: Checked) -> dict[str, Any]:
    if checked.scores is None:
        return {}
    outcomes = outcomes_of(checked.scores, checked.drops, calibrator.limits)
    nearest = tightest(outcomes, calibrator.gate.metrics)
    return {
        "metric": nearest.name,
        "threshold": nearest.threshold,
        "drop": nearest.drop,
        "drop_bound": nearest.drop_bound,
        "metrics": outcomes,
        "sqnr_db": checked.scores.sqnr_db,
        "holds_for": checked.coverage.holds_for,
    }
