"""`narrowgauge calibrate`, `apply`, `clear-runs` and `demo`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli import GATE_FAILED, INTERRUPTED
from narrowgauge.cli.command import conclude, json_text
from narrowgauge.cli.flags import Force, Json, Model, Progress, option, progress_flag, with_flags
from narrowgauge.errors import OptionError
from narrowgauge.files import locate
from narrowgauge.options.calibrate import RUN_DIR_HELP, CalibrateOptions
from narrowgauge.terminal import printable

if TYPE_CHECKING:
    from narrowgauge.report.calibration import CalibrationResult

_old = partial(option, panel="From OpenVINO's calibration tool")
_MOST_PERCENTILES = 50


def old_calibrator_flags(
    output_dir: Annotated[
        Path | None, _old("--output-dir", "-o", help="The folder for <stem>_i8.")
    ] = None,
    precision: Annotated[str, _old("--precision", "-p", help="Only INT8.")] = "INT8",
    names_file: Annotated[
        Path | None, _old("--ignore-layer-names-path", help="A file of layers to leave in float.")
    ] = None,
    types_file: Annotated[
        Path | None, _old("--ignore-layer-types-path", help="A file of types to leave in float.")
    ] = None,
    timing_iterations: Annotated[
        int | None, _old("--benchmark-iterations-count", "-ic", help="Runs in each timing.")
    ] = None,
    percentile_step: Annotated[
        float | None,
        _old("--threshold-step", "-thstep", help="Also try percentiles this far apart."),
    ] = None,
    percentile_floor: Annotated[
        float | None, _old("--threshold-boundary", "-thboundary", help="The lowest of those.")
    ] = None,
    convert_fully_connected: Annotated[
        bool, _old("--convert-fully-connected", "-cfc", help="Always on; --exclude-type undoes it.")
    ] = False,
) -> None:
    """Declare the flags of OpenVINO's calibration tool, which `_translate_old_flags` reads."""


def _translate_old_flags(flags: dict[str, Any]) -> dict[str, Any]:
    from narrowgauge.data.text_files import read_text

    flags = dict(flags)
    del flags["convert_fully_connected"]
    if (precision := flags.pop("precision")).upper() not in ("INT8", "I8"):
        raise OptionError(f"The precision {precision} is not supported. Use -p INT8.")
    for file_flag, flag in (("names_file", "exclude"), ("types_file", "exclude_types")):
        if file := flags.pop(file_flag):
            flags[flag] = [*(flags[flag] or ()), read_text(locate(file, "list", OptionError))]
    sweep = _percentile_sweep(flags.pop("percentile_step"), flags.pop("percentile_floor"))
    return flags | {"percentiles": sweep}


def _percentile_sweep(step: float | None, floor: float | None) -> tuple[float, ...]:
    """Return the percentiles of OpenVINO's old tool: down from 100 by `step`, as far as `floor`."""
    if step is None and floor is None:
        return ()
    step, floor = 0.5 if step is None else step, 95 if floor is None else floor
    if not (step > 0 and 50 <= floor <= 100 and (100 - floor) / step <= _MOST_PERCENTILES):
        raise OptionError(
            f"Cannot sweep percentiles down to {floor:g} in steps of {step:g}. The boundary "
            f"must be from 50 to 100, and be reached in at most {_MOST_PERCENTILES} steps."
        )
    return tuple(100 - step * count for count in range(1, int((100 - floor) / step + 1e-9) + 1))


RunDir = Annotated[str | None, option("--run-dir", help=RUN_DIR_HELP)]
Verbose = Annotated[bool, option("--verbose", help="Show every figure and note.")]


def negated_flags(
    no_search: Annotated[
        bool,
        option(
            *("--no-search", "-sm", "--simplified-mode"),
            help="Take the first plan, with only a spot check.",
            panel="Search",
        ),
    ] = False,
    no_isolation: Annotated[
        bool,
        option(
            "--no-isolation",
            help="Run candidates in this process, where a crash is fatal.",
            panel="Large jobs",
        ),
    ] = False,
) -> None:
    """Declare the flags that in Python are `search=False` and `isolate=False`."""


@with_flags(CalibrateOptions, negated_flags, progress_flag, old_calibrator_flags)
def calibrate(
    model: Annotated[
        str | None, typer.Argument(help="A float model or its folder, or hf://owner/repo[/path].")
    ] = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Find the fastest INT8 model within an accuracy threshold, or say that float is best."""
    flags = _translate_old_flags(flags)
    flags.update(search=not flags.pop("no_search"), isolate=not flags.pop("no_isolation"))
    _conclude(lambda: narrowgauge.calibrate(model, **flags), as_json, flags["verbose"])


def apply(
    model: Model,
    plan: Annotated[Path, typer.Argument(help="The .plan.json that calibrate wrote.")],
    output: Annotated[Path, option("--output", help="The file or folder to write.")],
    weights: Annotated[
        Path | None, option("--weights", help="An IR's .bin, if it is not beside the .xml.")
    ] = None,
    draft: Annotated[
        Path | None, option("--draft", help="The draft model that calibrate was given.")
    ] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Write a calibrated model again from its saved plan, without data."""
    result = narrowgauge.apply(model, plan, output, weights=weights, draft=draft, force=force)
    line = printable(f"Wrote {result.output} ({result.size:,} bytes).")
    print(json_text(result) if as_json else line)


def clear_runs(run_dir: RunDir = None, as_json: Json = False) -> None:
    """Empty the folder in which calibrate keeps finished work."""
    result = narrowgauge.clear_runs(run_dir)
    line = printable(
        f"Removed {result.files:,} files ({result.size:,} bytes) from {result.run_dir}."
    )
    print(json_text(result) if as_json else line)


def demo(
    output_dir: Annotated[Path, option("--output-dir", help="The folder to write to.")] = Path(
        "narrowgauge-demo"
    ),
    threads: Annotated[int | None, option("--threads", help="CPU threads.")] = None,
    force: Force = False,
    progress: Progress = "auto",
    verbose: Verbose = False,
    as_json: Json = False,
) -> None:
    """Download a small sentence encoder and calibrate it, in about two minutes."""
    _conclude(
        lambda: narrowgauge.demo(output_dir, threads=threads, force=force, progress=progress),
        as_json,
        verbose,
    )


def _conclude(work: Callable[[], "CalibrationResult"], as_json: bool, verbose: bool) -> None:
    def show(result: "CalibrationResult") -> None:
        if as_json:
            print(json_text(result))
        else:
            from rich.console import Console

            from narrowgauge.report.calibration_text import show_calibration

            Console().print(show_calibration(result, verbose))

    def status(result: "CalibrationResult") -> int:
        if result.interrupted:
            return INTERRUPTED
        return GATE_FAILED if result.verdict in ("keep-float", "missed") else 0

    conclude(work, show, status)
