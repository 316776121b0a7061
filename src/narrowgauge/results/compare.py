"""The result of `compare`."""

from typing import Literal

from narrowgauge.results.calibrate import MetricOutcome
from narrowgauge.results.document import Record, Reportable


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


class Unmatched(Record):
    """Tensors with no counterpart. Their operators count towards the next matched layer."""

    float_model: tuple[str, ...] = ()
    other_model: tuple[str, ...] = ()


class ComparedModel(Record):
    model: str
    runtime: str
    runtime_version: str
    device: str
    threads: int | None
    size: int
    latency_ms: float
    conversion_ms: float
    """Spent changing types and layouts, by the profile."""
    profiled_ms: float


class Comparison(Reportable):
    verdict: Literal["met", "inconclusive", "keep-float", "unchecked"]
    """Of accuracy alone; `unchecked` without a threshold."""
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
    """In the order in which they run."""
    worst_layers: tuple[str, ...]
    """The names of those with the greatest own error, the worst first."""
    unmatched: Unmatched
    diagnosis: tuple[Finding, ...]
    next_command: str | None

    samples: int
    layer_samples: int
    holds_for: tuple[str, ...] = ()
    """The sizes of the open axes at which the model was checked."""
    notes: tuple[str, ...] = ()
