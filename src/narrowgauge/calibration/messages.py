"""A result's verdict and notes, in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowgauge import formats
from narrowgauge.calibration.contract import Checked, Decision, SpotCheck
from narrowgauge.execution.machine import Machine
from narrowgauge.measure.gate import is_over
from narrowgauge.quantize.network import CONTROL_FLOW
from narrowgauge.quantize.source import Source
from narrowgauge.report.calibration import CalibrationResult, LayerOutcome
from narrowgauge.report.outcomes import MetricOutcome, amount, change, limit
from narrowgauge.report.quantities import short
from narrowgauge.terminal import some

RESTRUCTURED = (
    "This model does less work than the original, and is fitted to data like the samples. On "
    "other kinds of input it may lose much more: check it on those, or leave out --allow."
)

LEAKS = (
    "The samples form too few groups to hold any out whole, as the frames of one video do. "
    "They count as one piece of evidence, which proves nothing: add samples from other sources."
)

NOT_ON_MICRO = (
    "The model was scored on LiteRT's reference kernels, where a few outputs differ from TFLite "
    "Micro's by a step. With the package tflite-micro installed, it is scored on that instead."
)

NEVER_FITS = (
    "The model is over its limits even in 8 bits throughout, so the search did not heed them."
)

HELD_BACK = (
    "--ram-limit or --flash-limit kept some layers from 16 bits. A higher limit may meet the "
    "threshold."
)

_INTEGER = ("int8", "int8-dynamic")
_REASONS_SHOWN = _TYPES_SHOWN = 3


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
    """Float is called best only where a finished search measured the alternatives as worse."""
    if result.verdict != "keep-float":
        return f"The target was missed{' in the time allowed' if decision.ran_out_of_time else ''}."
    if decision.ran_out_of_time:
        return "Nothing better than float was found in the time allowed."
    if decision.chosen is None:
        return "The model stays in float."
    speed_is_unproven = timing_left_doubt and result.setting.objective == "latency"
    drop_is_within = metric and not is_over(metric.drop, metric.threshold)
    if speed_is_unproven or drop_is_within or decision.chosen.objection:
        return "Nothing was proven better than float."
    return "Float is best."


def _benefit(result: CalibrationResult) -> str:
    if result.setting.objective == "latency" and result.speedup:
        if not result.speed_confirmed:
            return f"The model's speed is not confirmed (about {result.speedup:.2f}× float's)"
        return f"The model is {result.speedup:.2f}× as fast as float"
    return f"The model is {(result.size or 0) / result.float_size:.0%} of the float model's size"


def _obstacle(
    result: CalibrationResult, metric: MetricOutcome | None, closest: Checked | None
) -> str:
    if closest is None:
        failure = next((attempt.failure for attempt in result.attempts if attempt.failure), None)
        if failure:
            return f"No integer candidate would run: {failure}"
        return "No candidate was checked." if result.attempts else _unquantizable(result.layers)
    attempt = f"The closest attempt ({closest.candidate.recipe.scheme.name})"
    if closest.objection:
        return f"{attempt} was turned down. {closest.objection}"
    if metric is None:
        return f"{attempt} {_shortfall(result, closest)}."
    if metric.score is None:
        return f"{attempt} gave NaN or infinity on held-out samples."
    if is_over(metric.drop, metric.threshold):
        return f"{attempt} is over {limit(metric)}: on held-out samples, {change(metric)}."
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
    """What stands in the way of the layers that do the work, the heaviest first."""
    working = [each for each in layers if each.is_heavy]
    if not working:
        types = [name for name, _ in Counter(each.type for each in layers).most_common()]
        only = f", only {some(types, 2 * _TYPES_SHOWN)}" if types else ""
        return f"No layer can be quantized: it has no convolution or matrix product in float{only}."
    groups: dict[str, list[LayerOutcome]] = defaultdict(list)
    for layer in sorted(working, key=lambda each: -each.work_share):
        groups[layer.reason or "too small a part of the work"].append(layer)
    causes = [
        f"{some(dict.fromkeys(each.type for each in group), _TYPES_SHOWN)} "
        f"({some([short(each.name) for each in group], 1)}): {reason}"
        for reason, group in groups.items()
    ]
    advice = " Export it without the branch or loop." * (CONTROL_FLOW in groups)
    return f"No layer can be quantized. {'; '.join(causes[:_REASONS_SHOWN])}.{advice}"


def _shortfall(result: CalibrationResult, closest: Checked) -> str:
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


def deployment(result: CalibrationResult, is_at_hand: bool) -> list[str]:
    """Return what the user must know before deploying the model."""
    found = []
    written = result.output is not None
    if written and result.needs_vnni:
        found.append(
            "On x86 this model needs VNNI to be right: without it, its sums can saturate. "
            "Without --platform and --on, calibrate gives a model that is right on any x86 CPU."
        )
    if written and result.runtime_operators:
        found.append(
            f"The model uses {some(result.runtime_operators)}, which only "
            f"{result.setting.runtime} has. --standard-operators gives one that adds none such."
        )
    if written and result.unreached:
        found.append(
            f"The samples did not check {len(result.unreached)} of the layers with weights, such "
            f"as {result.unreached[0]}, so they stay in float. With calibration and held-out "
            "samples that reach them, the model may be smaller or faster."
        )
    if result.speedup is None and not is_at_hand:
        way = "--export-finalists writes candidates to time there"
        way = way if result.footprint else f"--on calibrates on a device that has SSH, and {way}"
        found.append(
            f"Latency was not measured, because {result.setting.platform} is not this machine. "
            f"{way}."
        )
    demoted = [
        layer.name
        for layer in result.layers
        if layer.work_share and layer.precision in _INTEGER
        if layer.executed not in (None, "int8")
    ]
    if written and demoted and is_at_hand:
        found.append(
            f"The runtime executed {len(demoted)} of the INT8 layers in float, such as "
            f"{demoted[0]}."
        )
    unseen = [
        layer.name
        for layer in result.layers
        if layer.work_share and layer.precision in _INTEGER and layer.executed is None
    ]
    if written and unseen and any(layer.executed for layer in result.layers):
        found.append(
            f"The runtime's profile does not show {len(unseen)} of the integer layers, such as "
            f"{unseen[0]}. They count as planned."
        )
    return found


def timing(decision: Decision, is_on_cpu: bool) -> list[str]:
    """Say why the last timing proves nothing, if it does not."""
    speed = decision.chosen.speed if decision.chosen else None
    if speed is None:
        return []
    if speed.timings.busy:
        evidence = "the speed-up is less certain"
        if is_on_cpu:
            evidence = "the times are those that the models ran for on one thread"
        return [
            f"The machine was too busy to tell the model's speed, so {evidence}. "
            "Run again when it is idle."
        ]
    if not speed.has_enough_rounds:
        return ["The model was timed too few times to confirm its speed. `benchmark` will tell."]
    if speed.ratio.in_doubt:
        return ["The machine stayed too busy or noisy to tell whether the model is faster."]
    if speed.timings.noisy:
        return ["The timing was noisy, so trust the speed-up more than the times."]
    return []


def budget(result: CalibrationResult, decision: Decision, holdout_size: int) -> list[str]:
    """Say what the time budget cut short."""
    notes = []
    if decision.ran_out_of_time:
        notes.append("The time budget ended the search early. More time may find a better model.")
    if 0 < result.samples.holdout < holdout_size:
        notes.append(
            f"The time budget cut the holdout to {result.samples.holdout:,} of its "
            f"{holdout_size:,} samples, which widens the bound."
        )
    return notes


def worth_trying(moves: Sequence[str]) -> str:
    """For a model that leaves much of its threshold unspent."""
    return f"Most of the threshold is unspent. --allow {','.join(moves)} may buy more with it."


def nothing_spent(
    moves: Sequence[str], has_place: bool | None, obstacles: Mapping[str, str]
) -> str:
    """For when --allow changed nothing. None is for a search that did not come to it."""
    outcome = {
        None: "had no turn, since INT8 took up the threshold or the time ran out",
        False: "found no place in this model",
        True: "found nothing that was both better and safely within the threshold",
    }
    stopped = (f" What stopped {move}: {cause}" for move, cause in obstacles.items())
    return f"--allow {','.join(moves)} {outcome[has_place]}.{''.join(stopped)}"


def skips_padding(share: float) -> str:
    """For a model whose speed depends on how much of a batch is padding."""
    return (
        f"Most layers skip the padding, which was {share:.0%} of the batch that was timed. With "
        "less of it the speed-up is smaller. An output for each token means nothing at padding."
    )


def left_over(result: CalibrationResult, paths: Sequence[Path]) -> list[str]:
    """Name the files at the output's place that could be taken for this run's."""
    if result.output in paths:
        return []
    subject = " and ".join(map(str, paths))
    verb, it = ("are", "them") if len(paths) > 1 else ("is", "it")
    note = f"{subject} {verb} from an earlier run. This run did not write, check or remove {it}."
    return [note] if paths else []


def division(machine: Machine, has_twin: bool, scored_there: bool) -> list[str]:
    """Name the work that a device had to do, although this machine would have been quicker."""
    if machine.address is None or (has_twin and not scored_there):
        return []
    if has_twin:
        return [
            f"Candidates' errors differ between this machine and {machine.address}, so the "
            "search scored them there."
        ]
    return [
        f"This machine does not run the float model as {machine.address} does, so the "
        "statistics and the search's scores were taken there too."
    ]


def losses(messages: Sequence[str]) -> list[str]:
    """One note for each way in which candidates crashed or hung."""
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
    """A warning for a TFLite file with signatures that no sample ran."""
    if source.format not in ("tflite", "circle"):
        return []
    signatures = formats.load(source.files[0]).signatures
    first = min((each.subgraph for each in signatures), default=0)
    others = ", ".join(repr(each.name) for each in signatures if each.subgraph != first)
    note = (
        f"The samples ran the first signature only. The rest ({others}) stay in float, and are "
        "not counted as work."
    )
    return [note] if others else []
