"""Shows the result of `calibrate` in a terminal."""

from collections import defaultdict
from itertools import groupby

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from narrowgauge.report import quantities as q
from narrowgauge.report.calibration import (
    KEPT,
    CalibrationResult,
    FrontierPoint,
    LayerOutcome,
    device_rows,
    integer_work,
    path_lines,
    scope_of,
)
from narrowgauge.report.generation import generation_rows
from narrowgauge.report.outcomes import MetricOutcome, drop_text, scores_text
from narrowgauge.terminal import printable, some

_COLOURS = {"met": "green", "inconclusive": "green", "unchecked": "yellow"}
_NAMES_SHOWN = 3


def show_calibration(result: CalibrationResult, verbose: bool = False) -> RenderableType:
    """Show the verdict and the main figures. `verbose` adds the other figures and every note."""
    verdict = (f"{result.verdict}: ", f"bold {_COLOURS.get(result.verdict, 'red')}")
    table = Table.grid(padding=(0, 2))
    table.add_column(style="dim", no_wrap=True)
    table.add_column(overflow="fold")
    for label, lines in (_all_rows(result) if verbose else _main_rows(result)).items():
        if lines:
            table.add_row(label, Text("\n".join(map(printable, lines))))
    headline = Text.assemble(verdict, printable(result.summary))
    if not verbose:
        return Group(headline, "", table)
    notes = [
        *(note for note in result.notes if note != result.next_step),
        *(result.on.warnings if result.on else ()),
        *dict.fromkeys(f"{m.name}: {m.caveat}" for m in result.metrics if m.guarded),
    ]
    texts = [Text(printable(note)) for note in notes]
    return Group(headline, "", table, *([""] if texts else []), *texts)


def _main_rows(result: CalibrationResult) -> dict[str, list[str]]:
    """Build the rows of the short result."""
    accuracy = [
        f"{metric.label} {scores_text(metric)}: {drop_text(metric)}"
        for metric in result.metrics
        if metric.name == result.metric
    ]
    size = _size(result)
    if footprint := result.footprint:
        size = [f"{size[0]}, with an arena of {footprint.arena_size:,} bytes"]
    scope = "; ".join(scope_of(result)) if result.output else ""
    return {
        "Files": [str(path) for path in (result.output, result.plan) if path],
        "Accuracy": accuracy,
        "Latency": _latency(result)[:1],
        "Cascade": path_lines(result)[:1],
        "Size": size,
        "Run on": [result.ran_on] if result.ran_on else [],
        "Holds for": [scope] if scope else [],
        "Next": [result.next_step] if result.next_step else [],
    }


def _size(result: CalibrationResult) -> list[str]:
    return [f"{q.size(result.float_size)} → {q.size(result.size)}"] if result.size else []


def _all_rows(result: CalibrationResult) -> dict[str, list[str]]:
    """Build the rows of the result under `--verbose`."""
    samples, setting = result.samples, result.setting
    counts = {
        "calibration": samples.calibration,
        "search": samples.search,
        f"held out{samples.in_groups()}": samples.holdout,
        "repeats left out": samples.repeated,
        "skipped": len(samples.unreadable),
    }
    threads = f", {setting.threads} threads" if (setting.threads or 0) > 1 else ""
    kept = [layer.name for layer in result.layers if layer.precision == KEPT]
    return {
        "Model": [str(result.output)] if result.output else [],
        "Plan": [str(result.plan)] if result.plan else [],
        "Finalists": [str(path) for path in result.finalists],
        "Recipe" if result.output else "Closest": [result.recipe] if result.recipe else [],
        "Accuracy": [line for metric in result.metrics for line in _accuracy(metric)],
        "Latency": _latency(result),
        "Cascade": path_lines(result),
        **generation_rows(result.generation),
        "Size": _size(result),
        **device_rows(result),
        "Integer work": []
        if result.integer_share is None
        else [" of the multiply-accumulates, ".join(integer_work(result))],
        "Float16 work": [f"{result.float16_share:.1%}"] if result.float16_share is not None else [],
        "Off the NPU": list(result.off_device),
        "In 16 bits": _in_16_bits(result.layers),
        "Already quantized": [some(kept, _NAMES_SHOWN)] if kept else [],
        "Left in float": _left_in_float(result.layers),
        "Frontier": _frontier(result.frontier),
        "Samples": [", ".join(f"{count:,} {what}" for what, count in counts.items() if count)],
        "Holds for": scope_of(result),
        "Run on": [
            f"{setting.runtime} {setting.runtime_version}{threads}, {result.on or setting.cpu}, "
            f"in {result.seconds:.0f} s",
            *([result.ran_on] if result.ran_on else []),
        ],
        "Next": [result.next_step] if result.next_step else [],
    }


