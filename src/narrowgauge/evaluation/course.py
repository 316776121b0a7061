"""The course of an evaluation, for any kind of model: run the samples, score, describe."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack

from narrowgauge.execution.spreading import join_cluster
from narrowgauge.models.contract import Model, Scored
from narrowgauge.options.commands import EvaluateOptions
from narrowgauge.options.context import Context
from narrowgauge.options.groups import Data
from narrowgauge.options.machine import host_of
from narrowgauge.report.evaluation import Evaluation, EvaluationRun, SkippedSample
from narrowgauge.report.layers import Evidence


def evaluate(models: Sequence[Model], options: EvaluateOptions, context: Context) -> Evaluation:
    """Score each model on its samples, and write any report."""
    runs, galleries = [], []
    with ExitStack() as stack:
        cluster = join_cluster(stack, options.scheduler)
        for model in models:
            with model.runner(options.data, context, cluster) as runner:
                scored = runner.score(options.batch_size)
            runs.append(_run_of(model, options.data, scored))
            if scored.mistakes:
                galleries.append(scored.mistakes)
    result = Evaluation(
        metrics={
            name if len(runs) == 1 else f"{number}/{name}": value
            for number, run in enumerate(runs, 1)
            for name, value in run.metrics.items()
        },
        passed=all(check.met for run in runs for check in run.references),
        runs=tuple(runs),
        on=host_of(context.machine),
    )
    if context.report:
        context.report.write(result, Evidence(galleries=galleries))
    return result


def _run_of(model: Model, data: Data | None, scored: Scored) -> EvaluationRun:
    doubts = (metric.doubt(records) for metric, records in scored.records.items())
    if doubt := next(filter(None, doubts), None):
        logging.getLogger(__name__).warning("%s", doubt)
    data_name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the given samples"
    scores = {metric.name: metric.score(records) for metric, records in scored.records.items()}
    return EvaluationRun(
        model=model.name,
        dataset=scored.dataset or data_name,
        runtime=model.target.runtime.name,
        device=model.target.load_options.device,
        samples=scored.samples,
        metrics=scores,
        references=scored.check_references(scores),
        skipped=tuple(SkippedSample(name=bad.name, reason=bad.reason) for bad in scored.skipped),
        warnings=(doubt,) if doubt else (),
    )
