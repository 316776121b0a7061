"""The course of a calibration, for any kind of model: split, observe, search, check, deliver."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from narrowgauge.calibration.contract import Calibrator, Checked, Decision, Job
from narrowgauge.calibration.holdout import Holdout
from narrowgauge.calibration.outcome import deliver
from narrowgauge.models.contract import Model
from narrowgauge.report.calibration import CalibrationResult, Verdict
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.search import Search

_GROSS_ERROR = 0.16
"""An output error above this is gross: noise of 40% in amplitude, or perplexity up by 17%."""


def calibrate(model: Model, job: Job) -> CalibrationResult:
    """Calibrate one model, and write the winner if there is one."""
    with model.calibrator(job) as calibrator:
        calibrator.split()
        calibrator.observe()
        search = calibrator.search() if job.options.search else None
        decision = check(job, calibrator, search)
        return deliver(job, calibrator, search, decision)


def check(job: Job, calibrator: Calibrator, search: Search | None) -> Decision:
    """Put the search's finalists to the holdout, which drives the search on as far as it needs."""
    if search is None:
        return _spot_checked(calibrator)
    holdout, exported = Holdout(job, calibrator, search), []
    try:
        finalists: Iterable[Candidate] = search.finalists()
        if folder := job.options.export_finalists:
            finalists = list(finalists)
            for number, finalist in enumerate(finalists, start=1):
                place = calibrator.destination.marked(f"finalist{number}", Path(folder))
                exported.append(place.deliver(calibrator, finalist.recipe).model)
        decision = holdout.decide(finalists)
    except KeyboardInterrupt:
        if (best_so_far := holdout.interrupted()) is None:
            raise
        decision = best_so_far
    return replace(decision, exported=exported)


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
