"""Defines a compared layer, and draws such layers for the pages of `compare` and `calibrate`."""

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
    """The float model's operators between two matched tensors. None means not measured."""

    name: str
    type: str
    operators: tuple[str, ...]
    inputs: tuple[int, ...]
    """The positions of the layers that it reads."""
    tensor: str
    other_tensor: str | None = None
    matched_by: Literal["name", "structure"] | None = None
    rescaled: bool = False
    """Whether its channels carry factors that the next layers undo. The errors leave those out."""

    rank: int | None = None
    """Its place by own error, where 1 is the worst."""
    own_error: float | None = None
    """Its RMS error in percent of the RMS signal, beside the float layer on the same inputs."""
    accumulated_error: float | None = None
    """Its error beside the float model's tensor, in the same unit."""
    clipped: float | None = None
    """The share of its values outside `range`, from 0 to 1."""
    zeroed: float | None = None
    """The share of its nonzero values that are less than half a step."""
    range: tuple[float, float] | None = None
    """The real values that its integers can hold."""
    seen: tuple[float, float] | None = None
    """The extremes of its values before rounding, without masks such as −1e9."""

    marked_integer: bool = False
    """Whether the file means it to run in integers."""
    precision: str | None = None
    """The arithmetic that the runtime really used."""
    float_ms: float | None = None
    ms: float | None = None
    """Its time, with its conversions."""
    conversion_ms: float = 0.0

    @property
    def fell_back(self) -> bool:
        return self.marked_integer and "float" in (self.precision or "")


class Finding(Record):
    """One problem that `compare` found, and the layers that it concerns."""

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
    """The histogram of each layer's values, by the layer's position."""
    findings: Sequence[Finding] = ()
    latencies: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The milliseconds of each run, by model."""
    galleries: Sequence[Gallery] = ()
    notes: Sequence[str] = ()
    shows_samples: bool = False


def by_own_error(layers: Sequence[ComparedLayer]) -> list[ComparedLayer]:
    """Sort the layers with the worst own error first, without those that were not measured."""
    return sorted(
        (layer for layer in layers if layer.rank),
        key=lambda compared_layer: compared_layer.rank or 0,
    )


def layer_charts(layers: Sequence[ComparedLayer]) -> list[Chart]:
    """Chart the errors in running order, and the times too where a profile gave any."""
    timed = [_time_chart(layers)] if any(layer.ms for layer in layers) else []
    return [_error_chart(layers), *timed] if layers else []


def _error_chart(layers: Sequence[ComparedLayer]) -> Chart:
    """Chart each layer's own error as a bar, and the accumulated error as a line."""
    own, accumulated = [], []
    for position, layer in enumerate(layers):
        errors = (
            f"own {q.percent(layer.own_error)}, accumulated {q.percent(layer.accumulated_error)}"
        )
        own.append(
            Mark(around(position), (0, layer.own_error or 0), f"{q.short(layer.name)}: {errors}")
        )
        accumulated += (
            [Mark(position, layer.accumulated_error)] if layer.accumulated_error is not None else []
        )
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
    """Chart each layer's time, coloured by precision, beside the float model's."""
    integers, floats, before = list[Mark](), list[Mark](), list[Mark]()
    for position, layer in enumerate(layers):
        times = f"{q.milliseconds(layer.float_ms)} → {q.milliseconds(layer.ms)} ms"
        text = f"{q.short(layer.name)}: {times}, {layer.precision or 'fused'}"
        bars = integers if layer.precision in ("int8", "int16") else floats
        bars += [Mark(around(position), (0, layer.ms), text)] if layer.ms else []
        before += [Mark(around(position), layer.float_ms, text)] if layer.float_ms else []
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
    """Build a page's table and graph. `reasons` says, by name, why a layer stayed in float."""
    if not layers:
        return None
    errors, times = [layer.own_error for layer in layers], [layer.ms for layer in layers]
    precisions = [layer.precision for layer in layers]
    return Layers(
        table=Table("Layers", _HEADINGS, [_row(layer) for layer in layers], text_columns=3),
        ranked_by="Own error",
        inputs=[layer.inputs for layer in layers],
        colourings=[
            Colouring("Error", errors, [q.percent(error) for error in errors]),
            Colouring("Precision", precisions, [precision or "" for precision in precisions]),
            Colouring("Time", times, [f"{q.milliseconds(time)} ms" for time in times]),
        ],
        details=[_details(layer, (reasons or {}).get(layer.name)) for layer in layers],
        histograms=histograms,
        ranges={position: layer.range for position, layer in enumerate(layers) if layer.range},
    )


def layers_text(title: str, layers: Sequence[ComparedLayer]) -> str:
    """Format the page's table of layers for a terminal, with long names shortened."""
    rows = [[q.short(layer.name), *(cell.text for cell in _row(layer)[1:])] for layer in layers]
    return f"{title}\n{q.columns([[heading.lower() for heading in _HEADINGS], *rows], left=3)}"


def _row(layer: ComparedLayer) -> list[Cell]:
    clipped = None if layer.clipped is None else 100 * layer.clipped
    return [
        Cell(layer.name),
        Cell(layer.type),
        Cell(layer.precision or q.DASH),
        *(
            Cell(q.percent(percentage), percentage)
            for percentage in (layer.own_error, layer.accumulated_error, clipped)
        ),
        *(Cell(q.milliseconds(ms), ms) for ms in (layer.float_ms, layer.ms)),
    ]


def _details(layer: ComparedLayer, reason: str | None) -> dict[str, str]:
    """Collect the facts that the page shows when a layer is selected."""

    def span(ends: tuple[float, float] | None) -> str | None:
        return ends and f"{ends[0]:.3g} to {ends[1]:.3g}"

    facts = {
        "Values": span(layer.seen),
        "Range": span(layer.range),
        "Rounded to zero": q.share(layer.zeroed) if layer.zeroed else None,
        "Conversions": f"{q.milliseconds(layer.conversion_ms)} ms" if layer.conversion_ms else None,
        "Matched by": layer.matched_by,
        "In float because": reason or ("the runtime declined INT8" if layer.fell_back else None),
        "Channels": "rescaled; the next layers undo it" if layer.rescaled else None,
        "Operators": ", ".join(layer.operators) if len(layer.operators) > 1 else None,
    }
    return {name: text for name, text in facts.items() if text}
