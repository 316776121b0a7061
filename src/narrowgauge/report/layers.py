"""Compared layers, and the parts that the pages of `compare` and `calibrate` draw of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report import quantities as q
from narrowgauge.report.pages.charts import Axis, Chart, Mark, Series, around
from narrowgauge.report.pages.page import Cell, Colouring, Gallery, Histogram, Layers, Table

_AXIS = Axis("Layers, in running order")
_HEADINGS = ("Layer", "Type", "Runs in", "Own error", "Accumulated", "Clipped", "Float ms", "ms")


class ComparedLayer(Record):
    """The float model's operators from one matched tensor to the next. None is not measured."""

    name: str
    type: str
    operators: tuple[str, ...]
    inputs: tuple[int, ...]
    """The layers that it reads, by position."""
    tensor: str
    other_tensor: str | None = None
    matched_by: Literal["name", "structure"] | None = None
    rescaled: bool = False
    """Its channels carry factors that the next layers undo. The errors leave those out."""

    rank: int | None = None
    """1 has the greatest own error."""
    own_error: float | None = None
    """Against the float layer given the same inputs: RMS error in percent of the RMS signal."""
    accumulated_error: float | None = None
    """Against the float model's tensor, in the same unit."""
    clipped: float | None = None
    """The share of its values outside `range`, from 0 to 1."""
    zeroed: float | None = None
    """The share of its nonzero values that are less than half a step."""
    range: tuple[float, float] | None = None
    """What its integers can hold."""
    seen: tuple[float, float] | None = None
    """The extremes of its values before rounding, masks such as −1e9 left out."""

    marked_integer: bool = False
    """Whether the file means it to run in integers."""
    precision: str | None = None
    """The arithmetic that the runtime really used."""
    float_ms: float | None = None
    ms: float | None = None
    """With its conversions."""
    conversion_ms: float = 0.0

    @property
    def fell_back(self) -> bool:
        return self.marked_integer and "float" in (self.precision or "")


class Finding(Record):
    kind: Literal[
        "not-finite",
        "clipping",
        "coarse-range",
        "layer-error",
        "spread-error",
        "float-fallback",
        "conversions",
        "slow-layers",
        "sound",
    ]
    text: str
    layers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Evidence:
    """What a report draws beyond a result's own figures. It is too bulky for the JSON."""

    layers: Sequence[ComparedLayer] = ()
    histograms: Mapping[int, Histogram] = field(default_factory=dict)
    """By the layer's position."""
    findings: Sequence[Finding] = ()
    latencies: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The milliseconds of each run."""
    galleries: Sequence[Gallery] = ()
    notes: Sequence[str] = ()
    shows_samples: bool = False


def by_own_error(layers: Sequence[ComparedLayer]) -> list[ComparedLayer]:
    """The worst first, without those whose own error was not measured."""
    return sorted((each for each in layers if each.rank), key=lambda each: each.rank or 0)


def layer_charts(layers: Sequence[ComparedLayer]) -> list[Chart]:
    """The errors in running order, and the times too where a profile gave any."""
    timed = [_time_chart(layers)] if any(each.ms for each in layers) else []
    return [_error_chart(layers), *timed] if layers else []


def _error_chart(layers: Sequence[ComparedLayer]) -> Chart:
    own, accumulated = [], []
    for at, each in enumerate(layers):
        errors = f"own {q.percent(each.own_error)}, accumulated {q.percent(each.accumulated_error)}"
        own.append(Mark(around(at), (0, each.own_error or 0), f"{q.short(each.name)}: {errors}"))
        accumulated += [Mark(at, each.accumulated_error)] * (each.accumulated_error is not None)
    series = (
        Series("Own", "bar", "--hot", own),
        Series("Accumulated", "line", "--muted", accumulated),
    )
    caption = "RMS error as a share of the signal. Own error is what a layer adds by itself."
    errors_axis = Axis(suffix="%", most=150)
    return Chart(
        "Where the accuracy went", caption, series, _AXIS, errors_axis, selects_layers=True
    )


def _time_chart(layers: Sequence[ComparedLayer]) -> Chart:
    integers, floats, before = list[Mark](), list[Mark](), list[Mark]()
    for at, each in enumerate(layers):
        times = f"{q.milliseconds(each.float_ms)} → {q.milliseconds(each.ms)} ms"
        text = f"{q.short(each.name)}: {times}, {each.precision or 'fused'}"
        bars = integers if each.precision in ("int8", "int16") else floats
        bars += [Mark(around(at), (0, each.ms), text)] if each.ms else []
        before += [Mark(around(at), each.float_ms, text)] if each.float_ms else []
    series = [
        Series("Runs in INT8", "bar", "--int8", integers),
        Series("Runs in float", "bar", "--float", floats),
        Series("Float model", "bar", "--ink", before),
    ]
    caption = "Each layer with its conversions, from the runtime's profile."
    return Chart(
        "Where the time went", caption, series, _AXIS, Axis("", " ms"), selects_layers=True
    )


def compared_layers(
    layers: Sequence[ComparedLayer],
    histograms: Mapping[int, Histogram],
    reasons: Mapping[str, str] | None = None,
) -> Layers | None:
    """A page's table and graph. `reasons` says, by a layer's name, why it stayed in float."""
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


def layers_text(title: str, layers: Sequence[ComparedLayer]) -> str:
    """The page's table for the terminal, where long names are shortened."""
    rows = [[q.short(each.name), *(cell.text for cell in _row(each)[1:])] for each in layers]
    return f"{title}\n{q.columns([[each.lower() for each in _HEADINGS], *rows], left=3)}"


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
