"""`narrowgauge evaluate` and `compare`."""

from dataclasses import fields
from typing import Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli import GATE_FAILED
from narrowgauge.cli.command import conclude, json_text
from narrowgauge.cli.flags import Json, progress_flag, with_flags
from narrowgauge.options.commands import CompareOptions, EvaluateOptions
from narrowgauge.options.groups import CheckerOptions


@with_flags(EvaluateOptions, progress_flag)
def evaluate(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model file or folder, or hf://…. With -c, it replaces the config's."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only validate the config; needs no model or data.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a model on labelled data, or as an Accuracy Checker config describes."""
    from narrowgauge.report.evaluation import show_check, show_evaluation

    if check:
        from narrowgauge.options.checker_job import check_config

        config = {field.name: options[field.name] for field in fields(CheckerOptions)}
        checked = check_config(CheckerOptions(**config), options["runtime"])
        print(json_text(checked) if json else show_check(checked))
        return
    conclude(
        lambda: narrowgauge.evaluate(model, **options),
        lambda result: print(json_text(result) if json else show_evaluation(result)),
        lambda result: 0 if result.passed else GATE_FAILED,
    )


@with_flags(CompareOptions, progress_flag)
def compare(
    float_model: Annotated[str, typer.Argument(metavar="FLOAT", help="The original model.")],
    other_model: Annotated[
        str, typer.Argument(metavar="OTHER", help="Another version, by any tool, in any format.")
    ],
    every_layer: Annotated[
        bool, typer.Option("--all", help="List every layer, not only the worst.")
    ] = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Show which layers cost a model its accuracy or its speed."""
    from narrowgauge.report.comparison import show_comparison

    conclude(
        lambda: narrowgauge.compare(float_model, other_model, **options),
        lambda result: print(json_text(result) if json else show_comparison(result, every_layer)),
        lambda result: GATE_FAILED if result.verdict == "keep-float" else 0,
    )
