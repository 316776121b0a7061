"""`evaluate`: a model's scores on labelled samples."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from narrowgauge.data.dataset import Dataset
from narrowgauge.delivery import Delivery
from narrowgauge.errors import DataError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.machine import machine_in
from narrowgauge.execution.spreading import join_cluster, spread
from narrowgauge.files import PathLike, locate
from narrowgauge.measure.inference import Runnable, infer
from narrowgauge.measure.metric import Metric
from narrowgauge.options.checker_job import launched_by, resolve_jobs
from narrowgauge.options.declared import (
    CheckerOptions,
    DataOptions,
    MetricOptions,
    RuntimeOptions,
    picked,
    positive,
    refuse_unknown,
    split_checker_options,
)
from narrowgauge.options.folders import find_folder, holds_arrays
from narrowgauge.options.machine import host_of, opens_machine
from narrowgauge.options.metrics import PREVIEW, metrics_to_report
from narrowgauge.options.runtime import choose_runtime
from narrowgauge.options.samples import Data, open_samples
from narrowgauge.progress import Progress
from narrowgauge.report.evaluation import Evaluation, EvaluationRun, SkippedSample
from narrowgauge.report.gallery import Collector
from narrowgauge.report.layers import Evidence
from narrowgauge.report.pages.page import Gallery
from narrowgauge.report.writing import Report

if TYPE_CHECKING:
    from narrowgauge.execution.cluster import Cluster


class EvaluateOptions(DataOptions, MetricOptions, RuntimeOptions, CheckerOptions, total=False):
    pass


class _Loaded(NamedTuple):
    model: str
    runtime: str
    device: str
    session: Runnable


@opens_machine
def evaluate(
    model: PathLike | None = None,
    data: Data | None = None,
    *,
    batch_size: int | None = None,
    scheduler: str | None = None,
    report: PathLike | None = None,
    samples: bool = False,
    report_samples: bool = False,
    force: bool = False,
    progress: str | bool | None = None,
    **options: Unpack[EvaluateOptions],
) -> Evaluation:
    """Score a model on labelled `data`, or as the Accuracy Checker file `config` describes."""
    arguments = dict(locals())
    delivery = Delivery.for_command(arguments)
    page = Report.wanted(evaluate, arguments, delivery)
    refuse_unknown("evaluate", options, EvaluateOptions)
    batch = None if batch_size is None else positive(batch_size, "--batch-size")
    config, rest = split_checker_options(options)
    if config:
        _refuse_beside_config(
            {"data": data, **picked(DataOptions, rest), **picked(MetricOptions, rest)}
        )
    elif model is None or data is None:
        raise OptionError("Name a model and its --data, or an Accuracy Checker config with -c.")
    galleries: list[Gallery] | None = [] if page and page.shows_samples else None
    with ExitStack() as stack:
        evaluator = _Evaluator(batch, Progress(progress), join_cluster(stack, scheduler), galleries)
        if config:
            runs = tuple(evaluator.on_config(model, config, picked(RuntimeOptions, rest)))
        else:
            assert model is not None
            assert data is not None
            runs = (evaluator.on_data(model, data, rest),)
    result = Evaluation(
        metrics={
            name if len(runs) == 1 else f"{number}/{name}": value
            for number, run in enumerate(runs, 1)
            for name, value in run.metrics.items()
        },
        passed=all(check.met for run in runs for check in run.references),
        runs=runs,
        on=host_of(machine_in(options)),
    )
    if page:
        page.write(result, Evidence(galleries=galleries or ()))
    return result


def _refuse_beside_config(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise OptionError(
                f"--{name.replace('_', '-')} cannot go with -c: the config names the data and the "
                "metrics. Leave it out; --source moves the data and --metric-name picks a metric."
            )


@dataclass
class _Evaluator:
    """What all the runs of one call share."""

    batch: int | None
    progress: Progress
    cluster: "Cluster | None"
    galleries: list[Gallery] | None
    """If given, it gains the samples that a classifier gets wrong."""

    def on_data(self, model: PathLike, data: Data, options: Mapping[str, Any]) -> EvaluationRun:
        if generative := find_folder(model, options, holds_arrays(data)):
            from narrowgauge.api.folders import evaluate_folder

            given = {**options, "batch_size": self.batch, "scheduler": self.cluster}
            return evaluate_folder(os.fspath(model), generative, data, given, self.progress)
        loaded = self._load(model, picked(RuntimeOptions, options))
        session = loaded.session
        with open_samples(
            data, session.inputs, model, outputs=session.outputs, **picked(DataOptions, options)
        ) as samples:
            if not samples.labelled:
                raise DataError(
                    "The data has no labels to score against. Pass --labels, or measure the model "
                    "against its float original with `narrowgauge compare`."
                )
            positions = np.linspace(0, len(samples) - 1, min(PREVIEW, len(samples))).astype(int)
            preview = list(infer(session, samples.read(positions)))
            metrics = metrics_to_report(samples, preview, model, **picked(MetricOptions, options))
            name = os.fspath(data) if isinstance(data, str | os.PathLike) else "the given samples"
            return self._score(loaded, name, samples, metrics, self.batch or 1)

    def on_config(
        self, model: PathLike | None, config: CheckerOptions, options: RuntimeOptions
    ) -> Iterator[EvaluationRun]:
        for job in resolve_jobs(
            model,
            weights=options.get("weights"),
            runtime=options.get("runtime"),
            device=options.get("device"),
            **config,
        ):
            loaded = self._load(job.model, picked(RuntimeOptions, launched_by(job, options)))
            task = job.open(loaded.session.inputs)
            with task.samples as samples:
                batch = self.batch or job.batch or 1
                run = self._score(loaded, job.dataset, samples, task.metrics, batch)
            yield run.model_copy(update={"references": job.check_references(run.metrics)})

    def _load(self, model: PathLike, options: RuntimeOptions) -> _Loaded:
        path = locate(model, "model")
        runtime, loading = choose_runtime(path, **options)
        session: Runnable
        if self.cluster is None:
            session = runtime.load(path, loading)
        else:
            client = Client(runtime.name, isolated=False)
            session = spread(self.cluster, client.session(path, loading))
        return _Loaded(os.fspath(model), runtime.name, loading.device, session)

    def _score(
        self, loaded: _Loaded, dataset: str, samples: Dataset, metrics: Sequence[Metric], batch: int
    ) -> EvaluationRun:
        top1 = next((each for each in metrics if each.name == "top1"), None)
        collector = None
        records: dict[Metric, list[Any]] = {metric: [] for metric in metrics}
        with self.progress.step("Evaluating", len(samples)) as advance:
            for sample, outputs in infer(loaded.session, samples.read(range(len(samples))), batch):
                for metric, own in records.items():
                    own.append(metric.observe(sample, outputs, outputs))
                if top1 and self.galleries is not None:
                    collector = collector or Collector(
                        samples, loaded.model, [(sample, outputs)], metrics
                    )
                    collector.check(sample, outputs, is_wrong=not top1.score(records[top1][-1:]))
                advance()
        if collector and self.galleries is not None:
            self.galleries += filter(None, [collector.mistakes("Wrong answers")])
        doubt = next(filter(None, (metric.doubt(own) for metric, own in records.items())), None)
        if doubt:
            logging.getLogger(__name__).warning("%s", doubt)
        return EvaluationRun(
            model=loaded.model,
            dataset=dataset,
            runtime=loaded.runtime,
            device=loaded.device,
            samples=len(samples),
            metrics={metric.name: metric.score(own) for metric, own in records.items()},
            skipped=tuple(SkippedSample(name=s.name, reason=s.reason) for s in samples.skipped),
            warnings=(doubt,) if doubt else (),
        )
