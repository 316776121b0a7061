"""The verdict on a second model's scores, and the headline that gives it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from narrowgauge.measure.checks import Check
from narrowgauge.measure.gate import Gate, badness, is_over, judge
from narrowgauge.measure.metric import Drop
from narrowgauge.measure.scores import Scores
from narrowgauge.measure.timing import Ratio, Timings
from narrowgauge.report.outcomes import MetricOutcome, change, limit

Verdict = Literal["met", "inconclusive", "keep-float", "unchecked"]

ALPHA = 0.05


class Judged(NamedTuple):
    """A second model's scores, and the verdict on them."""

    scores: Scores
    drops: Sequence[Drop]
    verdict: Verdict
    objection: str | None
    """What is wrong with it beside its drop: a lost class, or a check that failed."""


def worst_of(
    passes: Sequence[Scores],
    checks: Sequence[Check],
    gate: Gate,
    limits: Sequence[float],
    strict: bool,
    is_gate: bool,
) -> Judged:
    """Judge each way in which the model was run, and return the worst."""
    results = []
    for scores in passes:
        if is_gate:
            gate.check_missable([records for _, records, _ in scores.pairs()], limits)
        drops = scores.drops(ALPHA)
        objection = gate.objection(scores, drops, checks, limits)
        passed = None if objection else judge(drops, limits, strict)
        verdict: Verdict = (passed or "keep-float") if is_gate else "unchecked"
        results.append(Judged(scores, drops, verdict, objection))
    return max(results, key=lambda r: (r.verdict == "keep-float", badness(r.drops, limits, strict)))


def timing_notes(timings: Timings) -> tuple[str, ...]:
    """Warn of a timing that other work disturbed."""
    if timings.busy or timings.noisy:
        return ("The machine was busy during timing, so the times are less certain.",)
    return ()


def summary(judged: Judged, metric: MetricOutcome, speed: Ratio, was_busy: bool) -> str:
    """Return the headline of a comparison: its speed, its drop, and what the samples prove."""
    pace = "not clearly faster than float"
    if was_busy:
        pace = f"at about {speed.value:.2f}× float's speed on a machine too busy to tell"
    elif speed.faster:
        pace = f"{speed.value:.2f}× as fast as float"
    elif speed.slower:
        pace = f"slower than float, at {speed.value:.2f}× its speed"
    measured = f"The model is {pace}, and {change(metric)}"
    if judged.verdict != "unchecked" and is_over(metric.drop, metric.threshold):
        return f"{measured}: over {limit(metric)}. {judged.objection or ''}".strip()
    if judged.verdict == "unchecked" or judged.objection:
        return f"{measured}. {judged.objection or ''}".strip()
    if judged.verdict == "met":
        return f"{measured}: within {limit(metric)}, with 95% confidence."
    count, groups = judged.scores.count, judged.scores.group_count
    samples = f"{count:,} samples"
    if groups < count:
        samples += f", in {groups:,} {'groups' if groups > 1 else 'group'},"
    demand = ", as --strict demands" if judged.verdict == "keep-float" else ""
    more = (
        f"; about {metric.samples_to_settle:,} would settle it" if metric.samples_to_settle else ""
    )
    return f"{measured}: within {limit(metric)}. {samples} are too few to prove it{demand}{more}."
