"""Defines the result of `benchmark`, with its terminal view, its CSV and its report page."""

import csv
import io
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from narrowgauge.document import Record
from narrowgauge.report import quantities as q
from narrowgauge.report.calibration import Exit
from narrowgauge.report.hints import HintOutcome, show_hints
from narrowgauge.report.host import Hosted
from narrowgauge.report.layers import Evidence
from narrowgauge.report.pages import charts
from narrowgauge.report.pages.page import Cell, Page, Table, Tile
from narrowgauge.report.quantities import columns
from narrowgauge.report.writing import Reportable
from narrowgauge.terminal import printable

_SLOWEST = 30
_LONGEST_NAME = 60
_NESTED = {"latency_ms", "speedup", "default_precision", "hints", "profile", "shapes", "exits"}

_OF_GENERATION = ("first_token_ms", "tokens_per_second")

_MOST_TILES = 4
_HEADINGS = ("Model", "Precision", "Median ms", "p90", "p99", "Speed-up", "Samples/s", "Load ms")
_NOISY = "The machine was busy during timing. Trust the ratios more than the times."


class Latency(Record):
    """Statistics of the time of one run, in milliseconds."""

    median: float
    mean: float
    p90: float
    p99: float
    min: float
    max: float
    percentiles: dict[str, float] = Field(default_factory=dict)
    """It holds the percentile that `latency_percentile` asked for, if any."""


class Speedup(Record):
    """How many times as fast as the baseline a model is, with a 99% confidence interval."""

    value: float
    low: float
    high: float
    verdict: Literal["faster", "slower", "no clear difference"]


class LayerTime(Record):
    """The time of one kernel, and the layers that it computes."""

    name: str
    type: str
    implementation: str
    layers: tuple[str, ...]
    precision: str
    device: str
    milliseconds: float


class DefaultPrecision(Record):
    """The timing of the same model when the runtime picks the float type itself."""

    precision: str
    median_ms: float


class TimedModel(Record):
    """The timing of one model on one runtime, with one batch size and thread count."""

    name: str
    model: str
    runtime: str
    runtime_version: str
    device: str
    threads: int | None
    streams: int | None
    precision: str
    """The arithmetic that took the time, with the greatest share first, as in `int8+float32`."""
    inputs: Literal["generated", "real"]
    shapes: dict[str, tuple[int, ...]]
    batch: int
    load_ms: float
    first_inference_ms: float
    peak_memory_mb: float
    warm_up_runs: int
    steady: bool
    iterations: int
    latency_ms: Latency
    requests: int
    throughput: float
    """Samples per second, with `requests` in flight."""
    first_token_ms: float | None = None
    tokens_per_second: float | None = None
    """The decoding rate after the first token.

    Only a generative model has it, or `first_token_ms`.
    """
    exits: tuple[Exit, ...] = ()
    """For a cascade on real inputs: the share of them that each stage answers."""
    slowest_ms: float | None = None
    """For a cascade: the median latency of an input that goes through every stage."""
    speedup: Speedup | None
    """The speed-up over the first model with this batch size."""
    baseline: str | None
    default_precision: DefaultPrecision | None
    hints: tuple[HintOutcome, ...]
    profile: tuple[LayerTime, ...]


class Benchmark(Reportable, Hosted):
    """The result of `benchmark`."""

    cpu: str
    noisy: bool
    models: tuple[TimedModel, ...]

    def _page(self, evidence: Evidence) -> Page:
        models = self.models
        return Page(
            kind="benchmark",
            subject=", ".join(model.name for model in models),
            headline=_headline(self),
            tiles=[
                Tile(model.name, f"{q.number(model.latency_ms.median)} ms", model.precision)
                for model in models[:_MOST_TILES]
            ],
            findings=[f"{comparison}." for comparison in _comparisons(self)],
            charts=list(filter(None, [charts.latencies(evidence.latencies)])),
            tables=[
                Table(
                    "Figures",
                    (*_HEADINGS, "Peak MiB"),
                    [_row(model) for model in models],
                    text_columns=2,
                ),
                *_generation(self),
                *(_hints(model) for model in models if model.hints),
                *(_profile_table(model) for model in models if model.profile),
            ],
            notes=([_NOISY] if self.noisy else []),
            setting={model.name: _setting(model) for model in models},
        )


