"""Opens a model file, its samples and its runtime for calibration."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from narrowgauge import formats
from narrowgauge.calibration import cache_keys, replica
from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.destination import destination_of_file
from narrowgauge.calibration.file import microcontroller
from narrowgauge.calibration.file.calibrator import FileCalibrator
from narrowgauge.calibration.file.platform import platform_of
from narrowgauge.calibration.file.timed_rewrites import with_timed_rewrites
from narrowgauge.calibration.moves.catalogue import allowed_moves, restructured
from narrowgauge.calibration.output_paths import folder_for, folder_to_copy, format_of, output_for
from narrowgauge.calibration.workbench import workload
from narrowgauge.calibration.workbench.building import Workbench
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.calibration.workbench.stages import open_draft
from narrowgauge.data.samples import Samples
from narrowgauge.data.shapes import Shapes, parse_shapes
from narrowgauge.delivery import Origin
from narrowgauge.errors import OptionError
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.machine import HERE
from narrowgauge.execution.spreading import join_cluster
from narrowgauge.execution.timing_inputs import (
    Feed,
    feeds_to_time,
    of_middling_length,
    work_depends_on_data,
)
from narrowgauge.files import sha256_of
from narrowgauge.layouts import conventions_of
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.groups import ModelOptions
from narrowgauge.options.target import choose_target
from narrowgauge.quantize.network import Layer
from narrowgauge.scratch import scratch_folder

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import CheckerJob

_SHARE_FOR_REWRITES = 0.08
"""The most of a time budget that timing the exact rewrites may take."""


def open_calibrator(
    job: Job,
    name: str,
    model: Path,
    model_options: ModelOptions,
    config: "CheckerJob | None",
    stack: ExitStack,
) -> FileCalibrator:
    """Read the model and its samples, and reserve the output. The stack closes what is opened."""
    options, moves = job.options, allowed_moves(job.options.allowed_names)
    root = folder_to_copy(name, model, options.output)
    output = _output_of(name, model, root, options, model_options.runtime_name)
    target = choose_target(model, _for_format(output, model_options), job.machine)
    platform, target = platform_of(model, target, options)
    microcontroller.check_options(options, platform, format_of(output))

    scratch = stack.enter_context(scratch_folder())
    # Without a search no candidate has another to take its place, so isolation gains nothing.
    isolation = options.isolate and options.search, options.timeout_seconds
    client = stack.enter_context(closing(target.client(*isolation)))
    cluster = join_cluster(stack, options.scheduler)
    with job.progress.step("Reading the model"):
        weights, extensions = target.load_options.weights, target.load_options.extensions
        source = open_source(
            model, weights, format_of(output), platform.rewrites, extensions=extensions
        )
        microcontroller.check_operators(source, platform)
        sha256 = sha256_of(*source.files)
        target = target.with_same_noise(layer.type for layer in source.network.layers)
        draft = None
        if options.draft is not None:
            draft = open_draft(options.draft, model, source.format, platform.rewrites, scratch)
            job.delivery.protect(draft.files)
        deployed = client.session(model, target.load_options, trusted=True)
        client.load(deployed)
    shapes = parse_shapes(options.shape, deployed.inputs)
    if config is None:
        work = workload.from_data(stack, name, deployed, shapes, options)
    else:
        work = workload.from_config(stack, config, deployed)

    job.delivery.protect([*source.files, *work.files])
    samples = [options.data, options.validation, options.labels]
    origin = Origin("calibrate", sha256)
    destination = destination_of_file(
        job.delivery, output, origin, model, root, platform.name, samples, has_plan=True
    )
    job.delivery.reserve(destination.output)

    reference, home = deployed, target.machine
    if target.replica_runtime:
        local = stack.enter_context(closing(HERE.client(target.replica_runtime, *isolation)))
        if replicated := replica.of_file(local, deployed, work.calibration):
            reference, home = replicated, HERE
    setting = cache_keys.setting_of(home, home.runtime(reference.client.runtime), reference.options)
    layers, sorted_batch = source.network.layers, conventions_of(model).sorted_batch
    feeds_for = partial(_feeds, reference, layers, work, shapes, options.batch_size, sorted_batch)
    workbench = Workbench(
        source,
        sha256,
        target,
        deployed,
        reference,
        scratch,
        feeds_for(work.calibration),
        options.timing_iterations,
        cache_keys.model_cache(job.run_folder, (sha256, source.format, source.rewrites), setting),
        cluster,
        restructured,
        feeds_for,
        draft,
    )
    if options.search and platform.is_this_machine and options.objective == "latency":
        most_seconds = job.budget.share(_SHARE_FOR_REWRITES)
        workbench = with_timed_rewrites(workbench, platform, job.progress, most_seconds)
    return FileCalibrator(job, name, platform, workbench, work, moves, destination, stack)


def _output_of(
    name: str, model: Path, root: Path | None, options: CalibrateOptions, runtime: str | None
) -> Path:
    """Return the model's path. An ONNX model becomes IR if OpenVINO is to run it."""
    if root is not None:
        return folder_for(name, options.output, options.output_dir) / model.relative_to(root)
    format = formats.detect(model)
    if format == "onnx" and runtime == "openvino":
        format = "openvino"
    return output_for(model, format, options.output, options.output_dir)


def _for_format(output: Path, options: ModelOptions) -> ModelOptions:
    """Choose OpenVINO where the output is IR, which no other runtime reads."""
    if format_of(output) != "openvino":
        return options
    if options.runtime_name not in (None, "openvino"):
        raise OptionError(
            f"Only openvino runs {output.name}, so leave out --runtime {options.runtime}, "
            "or give the output another suffix."
        )
    return replace(options, runtime="openvino")


def _feeds(
    session: WorkerSession,
    layers: Sequence[Layer],
    work: workload.Workload,
    shapes: Shapes,
    batch_size: int | None,
    sorted_batch: int | None,
    samples: Samples,
) -> list[Feed]:
    """Return the inputs to time the model on. `sorted_batch` is that of the model's library."""
    has_subgraphs = any(layer.subgraph for layer in layers)
    varies = has_subgraphs or work_depends_on_data(layer.type for layer in layers)
    if sorted_batch and not (batch_size or shapes or work.keeps_padding):
        samples, batch_size = of_middling_length(samples, sorted_batch), sorted_batch
    return feeds_to_time(session, samples, shapes, batch_size, work.keeps_padding, varies)
