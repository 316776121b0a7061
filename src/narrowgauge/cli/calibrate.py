"""`narrowgauge calibrate`, `apply` and `demo`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from narrowgauge.cli import GATE_FAILED, INTERRUPTED
from narrowgauge.cli.checker_flags import checker_flags
from narrowgauge.cli.command import conclude
from narrowgauge.cli.data_flags import data_flags
from narrowgauge.cli.groups import Json, Model, with_flags
from narrowgauge.cli.job_flags import RunDir, job_flags
from narrowgauge.cli.json_output import json_text
from narrowgauge.cli.metric_flags import metric_flags
from narrowgauge.cli.old_calibrator_flags import old_calibrator_flags, translate_old_flags
from narrowgauge.cli.report_flags import report_flags
from narrowgauge.cli.runtime_flags import option, runtime_flags

if TYPE_CHECKING:
    from narrowgauge.results.calibrate import CalibrationResult


def _flag(*names: str, help: str, **more: Any) -> Any:
    return option(*names, help=help, panel=None, **more)


def _search_flag(*names: str, help: str, **more: Any) -> Any:
    return option(*names, help=help, panel="Search", **more)


def search_flags(
    objective: Annotated[str, _search_flag("--objective", help="latency or size.")] = "latency",
    platform: Annotated[
        str | None,
        _search_flag(
            "--platform",
            help="Where it will run: host (the default), x86-avx2, x86-vnni, arm64, tensorrt, "
            "tflite-micro or ethos-u.",
        ),
    ] = None,
    io_type: Annotated[
        str | None,
        _search_flag(
            "--io-type", help="A TFLite model's inputs and outputs: float, int8 or uint8."
        ),
    ] = None,
    ram_limit: Annotated[
        str | None, _search_flag("--ram-limit", help="A microcontroller's arena, such as 256K.")
    ] = None,
    flash_limit: Annotated[
        str | None, _search_flag("--flash-limit", help="Its room for the model file, such as 1M.")
    ] = None,
    shape: Annotated[
        str | None, _search_flag("--shape", help="The deployed input shape, such as 1,128.")
    ] = None,
    strict: Annotated[
        bool, _search_flag("--strict", help="Demand that the 95% bound is within the threshold.")
    ] = False,
    no_search: Annotated[
        bool,
        _search_flag("--no-search", "-sm", "--simplified-mode", help="Quantize with no check."),
    ] = False,
    time_budget: Annotated[
        str | None, _search_flag("--time-budget", help="Seconds, or such as 10m.")
    ] = None,
    seed: Annotated[int, _search_flag("--seed", help="For dividing the samples.")] = 0,
    exclude: Annotated[
        list[str] | None,
        _search_flag(
            "--exclude",
            "--ignore-layer-names",
            help="Layers to leave in float; * matches any text.",
        ),
    ] = None,
    exclude_types: Annotated[
        list[str] | None,
        _search_flag(
            "--exclude-type", "--ignore-layer-types", help="Operator types to leave in float."
        ),
    ] = None,
    batch_size: Annotated[
        int | None,
        _search_flag(
            "--batch-size", help="The batch size to check at. Default: 1, and 16 if it matters."
        ),
    ] = None,
    export_finalists: Annotated[
        Path | None, _search_flag("--export-finalists", help="A folder for up to three finalists.")
    ] = None,
) -> None:
    """How `calibrate` searches."""


@with_flags(
    search_flags,
    data_flags,
    metric_flags,
    runtime_flags,
    report_flags,
    job_flags,
    checker_flags,
    old_calibrator_flags,
)
def calibrate(
    model: Annotated[
        str | None, typer.Argument(help="A float model, or hf://owner/repo/path/to/file.")
    ] = None,
    data: Annotated[
        str | None, _flag("--data", help="An image folder, an .npz or .npy file, or a text file.")
    ] = None,
    validation: Annotated[
        str | None, _flag("--validation", help="Samples to check on; --data then only calibrates.")
    ] = None,
    threshold: Annotated[
        float | None,
        _flag("--threshold", "-th", help="The drop allowed. Default: 1 point for a percentage."),
    ] = None,
    output: Annotated[
        Path | None, _flag("--output", help="The file to write. Default: <stem>_i8, here.")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find the fastest INT8 model within an accuracy threshold, or say that float is best."""
    from narrowgauge.api import calibrate as api

    flags = translate_old_flags(flags)
    flags["search"] = not flags.pop("no_search")
    flags["isolate"] = not flags.pop("no_isolation")
    _conclude(
        lambda: api.calibrate(
            model, data, validation=validation, threshold=threshold, output=output, **flags
        ),
        as_json,
    )


def apply(
    model: Model,
    plan: Annotated[Path, typer.Argument(help="The .plan.json that calibrate wrote.")],
    output: Annotated[Path, _flag("--output", help="The file to write.")],
    weights: Annotated[
        Path | None, _flag("--weights", help="An IR's .bin, if it is not beside the .xml.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a calibrated model again from its saved plan, without data."""
    from narrowgauge.api import apply as api
    from narrowgauge.terminal import printable

    result = api.apply(model, plan, output, weights=weights)
    line = printable(f"Wrote {result.output} ({result.size:,} bytes).")
    print(json_text(result) if as_json else line)


def clear_runs(run_dir: RunDir = None, as_json: Json = False) -> None:
    """Empty the folder in which calibrate keeps finished work."""
    from narrowgauge.api import clear_runs as api
    from narrowgauge.terminal import printable

    result = api.clear_runs(run_dir)
    line = printable(
        f"Removed {result.files:,} files ({result.size:,} bytes) from {result.run_dir}."
    )
    print(json_text(result) if as_json else line)


def demo(
    output_dir: Annotated[Path, _flag("--output-dir", help="The folder to write to.")] = Path(
        "narrowgauge-demo"
    ),
    threads: Annotated[int | None, _flag("--threads", help="CPU threads.")] = None,
    progress: Annotated[str, _flag("--progress", help="auto, bar, print or none.")] = "auto",
    as_json: Json = False,
) -> None:
    """Download a small sentence encoder and calibrate it, in about two minutes."""
    from narrowgauge.api import demo as api

    _conclude(lambda: api.demo(output_dir, threads=threads, progress=progress), as_json)


def _conclude(work: Callable[[], "CalibrationResult"], as_json: bool) -> None:
    def show(result: "CalibrationResult") -> None:
        if as_json:
            print(json_text(result))
        else:
            from rich.console import Console

            from narrowgauge.report.calibrate import show_calibration

            Console().print(show_calibration(result))

    def status(result: "CalibrationResult") -> int:
        if result.interrupted:
            return INTERRUPTED
        return GATE_FAILED if result.verdict in ("keep-float", "missed") else 0

    conclude(work, show, status)
