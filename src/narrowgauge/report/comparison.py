"""Defines the result of `compare`, with its terminal view and its report page."""

import shutil
import textwrap
from collections.abc import Iterator
from pathlib import PurePath
from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report import layers
from narrowgauge.report import quantities as q
from narrowgauge.report.generation import (
    Generation,
    generation_rows,
    generation_setting,
    generation_tiles,
    replies_tables,
)
from narrowgauge.report.host import Hosted
from narrowgauge.report.layers import ComparedLayer, Evidence, Finding, by_own_error, layers_text
from narrowgauge.report.outcomes import (
    MetricOutcome,
    drop_text,
    gauges,
    score_tiles,
    scores_text,
    speed_tile,
)
from narrowgauge.report.pages import charts
from narrowgauge.report.pages.page import Page, Tile, Tone
from narrowgauge.report.quantities import columns
from narrowgauge.report.writing import Reportable
from narrowgauge.terminal import printable, some

_WORST, _SLOWEST, _NAMED = 8, 5, 3
_TONES: dict[str, Tone] = {"met": "good", "inconclusive": "good", "keep-float": "bad"}


class Unmatched(Record):
    """The tensors that only one model has. Their operators count towards the next matched layer."""

    float_model: tuple[str, ...] = ()
    other_model: tuple[str, ...] = ()


class ComparedModel(Record):
    """The runtime, size and latency of one of the two models."""

    model: str
    runtime: str
    runtime_version: str
    device: str
    threads: int | None
    size: int
    latency_ms: float
    conversion_ms: float
    """The time spent changing types and layouts, according to the profile."""
    profiled_ms: float


class Comparison(Reportable, Hosted):
    """The result of `compare`."""

    verdict: Literal["met", "inconclusive", "keep-float", "unchecked"]
    """The verdict on accuracy alone. It is `unchecked` where no threshold was given."""
    summary: str
    float_model: ComparedModel
    other_model: ComparedModel

    metric: str
    threshold: float | None
    drop: float
    drop_bound: float
    metrics: tuple[MetricOutcome, ...]
    sqnr_db: float | None
    speedup: float
    speedup_interval: tuple[float, float]

    layers: tuple[ComparedLayer, ...]
    """The matched layers, in running order."""
    worst_layers: tuple[str, ...]
    """The names of the layers with the greatest own error, the worst first."""
    unmatched: Unmatched
    diagnosis: tuple[Finding, ...]
    next_command: str | None

    samples: int
    layer_samples: int
    holds_for: tuple[str, ...] = ()
    """The sizes of the open axes at which the model was checked."""
    generation: Generation | None = None
    """The details of generative models, whose latency is that of a whole request."""
    notes: tuple[str, ...] = ()

    def _page(self, evidence: Evidence) -> Page:
        before, after = self.float_model, self.other_model
        tiles = [
            *score_tiles(self.metrics),
            speed_tile(self.speedup, before.latency_ms, after.latency_ms),
            *generation_tiles(self.generation),
            Tile("Size", q.size(after.size), f"float: {q.size(before.size)}"),
        ]
        if self.sqnr_db is not None:
            tiles.append(Tile("Output SQNR", f"{self.sqnr_db:.1f} dB", f"{self.samples:,} samples"))
        low, high = self.speedup_interval
        return Page(
            kind="compare",
            subject=f"{PurePath(before.model).name} → {PurePath(after.model).name}",
            headline=self.summary,
            verdict="" if self.verdict == "unchecked" else self.verdict,
            tone=_TONES.get(self.verdict, "plain"),
            gauges=gauges(self.metrics, gated=self.threshold is not None),
            tiles=tiles,
            findings=[finding.text for finding in self.diagnosis],
            next_command=self.next_command,
            charts=layers.layer_charts(self.layers),
            tables=replies_tables(self.generation, evidence.shows_samples),
            layers=layers.compared_layers(self.layers, evidence.histograms),
            latency=charts.latencies(evidence.latencies, f"Speed-up: {low:.2f} to {high:.2f}×."),
            notes=[*_notes(self), *(f"{metric.name}: {metric.caveat}" for metric in self.metrics)],
            setting={
                "Float model": _run_on(before),
                "Second model": _run_on(after),
                "Samples": f"{self.samples:,}"
                + (
                    f"; {self.layer_samples:,} of them for the layers" if self.layer_samples else ""
                ),
                **generation_setting(self.generation),
                **({"Holds for": "; ".join(self.holds_for)} if self.holds_for else {}),
            },
        )


