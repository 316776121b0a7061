"""The `narrowgauge` command and its subcommands."""

from typing import Annotated

import typer

from narrowgauge import __version__
from narrowgauge.cli import benchmark, calibrate, evaluate, inspect
from narrowgauge.cli.command import Command

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # its tables cut long flags short
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)

for _function in (
    calibrate.calibrate,
    calibrate.apply,
    evaluate.evaluate,
    evaluate.compare,
    inspect.inspect,
    inspect.extract,
    benchmark.benchmark,
    benchmark.tune,
    benchmark.run,
    benchmark.doctor,
    calibrate.demo,
    calibrate.clear_runs,
):
    _kind = inspect.SpacedIds if _function is inspect.inspect else Command
    app.command(cls=_kind, short_help=_function.__doc__)(_function)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"narrowgauge {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Make a neural network faster on CPUs and edge devices, and check that it is still right."""
