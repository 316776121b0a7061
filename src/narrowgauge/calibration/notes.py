"""The notes of a calibration's result."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from narrowgauge import formats
from narrowgauge.calibration.contract import Calibrator, Decision, Description
from narrowgauge.execution.machine import Machine
from narrowgauge.quantize.source import Source
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.terminal import some

RESTRUCTURED = (
    "This model does less work than the original, and is fitted to data like the samples. On "
    "other kinds of input it may lose much more: check it on those, or leave out --allow."
)

CASCADED = (
    "This model's speed is a mean, and is lower on harder inputs. Where a cheap stage is sure, the "
    "scores are that stage's. For a deadline on each input, name the other moves in --allow."
)

TRIMMED = (
    "The encoder skips the silence that pads a clip, so the speed-up is that of a clip of the "
    "median length, and is smaller on longer ones. Its output has as many positions as it kept, "
    "so give Optimum use_io_binding=False on a GPU."
)

WORTH_TRIMMING = "On clips well under the model's window, --allow trim-audio may double its speed."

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


def warnings(
    result: CalibrationResult, decision: Decision, description: Description, calibrator: Calibrator
) -> list[str]:
    """Return the notes that call for action, the most urgent first."""
    record, notes = calibrator.holdout_record, []
    if result.off_device:
        notes.append(
            f"The NPU leaves {len(result.off_device)} of the operators to the CPU: "
            f"{some(result.off_device)}. Each costs a transfer; `extract` can cut them off."
        )
    if description.samples.split.leaks:
        notes.append(LEAKS)
    if result.samples.holdout and record and record.other_uses:
        runs = "an earlier run" if record.other_uses == 1 else f"{record.other_uses} earlier runs"
        notes.append(
            f"This holdout was used before, by {runs} with other settings. If that guided your "
            "settings, the confidence is below 95%: confirm the result on new samples."
        )
    return [
        *left_over(result, calibrator.destination.earlier_files),
        *notes,
        *timing(decision, calibrator.stopwatch.is_on_cpu),
        *budget(result, decision, calibrator.holdout_size),
    ]


def remarks(
    result: CalibrationResult, decision: Decision, description: Description, calibrator: Calibrator
) -> list[str]:
    """Return the notes that only inform."""
    chosen, notes = decision.chosen, list[str]()
    if chosen and chosen.scores:
        notes += [*chosen.coverage.notes, *calibrator.gate.sample_notes(chosen.scores)]
        notes += calibrator.gate.notes
    notes += [*description.notes, *deployment(result, description.circumstances.is_at_hand)]
    if chosen and chosen.speed and chosen.speed.is_proof and chosen.speed.timings.noisy:
        notes.append("The timing was noisy, so trust the speed-up more than the times.")
    reused, record = result.reused, calibrator.holdout_record
    if kinds := [kind for kind in ("statistics", "scores", "timings") if getattr(reused, kind)]:
        notes.append(
            f"Reused from {reused.run_dir}: {', '.join(kinds)}. --run-dir none measures afresh."
        )
    if result.samples.holdout and record and record.used_before and not record.other_uses:
        notes.append("This holdout was used before, but only with these same settings.")
    return notes


def deployment(result: CalibrationResult, is_at_hand: bool) -> list[str]:
    """Return what the user must know before deploying the model."""
    notes = []
    written = result.output is not None
    if written and result.needs_vnni:
        notes.append(
            "On x86 this model needs VNNI to be right: without it, its sums can saturate. "
            "Without --platform and --on, calibrate gives a model that is right on any x86 CPU."
        )
    if written and result.runtime_operators:
        notes.append(
            f"The model uses {some(result.runtime_operators)}, which only "
            f"{result.setting.runtime} has. --standard-operators gives one that adds none such."
        )
    if written and result.unreached:
        notes.append(
            f"The samples did not check {len(result.unreached)} of the layers with weights, such "
            f"as {result.unreached[0]}, so they stay in float. With calibration and held-out "
            "samples that reach them, the model may be smaller or faster."
        )
    if result.speedup is None and not is_at_hand:
        way = "--export-finalists writes candidates to time there"
        way = way if result.footprint else f"--on calibrates on a device that has SSH, and {way}"
        notes.append(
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
        notes.append(
            f"The runtime executed {len(demoted)} of the INT8 layers in float, such as "
            f"{demoted[0]}."
        )
    unseen = [
        layer.name
        for layer in result.layers
        if layer.work_share and layer.precision in _INTEGER and layer.executed is None
    ]
    if written and unseen and any(layer.executed for layer in result.layers):
        notes.append(
            f"The runtime's profile does not show {len(unseen)} of the integer layers, such as "
            f"{unseen[0]}. They count as planned."
        )
    return notes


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
    """Suggest --allow for a model that leaves much of its threshold unused."""
    return f"Most of the threshold is unspent. --allow {','.join(moves)} may buy speed with it."


def worth_a_cascade(speedup: float) -> str:
    """Suggest --allow for a classifier, with an estimate of what its cascade would gain."""
    return f"--allow all may make it about {speedup:.1f}× as fast again, on average."


def nothing_spent(
    moves: Sequence[str], has_place: bool | None, obstacles: Mapping[str, str]
) -> str:
    """Say why --allow changed nothing. `has_place` is None if the moves never had a turn."""
    outcome = {
        None: "had no turn, since INT8 took up the threshold or the time ran out",
        False: "found no place in this model",
        True: "found nothing that was both better and safely within the threshold",
    }
    stopped = (f" What stopped {move}: {cause}" for move, cause in obstacles.items())
    return f"--allow {','.join(moves)} {outcome[has_place]}.{''.join(stopped)}"


def skips_padding(share: float) -> str:
    """Say that the model's speed depends on how much of its input is padding."""
    return (
        f"Most layers skip the padding, which was {share:.0%} of the input that was timed. With "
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


def division(machine: Machine, has_replica: bool, scored_there: bool) -> list[str]:
    """Name the work that a device had to do, although this machine would have been quicker."""
    if machine.address is None or (has_replica and not scored_there):
        return []
    if has_replica:
        return [
            f"Candidates' errors differ between this machine and {machine.address}, so the "
            "search scored them there."
        ]
    return [
        f"This machine does not run the float model as {machine.address} does, so the "
        "statistics and the search's scores were taken there too."
    ]


def losses(messages: Sequence[str]) -> list[str]:
    """Return one note for each way in which candidates crashed or hung."""
    return [
        f"Candidates left out ({messages.count(message)}): {message}"
        for message in dict.fromkeys(messages)
    ]


def signature_notes(source: Source) -> list[str]:
    """Warn of a TFLite file's signatures that no sample ran."""
    if source.format not in ("tflite", "circle"):
        return []
    signatures = formats.load(source.files[0]).signatures
    first = min((signature.subgraph for signature in signatures), default=0)
    others = ", ".join(
        repr(signature.name) for signature in signatures if signature.subgraph != first
    )
    note = (
        f"The samples ran the first signature only. The rest ({others}) stay in float, and are "
        "not counted as work."
    )
    return [note] if others else []
