"""Writes a model file again from its stored Plan, without data."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from narrowgauge.calibration.destination import Written, destination_of_file, origin_of_applied
from narrowgauge.calibration.moves.catalogue import read_structure, restructured
from narrowgauge.calibration.output_paths import folder_for, folder_to_copy, format_of
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.calibration.workbench.stages import open_draft
from narrowgauge.delivery import Delivery
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.files import locate, sha256_of
from narrowgauge.formats.cascades import join_stages
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.options.commands import ApplyOptions
from narrowgauge.quantize.consistency import first_misfit
from narrowgauge.quantize.plan import Plan, read_plan
from narrowgauge.quantize.source import Source
from narrowgauge.scratch import scratch_folder


def replay(
    name: str, model: Path, options: ApplyOptions, plan_path: Path, delivery: Delivery
) -> Written:
    """Write the file that `calibrate` wrote, byte for byte, unless the Plan is another model's."""
    output = Path(options.output).expanduser()
    root = folder_to_copy(name, model, output)
    target = output if root is None else folder_for(name, output, None) / model.relative_to(root)
    plan = read_plan(plan_path)
    if format_of(target) != plan.format:
        suffix = SUFFIXES.get(plan.format, plan.format)
        raise OptionError(f"The plan {plan_path} writes a {suffix} file. Name the output so.")
    weights = None if options.weights is None else locate(options.weights, "weights file")
    origin = origin_of_applied(plan.model_sha256, plan_path, output)
    with scratch_folder() as scratch:
        writers = []
        for own in plan.models():
            if own.model_sha256 == plan.model_sha256:
                source = open_source(model, weights, own.format, own.rewrites, only_these=True)
                sha256, files, given = sha256_of(*source.files), source.files, model
            elif options.draft is None:
                raise OptionError(f"The plan {plan_path} has a draft model. Name it with --draft.")
            else:
                given = Path(options.draft)
                source, sha256, files = open_draft(
                    given, model, own.format, own.rewrites, scratch, True
                )
            if sha256 != own.model_sha256:
                wanted = "float model" if given is model else "draft"
                raise OptionError(
                    f"The plan {plan_path} was made for another model than {given}. "
                    f"Give the {wanted} that was calibrated, or calibrate this one."
                )
            delivery.protect(files)
            writers.append(partial(_edited(source, own, plan_path).write, own))
        destination = destination_of_file(delivery, target, origin, model, root, plan.platform)
        return destination.write(
            partial(_write_cascade, plan, writers, scratch) if plan.stages else writers[0]
        )


def _edited(source: Source, plan: Plan, plan_path: Path) -> Source:
    """Make a stored Plan's structural changes, and check that the Plan fits the result."""
    structure = read_structure(plan.structure, plan_path)
    try:
        source = restructured(source, structure)
        misfit = first_misfit(plan, source)
    except ModelError as cause:
        misfit = str(cause).rstrip(".")
    if misfit:
        raise OptionError(
            f"The plan {plan_path} does not fit the model: {misfit}. "
            "Use the plan as calibrate wrote it."
        )
    return source


def _write_cascade(
    plan: Plan, writers: Sequence[Callable[[Path], None]], scratch: Path, path: Path
) -> None:
    files = [scratch / str(number) / path.name for number in range(len(writers))]
    for write, file in zip(writers, files, strict=True):
        file.parent.mkdir()
        write(file)
    join_stages(plan, files, path)
