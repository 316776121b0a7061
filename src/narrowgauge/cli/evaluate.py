"""`narrowgauge evaluate`."""

from typing import Annotated, Any

import typer

from narrowgauge.cli import GATE_FAILED
from narrowgauge.cli.checker_flags import checker_flags
from narrowgauge.cli.command import conclude
from narrowgauge.cli.data_flags import data_flags
from narrowgauge.cli.groups import Json, with_flags
from narrowgauge.cli.job_flags import Scheduler
from narrowgauge.cli.json_output import json_text
from narrowgauge.cli.metric_flags import metric_flags
from narrowgauge.cli.report_flags import report_flags
from narrowgauge.cli.runtime_flags import option, runtime_flags


@with_flags(data_flags, metric_flags, runtime_flags, report_flags, checker_flags)
def evaluate(
    model: Annotated[
        str | None,
        typer.Argument(help="A model file or hf://…. With -c, it replaces the config's."),
    ] = None,
    data: Annotated[
        str | None,
        option("--data", help="Pictures, a text table or an .npz.", metavar="PATH", panel="Data"),
    ] = None,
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
    if check:
        from narrowgauge.api.checker import check_config
        from narrowgauge.api.checker_options import split_checker_options
        from narrowgauge.report.checker import show_check

        checked = check_config(runtime=options["runtime"], **split_checker_options(options)[0])
        print(json_text(checked) if json else show_check(checked))
        return

    from narrowgauge.api.evaluate import evaluate
    from narrowgauge.report.evaluate import show_evaluation

    conclude(
        lambda: evaluate(model, data, batch_size=batch_size, scheduler=scheduler, **options),
        lambda result: print(json_text(result) if json else show_evaluation(result)),
        lambda result: 0 if result.passed else GATE_FAILED,
    )
