"""The page of a calibration."""

from pathlib import PurePath

from narrowgauge.report import quantities as q
from narrowgauge.report.device import device_rows
from narrowgauge.report.pages import charts, layers
from narrowgauge.report.pages.page import Cell, Page, Table, Tile, Tone
from narrowgauge.results.calibrate import Attempt, CalibrationResult
from narrowgauge.results.evidence import Evidence

_TONES: dict[str, Tone] = {"met": "good", "inconclusive": "good", "unchecked": "plain"}


def calibration_page(result: CalibrationResult, evidence: Evidence) -> Page:
    written = f" → {result.output.name}" if result.output else ""
    reasons = {each.name: each.reason for each in result.layers if each.reason}
    candidates = charts.candidates(result)
    return Page(
        kind="calibrate",
        subject=PurePath(result.model).name + written,
        headline=result.summary,
        verdict=result.verdict,
        tone=_TONES.get(result.verdict, "bad"),
        gauges=layers.gauges(result.metrics),
        tiles=_tiles(result),
        findings=[each.text for each in evidence.findings],
        charts=[*layers.layer_charts(evidence.layers), *([candidates] if candidates else [])],
        tables=[*_attempts(result), *([] if evidence.layers else _planned(result))],
        layers=layers.compared_layers(evidence.layers, evidence.histograms, reasons),
        latency=charts.latencies(evidence.latencies, "Timed anew for this report."),
        notes=[*result.notes, *(f"{each.name}: {each.caveat}" for each in result.metrics)],
        setting=_setting(result),
    )


def _tiles(result: CalibrationResult) -> list[Tile]:
    tiles = layers.score_tiles(result.metrics)
    if result.speedup is not None:
        tiles.append(layers.speed_tile(result.speedup, result.float_latency_ms, result.latency_ms))
    if result.size:
        tiles.append(Tile("Size", q.size(result.size), f"float: {q.size(result.float_size)}"))
    if result.integer_share is not None:
        tiles.append(Tile("Integer work", *q.integer_work(result)))
    return tiles


def _attempts(result: CalibrationResult) -> list[Table]:
    def row(each: Attempt) -> list[Cell]:
        outcome = ("chosen" if result.output else "closest") if each.chosen else each.failure
        drop = each.estimated_drop
        return [
            Cell(each.description),
            Cell(outcome or ""),
            Cell(f"{each.speedup:.2f}×" if each.speedup else q.DASH, each.speedup),
            Cell(q.size(each.size), each.size),
            Cell(q.DASH if drop is None else f"{drop:.2f}", drop),
        ]

    headings = ("Recipe", "Outcome", "Speed-up", "Size", "Estimated drop")
    rows = [row(each) for each in result.attempts]
    return [Table("Every candidate", headings, rows, text_columns=2)] if rows else []


def _planned(result: CalibrationResult) -> list[Table]:
    """The layers that do the work, where they were not compared one by one."""
    rows = [
        [
            *map(Cell, (each.name, each.precision, each.executed or q.DASH, each.reason or "")),
            Cell(q.share(each.work_share), 100 * each.work_share),
        ]
        for each in result.layers
        if each.work_share or not each.work_is_whole
    ]
    headings = ("Layer", "Planned", "Runs in", "In float because", "Work")
    return [Table("Layers", headings, rows, text_columns=4).worst("Work", 10)] if rows else []


def _setting(result: CalibrationResult) -> dict[str, str]:
    setting, samples = result.setting, result.samples
    threads = f", threads: {setting.threads}" if setting.threads else ""
    return {
        **({"Recipe": result.recipe} if result.recipe else {}),
        **{name: "; ".join(lines) for name, lines in device_rows(result).items() if lines},
        "Runtime": f"{setting.runtime} {setting.runtime_version} on {setting.device}{threads}",
        "Target": f"{setting.objective} on the platform {setting.platform}",
        "Samples": f"{samples.calibration:,} calibration, {samples.search:,} search, "
        f"{samples.holdout:,} held out{samples.in_groups()}; seed {setting.seed}",
        **({"Holds for": "; ".join(result.holds_for)} if result.holds_for else {}),
        "Time taken": f"{result.seconds:.0f} s",
    }
