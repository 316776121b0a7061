"""Writes a model file again from its stored Plan, without data."""

from functools import partial
from pathlib import Path

from narrowgauge.calibration.destination import Written, destination_of_file, origin_of_applied
from narrowgauge.calibration.moves.catalogue import read_structure, restructured
from narrowgauge.calibration.output_paths import folder_for, folder_to_copy, format_of
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.delivery import Delivery
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.files import PathLike, locate, sha256_of
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.quantize.consistency import first_misfit
from narrowgauge.quantize.plan import read_plan


def replay(
    name: str,
    model: Path,
    weights: PathLike | None,
    plan_path: Path,
    output: Path,
    delivery: Delivery,
) -> Written:
    """Write the file that `calibrate` wrote, byte for byte, unless the Plan is another model's."""
    root = folder_to_copy(name, model, output)
    target = output if root is None else folder_for(name, output, None) / model.relative_to(root)
    plan = read_plan(plan_path)
    if format_of(target) != plan.format:
        suffix = SUFFIXES.get(plan.format, plan.format)
        raise OptionError(f"The plan {plan_path} writes a {suffix} file. Name the output so.")
    structure = read_structure(plan.structure, plan_path)
    bin_file = None if weights is None else locate(weights, "weights file")
    source = open_source(model, bin_file, plan.format, plan.rewrites, only_these=True)
    if sha256_of(*source.files) != plan.model_sha256:
        raise OptionError(
            f"The plan {plan_path} was made for another model than {model}. "
            "Give the float model that was calibrated, or calibrate this one."
        )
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
    delivery.protect(source.files)
    origin = origin_of_applied(plan.model_sha256, plan_path, output)
    destination = destination_of_file(delivery, target, origin, model, root)
    return destination.write(partial(source.write, plan))
