"""A result's verdict and notes, in words."""

from collections.abc import Sequence

from narrowgauge import formats
from narrowgauge.api.metric_outcomes import amount, limit
from narrowgauge.quantize.candidates import Candidate
from narrowgauge.quantize.source import Source
from narrowgauge.results.calibrate import CalibrationResult, MetricOutcome


def summary(result: CalibrationResult, closest: Candidate | None) -> str:
    metric = next((each for each in result.metrics if each.name == result.metric), None)
    if result.verdict == "unchecked":
        why = "It was interrupted" if result.interrupted else "The search was skipped"
        return f"{why}, so the model's accuracy and speed were not confirmed."
    if result.verdict in ("keep-float", "missed") or metric is None:
        opening = "Float is best." if result.verdict == "keep-float" else "The target was missed."
        return f"{opening} {_obstacle(result, metric, closest)}"
    change = f"{metric.name} {'falls' if metric.drop >= 0 else 'improves'} by"
    measured = f"{_gain(result)}, and {change} {amount(abs(metric.drop), metric.unit)}"
    if result.verdict == "met":
        return f"{measured}: within {limit(metric)}, with 95% confidence."
    more = metric.samples_to_settle
    proof = f"; about {more:,} would settle it" if more else ""
    groups = result.samples.in_groups()
    samples = f"{result.samples.holdout:,} held-out samples{groups and groups + ','}"
    return f"{measured}: within {limit(metric)}. {samples} are too few to prove it{proof}."


def _gain(result: CalibrationResult) -> str:
    if result.setting.objective == "latency" and result.speedup:
        return f"The model is {result.speedup:.2f}× as fast as float"
    return f"The model is {(result.size or 0) / result.float_size:.0%} of the float model's size"


def _obstacle(
    result: CalibrationResult, metric: MetricOutcome | None, closest: Candidate | None
) -> str:
    if closest is None:
        failure = next((each.failure for each in result.attempts if each.failure), None)
        if failure:
            return f"No integer candidate would run: {failure}"
        return "No layer of this model can be quantized, or every one is excluded."
    attempt = f"The closest attempt ({closest.recipe.start.name})"
    if metric and metric.drop > metric.threshold:
        lost = amount(metric.drop, metric.unit)
        return f"{attempt} lost {lost} of {metric.name} on held-out samples, over {limit(metric)}."
    if metric:
        more = metric.samples_to_settle
        return (
            f"{attempt} lost {amount(metric.drop, metric.unit)} of {metric.name}, but "
            f"--strict needs its bound, {amount(metric.drop_bound, metric.unit)}, "
            f"within {limit(metric)}."
            + (f" About {more:,} held-out samples would settle it." if more else "")
        )
    return f"{attempt} {_shortfall(result, closest)}."


def _shortfall(result: CalibrationResult, closest: Candidate) -> str:
    if result.setting.objective == "size":
        share = (result.size or 0) / result.float_size
        return f"is no smaller: {share:.0%} of the float model's size"
    if result.speedup is None or result.latency_ms is None:
        return f"saves no work: it counts {closest.cost.value:.0%} of the float model's operations"
    default = result.default_precision_latency_ms
    if default is not None and default < (result.float_latency_ms or 0):
        rate = default / result.latency_ms
        return f"was not clearly faster than the runtime's default precision: {rate:.2f}× its speed"
    return f"was not clearly faster: {result.speedup:.2f}× the float model's speed"


def notes(result: CalibrationResult, out_of_time: bool, noisy: bool) -> list[str]:
    found = []
    written = result.output is not None
    if written and result.needs_vnni:
        found.append(
            "On x86 this model needs VNNI to be right: without it, its sums can saturate. "
            "--platform x86-avx2 gives a model that is right on both."
        )
    if result.speedup is None and result.setting.platform != "host":
        found.append(
            f"Latency was not measured, because {result.setting.platform} is not this machine. "
            "--export-finalists writes candidates for `narrowgauge benchmark` to time there."
        )
    if written and result.default_precision_latency_ms is not None:
        found.append(
            "The model was checked with its float layers in f32, which is not the runtime's "
            "default on this device. Load it with INFERENCE_PRECISION_HINT=f32 to get that."
        )
    demoted = [
        layer.name
        for layer in result.layers
        if layer.work_share and layer.precision in ("int8", "int8-dynamic")
        if layer.executed not in (None, "int8")
    ]
    if written and demoted and result.setting.platform == "host":
        found.append(
            f"The runtime executed {len(demoted)} of the INT8 layers in float, such as "
            f"{demoted[0]}."
        )
    if out_of_time:
        found.append("The time budget ended the search early. More time may find a better model.")
    if noisy:
        found.append("The machine was busy during timing, so the speed-up is less certain.")
    return found


def losses(messages: Sequence[str]) -> list[str]:
    return [
        f"Candidates left out ({messages.count(each)}): {each}" for each in dict.fromkeys(messages)
    ]


def history(result: CalibrationResult, other_uses: int) -> list[str]:
    """What earlier runs gave to this one, and what they cost it."""
    found, reused = [], result.reused
    if kinds := [kind for kind in ("statistics", "scores", "timings") if getattr(reused, kind)]:
        found.append(
            f"Reused from {reused.run_dir}: {', '.join(kinds)}. --run-dir none measures afresh."
        )
    if result.samples.holdout and other_uses:
        runs = "an earlier run" if other_uses == 1 else f"{other_uses} earlier runs"
        found.append(
            f"This holdout was used before, by {runs} with other settings. If that guided your "
            "settings, the confidence is below 95%: confirm the result on new samples."
        )
    elif result.samples.holdout and result.holdout_used_before:
        found.append("This holdout was used before, but only with these same settings.")
    return found


def signature_notes(source: Source) -> list[str]:
    if source.format not in ("tflite", "circle"):
        return []
    signatures = formats.load(source.files[0]).signatures
    first = min((each.subgraph for each in signatures), default=0)
    others = ", ".join(repr(each.name) for each in signatures if each.subgraph != first)
    note = (
        f"The samples ran the first signature only. The rest ({others}) compute in float and were "
        "not checked; where they share its weights, they may read the 8-bit copy."
    )
    return [note] if others else []