def show_benchmark(result: Benchmark) -> str:
    """Format each model's setting, one table of latencies, and the speed-ups for a terminal."""
    parts = [printable(f"On {result.on or result.cpu}")]
    for model in result.models:
        parts.append(_details(model))
        parts += [show_hints(model.hints)] if model.hints else []
        parts += [_profile(model)] if model.profile else []
    parts.append(_latencies(result))
    for table in _generation(result):
        parts.append(
            columns([table.headings, *([cell.text for cell in row] for row in table.rows)])
        )
    parts.append("\n".join(map(printable, _comparisons(result))))
    return "\n\n".join(parts).rstrip()


def _comparisons(result: Benchmark) -> Iterator[str]:
    for model in result.models:
        if model.speedup:
            yield f"{model.name} against {model.baseline}: {show_speedup(model.speedup)}"
        if model.exits:
            shares = ", ".join(f"{exit.share:.0%}" for exit in model.exits)
            yield f"The stages of {model.name} answer {shares} of these inputs"
        if model.slowest_ms:
            yield f"The slowest path of {model.name} takes {milliseconds(model.slowest_ms)} ms"


def show_speedup(speedup: Speedup) -> str:
    """Say whether a model is faster, with the ratio and its interval in brackets."""
    figures = (
        f"{speedup.value:.2f}× the speed, 99% interval {speedup.low:.2f} to {speedup.high:.2f}"
    )
    return f"{speedup.verdict} ({figures})"


def milliseconds(value: float) -> str:
    """Format a time with three significant digits below 1 ms, and two decimals above."""
    return f"{value:.3g}" if value < 1 else f"{value:.2f}"


def as_csv(result: Benchmark) -> str:
    """Format the result as CSV, with one row for each timed model and no hints or profile."""
    rows = [_flat(model) for model in result.models]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """Quote a text that starts like a formula, which a spreadsheet would otherwise run."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value


def _flat(model: TimedModel) -> dict[str, object]:
    """Flatten a timed model into the columns of its CSV row."""
    latency = model.latency_ms.model_dump(exclude={"percentiles"})
    latency |= {f"p{key}": value for key, value in model.latency_ms.percentiles.items()}
    return {
        **model.model_dump(exclude={*_NESTED, *_OF_GENERATION, "slowest_ms"}),
        "shapes": _shapes(model),
        **{f"{key}_ms": value for key, value in latency.items()},
        **{f"speedup_{key}": getattr(model.speedup, key, None) for key in Speedup.model_fields},
        **{key: getattr(model, key) for key in _OF_GENERATION if model.first_token_ms},
    }


def _shapes(model: TimedModel) -> str:
    return ",".join(f"{name}[{','.join(map(str, shape))}]" for name, shape in model.shapes.items())


def _details(model: TimedModel) -> str:
    """Describe a model's runtime, inputs and memory in a few lines."""
    counts = (("thread", model.threads), ("stream", model.streams), ("request", model.requests))
    used = [
        f"{count} {noun}{'s' if count > 1 else ''}"
        for noun, count in counts
        if count and (count > 1 or noun == "thread")
    ]
    setting = [f"{model.runtime} {model.runtime_version}", model.device, model.precision, *used]
    lines = [
        model.name,
        f"  {', '.join(setting)}",
        f"  {model.inputs} inputs: {_shapes(model)}",
        f"  load {milliseconds(model.load_ms)} ms, first inference "
        f"{milliseconds(model.first_inference_ms)} ms, peak memory {model.peak_memory_mb:.0f} MiB",
        f"  {'steady' if model.steady else 'still not steady'} after {model.warm_up_runs} runs, "
        f"then {model.iterations} timed",
    ]
    if default := model.default_precision:
        time = milliseconds(default.median_ms)
        lines.append(f"  {time} ms at the runtime's default float type, {default.precision}")
    return "\n".join(map(printable, lines))


def _latencies(result: Benchmark) -> str:
    """Format the table of all models' latencies and throughputs."""
    asked = [f"p{key}" for key in result.models[0].latency_ms.percentiles]
    rows = [["Milliseconds", "median", "mean", "p90", "p99", *asked, "samples/s"]]
    for model in result.models:
        own = model.latency_ms
        times = (own.median, own.mean, own.p90, own.p99, *own.percentiles.values())
        rows.append([model.name, *map(milliseconds, times), f"{model.throughput:.1f}"])
    return columns(rows)


