"""`tune`: time the real choices, and write the fastest as a hints file."""

from narrowgauge.api.command import takes
from narrowgauge.benchmarking import tuning
from narrowgauge.options.benchmark import TuneOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.tuning import Tuning


@takes(TuneOptions)
def tune(options: TuneOptions) -> Tuning:
    """Choose the runtime, threads, streams, and each layer's method and target.

    A runtime or thread count that is given stays as it is. Each choice is timed for `seconds`.
    The file holds the defaults unless something else is clearly faster with the same outputs.
    """
    with open_context("tune", options) as context:
        return tuning.tune(options, context)
