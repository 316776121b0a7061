"""`calibrate`: the fastest model within a threshold, or word that float is best."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from narrowgauge import formats
from narrowgauge.calibration import agreement, cache_keys, device, torch_module, workload
from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.destination import destination_of_file
from narrowgauge.calibration.file_calibrator import FileCalibrator
from narrowgauge.calibration.output_paths import folder_for, format_of, is_whole_folder, output_for
from narrowgauge.calibration.padded_batches import skipping_padding
from narrowgauge.calibration.run import calibrate_with
from narrowgauge.calibration.runner import TrialRunner
from narrowgauge.calibration.sources import open_source
from narrowgauge.configuration import CalibratorConfiguration
from narrowgauge.data.shapes import ShapeSpec, parse_shapes
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import HERE, machine_in
from narrowgauge.execution.run_folder import DEFAULT_LIMIT, RunFolder, chosen_path
from narrowgauge.execution.spreading import join_cluster
from narrowgauge.execution.timing_inputs import feeds_to_time, work_depends_on_data
from narrowgauge.files import PathLike, locate, scratch_folder, sha256_of
from narrowgauge.options.declared import (
    CheckerOptions,
    DataOptions,
    GenerationOptions,
    MetricOptions,
    RuntimeOptions,
    picked,
    refuse_unknown,
    split_checker_options,
)
from narrowgauge.options.folders import find_folder, holds_arrays, refuse_for_file
from narrowgauge.options.machine import opens_machine
from narrowgauge.options.request import Request, bytes_in
from narrowgauge.options.runtime import choose_runtime
from narrowgauge.options.samples import Data
from narrowgauge.platforms.choice import choose_platform, saturates, with_io_type
from narrowgauge.progress import Progress
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.writing import Report, wants_samples

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import Job as CheckerJob


class _Options(
    DataOptions, MetricOptions, GenerationOptions, RuntimeOptions, CheckerOptions, total=False
):
    pass


@opens_machine
def calibrate(
    model: PathLike | CalibratorConfiguration | torch_module.Module | None = None,
    data: Data | None = None,
    *,
    validation: Data | None = None,
    threshold: float | None = None,
    objective: Literal["latency", "size"] = "latency",
    platform: str | None = None,
    io_type: Literal["float", "int8", "uint8"] | None = None,
    ram_limit: int | str | None = None,
    flash_limit: int | str | None = None,
    shape: ShapeSpec | None = None,
    strict: bool = False,
    search: bool = True,
    time_budget: float | str | None = None,
    seed: int = 0,
    exclude: str | Sequence[str] | None = None,
    exclude_types: str | Sequence[str] | None = None,
    percentiles: Sequence[float] = (),
    batch_size: int | None = None,
    timing_iterations: int | None = None,
    output: PathLike | None = None,
    output_dir: PathLike | None = None,
    export_finalists: PathLike | None = None,
    run_dir: PathLike | bool | None = None,
    run_dir_limit: int | str | None = None,
    isolate: bool = True,
    candidate_timeout: float | str | None = None,
    scheduler: str | None = None,
    report: PathLike | None = None,
    samples: bool = False,
    report_samples: bool = False,
    force: bool = False,
    progress: str | bool | None = None,
    allow: str | Sequence[str] | None = None,
    standard_operators: bool = False,
    **options: Unpack[_Options],
) -> CalibrationResult:
    """Quantize a float model to the fastest, or smallest, one whose drop is within `threshold`.

    `data` is a path, an array, a dict of arrays or any iterable of samples. The model and its Plan
    are written to `output` (by default `<stem>_i8` in the current folder), unless the result's
    `verdict` is `keep-float`. The arguments are the command's flags: see docs/calibrate.md.
    A generative model's folder gives a folder: see docs/generative.md.
    A `torch.nn.Module` is first exported beside the output, as `<stem>.float.onnx`.
    """
    arguments = dict(locals())
    delivery = Delivery.for_command(arguments)
    page = Report.wanted(calibrate, arguments, delivery)
    started = time.monotonic()
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    refuse_unknown("calibrate", options, _Options)
    if isinstance(model, CalibratorConfiguration):
        stored = asdict(model)
        model = stored.pop("model")
        threshold = _first(threshold, stored.pop("threshold"))
        batch_size = _first(batch_size, stored.pop("batch_size"))
        progress = _first(progress, stored.pop("progress"))
        given = stored | given
    shown = Progress(progress)
    config, name, given = _subject(model, data, validation, given)
    if config:
        batch_size, shape = _first(batch_size, config.batch), shape or config.shapes
    shape = shape or None
    request = Request.of(locals())
    limit = bytes_in(run_dir_limit, "--run-dir-limit") or DEFAULT_LIMIT
    folder = RunFolder(chosen_path(run_dir), limit)
    machine = machine_in(given)
    budget = Budget(request.time_budget or math.inf, started)
    job = Job(str(name), request, machine, budget, shown, folder, wants_samples(arguments))
    as_file = bool(
        config
        or shape
        or holds_arrays(data)
        or Path(output or "").suffix in formats.SUFFIXES.values()
    )
    if generative := find_folder(name, given, as_file):
        from narrowgauge.api.folders import calibrate_folder

        given |= {"io_type": io_type, "scheduler": scheduler, "config": config}
        place = folder_for(str(name), output, output_dir)
        result = calibrate_folder(
            job, generative, data, validation, given, place, delivery, isolate
        )
        if page:
            page.write(result)
        return result
    if torch_module.is_module(name):
        to_ir = str(given.get("runtime")).lower() == "openvino"
        stem = Path(type(name).__name__)
        output = output_for(stem, "openvino" if to_ir else "onnx", output, output_dir)
        module, name, output_dir = name, output.with_suffix(".float.onnx"), None
        with shown.step("Exporting the module"):
            deliver = partial(_deliver_export, delivery, name, output)
            data = torch_module.export_module(module, data, request.shape, given, deliver)
        job = replace(job, name=str(name))
    path = locate(name, "model")
    refuse_for_file(given)
    if is_folder := is_whole_folder(name, output):
        output, output_dir = folder_for(str(name), output, output_dir) / path.name, None
    target = _settle_output(path, output, output_dir, given)
    runtime, load_options = choose_runtime(path, **picked(RuntimeOptions, given))
    table = choose_platform(
        platform, runtime.name, machine.cpu, load_options.device, machine.address
    )
    table = with_io_type(table, io_type)
    if search and any(saturates(each.cpu, table) for each in (HERE, machine)):
        table = replace(table, saturates=True)  # whatever the platform, these score the accuracy
    if request.standard_operators:
        table = table.with_standard_operators()
    device.check_options(request, table, format_of(target))
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        # Without a search no candidate has another to take its place, so isolation gains nothing.
        how = runtime.name, isolate and search, request.candidate_timeout
        client = stack.enter_context(closing(machine.client(*how)))
        local = stack.enter_context(closing(HERE.client(*how))) if client.is_remote else None
        cluster = join_cluster(stack, scheduler)
        with shown.step("Reading the model"):
            source = open_source(
                path,
                load_options.weights,
                format_of(target),
                table.rewrites,
                extensions=load_options.extensions,
            )
            device.check_operators(source, table)
            digest = sha256_of(*source.files)
            deployed = client.session(path, load_options, trusted=True)
            client.load(deployed)
        shapes = parse_shapes(request.shape, deployed.inputs)
        if config is None:
            assert data is not None
            work = workload.from_data(stack, data, validation, name, deployed, shapes, given)
        else:
            work = workload.from_config(stack, config, deployed, given)
        delivery.protect([*source.files, *work.files])
        destination = destination_of_file(
            delivery,
            target,
            digest,
            path if is_folder else None,
            [data, validation, given.get("labels")],
            has_plan=True,
        )
        delivery.reserve(destination.output)
        twin = local and agreement.local_twin(local, deployed, work.calibration)
        reference, home = (twin, HERE) if twin else (deployed, machine)
        setting = cache_keys.setting_of(home, home.runtime(runtime.name), reference.options)
        layers = source.network.layers
        depends_on_data = any(layer.body for layer in layers) or work_depends_on_data(
            layer.type for layer in layers
        )
        feeds = feeds_to_time(
            reference,
            work.calibration,
            shapes,
            request.batch_size,
            work.keeps_padding,
            depends_on_data,
        )
        runner = TrialRunner(
            source,
            digest,
            machine,
            runtime,
            deployed,
            reference,
            scratch,
            feeds,
            request.timing_iterations,
            cache_keys.model_cache(folder, (digest, source.format, source.rewrites), setting),
            cluster,
        )
        if search and table.is_this_machine and request.objective == "latency":
            runner = skipping_padding(runner, shown, budget.share(0.05))
        calibrator = FileCalibrator(job, table, runner, work, stack)
        result, decision = calibrate_with(calibrator, job, destination)
        if page:
            from narrowgauge.calibration.evidence import report_calibration
            from narrowgauge.comparison.sides import Side

            original = Side(str(name), path, runtime, load_options, machine)
            report_calibration(page, result, calibrator, decision, original, shapes, shown)
        return result


def _deliver_export(
    delivery: Delivery, export: Path, output: Path, write: Callable[[Path], None]
) -> None:
    """Write a module's export, unless the output beside it stands for another module."""

    def write_and_check(draft: Path) -> None:
        write(draft)
        files = sorted(draft.parent.iterdir(), key=lambda file: (file != draft, file))
        delivery.check(Output(output, sha256_of(*files), has_plan=True))

    delivery.deliver(Output(export), write_and_check)


