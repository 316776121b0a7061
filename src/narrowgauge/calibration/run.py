"""The course of a calibration, for any kind of model: split, observe, search, check, deliver."""

from collections.abc import Iterable
from pathlib import Path

from narrowgauge.calibration.contract import Calibrator, Checked, Decision, Job, Searcher
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.holdout import Holdout
from narrowgauge.calibration.outcome import deliver
from narrowgauge.report.calibration import CalibrationResult, Verdict
from narrowgauge.search.candidates import Candidate

_GROSS_ERROR = 0.16
"""A noise power of 40% in amplitude, or a KL divergence that raises perplexity by 17%."""


def calibrate_with(
    calibrator: Calibrator, job: Job, destination: Destination
) -> tuple[CalibrationResult, Decision]:
    """Calibrate one model, and write the winner if there is one."""
    calibrator.split()
    calibrator.observe()
    if not job.request.search:
        decision = _spot_checked(calibrator)
        return deliver(job, calibrator, decision, destination), decision
    search = calibrator.search()
    decision, exported = _checked(job, calibrator, search, destination)
    return deliver(job, calibrator, decision, destination, exported), decision


def _spot_checked(calibrator: Calibrator) -> Decision:
    """Take the platform's first plan, unless a few samples show that it ruins the model."""
    if (recipe := calibrator.first_recipe()) is None:
        return Decision("keep-float", None)
    spot_check, chosen = calibrator.spot_check(recipe), Checked(Candidate(recipe))
    gross = (check for check in spot_check.checks if check.error > _GROSS_ERROR)
    objection = next((check.objection for check in gross), None)
    if spot_check.error <= _GROSS_ERROR and not objection:
        return Decision("unchecked", chosen, spot_check=spot_check)
    failed: Verdict = "missed" if calibrator.runs_only_integers else "keep-float"
    return Decision(failed, Checked(chosen.candidate, objection=objection), spot_check=spot_check)


def _checked(
    job: Job, calibrator: Calibrator, search: Searcher, destination: Destination
) -> tuple[Decision, list[Path]]:
    """Return the holdout's decision, and the finalists that were exported."""
    holdout, exported = Holdout(job, calibrator, search), []
    try:
        finalists: Iterable[Candidate] = search.finalists()
        if folder := job.request.export_finalists:
            finalists = list(finalists)
            for number, finalist in enumerate(finalists, start=1):
                place = destination.marked(f"finalist{number}", folder)
                exported.append(place.deliver(calibrator, finalist.recipe).model)
        return holdout.decide(finalists), exported
    except KeyboardInterrupt:
        if (decision := holdout.interrupted()) is None:
            raise
        return decision, exported
