"""`narrowgauge benchmark`, `run`, `tune` and `doctor`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli.command import conclude, json_text
from narrowgauge.cli.flags import (
    SHAPE_HELP,
    Force,
    Json,
    Model,
    Shape,
    common_flags,
    hint_flags,
    option,
    report_flags,
    with_flags,
)
from narrowgauge.errors import OptionError
from narrowgauge.options.declared import (
    DEFINITIONS_HELP,
    DEVICE_HELP,
    MODELS_HELP,
    CheckerOptions,
    DataOptions,
    GenerationOptions,
    RuntimeOptions,
)

_OLD_OBJECTIVES = {
    **dict.fromkeys(("tput", "ctput", "cumulative_throughput"), "throughput"),
    "none": "latency",
}
_ASYNC_REQUESTS = 2

_timing = partial(option, panel="Timing")
_checker = partial(option, panel="Accuracy Checker config")


def _sweep(*names: str, help: str) -> Any:
    return option(
        *names, help=f"{help} Several, as a,b, are all timed.", metavar="LIST", panel="Runtime"
    )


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
        str | None,
        option("--device", "--target-devices", "-d", "-td", help=DEVICE_HELP, panel="Runtime"),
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
    definitions: Annotated[str | None, _checker("--definitions", help=DEFINITIONS_HELP)] = None,
    models: Annotated[str | None, _checker("--models", help=MODELS_HELP)] = None,
) -> None:
    """The flags that go to `benchmark` as they are. It has its own use for -d and -m."""


@with_flags(
    _flags,
    hint_flags,
    RuntimeOptions,
    common_flags,
    DataOptions,
    GenerationOptions,
    report_flags,
    CheckerOptions,
)
def benchmark(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...", help="Model files or folders, or hf://owner/repo[/path]."
        ),
    ] = None,
    model: Annotated[list[str] | None, option("--model", "-m", help="A MODEL.")] = None,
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
    from narrowgauge.report.benchmark import show_benchmark

    objective = _OLD_OBJECTIVES.get(objective.lower(), objective.lower())
    if api not in (None, "sync", "async"):
        raise OptionError(f"Unknown -api {api!r}. Use sync or async.")
    if api == "sync":
        options["requests"] = 1
    elif api and objective == "latency" and options["requests"] is options["streams"] is None:
        options["requests"] = _ASYNC_REQUESTS
    models = [*(model or ()), *(files or ())]
    conclude(
        lambda: narrowgauge.benchmark(models, objective=objective, **options),
        lambda result: print(json_text(result) if json else show_benchmark(result)),
        lambda result: 0,
    )


@with_flags(hint_flags, RuntimeOptions, common_flags, DataOptions)
def run(
    model: Model,
    data: Annotated[str, typer.Option(help="The samples: pictures, text or arrays.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")],
    shape: Shape = None,
    batch_size: Annotated[int, option("--batch-size", help="Samples in one run of the model.")] = 1,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Run a model on your data, under hints, and save its outputs."""
    from narrowgauge.report.hints import show_run

    result = narrowgauge.run(
        model, data, output, shape=shape, batch_size=batch_size, force=force, **options
    )
    print(json_text(result) if json else show_run(result))


@with_flags(RuntimeOptions, common_flags, DataOptions)
def tune(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The hints file to write.")],
    data: Annotated[str | None, typer.Option(help="Real inputs. Default: generated ones.")] = None,
    shape: Shape = None,
    objective: Annotated[
        str, typer.Option(help="latency, or throughput, which also tries streams.")
    ] = "latency",
    seconds: Annotated[float, typer.Option(help="How long to time each choice.")] = 1.0,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Time runtimes, threads, methods and targets, and save the fastest as hints."""
    from narrowgauge.report.tuning import show_tuning

    result = narrowgauge.tune(
        model,
        output,
        data=data,
        shape=shape,
        objective=objective,
        seconds=seconds,
        force=force,
        **options,
    )
    print(json_text(result) if json else show_tuning(result))


def doctor(
    on: Annotated[
        str | None,
        option(
            "--on", help="Examine another machine: ssh://[user@]host[:port].", metavar="ADDRESS"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """List runtimes, devices and CPU features, and what to install for more."""
    from narrowgauge.report.doctor import show_diagnosis

    result = narrowgauge.doctor(on=on)
    print(json_text(result) if json else show_diagnosis(result))