def show_comparison(result: Comparison, every_layer: bool = False) -> str:
    """Format the result for a terminal. Without `every_layer`, list only the worst and slowest."""
    verdict = "" if result.verdict == "unchecked" else f"{result.verdict}: "
    parts = [_wrapped(verdict + result.summary), columns(_facts(result), left=2)]
    if every_layer and result.layers:
        parts.append(layers_text("Layers", result.layers))
    elif result.layers:
        parts.append(layers_text("Greatest own error", by_own_error(result.layers)[:_WORST]))
        if len(result.layers) > _WORST:
            slowest = sorted(result.layers, key=lambda compared_layer: -(compared_layer.ms or 0))
            parts.append(layers_text("Most time", slowest[:_SLOWEST]))
    parts.append("\n".join(map(_wrapped, _notes(result))))
    parts.append("\n".join(_wrapped(finding.text, "- ") for finding in result.diagnosis))
    if result.next_command:
        parts.append(f"Try next: {printable(result.next_command)}")
    return "\n\n".join(filter(None, parts))


def _notes(result: Comparison) -> Iterator[str]:
    """Yield the result's notes, after one on the tensors that could not be matched."""
    sides = {"float": result.unmatched.float_model, "second": result.unmatched.other_model}
    for side, names in sides.items():
        if names:
            yield f"Only in the {side} model: {some(map(q.short, names), _NAMED)}."
    yield from result.notes


def _facts(result: Comparison) -> Iterator[tuple[str, str]]:
    """Yield the name and text of each main figure."""
    before, after = result.float_model, result.other_model
    for metric in result.metrics:
        yield q.score_label(metric.name), f"{scores_text(metric)}: {drop_text(metric)}"
    if result.sqnr_db is not None:
        yield "Output SQNR", f"{result.sqnr_db:.1f} dB"
    low, high = result.speedup_interval
    times = f"{q.number(before.latency_ms)} → {q.number(after.latency_ms)} ms"
    yield "Latency", f"{times}: speed-up {result.speedup:.2f}× ({low:.2f} to {high:.2f})"
    for label, lines in generation_rows(result.generation).items():
        yield from zip([label, *[""] * len(lines)], lines, strict=False)
    yield "Size", f"{q.size(before.size)} → {q.size(after.size)}"
    yield (
        "Run on",
        " → ".join(dict.fromkeys(f"{side.runtime} ({side.device})" for side in (before, after))),
    )
    if result.on:
        yield "", str(result.on)
    yield (
        "Samples",
        f"{result.samples:,}"
        + (f"; {result.layer_samples:,} for the layers" if result.layer_samples else ""),
    )
    if result.holds_for:
        yield "Holds for", "; ".join(result.holds_for)
    by_name = sum(layer.matched_by == "name" for layer in result.layers)
    if result.generation is None:
        yield "Matched", f"{by_name} tensors by name, {len(result.layers) - by_name} by structure"


def _wrapped(text: str, bullet: str = "") -> str:
    """Wrap a paragraph to the terminal's width, indented under its bullet."""
    return textwrap.fill(
        printable(text),
        max(shutil.get_terminal_size().columns, 80),
        initial_indent=bullet,
        subsequent_indent=" " * len(bullet),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _run_on(model: ComparedModel) -> str:
    threads = f", threads: {model.threads}" if model.threads else ""
    return f"{model.runtime} {model.runtime_version} on {model.device}{threads}"