def _profile(model: TimedModel) -> str:
    """Format the table of a model's slowest kernels."""
    total = sum(layer_time.milliseconds for layer_time in model.profile) or 1
    slowest = sorted(model.profile, key=lambda layer_time: -layer_time.milliseconds)
    rows = [
        (
            (layer_time.layers[0] if layer_time.layers else f"({layer_time.name})")[
                -_LONGEST_NAME:
            ],
            layer_time.type,
            layer_time.implementation,
            layer_time.precision,
            layer_time.device,
            f"{layer_time.milliseconds:.3f}",
            f"{layer_time.milliseconds / total:.1%}",
        )
        for layer_time in slowest[:_SLOWEST]
    ]
    table = columns([("Layer", "Type", "Kernel", "Precision", "Device", "ms", "Share"), *rows], 5)
    rest = len(slowest) - _SLOWEST
    return table + (f"\nand {rest} quicker steps, which --json lists" if rest > 0 else "")


def _headline(result: Benchmark) -> str:
    """Sum the result up in one sentence, which names the fastest model."""
    first = result.models[0]
    rivals = [model for model in result.models if model.baseline == first.name and model.speedup]
    best = max(
        rivals,
        key=lambda rival: rival.speedup.value if rival.speedup else 0,
        default=None,
    )
    alone = f"{first.name} takes {q.number(first.latency_ms.median)} ms"
    if best is None or best.speedup is None:
        return f"{alone}, and handles {q.number(first.throughput)} samples a second."
    if best.speedup.verdict != "faster":
        return f"{alone}, and nothing beside it is clearly faster."
    return (
        f"{best.name} takes {q.number(best.latency_ms.median)} ms: "
        f"{best.speedup.value:.2f}× as fast as {first.name}."
    )


def _row(model: TimedModel) -> list[Cell]:
    """Build a model's row in the report's main table."""
    latency, speedup = model.latency_ms, model.speedup.value if model.speedup else 1.0
    rest = (model.throughput, model.load_ms, model.peak_memory_mb)
    return [
        Cell(model.name),
        Cell(model.precision),
        *(Cell(q.number(ms), ms) for ms in (latency.median, latency.p90, latency.p99)),
        Cell(f"{speedup:.2f}×", speedup),
        *(Cell(q.number(figure), figure) for figure in rest),
    ]


def _generation(result: Benchmark) -> list[Table]:
    """Build the table of first-token times and decoding rates, if any model generates."""
    rows = [
        [
            Cell(model.name),
            *(
                Cell(q.number(figure), figure)
                for figure in (model.first_token_ms, model.tokens_per_second)
            ),
        ]
        for model in result.models
        if model.first_token_ms
    ]
    return [Table("Generation", ("Model", "First token ms", "Tokens/s"), rows)] if rows else []


def _hints(model: TimedModel) -> Table:
    rows = [
        [*map(Cell, (hint.layer, hint.requested, hint.actual, hint.status))] for hint in model.hints
    ]
    return Table(f"Hints of {model.name}", ("Layer", "Requested", "Actual", "Status"), rows, 4)


def _profile_table(model: TimedModel) -> Table:
    rows = [
        [
            *map(
                Cell,
                (
                    ", ".join(layer_time.layers) or layer_time.name,
                    layer_time.type,
                    layer_time.implementation,
                    layer_time.precision,
                ),
            ),
            Cell(q.milliseconds(layer_time.milliseconds), layer_time.milliseconds),
        ]
        for layer_time in sorted(model.profile, key=lambda kernel: -kernel.milliseconds)
    ]
    return Table(f"Layers of {model.name}", ("Layer", "Type", "Kernel", "Runs in", "ms"), rows, 4)


def _setting(model: TimedModel) -> str:
    """Describe in one line what a model was timed on."""
    shapes = ", ".join(f"{name} {list(shape)}" for name, shape in model.shapes.items())
    return (
        f"{model.runtime} {model.runtime_version} on {model.device}, "
        f"threads: {model.threads or 'default'}; "
        f"{model.iterations:,} runs on {model.inputs} inputs: {shapes}"
    )