def _accuracy(metric: MetricOutcome) -> list[str]:
    """Describe one metric's scores, drop and threshold."""
    scores = f"{metric.label} {scores_text(metric)}"
    if not metric.guarded:
        return [f"{scores}, not guarded"]
    return [scores, f"{drop_text(metric)}, threshold {metric.threshold:g}"]


def _latency(result: CalibrationResult) -> list[str]:
    """Describe the latencies and the speed-up."""
    if result.speedup_interval is None:
        return ["not measured"] if result.size else []
    low, high = result.speedup_interval
    lines = [
        f"{q.number(result.float_latency_ms)} ms → {q.number(result.latency_ms)} ms: "
        f"speed-up {result.speedup:.2f}× ({low:.2f} to {high:.2f})"
    ]
    if default := result.default_precision_latency_ms:
        lines.append(f"float at the runtime's default precision: {q.number(default)} ms")
    return lines


def _frontier(points: tuple[FrontierPoint, ...]) -> list[str]:
    """Describe what other thresholds would buy. Those that buy the same model share a line."""
    lines = []
    for _, same in groupby(
        points, lambda frontier_point: (frontier_point.recipe, frontier_point.size)
    ):
        first, *more = same
        thresholds = ", ".join(f"{frontier_point.threshold:g}" for frontier_point in (first, *more))
        speed = f"{first.speedup:.2f}×, " if first.speedup else ""
        bought = f"{speed}{q.size(first.size)}, drop {first.drop:.2f}"
        lines.append(f"at {thresholds}: {'float' if first.recipe == 'float' else bought}")
    return lines and ["what other thresholds would buy, not yet checked", *lines]


def _in_16_bits(layers: tuple[LayerOutcome, ...]) -> list[str]:
    """Name the layers with 16-bit activations, and give their share of the work."""
    wide = [layer for layer in layers if layer.precision == "int16-activations"]
    share = sum(layer.work_share for layer in wide)
    return (
        [f"{some([layer.name for layer in wide], _NAMES_SHOWN)} ({share:.1%} of the work)"]
        if wide
        else []
    )


def _left_in_float(layers: tuple[LayerOutcome, ...]) -> list[str]:
    """Describe the float layers. Heavy ones are named, and small ones are counted by type."""
    named: dict[str | None, list[LayerOutcome]] = defaultdict(list)
    others: dict[str, int] = defaultdict(int)
    for layer in layers:
        if layer.precision == "float" and layer.is_heavy:
            named[layer.reason].append(layer)
        elif layer.precision == "float":
            others[layer.type] += 1
        elif layer.precision.endswith("-weights") and layer.work_share:
            named["only the weights are stored in integers"].append(layer)
    lines = []
    for reason, group in named.items():
        names = some([layer.name for layer in group], _NAMES_SHOWN)
        share = sum(layer.work_share for layer in group)
        amount = f"{share:.1%} of the work"
        if share < 1 and not all(layer.work_is_whole for layer in group):
            amount = f"at least {amount}" if share else "work that cannot be counted"
        lines.append(f"{names} ({amount}): {reason}")
    if others:
        common = sorted(others.items(), key=lambda type_count: -type_count[1])
        lines.append("weightless: " + some([f"{count} {kind}" for kind, count in common], 6))
    return lines or (["none"] if layers else [])
