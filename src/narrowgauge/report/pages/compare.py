"""The page of a comparison."""

from pathlib import PurePath

from narrowgauge.report import quantities as q
from narrowgauge.report.compare import unmatched_notes
from narrowgauge.report.pages import charts, layers
from narrowgauge.report.pages.page import Page, Tile, Tone
from narrowgauge.results.compare import ComparedModel, Comparison
from narrowgauge.results.evidence import Evidence

_TONES: dict[str, Tone] = {"met": "good", "inconclusive": "good", "keep-float": "bad"}


def comparison_page(result: Comparison, evidence: Evidence) -> Page:
    before, after = result.float_model, result.other_model
    tiles = [
        *layers.score_tiles(result.metrics),
        layers.speed_tile(result.speedup, before.latency_ms, after.latency_ms),
        Tile("Size", q.size(after.size), f"float: {q.size(before.size)}"),
    ]
    if result.sqnr_db is not None:
        tiles.append(Tile("Output SQNR", f"{result.sqnr_db:.1f} dB", f"{result.samples:,} samples"))
    low, high = result.speedup_interval
    return Page(
        kind="compare",
        subject=f"{PurePath(before.model).name} → {PurePath(after.model).name}",
        headline=result.summary,
        verdict="" if result.verdict == "unchecked" else result.verdict,
        tone=_TONES.get(result.verdict, "plain"),
        gauges=layers.gauges(result.metrics, gated=result.threshold is not None),
        tiles=tiles,
        findings=[each.text for each in result.diagnosis],
        next_command=result.next_command,
        charts=layers.layer_charts(result.layers),
        layers=layers.compared_layers(result.layers, evidence.histograms),
        latency=charts.latencies(evidence.latencies, f"Speed-up: {low:.2f} to {high:.2f}×."),
        notes=[
            *unmatched_notes(result),
            *result.notes,
            *(f"{each.name}: {each.caveat}" for each in result.metrics),
        ],
        setting={
            "Float model": _run_on(before),
            "Second model": _run_on(after),
            "Samples": f"{result.samples:,}; {result.layer_samples:,} of them for the layers",
            **({"Holds for": "; ".join(result.holds_for)} if result.holds_for else {}),
        },
    )


def _run_on(model: ComparedModel) -> str:
    threads = f", threads: {model.threads}" if model.threads else ""
    return f"{model.runtime} {model.runtime_version} on {model.device}{threads}"
