"""`narrowgauge evaluate` and `compare`."""

from typing import Annotated, Any

import typer

import narrowgauge
from narrowgauge.cli import GATE_FAILED
from narrowgauge.cli.command import conclude, json_text
from narrowgauge.cli.flags import (
    Data,
    Json,
    Scheduler,
    Shape,
    common_flags,
    option,
    report_flags,
    with_flags,
)
from narrowgauge.options.declared import (
    CheckerOptions,
    DataOptions,
    GenerationOptions,
    MetricOptions,
    RuntimeOptions,
    split_checker_options,
)


@with_flags(DataOptions, MetricOptions, RuntimeOptions, common_flags, report_flags, CheckerOptions)
def evaluate(
    model: Annotated[
        str | None,
        typer.Argument(
            help="A model file or folder, or hf://…. With -c, it replaces the config's."
        ),
    ] = None,
    data: Data = None,
    batch_size: Annotated[
        int | None, option("--batch-size", help="Samples in one run. Default: 1.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only validate the config; needs no model or data.")
    ] = False,
    scheduler: Scheduler = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Score a model on labelled data, or as an Accuracy Checker config describes."""
    from narrowgauge.report.evaluation import show_check, show_evaluation

    if check:
        from narrowgauge.options.checker_job import check_config

        checked = check_config(runtime=options["runtime"], **split_checker_options(options)[0])
        print(json_text(checked) if json else show_check(checked))
        return
    options.update(batch_size=batch_size, scheduler=scheduler)
    conclude(
        lambda: narrowgauge.evaluate(model, data, **options),
        lambda result: print(json_text(result) if json else show_evaluation(result)),
        lambda result: 0 if result.passed else GATE_FAILED,
    )


def _flags(
    data: Data = None,
    threshold: Annotated[
        float | None,
        option("--threshold", help="Exit with 1 if the drop is greater than this."),
    ] = None,
    strict: Annotated[
        bool, option("--strict", help="Hold the drop's 95% bound to the threshold.")
    ] = False,
    layer_samples: Annotated[
        int | None,
        option("--layer-samples", help="Compare layers on this many. Default: 16.", panel="Data"),
    ] = None,
    shape: Shape = None,
    batch_size: Annotated[
        int | None,
        option(
            "--batch-size",
            help="The batch size to check at. Default: 1, and 16 if it matters.",
            panel="Data",
        ),
    ] = None,
    float_runtime: Annotated[
        str | None, option("--float-runtime", help="FLOAT's runtime, if not that of --runtime.")
    ] = None,
) -> None:
    """The flags that go to `compare` as they are."""


@with_flags(
    _flags,
    DataOptions,
    MetricOptions,
    GenerationOptions,
    RuntimeOptions,
    common_flags,
    report_flags,
)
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
