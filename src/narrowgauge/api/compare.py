"""`compare`: which layers cost a second version of a model its accuracy or its speed."""

from narrowgauge.api.command import takes
from narrowgauge.comparison import course
from narrowgauge.models.opening import models_to_compare
from narrowgauge.options.commands import CompareOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.comparison import Comparison


@takes(CompareOptions)
def compare(options: CompareOptions) -> Comparison:
    """Compare two versions of a model on `data`: as a whole, and layer by layer.

    With `threshold` the result's `verdict` says whether the drop is within it. `runtime` runs
    both models, or only the second where it cannot read the first or `float_runtime` is given.
    """
    with open_context("compare", options) as context:
        return course.compare(*models_to_compare(options, context.machine), options, context)
