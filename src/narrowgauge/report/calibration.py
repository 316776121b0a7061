"""Defines what `calibrate` and `apply` return, and builds a calibration's report page."""

from pathlib import Path, PurePath
from typing import Literal

from pydantic import Field

from narrowgauge.document import Document, Record
from narrowgauge.report import layers
from narrowgauge.report import quantities as q
from narrowgauge.report.generation import (
    Generation,
    generation_setting,
    generation_tiles,
    replies_tables,
)
from narrowgauge.report.host import Hosted
from narrowgauge.report.layers import Evidence
from narrowgauge.report.outcomes import (
    MetricOutcome,
    gauges,
    score_tiles,
    speed_tile,
)
from narrowgauge.report.pages import charts
from narrowgauge.report.pages.charts import Axis, Chart, Mark, Series
from narrowgauge.report.pages.page import Cell, Page, Table, Tile, Tone
from narrowgauge.report.writing import Reportable

Verdict = Literal["met", "inconclusive", "keep-float", "missed", "unchecked"]
KEPT = "kept"
"""The precision that is reported for a layer that the model had already quantized."""

_TONES: dict[str, Tone] = {"met": "good", "inconclusive": "good", "unchecked": "plain"}


class IntegerPort(Record):
    """An input or output that holds integers, where real = scale × (stored − zero point)."""

    name: str
    type: str
    scale: float
    zero_point: int


class Footprint(Record):
    """The memory that a model needs on a microcontroller, in bytes."""

    arena_size: int
    """TFLite Micro's tensor arena with its reference kernels. For an Ethos-U, it is before Vela."""
    flash_size: int
    """The size of the model file, without the kernels' code."""
    operators: tuple[str, ...]
    """The operator types that the firmware's resolver must hold."""
    ram_limit: int | None
    flash_limit: int | None


class LayerOutcome(Record):
    """What became of one layer."""

    name: str
    type: str
    precision: str
    """The precision that the plan gives it."""
    executed: str | None
    """The arithmetic that the runtime really used, where its profile shows it."""
    reason: str | None
    """Why it stays in float."""
    work_share: float
    """Its share of the model's multiply-accumulates, from 0 to 1."""
    has_weights: bool
    work_is_whole: bool = True
    """False where its share is a lower bound, as for a loop whose trips the data decides."""

    @property
    def is_heavy(self) -> bool:
        """Say whether it has weights or does multiply-accumulates."""
        return bool(self.work_share or self.has_weights or not self.work_is_whole)


class Attempt(Record):
    """One candidate that the search tried."""

    description: str
    speedup: float | None
    size: int | None
    estimated_drop: float | None
    """The drop in the first metric, on the search samples."""
    output_error: float | None
    failure: str | None
    chosen: bool


class FrontierPoint(Record):
    """An estimate of what another threshold would buy. It is not a verdict."""

    threshold: float
    recipe: str = "float"
    speedup: float | None
    size: int
    drop: float = 0.0
    """The estimated drop in the first metric."""
    checked: Literal[False] = False


class SampleCounts(Record):
    """How the samples were split."""

    calibration: int
    search: int
    holdout: int
    repeated: int
    unreadable: tuple[str, ...]
    holdout_groups: int | None = None
    """The number of independent groups among the held-out samples."""

    def in_groups(self) -> str:
        """Return the words that follow the holdout's size where its samples come in groups."""
        groups = self.holdout_groups
        if not groups or groups >= self.holdout:
            return ""
        return f", in {groups:,} group{'s' if groups > 1 else ''}"


class Setting(Record):
    """The runtime, device and objective that the figures hold for."""

    narrowgauge: str
    runtime: str
    runtime_version: str
    device: str
    threads: int | None
    cpu: str
    platform: str
    objective: Literal["latency", "size"]
    strict: bool
    seed: int
    timed_shapes: dict[str, tuple[int, ...]]


class Exit(Record):
    """One stage of a cascade, with the share of the held-out samples that it answers."""

    name: str
    share: float


