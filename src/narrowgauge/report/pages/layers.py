"""The parts that the pages of `compare` and `calibrate` share."""

from collections.abc import Mapping, Sequence

from narrowgauge.report import quantities as q
from narrowgauge.report.pages import charts
from narrowgauge.report.pages.page import Cell, Chart, Colouring, Gauge, Layers, Table, Tile
from narrowgauge.results.calibrate import MetricOutcome
from narrowgauge.results.compare import ComparedLayer
from narrowgauge.results.evidence import Histogram

_HEADINGS = ("Layer", "Type", "Runs in", "Own error", "Accumulated", "Clipped", "Float ms", "ms")


def gauges(metrics: Sequence[MetricOutcome], gated: bool = True) -> list[Gauge]:
    return [
        Gauge(
            each.name,
            q.unit(each),
            each.drop,
            each.drop_bound,
            each.threshold if gated else None,
        )
        for each in metrics
    ]


def score_tiles(metrics: Sequence[MetricOutcome]) -> list[Tile]:
    return [
        Tile(q.score_label(m.name), q.score(m.score), f"float: {q.score(m.float_score)}")
        for m in metrics
    ]


def speed_tile(speedup: float, before_ms: float | None, after_ms: float | None) -> Tile:
    return Tile("Speed-up", f"{speedup:.2f}×", f"{q.number(before_ms)} → {q.number(after_ms)} ms")


def layer_charts(layers: Sequence[ComparedLayer]) -> list[Chart]:
    timed = [charts.time_by_layer(layers)] if any(each.ms for each in layers) else []
    return [charts.error_by_layer(layers), *timed] if layers else []


def compared_layers(
    layers: Sequence[ComparedLayer],
    histograms: Mapping[int, Histogram],
    reasons: Mapping[str, str] | None = None,
) -> Layers | None:
    if not layers:
        return None
    errors, times = [each.own_error for each in layers], [each.ms for each in layers]
    precisions = [each.precision for each in layers]
    return Layers(
        table=Table("Layers", _HEADINGS, [_row(each) for each in layers], text_columns=3),
        ranked_by="Own error",
        inputs=[each.inputs for each in layers],
        colourings=[
            Colouring("Error", errors, [q.percent(each) for each in errors]),
            Colouring("Precision", precisions, [each or "" for each in precisions]),
            Colouring("Time", times, [f"{q.milliseconds(each)} ms" for each in times]),
        ],
        details=[_details(each, (reasons or {}).get(each.name)) for each in layers],
        histograms=histograms,
        ranges={at: each.range for at, each in enumerate(layers) if each.range},
    )


def _row(layer: ComparedLayer) -> list[Cell]:
    clipped = None if layer.clipped is None else 100 * layer.clipped
    return [
        Cell(layer.name),
        Cell(layer.type),
        Cell(layer.precision or q.DASH),
        *(
            Cell(q.percent(each), each)
            for each in (layer.own_error, layer.accumulated_error, clipped)
        ),
        *(Cell(q.milliseconds(each), each) for each in (layer.float_ms, layer.ms)),
    ]


def _details(layer: ComparedLayer, reason: str | None) -> dict[str, str]:
    def span(ends: tuple[float, float] | None) -> str | None:
        return ends and f"{ends[0]:.3g} to {ends[1]:.3g}"

    found = {
        "Values": span(layer.seen),
        "Range": span(layer.range),
        "Rounded to zero": q.share(layer.zeroed) if layer.zeroed else None,
        "Conversions": f"{q.milliseconds(layer.conversion_ms)} ms" if layer.conversion_ms else None,
        "Matched by": layer.matched_by,
        "In float because": reason or ("the runtime declined INT8" if layer.fell_back else None),
        "Channels": "rescaled; the next layers undo it" if layer.rescaled else None,
        "Operators": ", ".join(layer.operators) if len(layer.operators) > 1 else None,
    }
    return {name: text for name, text in found.items() if text}
