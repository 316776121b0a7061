"""What a benchmark needs from a loaded model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from narrowgauge.data.shapes import Shapes
from narrowgauge.device.cold_start import ColdStart
from narrowgauge.measure.timing import Timings
from narrowgauge.models.contract import Model
from narrowgauge.options.benchmark import BenchmarkOptions
from narrowgauge.runtimes.contract import Kernel, Runtime, Settings
from narrowgauge.tuning.context import GraphContext


@dataclass(frozen=True)
class Conditions:
    """How one model is to be timed."""

    options: BenchmarkOptions
    hints: GraphContext
    batch: int | None
    requests: int
    """How many runs are in flight at once, for the throughput."""
    scratch: Path


class Subject(Protocol):
    """A model that is loaded, has run once, and has been profiled."""

    short_name: str
    runtime: Runtime
    settings: Settings
    device: str
    shapes: Shapes
    batch: int
    has_real_inputs: bool
    work_varies: bool
    """Whether it does more work for some inputs than for others, as a cascade does."""
    kernels: Sequence[Kernel]
    cold_start: ColdStart

    @property
    def model(self) -> Model: ...

    def time_in_turns(
        self, subjects: Mapping[str, Self], seconds_each: float, iterations: int | None
    ) -> Timings:
        """Time these subjects, which are all of this one's kind and on its machine."""

    def own_figures(self, name: str, timings: Timings) -> Mapping[str, Any]:
        """Return the fields of its row that depend on the kind of model."""