class Reuse(Record):
    """The work that was taken, wholly or in part, from earlier runs."""

    run_dir: Path | None = None
    statistics: bool = False
    scores: bool = False
    timings: bool = False


class CalibrationResult(Reportable, Hosted):
    """The result of `calibrate`.

    Its figures are those of the written model or, for `keep-float`, of the closest attempt.
    """

    verdict: Verdict
    summary: str
    model: str
    output: Path | None = None
    plan: Path | None = None
    recipe: str | None = None
    moves: dict[str, str] = Field(default_factory=dict)
    """What each move changed, by the move's name."""

    metric: str | None = None
    """The guarded metric that came nearest to its threshold; `metrics` has them all."""
    threshold: float | None = None
    drop: float | None = None
    drop_bound: float | None = None
    metrics: tuple[MetricOutcome, ...] = ()
    sqnr_db: float | None = None

    speedup: float | None = None
    """The speed-up over the float model in float32. It is None where latency was not measured."""
    speedup_interval: tuple[float, float] | None = None
    speed_confirmed: bool | None = None
    """False where a busy machine, noise or the time budget left the speed-up an estimate."""
    latency_ms: float | None = None
    slowest_ms: float | None = None
    """The latency of a cascade's costliest path. Its `latency_ms` is a mean."""
    exits: tuple[Exit, ...] = ()
    float_latency_ms: float | None = None
    default_precision_latency_ms: float | None = None
    """The float model's latency where the runtime defaults to a narrower type, such as bf16."""
    generation: Generation | None = None
    """The details of a generative model, whose latency is that of a whole request."""
    size: int | None = None
    float_size: int
    footprint: Footprint | None = None
    integer_inputs: tuple[IntegerPort, ...] = ()
    integer_outputs: tuple[IntegerPort, ...] = ()

    integer_share: float | None = None
    """The share of multiply-accumulates in integers, 0 to 1, as executed or else as planned."""
    float16_share: float | None = None
    """The share of multiply-accumulates in float16, on a platform that has it."""
    ran_on: str | None = None
    """What ran where, for a browser, a GPU or an NPU that was not itself at hand."""
    off_device: tuple[str, ...] = ()
    """The operators that the NPU leaves to the CPU, each as its type and name."""
    needs_vnni: bool | None = None
    runtime_operators: tuple[str, ...] = ()
    """The operators that were added and that only this runtime has."""
    unreached: tuple[str, ...] = ()
    """The layers with weights that no calibration sample ran."""
    layers: tuple[LayerOutcome, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    frontier: tuple[FrontierPoint, ...] = ()
    finalists: tuple[Path, ...] = ()
    samples: SampleCounts
    setting: Setting
    holds_for: tuple[str, ...] = ()
    """What the verdict was checked on, such as "batches of 1 and 16"."""
    reused: Reuse = Reuse()
    holdout_used_before: bool = False
    """Whether the run folder knows of an earlier run on this model with these held-out samples."""
    notes: tuple[str, ...] = ()
    next_step: str | None = None
    """The most urgent of the notes, or else what is most useful to do after this verdict."""
    interrupted: bool = False
    seconds: float

    def _page(self, evidence: Evidence) -> Page:
        return _calibration_page(self, evidence)


class ClearedRuns(Document):
    """What `clear_runs` removed."""

    run_dir: Path
    files: int
    size: int


class ApplyResult(Document):
    """The result of `apply`."""

    model: str
    plan: Path
    output: Path
    size: int


def scope_of(result: CalibrationResult) -> list[str]:
    """List what the verdict holds for: the data, the sizes, and what the model needs to run."""
    scope = ["data like the samples", *result.holds_for] if result.metrics else []
    if result.needs_vnni:
        scope.append("x86 CPUs with VNNI")
    if result.runtime_operators:
        scope.append(f"{result.setting.runtime} alone")
    return scope


def path_lines(result: CalibrationResult) -> list[str]:
    """Describe a cascade's exits in one line, and then each in full."""
    if not result.exits:
        return []
    slowest = q.number(result.slowest_ms)
    shares = ", ".join(f"{exit.share:.0%}" for exit in result.exits)
    return [
        f"its stages answer {shares} of the samples; the slowest path takes {slowest} ms",
        *(f"{exit.share:.0%}: {exit.name}" for exit in result.exits),
    ]


def device_rows(result: CalibrationResult) -> dict[str, list[str]]:
    """List what firmware must know: the ports' scales, and the footprint."""
    rows = {
        "Inputs": list(map(_port, result.integer_inputs)),
        "Outputs": list(map(_port, result.integer_outputs)),
    }
    if footprint := result.footprint:
        before = ", before Vela" if result.setting.platform == "ethos-u" else ""
        rows |= {
            "Arena": [_within(footprint.arena_size, footprint.ram_limit) + before],
            "Flash": [_within(footprint.flash_size, footprint.flash_limit) + before],
            "Operators": [", ".join(footprint.operators)],
        }
    return rows


def _port(port: IntegerPort) -> str:
    return f"{port.name}: {port.type}, scale {port.scale:.9g}, zero point {port.zero_point}"


def _within(size: int, limit: int | None) -> str:
    return f"{size:,} bytes" + (f" (limit {limit:,})" if limit else "")


def integer_work(result: CalibrationResult) -> tuple[str, str]:
    """Return the share of the work that is in integers, and whether it is measured or planned."""
    is_whole = all(layer.work_is_whole for layer in result.layers) or not result.integer_share
    executed = any(layer.executed for layer in result.layers)
    figure = f"{'' if is_whole else 'at most '}{result.integer_share or 0:.1%}"
    return figure, "as executed" if executed else "as planned"


def _calibration_page(result: CalibrationResult, evidence: Evidence) -> Page:
    """Build the report page of a calibration."""
    written = f" → {result.output.name}" if result.output else ""
    reasons = {layer.name: layer.reason for layer in result.layers if layer.reason}
    candidates = _candidates(result)
    return Page(
        kind="calibrate",
        subject=PurePath(result.model).name + written,
        headline=result.summary,
        verdict=result.verdict,
        tone=_TONES.get(result.verdict, "bad"),
        gauges=gauges(result.metrics),
        tiles=_tiles(result),
        findings=[finding.text for finding in evidence.findings],
        charts=[*layers.layer_charts(evidence.layers), *([candidates] if candidates else [])],
        tables=[
            *replies_tables(result.generation, evidence.shows_samples),
            *_frontier(result),
            *_attempts(result),
            *([] if evidence.layers else _planned(result)),
        ],
        layers=layers.compared_layers(evidence.layers, evidence.histograms, reasons),
        latency=charts.latencies(evidence.latencies, "The runs that the speed-up is from."),
        notes=[
            *(f"Cascade: {line}." for line in path_lines(result)),
            *dict.fromkeys(filter(None, (result.next_step, *result.notes))),
            *(f"{metric.name}: {metric.caveat}" for metric in result.metrics),
        ],
        setting=_setting(result),
    )


def _tiles(result: CalibrationResult) -> list[Tile]:
    """Build the headline figures at the top of the page."""
    tiles = score_tiles(result.metrics)
    if result.speedup is not None:
        tiles.append(speed_tile(result.speedup, result.float_latency_ms, result.latency_ms))
    tiles += generation_tiles(result.generation)
    if result.size:
        tiles.append(Tile("Size", q.size(result.size), f"float: {q.size(result.float_size)}"))
    if result.float16_share is not None:
        tiles.append(Tile("Float16 work", f"{result.float16_share:.1%}", "as planned"))
    if result.integer_share is not None:
        tiles.append(Tile("Integer work", *integer_work(result)))
    return tiles


def _candidates(result: CalibrationResult) -> Chart | None:
    """Chart each candidate's drop against its gain in speed or size."""
    timed = result.setting.objective == "latency" and any(
        tried_attempt.speedup for tried_attempt in result.attempts
    )
    tried, chosen = list[Mark](), list[Mark]()
    for attempt in result.attempts:
        gain = attempt.speedup if timed else attempt.size and result.float_size / attempt.size
        if gain and attempt.estimated_drop is not None:
            mark = Mark(gain, attempt.estimated_drop, attempt.description)
            (chosen if attempt.chosen else tried).append(mark)
    if not (tried or chosen):
        return None
    series = [
        Series("Threshold", "bar", "--bad", [Mark(None, m.threshold) for m in result.metrics[:1]]),
        Series("Float", "dot", "--ink", [Mark(1, 0, "The float model")]),
        Series("Tried", "dot", "--muted", tried),
        Series("Chosen" if result.output else "Closest", "dot", "--accent", chosen, radius=7),
    ]
    drop = f"Drop in {result.metrics[0].name}" if result.metrics else "Drop"
    axes = Axis("Speed-up" if timed else "Times smaller", "×"), Axis(drop)
    caption = "As estimated on the search samples. Lower and further right is better."
    return Chart("Candidates", caption, series, *axes, height=300)


def _frontier(result: CalibrationResult) -> list[Table]:
    """Build the table of what other thresholds would buy, if there are estimates."""
    rows = [
        [
            Cell(f"{point.threshold:g}", point.threshold),
            Cell(point.recipe),
            Cell(
                f"{point.speedup:.2f}×" if point.speedup else q.DASH,
                point.speedup,
            ),
            Cell(q.size(point.size), point.size),
            Cell(f"{point.drop:.2f}", point.drop),
        ]
        for point in result.frontier
    ]
    headings = ("Threshold", "Recipe", "Speed-up", "Size", "Drop")
    title = "Frontier: what each threshold would buy, not yet checked"
    return [Table(title, headings, rows, text_columns=2)] if rows else []


def _attempts(result: CalibrationResult) -> list[Table]:
    """Build the table of the candidates that were tried, if there were any."""

    def row(attempt: Attempt) -> list[Cell]:
        outcome = ("chosen" if result.output else "closest") if attempt.chosen else attempt.failure
        drop = attempt.estimated_drop
        return [
            Cell(attempt.description),
            Cell(outcome or ""),
            Cell(f"{attempt.speedup:.2f}×" if attempt.speedup else q.DASH, attempt.speedup),
            Cell(q.size(attempt.size), attempt.size),
            Cell(q.DASH if drop is None else f"{drop:.2f}", drop),
        ]

    headings = ("Recipe", "Outcome", "Speed-up", "Size", "Estimated drop")
    rows = [row(attempt) for attempt in result.attempts]
    return [Table("Every candidate", headings, rows, text_columns=2)] if rows else []


def _planned(result: CalibrationResult) -> list[Table]:
    """Build the table of the heavy layers, for a run that did not compare them one by one."""
    rows = [
        [
            *map(Cell, (layer.name, layer.precision, layer.executed or q.DASH, layer.reason or "")),
            Cell(q.share(layer.work_share), 100 * layer.work_share),
        ]
        for layer in result.layers
        if layer.work_share or not layer.work_is_whole
    ]
    headings = ("Layer", "Planned", "Runs in", "In float because", "Work")
    return [Table("Layers", headings, rows, text_columns=4).worst("Work", 10)] if rows else []


def _setting(result: CalibrationResult) -> dict[str, str]:
    """Describe the recipe, the runtime and the samples for the end of the page."""
    setting, samples = result.setting, result.samples
    threads = f", threads: {setting.threads}" if setting.threads else ""
    return {
        **({"Recipe": result.recipe} if result.recipe else {}),
        **{name: "; ".join(lines) for name, lines in device_rows(result).items() if lines},
        **({"Ran on": result.ran_on} if result.ran_on else {}),
        **generation_setting(result.generation),
        "Runtime": f"{setting.runtime} {setting.runtime_version} on {setting.device}{threads}",
        "Target": f"{setting.objective} on the platform {setting.platform}",
        "Samples": f"{samples.calibration:,} calibration, {samples.search:,} search, "
        f"{samples.holdout:,} held out{samples.in_groups()}; seed {setting.seed}",
        **({"Holds for": "; ".join(scope)} if (scope := scope_of(result)) else {}),
        "Time taken": f"{result.seconds:.0f} s",
    }
