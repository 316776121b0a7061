"""The terminal view of a comparison."""

import shutil
import textwrap
from collections.abc import Iterator, Sequence

from narrowgauge.report import quantities as q
from narrowgauge.report.columns import columns
from narrowgauge.results.compare import ComparedLayer, Comparison
from narrowgauge.terminal import printable, some

_WORST, _SLOWEST, _NAMED = 8, 5, 3
_HEADINGS = ("layer", "type", "runs in", "own error", "accumulated", "clipped", "float ms", "ms")


def show_comparison(result: Comparison, every_layer: bool = False) -> str:
    verdict = "" if result.verdict == "unchecked" else f"{result.verdict}: "
    parts = [_wrapped(verdict + result.summary), columns(_facts(result), left=2)]
    if every_layer and result.layers:
        parts.append(_table("Layers", result.layers))
    elif result.layers:
        worst = sorted((each for each in result.layers if each.rank), key=lambda e: e.rank or 0)
        parts.append(_table("Greatest own error", worst[:_WORST]))
        if len(result.layers) > _WORST:
            slowest = sorted(result.layers, key=lambda each: -(each.ms or 0))
            parts.append(_table("Most time", slowest[:_SLOWEST]))
    parts.append("\n".join(map(_wrapped, [*unmatched_notes(result), *result.notes])))
    parts.append("\n".join(_wrapped(each.text, "- ") for each in result.diagnosis))
    if result.next_command:
        parts.append(f"Try next: {printable(result.next_command)}")
    return "\n\n".join(filter(None, parts))


def unmatched_notes(result: Comparison) -> Iterator[str]:
    sides = {"float": result.unmatched.float_model, "second": result.unmatched.other_model}
    for side, names in sides.items():
        if names:
            yield f"Only in the {side} model: {some(map(q.short, names), _NAMED)}."


def _facts(result: Comparison) -> Iterator[tuple[str, str]]:
    before, after = result.float_model, result.other_model
    for metric in result.metrics:
        yield q.score_label(metric.name), f"{q.scores(metric)}: {q.drop(metric)}"
    if result.sqnr_db is not None:
        yield "Output SQNR", f"{result.sqnr_db:.1f} dB"
    low, high = result.speedup_interval
    times = f"{q.number(before.latency_ms)} → {q.number(after.latency_ms)} ms"
    yield "Latency", f"{times}: speed-up {result.speedup:.2f}× ({low:.2f} to {high:.2f})"
    yield "Size", f"{q.size(before.size)} → {q.size(after.size)}"
    yield "Run on", " → ".join(dict.fromkeys(f"{e.runtime} ({e.device})" for e in (before, after)))
    yield "Samples", f"{result.samples:,}; {result.layer_samples:,} for the layers"
    if result.holds_for:
        yield "Holds for", "; ".join(result.holds_for)
    by_name = sum(layer.matched_by == "name" for layer in result.layers)
    yield "Matched", f"{by_name} tensors by name, {len(result.layers) - by_name} by structure"


def _table(title: str, layers: Sequence[ComparedLayer]) -> str:
    rows = [
        (
            q.short(each.name),
            each.type,
            each.precision or q.DASH,
            q.percent(each.own_error),
            q.percent(each.accumulated_error),
            q.share(each.clipped),
            q.milliseconds(each.float_ms),
            q.milliseconds(each.ms),
        )
        for each in layers
    ]
    return f"{title}\n{columns([_HEADINGS, *rows], left=3)}"


def _wrapped(text: str, bullet: str = "") -> str:
    return textwrap.fill(
        printable(text),
        max(shutil.get_terminal_size().columns, 80),
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )
