"""`narrowgauge benchmark`, `run`, `tune` and `doctor`."""

from functools import partial
from typing import Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli.command import conclude, json_text
from narrowgauge.cli.flags import Json, Model, option, progress_flag, with_flags
from narrowgauge.errors import OptionError
from narrowgauge.options.benchmark import BenchmarkOptions, RunOptions, TuneOptions
from narrowgauge.options.groups import DEFINITIONS_HELP, DEVICE_HELP, MODELS_HELP

_OLD_OBJECTIVES = {
    **dict.fromkeys(("tput", "ctput", "cumulative_throughput"), "throughput"),
    "none": "latency",
}
_ASYNC_REQUESTS = 2

_timing = partial(option, panel="Timing")
_checker = partial(option, panel="Accuracy Checker config")


def benchmark_app_flags(
    device: Annotated[
        str | None,
        option("--device", "--target-devices", "-d", "-td", help=DEVICE_HELP, panel="Runtime"),
    ] = None,
    definitions: Annotated[str | None, _checker("--definitions", help=DEFINITIONS_HELP)] = None,
    models: Annotated[str | None, _checker("--models", help=MODELS_HELP)] = None,
) -> None:
    """Declare the flags whose short names OpenVINO's benchmark_app uses for other things."""


@with_flags(benchmark_app_flags, BenchmarkOptions, progress_flag)
def benchmark(
    files: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="MODEL...", help="Model files or folders, or hf://owner/repo[/path]."
        ),
    ] = None,
    model: Annotated[list[str] | None, option("--model", "-m", help="A MODEL.")] = None,
    api: Annotated[
        str | None, _timing("--api", "-api", help="sync: one request. async: at least two.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Time models side by side, on one runtime or several."""
    from narrowgauge.report.benchmark import show_benchmark

    typed = options.pop("objective").lower()
    objective = _OLD_OBJECTIVES.get(typed, typed)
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


@with_flags(RunOptions, progress_flag)
def run(model: Model, json: Json = False, **options: Any) -> None:
    """Run a model on your data, under hints, and save its outputs."""
    from narrowgauge.report.hints import show_run

    result = narrowgauge.run(model, **options)
    print(json_text(result) if json else show_run(result))


@with_flags(TuneOptions, progress_flag)
def tune(model: Model, json: Json = False, **options: Any) -> None:
    """Time runtimes, threads, methods and targets, and save the fastest as hints."""
    from narrowgauge.report.tuning import show_tuning

    result = narrowgauge.tune(model, **options)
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
