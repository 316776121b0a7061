"""Accuracy Checker configs, as jobs for `evaluate`, `calibrate` and `benchmark`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from narrowgauge.accuracy_checker.config import CheckerConfig, ModelLauncher, Pipeline
from narrowgauge.accuracy_checker.datasets import subset_size
from narrowgauge.accuracy_checker.document import Folders
from narrowgauge.accuracy_checker.job import CheckerJob
from narrowgauge.accuracy_checker.launchers import OpenVinoLauncher
from narrowgauge.accuracy_checker.selection import narrow, runtime_for, with_models
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, locate
from narrowgauge.options.groups import CheckerOptions, ModelOptions, RuntimeOptions
from narrowgauge.report.evaluation import CheckedPipeline, ConfigCheck, ForeignLauncher

_log = logging.getLogger(__name__)


def check_config(options: CheckerOptions, runtime: str | None = None) -> ConfigCheck:
    """Validate a config without its model or data. Raises OptionError with every problem."""
    config, targets = _read(options)
    chosen = narrow(targets, None, runtime, None) if runtime else targets
    return ConfigCheck(
        config=str(config.file),
        definitions=str(config.definitions) if config.definitions else None,
        pipelines=tuple(
            CheckedPipeline(
                model=pipeline.target.name,
                framework=pipeline.target.launcher.framework,
                dataset=pipeline.dataset.settings.name,
                metrics=tuple(pipeline.dataset.metrics),
                place=str(pipeline.target.launcher.place),
            )
            for pipeline in _pipelines(config, chosen, options)
        ),
        foreign_launchers=tuple(
            ForeignLauncher(framework=name, place=str(place)) for name, place in config.foreign
        ),
    )


def resolve_jobs(
    model: PathLike | None, options: CheckerOptions, overrides: RuntimeOptions
) -> tuple[CheckerJob, ...]:
    """Return one job for each dataset of each selected model. A named `model` replaces theirs."""
    weights, runtime, device = overrides.weights, overrides.runtime, overrides.device
    if model is None and options.models and Path(options.models).expanduser().is_file():
        model, options = options.models, CheckerOptions.among(options, models=None)
    file = None if model is None else locate(model, "model")
    config, targets = _read(options)
    pipelines = _pipelines(config, narrow(targets, file, runtime, device), options)
    for name, place in config.foreign:
        _log.warning("The launcher at %s is not run: %s is not supported.", place, name)

    def roots(*keys: str) -> list[Path]:
        given = options.given()
        named = [_folder(given[key], key) for key in keys if key in given]
        return named if keys[0] in given else [Path(), config.file.parent, *named]

    jobs = []
    search = options.models is not None
    for pipeline, path in with_models(pipelines, file, roots("models"), search):
        launcher = pipeline.target.launcher
        on = (device or launcher.device).lower()
        own_weights = extension = None
        if isinstance(launcher, OpenVinoLauncher):
            own_weights, extension = launcher.weights, launcher.extension(on)
        bin_file = None if file else _weights_file(own_weights, roots("models"))
        jobs.append(
            CheckerJob(
                model=path,
                weights=locate(weights, "weights file") if weights else bin_file,
                runtime=runtime_for(pipeline.target, path, runtime),
                device=on,
                extension=extension,
                extensions_folder=roots("extensions")[0] if options.extensions else None,
                pipeline=pipeline,
                folders=Folders(roots("source", "annotations")),
            )
        )
    return tuple(jobs)


def require_one(jobs: Sequence[CheckerJob]) -> None:
    """Refuse several jobs, for a command that takes only one."""
    if len(jobs) > 1:
        choices = "".join(
            f"\n  {job.pipeline.dataset.settings.place}: {job.name} on {job.dataset}"
            for job in jobs
        )
        raise OptionError(
            "This needs one model and one dataset. Choose by naming MODEL, with --target-tags "
            f"or --metric-name, or keep one in the config:{choices}"
        )


def launched_by(job: CheckerJob, options: ModelOptions) -> ModelOptions:
    """Return the options with the job's runtime, device, weights and extension filled in."""
    options = replace(options, runtime=job.runtime, device=job.device, weights=job.weights)
    if job.device.startswith("gpu"):
        return replace(options, gpu_extension=options.gpu_extension or job.extensions)
    return replace(options, cpu_extension=options.cpu_extension or job.extensions)


def _read(options: CheckerOptions) -> tuple[CheckerConfig, list[ModelLauncher]]:
    file, definitions = options.config, options.definitions
    if file is None:
        raise OptionError("Name an Accuracy Checker config with -c.")
    config = CheckerConfig(
        locate(file, "config", OptionError),
        None if definitions is None else locate(definitions, "definitions file", OptionError),
    )
    written = options.target_tags or ()
    tags = ",".join([written] if isinstance(written, str) else written).replace(",", " ").split()
    return config, config.targets(options.target_framework, tags)


def _pipelines(
    config: CheckerConfig, targets: Sequence[ModelLauncher], options: CheckerOptions
) -> list[Pipeline]:
    pipelines = config.pipelines(targets)
    adjusted = [_adjusted(pipeline, options) for pipeline in pipelines]
    if not any(pipeline.dataset.metrics for pipeline in adjusted):
        known = {
            f"{name} (type {metric.type})": None
            for pipeline in pipelines
            for name, metric in pipeline.dataset.metrics.items()
        }
        raise OptionError(f"{config.file} has no such metric. It has: {', '.join(known)}.")
    return [pipeline for pipeline in adjusted if pipeline.dataset.metrics]


def _adjusted(pipeline: Pipeline, options: CheckerOptions) -> Pipeline:
    """Return the pipeline with only the metrics and the subset that were asked for."""
    dataset, settings = pipeline.dataset, pipeline.dataset.settings
    metrics = {
        name: metric
        for name, metric in dataset.metrics.items()
        if options.metric_name in (None, name) and options.metric_type in (None, metric.type)
    }
    if (size := options.subset_size) is not None:
        try:
            settings = settings.model_copy(update={"subsample_size": subset_size(str(size))})
        except ValueError as cause:
            raise OptionError(f"Cannot use --subset-size {size}: {cause}.") from cause
    return replace(pipeline, dataset=replace(dataset, settings=settings, metrics=metrics))


def _folder(path: Any, option: str) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        raise OptionError(f"--{option} {folder} is not a folder. Check the path.")
    return folder


def _weights_file(written: str | None, roots: Sequence[Path]) -> Path | None:
    if written is None:
        return None
    paths = [root / written for root in roots]
    return locate(next(filter(Path.exists, paths), paths[0]), "weights file")
