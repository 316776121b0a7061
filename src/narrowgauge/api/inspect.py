"""`inspect`: what is in a model, and what it costs."""

from narrowgauge.api.command import takes
from narrowgauge.inspection.describing import describe
from narrowgauge.options.commands import InspectOptions
from narrowgauge.options.context import delivery_for, report_for
from narrowgauge.report.inspection import Inspection


@takes(InspectOptions)
def inspect(options: InspectOptions) -> Inspection:
    """Describe a model's subgraphs, operators and tensors, with their costs. No runtime is used.

    `subgraph`, `tensors` and `operators` narrow the lists, by index or as text like "3-7,9".
    `values` adds each constant's first values. `shape` gives the inputs' open dimensions.
    `config` writes a .config file of settings for each type of operator, named after `prefix`.
    """
    delivery = delivery_for(options)
    return describe(options, delivery, report_for("inspect", options, delivery))
