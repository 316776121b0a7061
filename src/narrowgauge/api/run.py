"""`run`: execute a model on the user's data, under hints, and save its outputs."""

from narrowgauge.api.command import takes
from narrowgauge.benchmarking import running
from narrowgauge.options.benchmark import RunOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.hints import Run


@takes(RunOptions)
def run(options: RunOptions) -> Run:
    """Run every sample, and save each output under its name with the samples on the first axis."""
    with open_context("run", options) as context:
        return running.run(options, context)
