"""`evaluate`: a model's scores on labelled samples."""

from narrowgauge.api.command import takes
from narrowgauge.evaluation import course
from narrowgauge.models.opening import models_to_evaluate
from narrowgauge.options.commands import EvaluateOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.evaluation import Evaluation


@takes(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Score a model on labelled `data`, or as the Accuracy Checker file `config` describes."""
    with open_context("evaluate", options) as context:
        return course.evaluate(models_to_evaluate(options, context.machine), options, context)
