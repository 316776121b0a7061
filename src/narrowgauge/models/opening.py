"""Opens what the user named as a Model. This is the one place that tells a folder from a file."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING

from narrowgauge.benchmarking.sweeps import counts_in, items_in, runtimes_to_time
from narrowgauge.calibration.output_paths import names_a_model_file
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import HERE, Machine
from narrowgauge.files import PathLike, locate
from narrowgauge.models import torch_module
from narrowgauge.models.contract import Model
from narrowgauge.models.exporting import exported_if_checkpoint
from narrowgauge.models.file.model import ModelFile
from narrowgauge.models.generative.finding import find_folder
from narrowgauge.options.base import Options, flag_of
from narrowgauge.options.benchmark import BenchmarkOptions
from narrowgauge.options.commands import ApplyOptions, CompareOptions, EvaluateOptions
from narrowgauge.options.groups import (
    CheckerOptions,
    DataOptions,
    GenerationOptions,
    MetricOptions,
    ModelOptions,
)
from narrowgauge.options.samples import holds_arrays
from narrowgauge.options.target import reads

if TYPE_CHECKING:
    from narrowgauge.calibration.contract import Job


def open_model(
    name: PathLike,
    options: Options,
    machine: Machine,
    *,
    as_file: bool = False,
    role: str = "model",
    **changes: object,
) -> Model:
    """Open a file, a folder or a repository, for a command with these options.

    `as_file` says that the call treats it as one file, as a repository's only model can be.
    `changes` replace some of the options for this model.
    """
    own, name = ModelOptions.among(options, **changes), exported_if_checkpoint(name)
    if source := find_folder(name, own.runtime_name, as_file):
        from narrowgauge.models.generative.model import GenerativeFolder, refuse_file_options

        refuse_file_options(options)
        return GenerativeFolder(os.fspath(name), source, own, machine)
    path = locate(name, role, runtime=own.runtime_name)
    if unsuited := next(iter(GenerationOptions.among(options).given()), None):
        raise OptionError(
            f"{flag_of(unsuited)} is for a generative model's folder. Name the folder, "
            "or give a file's input sizes with --shape."
        )
    return ModelFile(os.fspath(name), path, own, machine)


def model_to_calibrate(job: "Job") -> tuple[Model, "Job"]:
    """Return the model, and the job with whatever a config or an export has settled."""
    job = replace(job, options=(options := job.options.on_own_runtime()))
    if options.config is not None:
        return _configured_to_calibrate(job)
    if options.model is None or options.data is None:
        raise OptionError(
            "Name a model and its samples, as in `narrowgauge calibrate model.onnx "
            "--data PATH`, or an Accuracy Checker config with -c."
        )
    if torch_module.is_module(options.model):
        job = replace(job, options=(options := torch_module.exported(job)))
    assert isinstance(options.model, str | os.PathLike)
    as_file = bool(
        options.shape or holds_arrays(options.data) or names_a_model_file(options.output)
    )
    return open_model(options.model, options, job.machine, as_file=as_file), job


def _configured_to_calibrate(job: "Job") -> tuple[Model, "Job"]:
    options = job.options
    if torch_module.is_module(options.model):
        raise OptionError("A torch.nn.Module takes `data`, not a config. Export it to ONNX first.")
    if options.data is not None or options.validation is not None:
        raise OptionError("The config names the data, so leave out --data and --validation, or -c.")
    assert isinstance(options.model, str | os.PathLike | None)
    _refuse_beside_config(options)
    (model,) = _configured(options.model, options, job.machine, only_one=True)
    assert model.config is not None
    batch_size, shape = (
        options.batch_size or model.config.batch,
        options.shape or model.config.shapes,
    )
    return model, replace(job, options=replace(options, batch_size=batch_size, shape=shape or None))


def models_to_evaluate(options: EvaluateOptions, machine: Machine) -> Sequence[Model]:
    """Return the one model that was named, or one for each launcher and dataset of a config."""
    if options.config is None:
        assert options.model is not None
        return [open_model(options.model, options, machine, as_file=holds_arrays(options.data))]
    _refuse_beside_config(options)
    return _configured(options.model, options, machine)


def models_to_compare(options: CompareOptions, machine: Machine) -> tuple[Model, Model]:
    """Return the float model and the other one. --weights belongs to the first."""
    as_file, runtime = holds_arrays(options.data), options.float_runtime
    first = open_model(
        options.float_model,
        options,
        machine,
        as_file=as_file,
        role="float model",
        runtime=runtime or options.runtime,
    )
    second = open_model(
        options.other_model, options, machine, as_file=as_file, role="second model", weights=None
    )
    if type(first) is not type(second):
        folder, other = (second, first) if isinstance(first, ModelFile) else (first, second)
        raise OptionError(
            f"{folder.name} is a generative model's folder, so {other.name} must be one too."
        )
    # --runtime is for the second model alone if it cannot read the first.
    if isinstance(first, ModelFile) and runtime is None:
        can_read = reads(options.runtime_name, first.format)
        first = first if can_read else first.on(None, options.threads)
    return first, second


def model_to_apply_to(options: ApplyOptions) -> Model:
    """Return the float model that a plan is applied to."""
    return open_model(options.model, options, HERE, as_file=names_a_model_file(options.output))


def models_to_time(options: BenchmarkOptions, machine: Machine) -> list[Model]:
    """Return each model on every runtime that was asked for, with every thread count."""
    models = list(_named_to_time(options, machine))
    if len({type(model) for model in models}) > 1:
        raise OptionError(
            "A generative model's folder is timed by whole requests, and a file by single runs. "
            "Time them in separate commands."
        )
    runtimes = runtimes_to_time(models, options.runtime, machine)
    return [
        model.on(runtime, threads)
        for model, own_runtimes in zip(models, runtimes, strict=True)
        for runtime, threads in product(own_runtimes, counts_in(options.threads, "--threads"))
    ]


def _named_to_time(options: BenchmarkOptions, machine: Machine) -> Iterator[Model]:
    unswept = replace(options, runtime=None, threads=None)
    if options.config is not None:
        names: list[PathLike | None] = [*options.model_names]
        for name in names or [None]:
            # A launcher may have several datasets, but is timed once.
            models = reversed(_configured(name, unswept, machine))
            once = {(m.path, m.options.runtime, m.options.device): m for m in models}
            yield from reversed(once.values())
        return
    if not options.model_names:
        raise OptionError("Name a model, or an Accuracy Checker config with -c.")
    as_file = bool(options.shape or options.batch or holds_arrays(options.data))
    # Of a folder with both formats, the IR is timed if that alone is asked for.
    asked = "openvino" if list(items_in(options.runtime)) == ["openvino"] else None
    for name in options.model_names:
        yield open_model(name, unswept, machine, as_file=as_file, runtime=asked)


def _configured(
    name: PathLike | None, options: CheckerOptions, machine: Machine, only_one: bool = False
) -> list[ModelFile]:
    """Return the models that an Accuracy Checker config launches, one for each dataset."""
    from narrowgauge.options import checker_job  # slow to import

    own = ModelOptions.among(options)
    jobs = checker_job.resolve_jobs(name, options, own)
    if only_one:
        checker_job.require_one(jobs)
    return [
        ModelFile(str(job.model), job.model, checker_job.launched_by(job, own), machine, job)
        for job in jobs
    ]


def _refuse_beside_config(options: Options) -> None:
    given = {**DataOptions.among(options).given(), **MetricOptions.among(options).given()}
    names = [*(["data"] if "data" in options.given() else []), *given]
    for name in names:
        raise OptionError(
            f"{flag_of(name)} cannot go with -c: the config names the data and the metrics. "
            "Leave it out; --source moves the data and --metric-name picks a metric."
        )
