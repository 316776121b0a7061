"""The sentences that follow a calibration's verdict."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from narrowgauge.calibration.contract import Checked, Decision, SpotCheck
from narrowgauge.measure.gate import is_over
from narrowgauge.quantize.network import CONTROL_FLOW
from narrowgauge.report.calibration import CalibrationResult, LayerOutcome
from narrowgauge.report.outcomes import MetricOutcome, amount, change, limit
from narrowgauge.report.quantities import short
from narrowgauge.terminal import some

_REASONS_SHOWN = _TYPES_SHOWN = 3
_CLEARLY_OVER = 1.65
"""A drop that is this many standard errors over its threshold is over with 95% confidence."""


def summary(result: CalibrationResult, decision: Decision, timing_left_doubt: bool) -> str:
    """Return the sentences that follow the verdict."""
    metric = next((outcome for outcome in result.metrics if outcome.name == result.metric), None)
    if decision.interrupted:
        return "It was interrupted, so the model's accuracy and speed were not confirmed."
    if decision.spot_check:
        return _spot_check_summary(decision, decision.spot_check)
    if result.verdict in ("keep-float", "missed") or metric is None:
        opening = _opening(result, metric, decision, timing_left_doubt)
        return f"{opening} {_obstacle(result, metric, decision.chosen)}"
    measured = f"{_benefit(result)}, and {change(metric)}"
    if result.verdict == "met":
        return f"{measured}: within {limit(metric)}, with 95% confidence."
    more = metric.samples_to_settle
    proof = f"; about {more:,} would settle it" if more else ""
    groups = result.samples.in_groups()
    samples = f"{result.samples.holdout:,} held-out samples{groups and groups + ','}"
    return f"{measured}: within {limit(metric)}. {samples} are too few to prove it{proof}."


def _spot_check_summary(decision: Decision, spot_check: SpotCheck) -> str:
    error = f"output error is {100 * math.sqrt(spot_check.error):.3g}%"
    if spot_check.is_kl:
        error = f"kl is {spot_check.error:.3g}"
    measured = f"On {spot_check.samples} calibration samples its {error}."
    if decision.delivers:
        return (
            "The search was skipped, so the model's accuracy and speed were not confirmed. "
            + measured
        )
    objection = decision.chosen.objection if decision.chosen else None
    return (
        f"The first plan ruins the model, so nothing was written. {objection or measured} "
        "Leave out --no-search, so that the search finds the layers to keep in float."
    )


def _opening(
    result: CalibrationResult,
    metric: MetricOutcome | None,
    decision: Decision,
    timing_left_doubt: bool,
) -> str:
    """Return the first sentence of a failure. Float is only called best where that was measured."""
    if result.verdict != "keep-float":
        return f"The target was missed{' in the time allowed' if decision.ran_out_of_time else ''}."
    if decision.ran_out_of_time:
        return "Nothing better than float was found in the time allowed."
    if decision.chosen is None:
        return "The model stays in float."
    speed_is_unproven = timing_left_doubt and result.setting.objective == "latency"
    if speed_is_unproven or (metric and not _is_clearly_over(metric)) or decision.chosen.objection:
        return "Nothing was proven better than float."
    return "Float is best."


def _is_clearly_over(metric: MetricOutcome) -> bool:
    return is_over(metric.drop - _CLEARLY_OVER * metric.standard_error, metric.threshold)


def _benefit(result: CalibrationResult) -> str:
    """Say what the model gains: its speed-up or its size."""
    if result.setting.objective == "latency" and result.speedup:
        if not result.speed_confirmed:
            return f"The model's speed is not confirmed (about {result.speedup:.2f}× float's)"
        return f"The model is {result.speedup:.2f}× as fast as float"
    return f"The model is {(result.size or 0) / result.float_size:.0%} of the float model's size"


def _obstacle(
    result: CalibrationResult, metric: MetricOutcome | None, closest: Checked | None
) -> str:
    """Say why the closest attempt was not delivered."""
    if closest is None:
        failure = next((attempt.failure for attempt in result.attempts if attempt.failure), None)
        if failure:
            return f"No integer candidate would run: {failure}"
        return "No candidate was checked." if result.attempts else _unquantizable(result.layers)
    attempt = "The closest attempt"
    if closest.objection:
        return f"{attempt} was turned down. {closest.objection}"
    if metric is None:
        return f"{attempt} {_shortfall(result, closest)}."
    if metric.score is None:
        return f"{attempt} gave NaN or infinity on held-out samples."
    if is_over(metric.drop, metric.threshold):
        over = f"{attempt} is over {limit(metric)}: on held-out samples, {change(metric)}."
        if _is_clearly_over(metric):
            return over
        return f"{over} {result.samples.holdout:,} samples are too few to settle it."
    if not result.setting.strict:
        return (
            f"{attempt} did not pass, although {change(metric)}: within {limit(metric)}. Its "
            "outputs are so noisy that this may be luck, which more samples would settle."
        )
    more = metric.samples_to_settle
    return (
        f"{attempt} is not proven: {change(metric)}, but --strict needs the drop's bound, "
        f"{amount(metric.drop_bound, metric.unit)}, within {limit(metric)}."
        + (f" About {more:,} held-out samples would settle it." if more else "")
    )


def _unquantizable(layers: Sequence[LayerOutcome]) -> str:
    """Say what keeps the layers that do the work in float, the heaviest first."""
    working = [outcome for outcome in layers if outcome.is_heavy]
    if not working:
        types = [name for name, _ in Counter(outcome.type for outcome in layers).most_common()]
        only = f", only {some(types, 2 * _TYPES_SHOWN)}" if types else ""
        return f"No layer can be quantized: it has no convolution or matrix product in float{only}."
    groups: dict[str, list[LayerOutcome]] = defaultdict(list)
    for layer in sorted(working, key=lambda outcome: -outcome.work_share):
        groups[layer.reason or "too small a part of the work"].append(layer)
    causes = [
        f"{some(dict.fromkeys(outcome.type for outcome in group), _TYPES_SHOWN)} "
        f"({some([short(outcome.name) for outcome in group], 1)}): {reason}"
        for reason, group in groups.items()
    ]
    advice = " Export it without the branch or loop." if CONTROL_FLOW in groups else ""
    return f"No layer can be quantized. {'; '.join(causes[:_REASONS_SHOWN])}.{advice}"


def _shortfall(result: CalibrationResult, closest: Checked) -> str:
    """Say how the closest attempt fell short on speed or size."""
    if result.setting.objective == "size":
        share = (result.size or 0) / result.float_size
        return f"is not clearly smaller: {share:.0%} of the float model's size"
    if result.speedup is None or result.latency_ms is None:
        share = closest.candidate.cost.value
        return f"saves too little: it counts {share:.0%} of the float model's operations"
    default = result.default_precision_latency_ms
    if default is not None and default < (result.float_latency_ms or 0):
        rate = default / result.latency_ms
        return f"was not clearly faster than the runtime's default precision: {rate:.2f}× its speed"
    return f"was not clearly faster: {result.speedup:.2f}× the float model's speed"
