"""The course of a comparison, for any kind of model: score, check, judge, time, describe."""

import math

from narrowgauge.comparison import verdict
from narrowgauge.errors import OptionError
from narrowgauge.measure.gate import is_over
from narrowgauge.models.contract import FLOAT, OTHER, Model
from narrowgauge.options.commands import CompareOptions
from narrowgauge.options.context import Context
from narrowgauge.options.machine import host_of
from narrowgauge.report.comparison import Comparison
from narrowgauge.report.outcomes import binding, outcomes_of


def compare(
    float_model: Model, other_model: Model, options: CompareOptions, context: Context
) -> Comparison:
    """Compare another version of a model with the float one, and write any report."""
    with float_model.beside(other_model, options, context) as pair:
        gate, is_gate = pair.gate, pair.has_threshold
        if options.strict and not is_gate:
            raise OptionError("--strict applies to a threshold. Add --threshold.")
        limits = gate.limits(options.threshold)
        judged = verdict.worst_of(
            pair.scores(), pair.checks(), gate, limits, options.strict, is_gate
        )
        outcomes = outcomes_of(judged.scores, judged.drops, limits)
        metric = binding(outcomes)
        with context.progress.step("Timing"):
            timings = pair.timings()
        has_lost = is_over(metric.drop, metric.threshold) or judged.objection is not None
        details = pair.details(judged.scores, timings, has_lost)
    speed = timings.ratio(OTHER, FLOAT)
    result = Comparison(
        verdict=judged.verdict,
        summary=verdict.summary(judged, metric, speed, timings.busy),
        float_model=details.float_model,
        other_model=details.other_model,
        metric=metric.name,
        threshold=metric.threshold if is_gate and math.isfinite(metric.threshold) else None,
        drop=metric.drop,
        drop_bound=metric.drop_bound,
        metrics=tuple(outcomes),
        sqnr_db=judged.scores.sqnr_db,
        speedup=speed.value,
        speedup_interval=(speed.low, speed.high),
        samples=judged.scores.count,
        holds_for=tuple(details.holds_for),
        notes=(
            *gate.sample_notes(judged.scores),
            *gate.notes,
            *details.notes,
            *verdict.timing_notes(timings),
        ),
        on=host_of(context.machine),
        **details.fields,
    )
    if context.report:
        context.report.write(result, details.evidence)
    return result
