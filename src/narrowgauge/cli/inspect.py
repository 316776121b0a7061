"""`narrowgauge inspect`."""

import re
import shutil
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from narrowgauge.cli.command import Command
from narrowgauge.cli.groups import Json, Model
from narrowgauge.cli.json_output import json_text
from narrowgauge.cli.report_flags import ReportFile
from narrowgauge.terminal import printable

Weights = Annotated[
    str | None,
    typer.Option("--weights", "-w", metavar="FILE", help="An IR's .bin, if not beside the .xml."),
]
_TAKE_IDS = ("-t", "--tensor", "-o", "--operator")


class SpacedIds(Command):
    """Accepts `-t 1 2 3`, and a bare `-t` for all, as tflitefile_tool does."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        joined: list[str] = []
        collecting = False
        for word in args:
            if collecting and re.fullmatch(r"-?\d[\d,\s–-]*", word):
                joined[-1] += f",{word}"
            else:
                collecting = word in _TAKE_IDS
                joined += [word, ""] if collecting else [word]
        return super().parse_args(ctx, joined)


def inspect(
    model: Model,
    verbose: Annotated[
        int,
        typer.Option(
            "--verbose",
            "-v",
            min=0,
            max=2,
            help="0: a summary. 1: every operator and tensor. 2: also all options and some values.",
        ),
    ] = 0,
    tensor: Annotated[
        list[str] | None,
        typer.Option("--tensor", "-t", metavar="IDS", help="Show these tensors, such as 3-7,9."),
    ] = None,
    operator: Annotated[
        list[str] | None,
        typer.Option("--operator", "-o", metavar="IDS", help="Show these operators."),
    ] = None,
    subgraph: Annotated[
        int | None, typer.Option("--subgraph", "-g", help="Show only this subgraph.")
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="Count costs at this input shape: 1,3,224,224 or ids[1,64],mask[1,64]."),
    ] = None,
    config: Annotated[
        bool,
        typer.Option("--config", "-c", help="Write a .config file for each type of operator."),
    ] = False,
    prefix: Annotated[
        str | None, typer.Option("--prefix", "-p", help="Begin those files' names with this.")
    ] = None,
    weights: Weights = None,
    report: ReportFile = None,
    no_samples: Annotated[bool, typer.Option("--no-samples", hidden=True)] = False,
    json: Json = False,
) -> None:
    """Show what is in a model, and what it costs."""
    from narrowgauge.api.inspect import inspect as run
    from narrowgauge.report import inspection as views

    result = run(
        model,
        weights=weights,
        shape=shape,
        subgraph=subgraph,
        tensors=",".join(tensor or ()) or None,
        operators=",".join(operator or ()) or None,
        values=verbose > 1,
        config=config,
        prefix=prefix,
        report=report,
    )
    lines: Iterable[str]
    if json:
        print(json_text(result))
        return
    if config:
        lines = (f"Wrote {file}" for file in result.config_files)
    elif tensor or operator:
        lines = views.selection(result, verbose, bool(operator), bool(tensor))
    elif verbose:
        lines = views.listing(result, verbose)
    else:
        lines = views.summary(result, max(shutil.get_terminal_size().columns, 80))
    print("\n".join(map(printable, lines)))
