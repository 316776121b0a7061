"""Opens a generative model, its samples and its runtime for calibration."""

from contextlib import ExitStack, closing

from narrowgauge.calibration.contract import Job
from narrowgauge.calibration.destination import Destination, names_for
from narrowgauge.calibration.generative.calibrator import FolderCalibrator
from narrowgauge.calibration.generative.workbench import FolderWorkbench
from narrowgauge.calibration.output_paths import folder_for
from narrowgauge.delivery import Origin, Output
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client
from narrowgauge.generation.checkpoint import Checkpoint
from narrowgauge.generation.passage_runner import PassageRunner
from narrowgauge.options.target import runtimes_for
from narrowgauge.runtimes.devices import is_emulated
from narrowgauge.scratch import scratch_folder

_PASSAGES_AT_ONCE, _PASSAGES_AT_ONCE_ON_A_BUDGET = 8, 2


def open_calibrator(job: Job, model: Checkpoint, stack: ExitStack) -> FolderCalibrator:
    """Reserve the output, read the samples and start the worker. The stack closes them."""
    options, source, runtime = job.options, model.source, model.target.runtime.name
    if runtime != runtimes_for(source.layout.format)[0] and not model.target.is_web:
        raise OptionError(
            f"A folder keeps its format, so leave out --runtime {runtime}. For an IR, "
            "calibrate what `optimum-cli export openvino` writes."
        )
    if is_emulated(model.target.runtime, device := model.target.load_options.device):
        raise OptionError(
            f"The CPU emulates {device} here, which is too slow to calibrate a generative model "
            "on. Leave out --device, or name a machine that has one with --on."
        )
    job.delivery.protect([source.root, *source.model_files])
    path = folder_for(model.name, options.output, options.output_dir)
    origin = Origin("calibrate", source.sha256)
    output = job.delivery.reserve(Output(path, origin, is_folder=True, has_plan=True))
    companions = source.companions([options.data, options.validation, options.labels])
    with job.progress.step("Reading the model and the samples"):
        corpus = model.read(options.data)
        validation = None if options.validation is None else model.read(options.validation)
        if all(site.is_embedding for site in source.sites):
            raise ModelError(
                f"{model.name} multiplies by no float32 matrix. Export the model in float32, as "
                "`optimum-cli export` does without --dtype or --weight-format."
            )
    scratch = stack.enter_context(scratch_folder())
    isolation = options.isolate, options.timeout_seconds
    client = stack.enter_context(closing(model.target.client(*isolation)))
    quicker = model.target.replica_runtime
    local = stack.enter_context(closing(Client(quicker, *isolation))) if quicker else None
    at_once = _PASSAGES_AT_ONCE_ON_A_BUDGET if options.time_budget else _PASSAGES_AT_ONCE
    workbench = FolderWorkbench(job, PassageRunner(model, job.progress, at_once), client, scratch)
    renamed = names_for(workbench.platform, source.parts)
    destination = Destination(job.delivery, output, companions, renamed=renamed)
    return FolderCalibrator(job, workbench, corpus, validation, local, destination)
