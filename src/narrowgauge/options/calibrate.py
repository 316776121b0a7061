"""The options of `calibrate`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self

from narrowgauge import runtimes
from narrowgauge.configuration import CalibratorConfiguration
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike
from narrowgauge.options.base import Flag, Options, flag_of
from narrowgauge.options.groups import (
    BATCH_FLAG,
    DATA_FLAG,
    SCHEDULER_FLAG,
    SHAPE_HELP,
    CheckerOptions,
    Data,
    ModelOptions,
    RunningOptions,
    SampleReportOptions,
    ShapeSpec,
)
from narrowgauge.options.parsing import (
    bytes_in,
    check_counts,
    check_threshold,
    is_between,
    names_in,
    positive,
    seconds_in,
)
from narrowgauge.platforms.choice import ON_OWN_DEVICE, WEB, platform_name

RUN_DIR_HELP = "Where finished work is kept, or none. Default: $NARROWGAUGE_RUN_DIR, or your cache."


class Module(Protocol):
    """A `torch.nn.Module`, named without importing torch."""

    def named_modules(self) -> Any: ...


@dataclass(frozen=True, kw_only=True, eq=False)
class SearchOptions(Options):
    """What the search looks for, and what it may do."""

    HEADING = "Search"

    objective: Annotated[Literal["latency", "size"], Flag("latency or size.")] = "latency"
    platform: Annotated[
        str | None,
        Flag(
            "Where it will run: host (the default), x86-avx2, x86-vnni, arm64, tensorrt, "
            "tflite-micro, ethos-u, web, webgpu or qnn."
        ),
    ] = None
    shape: Annotated[ShapeSpec | None, Flag(SHAPE_HELP)] = None
    strict: Annotated[
        bool, Flag("Demand that the 95% bound is within the threshold.", kind=bool)
    ] = False
    search: bool = True
    time_budget: Annotated[float | str | None, Flag("Seconds, or such as 10m.")] = None
    seed: Annotated[int, Flag("For dividing the samples.", kind=int)] = 0
    batch_size: Annotated[int | None, BATCH_FLAG] = None
    exclude: Annotated[
        str | Sequence[str] | None,
        Flag(
            "Layers to leave in float; * matches any text.",
            *("NAME", "--exclude", "--ignore-layer-names"),
            kind=list[str],
        ),
    ] = None
    exclude_types: Annotated[
        str | Sequence[str] | None,
        Flag(
            "Operator types to leave in float.",
            *("TYPE", "--exclude-type", "--ignore-layer-types"),
            kind=list[str],
        ),
    ] = None
    percentiles: Sequence[float] = ()
    timing_iterations: int | None = None
    io_type: Annotated[
        Literal["float", "int8", "uint8"] | None,
        Flag("A TFLite model's inputs and outputs: float, int8 or uint8."),
    ] = None
    ram_limit: Annotated[int | str | None, Flag("A microcontroller's arena, such as 256K.")] = None
    flash_limit: Annotated[int | str | None, Flag("Its room for the model file, such as 1M.")] = (
        None
    )
    allow: Annotated[
        str | Sequence[str] | None,
        Flag(
            "Also spend the threshold on less work: prune, merge-tokens, resize, cascade, "
            "exit-early, trim-audio, or all.",
            "MOVES",
            kind=list[str],
        ),
    ] = None
    draft: Annotated[
        PathLike | None,
        Flag(
            "A small float model with the same inputs and classes, for a cascade's first stage.",
            kind=Path,
        ),
    ] = None
    standard_operators: Annotated[
        bool, Flag("Add no operator that only one runtime has.", kind=bool)
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.objective not in ("latency", "size"):
            raise OptionError(f"Unknown objective {self.objective!r}. Use latency or size.")
        if not isinstance(self.seed, Integral):
            raise OptionError(f"The seed must be a whole number, not {self.seed!r}.")
        if not all(is_between(percentile, 50, 100.0001) for percentile in self.percentiles):
            raise OptionError(f"Percentiles must be from 50 to 100, not {self.percentiles}.")
        check_counts(batch_size=self.batch_size)
        if self.timing_iterations is not None:
            positive(self.timing_iterations, "-ic")
        _ = self.budget_seconds, self.ram_bytes, self.flash_bytes  # reading them checks them

    @cached_property
    def budget_seconds(self) -> float | None:
        return seconds_in(self.time_budget, "time budget")

    @cached_property
    def ram_bytes(self) -> int | None:
        return bytes_in(self.ram_limit, "--ram-limit")

    @cached_property
    def flash_bytes(self) -> int | None:
        return bytes_in(self.flash_limit, "--flash-limit")

    @property
    def excluded_names(self) -> tuple[str, ...]:
        return names_in(self.exclude)

    @property
    def excluded_types(self) -> tuple[str, ...]:
        return names_in(self.exclude_types)

    @property
    def allowed_names(self) -> set[str]:
        """Return the words of --allow, in the spelling of the moves' own names."""
        words = (word for name in names_in(self.allow) for word in name.split())
        names = {word.lower().replace("_", "-") for word in words}
        return names if self.draft is None else names | {"cascade"}


