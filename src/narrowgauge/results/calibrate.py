"""What `calibrate` and `apply` return."""

from pathlib import Path
from typing import Literal

from narrowgauge.results.device import Footprint, IntegerPort
from narrowgauge.results.document import Document, Record, Reportable

Verdict = Literal["met", "inconclusive", "keep-float", "missed", "unchecked"]


class MetricOutcome(Record):
    """One guarded metric, on the held-out samples."""

    name: str
    unit: Literal["points", "percent"]
    threshold: float
    float_score: float
    score: float | None
    """None where the outputs were not finite."""
    drop: float
    drop_bound: float
    standard_error: float
    samples_to_settle: int | None
    caveat: str


class LayerOutcome(Record):
    name: str
    type: str
    precision: str
    """As planned."""
    executed: str | None
    """The arithmetic that the runtime really used, where its profile shows it."""
    reason: str | None
    """Why it is in float."""
    work_share: float
    """Of the model's multiply-accumulates."""
    has_weights: bool
    work_is_whole: bool = True
    """False where its share is a lower bound, as for a loop whose trips the data decides."""

    @property
    def is_heavy(self) -> bool:
        """Whether it has weights or does multiply-accumulates."""
        return bool(self.work_share or self.has_weights or not self.work_is_whole)


class Attempt(Record):
    """A candidate, as the search saw it."""

    description: str
    speedup: float | None
    size: int | None
    estimated_drop: float | None
    """In the first metric, on the search samples."""
    output_error: float | None
    failure: str | None
    chosen: bool


class SampleCounts(Record):
    calibration: int
    search: int
    holdout: int
    repeated: int
    unreadable: tuple[str, ...]
    holdout_groups: int | None = None
    """Independent groups among the held-out samples."""

    def in_groups(self) -> str:
        """What follows the count of held-out samples, where some are not independent."""
        groups = self.holdout_groups
        if not groups or groups >= self.holdout:
            return ""
        return f", in {groups:,} group{'s' if groups > 1 else ''}"


class Setting(Record):
    """What the figures hold for."""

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


class Reuse(Record):
    """What was taken, wholly or in part, from earlier runs."""

    run_dir: Path | None = None
    statistics: bool = False
    scores: bool = False
    timings: bool = False


class CalibrationResult(Reportable):
    """The figures are those of the written file or, for `keep-float`, of the closest attempt."""

    verdict: Verdict
    summary: str
    model: str
    output: Path | None = None
    plan: Path | None = None
    recipe: str | None = None

    metric: str | None = None
    """The guarded metric that came nearest to its threshold; `metrics` has them all."""
    threshold: float | None = None
    drop: float | None = None
    drop_bound: float | None = None
    metrics: tuple[MetricOutcome, ...] = ()
    sqnr_db: float | None = None

    speedup: float | None = None
    """Against the float model in f32. None where latency was not measured."""
    speedup_interval: tuple[float, float] | None = None
    latency_ms: float | None = None
    float_latency_ms: float | None = None
    default_precision_latency_ms: float | None = None
    """The float model's, where the runtime by default uses a narrower type such as bf16."""
    size: int | None = None
    float_size: int
    footprint: Footprint | None = None
    integer_inputs: tuple[IntegerPort, ...] = ()
    integer_outputs: tuple[IntegerPort, ...] = ()

    integer_share: float | None = None
    """Of the multiply-accumulates, from 0 to 1, as executed, or else as planned."""
    needs_vnni: bool | None = None
    layers: tuple[LayerOutcome, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    finalists: tuple[Path, ...] = ()
    samples: SampleCounts
    setting: Setting
    holds_for: tuple[str, ...] = ()
    """What the verdict was checked on, such as "batches of 1 and 16"."""
    reused: Reuse = Reuse()
    holdout_used_before: bool = False
    """By an earlier run on this model and these samples, as far as the run folder knows."""
    notes: tuple[str, ...] = ()
    interrupted: bool = False
    seconds: float


class ClearedRuns(Document):
    run_dir: Path
    files: int
    size: int


class ApplyResult(Document):
    model: str
    plan: Path
    output: Path
    size: int
