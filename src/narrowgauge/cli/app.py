"""The `narrowgauge` command: its subcommands, and how failures become exit statuses."""

import logging
import sys
from typing import Annotated

import typer

from narrowgauge import __version__
from narrowgauge.cli import (
    benchmark,
    calibrate,
    compare,
    doctor,
    evaluate,
    extract,
    inspect,
    run,
    tune,
)
from narrowgauge.errors import InternalError, NarrowgaugeError
from narrowgauge.invocation import COMMAND_LINE
from narrowgauge.terminal import printable

BAD_INPUT, OUR_FAULT = 2, 3

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


app.command()(calibrate.calibrate)
app.command()(calibrate.apply)
app.command()(evaluate.evaluate)
app.command()(compare.compare)
app.command(cls=inspect.SpacedIds)(inspect.inspect)
app.command()(extract.extract)
app.command()(benchmark.benchmark)
app.command()(tune.tune)
app.command()(run.run)
app.command()(doctor.doctor)
app.command()(calibrate.demo)
app.command()(calibrate.clear_runs)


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


class _WarningFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"Warning: {printable(record.getMessage())}"


def main() -> None:
    warnings = logging.StreamHandler()
    warnings.setFormatter(_WarningFormat())
    logging.getLogger("narrowgauge").addHandler(warnings)
    typed = COMMAND_LINE.set(sys.argv[1:])
    try:
        app(prog_name="narrowgauge")
    except NarrowgaugeError as error:
        print("Error:", printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(OUR_FAULT if isinstance(error, InternalError) else BAD_INPUT)
    finally:
        COMMAND_LINE.reset(typed)
        logging.getLogger("narrowgauge").removeHandler(warnings)
