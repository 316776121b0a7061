"""Chooses the most useful thing for the user to do after a calibration."""

from narrowgauge.calibration.contract import Description
from narrowgauge.measure.gate import is_over
from narrowgauge.report.calibration import CalibrationResult


def next_step(result: CalibrationResult, description: Description) -> str | None:
    """Return the advice for this verdict, as a sentence."""
    if result.interrupted:
        return "Run the same command again. It resumes, and checks the model."
    if description.over_limits:
        return "Raise --ram-limit or --flash-limit, or start from a smaller model."
    if result.verdict == "unchecked":
        return "Check it before you deploy it: leave out --no-search, or use `narrowgauge compare`."
    if result.verdict == "inconclusive":
        advice = (
            "To prove the drop, calibrate with more samples, or `narrowgauge compare` on others."
        )
        return f"{advice} {description.next_step or ''}".strip()
    if result.verdict == "met":
        return description.next_step or "Time it where it will run, with `narrowgauge benchmark`."
    if result.drop is not None and is_over(result.drop, result.threshold or 0):
        return (
            "--verbose shows what a higher --threshold would buy, and --report where the error is."
        )
    if result.drop is not None:
        return "Calibrate with more samples."
    if result.speedup is not None and result.setting.objective == "latency":
        return "Keep the float model, or try another --runtime. --objective size makes it smaller."
    return None
