"""`narrowgauge benchmark`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from narrowgauge.cli.checker_flags import checker_flags, long_only_flags
from narrowgauge.cli.command import conclude
from narrowgauge.cli.data_flags import data_flags
from narrowgauge.cli.groups import Json, with_flags
from narrowgauge.cli.hint_flags import hint_flags
from narrowgauge.cli.json_output import json_text
from narrowgauge.cli.report_flags import report_flags
from narrowgauge.cli.runtime_flags import DEVICE_HELP, SHAPE_HELP, option, runtime_flags
from narrowgauge.errors import OptionError

_OLD_OBJECTIVES = {
    **dict.fromkeys(("tput", "ctput", "cumulative_throughput"), "throughput"),
    "none": "latency",
}
_ASYNC_REQUESTS = 2


def _timing(*names: str, help: str) -> Any:
    return option(*names, help=help, panel="Timing")


def _sweep(*names: str, help: str) -> Any:
    return option(*names, help=f"{help} Several, as a,b, are all timed.", metavar="LIST")


def _flags(
    data: Annotated[
        str | None,
        option("--data", "-i", help="Real inputs. Default: generated ones.", panel="Data"),
    ] = None,
    shape: Annotated[str | None, option("--shape", "-shape", help=SHAPE_HELP, panel="Data")] = None,
    batch: Annotated[
        list[str] | None, _sweep("--batch", "--batch-size", "-b", help="The batch size.")
    ] = None,
    runtime: Annotated[
        list[str] | None, _sweep("--runtime", help="onnxruntime, litert, openvino or all.")
    ] = None,
    threads: Annotated[
        list[str] | None, _sweep("--threads", "-nthreads", help="CPU threads.")
    ] = None,
    device: Annotated[
        str | None, option("--device", "--target-devices", "-d", "-td", help=DEVICE_HELP)
    ] = None,
    benchmark_iterations_count: Annotated[
        int | None,
        _timing(
            *("--iterations", "--benchmark-iterations-count", "-ic", "-niter"),
            help="Time exactly this many runs of each model.",
        ),
    ] = None,
    seconds: Annotated[
        float | None, _timing("--seconds", "-t", help="Or time each for this long. Default: 3.")
    ] = None,
    requests: Annotated[
        int | None, _timing("--requests", "-nireq", help="Requests in flight, for throughput.")
    ] = None,
    streams: Annotated[
        int | None, _timing("--streams", "-nstreams", help="Split the threads into this many sets.")
    ] = None,
    latency_percentile: Annotated[
        float | None,
        _timing("--latency-percentile", "-latency_percentile", help="Report this percentile too."),
    ] = None,
    profile: Annotated[bool, _timing("--profile", "-pc", help="Show the time by layer.")] = False,
    csv: Annotated[
        Path | None, _timing("--csv", help="Also write the figures to this file.")
    ] = None,
) -> None:
    """The flags that go to `benchmark` as they are."""


@with_flags(
    _flags, hint_flags, runtime_flags, data_flags, long_only_flags, report_flags, checker_flags
)
def benchmark(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="Model files, or hf://owner/repo/path/to/file."),
    ] = None,
    model: Annotated[list[str] | None, option("--model", "-m", help="A MODEL.", panel=None)] = None,
    objective: Annotated[
        str, _timing("--objective", "-hint", help="latency, or throughput: a stream for each core.")
    ] = "latency",
    api: Annotated[
        str | None, _timing("--api", "-api", help="sync: one request. async: at least two.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Time models side by side, on one runtime or several."""
    from narrowgauge.api.benchmark import benchmark as time_models
    from narrowgauge.report.benchmark import show_benchmark

    objective = _OLD_OBJECTIVES.get(objective.lower(), objective.lower())
    if api not in (None, "sync", "async"):
        raise OptionError(f"Unknown -api {api!r}. Use sync or async.")
    if api == "sync":
        options["requests"] = 1
    elif api and objective == "latency" and options["requests"] is options["streams"] is None:
        options["requests"] = _ASYNC_REQUESTS
    conclude(
        lambda: time_models([*(model or ()), *(files or ())], objective=objective, **options),
        lambda result: print(json_text(result) if json else show_benchmark(result)),
        lambda result: 0,
    )
