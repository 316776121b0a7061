"""The options of `benchmark`, `run` and `tune`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, TypeAlias

from narrowgauge.configuration import BenchmarkConfiguration
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.options.base import Flag, Options
from narrowgauge.options.groups import (
    DATA_FLAG,
    SHAPE_HELP,
    CheckerOptions,
    Data,
    DataOptions,
    GenerationOptions,
    LoadingOptions,
    RunningOptions,
    RuntimeOptions,
    SampleReportOptions,
    ShapeSpec,
)
from narrowgauge.options.parsing import check_counts, positive

if TYPE_CHECKING:
    from narrowgauge.tuning.context import GraphContext
    from narrowgauge.tuning.hints import GraphHints

Hints: TypeAlias = "GraphContext | GraphHints | PathLike"
Sweep: TypeAlias = int | str | Sequence[int] | None

_REAL_INPUTS = "Real inputs. Default: generated ones."


def _sweep(help: str, *spellings: str) -> Flag:
    return Flag(f"{help} Several, as a,b, are all timed.", "LIST", *spellings, kind=list[str])


@dataclass(frozen=True, kw_only=True, eq=False)
class HintOptions(Options):
    """Where and how layers run."""

    HEADING = "Hints"

    hints: Annotated["Hints | None", Flag("A YAML file of hints by layer.", kind=Path)] = None
    target: Annotated[str | None, Flag("For the whole graph: any, cpu, gpu or a device.")] = None
    convolution_method: Annotated[
        str | None, Flag("For the whole graph: default, gemm, direct or winograd.")
    ] = None
    strict: Annotated[bool, Flag("Fail if a hint is not applied.", kind=bool)] = False


@dataclass(frozen=True, kw_only=True, eq=False)
class TimingOptions(Options):
    """How long a benchmark runs, and what it measures."""

    HEADING = "Timing"

    benchmark_iterations_count: Annotated[
        int | None,
        Flag(
            "Time exactly this many runs of each model.",
            *("", "--iterations", "--benchmark-iterations-count", "-ic", "-niter"),
            kind=int,
        ),
    ] = None
    seconds: Annotated[
        float | None, Flag("Or time each for this long. Default: 3.", "", "-t", kind=float)
    ] = None
    objective: Annotated[
        str, Flag("latency, or throughput: a stream for each core.", "", "-hint")
    ] = "latency"
    requests: Annotated[
        int | None, Flag("Requests in flight, for throughput.", "", "-nireq", kind=int)
    ] = None
    streams: Annotated[
        int | None, Flag("Split the threads into this many sets.", "", "-nstreams", kind=int)
    ] = None
    latency_percentile: Annotated[
        float | None, Flag("Report this percentile too.", "", "-latency_percentile", kind=float)
    ] = None
    profile: Annotated[bool, Flag("Show the time by layer.", "", "-pc", kind=bool)] = False
    csv: Annotated[PathLike | None, Flag("Also write the figures to this file.", kind=Path)] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_timing(self.objective, self.seconds)
        check_counts(streams=self.streams, requests=self.requests)
        if self.benchmark_iterations_count is not None:
            positive(self.benchmark_iterations_count, "The number of iterations")
        if (percentile := self.latency_percentile) is not None and not 0 < percentile <= 100:
            raise OptionError(f"--latency-percentile must be from 1 to 100, not {percentile:g}.")


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkOptions(
    TimingOptions,
    HintOptions,
    LoadingOptions,
    DataOptions,
    GenerationOptions,
    RunningOptions,
    SampleReportOptions,
    CheckerOptions,
):
    """The options of one benchmark."""

    model: PathLike | Sequence[PathLike] | BenchmarkConfiguration | None = field(
        default=None, kw_only=False
    )
    data: Annotated[Data | None, Flag(_REAL_INPUTS, "PATH", "-i")] = None
    shape: Annotated[ShapeSpec | None, Flag(SHAPE_HELP, "", "-shape")] = None
    batch: Annotated[Sweep, _sweep("The batch size.", "--batch", "--batch-size", "-b")] = None
    runtime: Annotated[
        str | Sequence[str] | None, _sweep("onnxruntime, litert, openvino or all.")
    ] = None
    threads: Annotated[Sweep, _sweep("CPU threads.", "-nthreads")] = None

    def unpacked(self, others: Sequence[PathLike]) -> Self:
        """Return these options with the other models added, and any configuration filled in."""
        if not isinstance(self.model, BenchmarkConfiguration):
            return replace(self, model=[*self.model_names, *others])
        overrides = self.given().keys() - {"model"}
        if self.seconds is not None:
            overrides.add("benchmark_iterations_count")
        stored = {key: value for key, value in asdict(self.model).items() if key not in overrides}
        return replace(self, **stored).unpacked(others)

    @property
    def model_names(self) -> Sequence[PathLike]:
        assert not isinstance(self.model, BenchmarkConfiguration)
        if isinstance(self.model, Sequence) and not isinstance(self.model, str):
            return self.model
        return [self.model] if self.model else []


@dataclass(frozen=True, kw_only=True, eq=False)
class RunOptions(HintOptions, RuntimeOptions, DataOptions, RunningOptions):
    """The options of one run over the user's samples."""

    model: PathLike = field(kw_only=False)
    data: Annotated[Data, DATA_FLAG] = field(kw_only=False)
    output: Annotated[PathLike, Flag("The .npz file to write.", "", "-o", kind=Path)] = field(
        kw_only=False
    )
    shape: Annotated[ShapeSpec | None, Flag(SHAPE_HELP)] = None
    batch_size: Annotated[int, Flag("Samples in one run of the model.", kind=int)] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(batch_size=self.batch_size)
        if (output := Path(self.output)).suffix.lower() != ".npz":
            raise OptionError(f"The outputs are saved as NumPy arrays. End {output.name} in .npz.")


@dataclass(frozen=True, kw_only=True, eq=False)
class TuneOptions(RuntimeOptions, DataOptions, RunningOptions):
    """The options of one search for hints."""

    model: PathLike = field(kw_only=False)
    output: Annotated[PathLike, Flag("The hints file to write.", "", "-o", kind=Path)] = field(
        kw_only=False
    )
    data: Annotated[Data | None, Flag(_REAL_INPUTS, "PATH")] = None
    shape: Annotated[ShapeSpec | None, Flag(SHAPE_HELP)] = None
    objective: Annotated[str, Flag("latency, or throughput, which also tries streams.")] = "latency"
    seconds: Annotated[float, Flag("How long to time each choice.", kind=float)] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_timing(self.objective, self.seconds)


def _check_timing(objective: str, seconds: float | None) -> None:
    if objective not in ("latency", "throughput"):
        raise OptionError(f"Unknown objective {objective!r}. Use latency or throughput.")
    if seconds is not None and not 0 < seconds < math.inf:
        raise OptionError(f"--seconds must be more than 0, not {seconds}.")
