"""`narrowgauge inspect` and `extract`."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli.command import Command, json_text
from narrowgauge.cli.flags import Force, Json, Model, ReportFile
from narrowgauge.errors import OptionError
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
    samples: Annotated[bool, typer.Option("--samples/--no-samples", hidden=True)] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Show what is in a model, and what it costs."""
    from narrowgauge.report import inspection_text as views

    result = narrowgauge.inspect(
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
        force=force,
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


def extract(
    model: Model,
    list_and_output: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[LIST OUTPUT]", help="--ops and --output, in select_operator's order."
        ),
    ] = None,
    ops: Annotated[
        str | None,
        typer.Option(
            metavar="IDS|FILE", help="Operators such as 3-7,9, or a file that lists them."
        ),
    ] = None,
    from_tensors: Annotated[
        list[str] | None,
        typer.Option("--from", metavar="NAME", help="A tensor to start from. Repeatable."),
    ] = None,
    to_tensors: Annotated[
        list[str] | None,
        typer.Option("--to", metavar="NAME", help="A tensor to end at. Repeatable."),
    ] = None,
    subgraph: Annotated[
        int | None,
        typer.Option("--subgraph", "-g", help="Cut in this subgraph; alone, cut out all of it."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ] = None,
    weights: Weights = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Cut a part out of a model, as a model that runs by itself."""
    from narrowgauge.report.extraction import lines_of

    files = list(list_and_output or ())
    listed = files.pop(0) if files and ops is None else ops
    if len(files) != (output is None):
        raise OptionError("Name one file to write, with --output.")
    result = narrowgauge.extract(
        model,
        output=output or files[0],
        ops=listed,
        from_tensors=from_tensors or (),
        to_tensors=to_tensors or (),
        subgraph=subgraph,
        weights=weights,
        force=force,
    )
    if json:
        print(json_text(result))
    else:
        print("\n".join(map(printable, lines_of(result))))
