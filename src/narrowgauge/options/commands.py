"""The options of `compare`, `evaluate`, `apply`, `inspect` and `extract`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.options.base import Flag
from narrowgauge.options.groups import (
    BATCH_FLAG,
    DATA_FLAG,
    SCHEDULER_FLAG,
    SHAPE_HELP,
    CheckerOptions,
    Data,
    DataOptions,
    Indices,
    MetricOptions,
    ModelOptions,
    ReportOptions,
    RunningOptions,
    RuntimeOptions,
    SampleReportOptions,
    ShapeSpec,
    WritingOptions,
)
from narrowgauge.options.parsing import check_counts, check_threshold


@dataclass(frozen=True, kw_only=True, eq=False)
class CompareOptions(ModelOptions, RunningOptions, SampleReportOptions):
    """The options of one comparison."""

    float_model: PathLike = field(kw_only=False)
    other_model: PathLike = field(kw_only=False)
    data: Annotated[Data | None, DATA_FLAG] = field(default=None, kw_only=False)
    threshold: Annotated[
        float | None, Flag("Exit with 1 if the drop is greater than this.", kind=float)
    ] = None
    strict: Annotated[bool, Flag("Hold the drop's 95% bound to the threshold.", kind=bool)] = False
    shape: Annotated[ShapeSpec | None, Flag(SHAPE_HELP)] = None
    batch_size: Annotated[int | None, BATCH_FLAG] = None
    layer_samples: Annotated[
        int | None, Flag("Compare layers on this many. Default: 16.", kind=int)
    ] = None
    float_runtime: Annotated[str | None, Flag("FLOAT's runtime, if not that of --runtime.")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise OptionError("Both models need samples to run on. Give them with --data.")
        check_threshold(self.threshold)
        check_counts(layer_samples=self.layer_samples, batch_size=self.batch_size)


@dataclass(frozen=True, kw_only=True, eq=False)
class EvaluateOptions(
    DataOptions, MetricOptions, RuntimeOptions, RunningOptions, SampleReportOptions, CheckerOptions
):
    """The options of one evaluation."""

    model: PathLike | None = field(default=None, kw_only=False)
    data: Annotated[Data | None, DATA_FLAG] = field(default=None, kw_only=False)
    batch_size: Annotated[int | None, Flag("Samples in one run. Default: 1.", kind=int)] = None
    scheduler: Annotated[str | None, SCHEDULER_FLAG] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(batch_size=self.batch_size)
        if self.config is None and (self.model is None or self.data is None):
            raise OptionError("Name a model and its --data, or an Accuracy Checker config with -c.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ApplyOptions(WritingOptions):
    """The options of one replay of a plan."""

    model: PathLike = field(kw_only=False)
    plan: PathLike = field(kw_only=False)
    output: PathLike = field(kw_only=False)
    weights: PathLike | None = None
    draft: PathLike | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class InspectOptions(WritingOptions, ReportOptions):
    """The options of one inspection."""

    model: PathLike = field(kw_only=False)
    weights: PathLike | None = None
    shape: ShapeSpec | None = None
    subgraph: int | None = None
    tensors: Indices | None = None
    operators: Indices | None = None
    values: bool = False
    config: bool = False
    prefix: str | None = None

    def __post_init__(self) -> None:
        if self.prefix and not self.config:
            raise OptionError("A prefix names the files that --config writes. Add --config.")


@dataclass(frozen=True, kw_only=True, eq=False)
class ExtractOptions(WritingOptions):
    """The options of one cut."""

    model: PathLike = field(kw_only=False)
    output: PathLike
    ops: Indices | PathLike | None = None
    from_tensors: str | Sequence[str] = ()
    to_tensors: str | Sequence[str] = ()
    subgraph: int | None = None
    weights: PathLike | None = None

    def __post_init__(self) -> None:
        if self.ops is not None and self.is_by_tensors:
            raise OptionError("Cut either by operators or between tensors, not both.")
        if self.ops is None and not self.is_by_tensors and self.subgraph is None:
            raise OptionError(
                "Say what to cut out, with --ops 3-7,9, --from and --to, or --subgraph."
            )

    @property
    def is_by_tensors(self) -> bool:
        return bool(self.from_tensors or self.to_tensors)