def _first(*choices: Any) -> Any:
    return next((choice for choice in choices if choice is not None), None)


def _subject(
    model: Any, data: Data | None, validation: Data | None, given: Mapping[str, Any]
) -> tuple["CheckerJob | None", PathLike, dict[str, Any]]:
    """The config's job if there is one, the model, and the options with the config's filled in."""
    for_config, rest = split_checker_options(given)
    if not for_config:
        if model is None or data is None:
            raise OptionError(
                "Name a model and its samples, as in `narrowgauge calibrate model.onnx "
                "--data PATH`, or an Accuracy Checker config with -c."
            )
        return None, model, rest
    if torch_module.is_module(model):
        raise OptionError("A torch.nn.Module takes `data`, not a config. Export it to ONNX first.")
    if data is not None or validation is not None:
        raise OptionError("The config names the data, so leave out --data and --validation, or -c.")
    from narrowgauge.options.checker_job import launched_by, resolve_job  # slow to import

    options = {key: rest.get(key) for key in ("weights", "runtime", "device")}
    config = resolve_job(model, **options, **for_config)
    return config, config.model, launched_by(config, rest)


def _settle_output(
    model: Path, output: PathLike | None, folder: PathLike | None, given: dict[str, Any]
) -> Path:
    """An ONNX model becomes IR when either the output or the runtime is OpenVINO's."""
    found = formats.detect(model)
    to_ir = found == "onnx" and str(given.get("runtime")).lower() == "openvino"
    target = output_for(model, "openvino" if to_ir else found, output, folder)
    if format_of(target) == "openvino":
        given["runtime"] = given.get("runtime") or "openvino"
        if given["runtime"].strip().lower() != "openvino":
            raise OptionError(
                f"Only openvino runs {target.name}, so leave out --runtime {given['runtime']}, "
                "or give the output another suffix."
            )
    return target