@dataclass(frozen=True, kw_only=True, eq=False)
class JobOptions(Options):
    """How a calibration survives faults, and where it runs."""

    HEADING = "Large jobs"

    run_dir: Annotated[PathLike | bool | None, Flag(RUN_DIR_HELP)] = None
    run_dir_limit: Annotated[int | str | None, Flag("That folder's size. Default: 4G.")] = None
    isolate: bool = True
    candidate_timeout: Annotated[
        float | str | None, Flag("After this long a load or a run has hung, such as 5m.")
    ] = None
    scheduler: Annotated[str | None, SCHEDULER_FLAG] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self.timeout_seconds, self.run_dir_bytes  # reading them checks them

    @cached_property
    def timeout_seconds(self) -> float | None:
        return seconds_in(self.candidate_timeout, "candidate timeout")

    @cached_property
    def run_dir_bytes(self) -> int | None:
        return bytes_in(self.run_dir_limit, "--run-dir-limit")


@dataclass(frozen=True, kw_only=True, eq=False)
class CalibrateOptions(
    SearchOptions, ModelOptions, RunningOptions, SampleReportOptions, JobOptions, CheckerOptions
):
    """The options of one calibration."""

    model: PathLike | CalibratorConfiguration | Module | None = field(default=None, kw_only=False)
    data: Annotated[Data | None, DATA_FLAG] = field(default=None, kw_only=False)
    validation: Annotated[
        Data | None, Flag("Samples to check on; --data then only calibrates.", "PATH")
    ] = None
    threshold: Annotated[
        float | None,
        Flag("The drop allowed. Default: 1 point for a percentage.", "", "-th", kind=float),
    ] = None
    output: Annotated[
        PathLike | None, Flag("The file or folder to write. Default: <stem>_i8, here.", kind=Path)
    ] = None
    output_dir: PathLike | None = None
    export_finalists: Annotated[
        PathLike | None, Flag("A folder for up to three finalists.", kind=Path)
    ] = None
    verbose: Annotated[
        bool, Flag("Show the recipe, the layers, the frontier and every note.", kind=bool)
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_threshold(self.threshold)
        for name in () if self.search else ("strict", "export_finalists", "allow", "draft"):
            if getattr(self, name):
                raise OptionError(
                    f"{flag_of(name)} needs the search, which --no-search skips. Drop one."
                )

    def on_own_runtime(self) -> Self:
        """Return these options with the runtime and the device that --platform stands for."""
        platform = platform_name(self.platform)
        if platform not in (WEB, *ON_OWN_DEVICE):
            return self
        if platform == WEB and self.on:
            raise OptionError("--platform web runs under Node on this machine. Leave out --on.")
        runtime, device = (runtimes.WEB, "cpu") if platform == WEB else ("onnxruntime", platform)
        for flag, given, fitting in (
            ("--runtime", self.runtime_name, (runtime, "onnxruntime")),
            (
                "--device",
                self.device and self.device.lower(),
                (device, {"webgpu": "gpu", "qnn": "npu"}.get(device)),
            ),
        ):
            if given and given not in fitting:
                raise OptionError(f"--platform {platform} sets {flag} itself. Leave that out.")
        return replace(self, runtime=runtime, device=device)

    def unpacked(self) -> Self:
        """Return these options, with a CalibratorConfiguration's fields where none was given."""
        if not isinstance(self.model, CalibratorConfiguration):
            return self
        overrides = self.given().keys() - {"model"}
        stored = asdict(self.model).items()
        return replace(self, **{name: value for name, value in stored if name not in overrides})

    @property
    def question(self) -> object:
        """Return what the run asks of a holdout, without the options that change no verdict."""
        return self.threshold, SearchOptions.among(self).given()
