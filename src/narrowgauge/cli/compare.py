"""`narrowgauge compare`."""

from typing import Annotated, Any

import typer

from narrowgauge.cli import GATE_FAILED
from narrowgauge.cli.command import conclude
from narrowgauge.cli.data_flags import data_flags
from narrowgauge.cli.groups import Json, with_flags
from narrowgauge.cli.json_output import json_text
from narrowgauge.cli.metric_flags import metric_flags
from narrowgauge.cli.report_flags import report_flags
from narrowgauge.cli.runtime_flags import SHAPE_HELP, option, runtime_flags


def _flags(
    data: Annotated[
        str | None,
        option("--data", help="Pictures, a text table or an .npz.", metavar="PATH", panel="Data"),
    ] = None,
    threshold: Annotated[
        float | None,
        option("--threshold", help="Exit with 1 if the drop is greater than this.", panel=None),
    ] = None,
    strict: Annotated[
        bool, option("--strict", help="Hold the drop's 95% bound to the threshold.", panel=None)
    ] = False,
    layer_samples: Annotated[
        int | None,
        option("--layer-samples", help="Compare layers on this many. Default: 16.", panel="Data"),
    ] = None,
    shape: Annotated[str | None, option("--shape", help=SHAPE_HELP, panel="Data")] = None,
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


@with_flags(_flags, data_flags, metric_flags, runtime_flags, report_flags)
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
    from narrowgauge.api.compare import compare as run
    from narrowgauge.report.compare import show_comparison

    conclude(
        lambda: run(float_model, other_model, **options),
        lambda result: print(json_text(result) if json else show_comparison(result, every_layer)),
        lambda result: GATE_FAILED if result.verdict == "keep-float" else 0,
    )
