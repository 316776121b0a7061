"""`apply`: a saved Plan, written again without data."""

from functools import partial
from pathlib import Path

from narrowgauge.calibration.destination import destination_of_file, origin_of_applied
from narrowgauge.calibration.output_paths import folder_for, format_of, is_whole_folder
from narrowgauge.calibration.sources import open_source
from narrowgauge.delivery import Delivery
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.files import PathLike, locate, sha256_of
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.options.folders import find_folder, refuse_for_folder
from narrowgauge.passes.restructuring import restructured
from narrowgauge.quantize.consistency import first_misfit
from narrowgauge.quantize.plan import read_plan
from narrowgauge.report.calibration import ApplyResult


def apply(
    model: PathLike,
    plan: PathLike,
    output: PathLike,
    *,
    weights: PathLike | None = None,
    force: bool = False,
) -> ApplyResult:
    """Write the model that `calibrate` wrote, byte for byte, from the float model and its Plan."""
    delivery = Delivery.for_command(locals())
    if generative := find_folder(model, {}, Path(output).suffix in SUFFIXES.values()):
        from narrowgauge.api.folders import apply_folder

        refuse_for_folder({"weights": weights})
        return apply_folder(
            str(model), generative, locate(plan, "plan", OptionError), output, delivery
        )
    path, plan_path = locate(model, "model"), locate(plan, "plan", OptionError)
    target = Path(output).expanduser()
    if is_folder := is_whole_folder(model, output):
        target = folder_for(str(model), output, None) / path.name
    chosen = read_plan(plan_path)
    if format_of(target) != chosen.format:
        suffix = SUFFIXES.get(chosen.format, chosen.format)
        raise OptionError(f"The plan {plan_path} writes a {suffix} file. Name the output so.")
    bin_file = None if weights is None else locate(weights, "weights file")
    source = open_source(path, bin_file, chosen.format, chosen.rewrites, only_these=True)
    if sha256_of(*source.files) != chosen.model_sha256:
        raise OptionError(
            f"The plan {plan_path} was made for another model than {path}. "
            "Give the float model that was calibrated, or calibrate this one."
        )
    try:
        source = restructured(source, chosen.structure)
        misfit = first_misfit(chosen, source)
    except ModelError as cause:
        misfit = str(cause).rstrip(".")
    if misfit:
        raise OptionError(
            f"The plan {plan_path} does not fit the model: {misfit}. "
            "Use the plan as calibrate wrote it."
        )
    delivery.protect(source.files)
    origin = origin_of_applied(chosen.model_sha256, plan_path, Path(output).expanduser())
    destination = destination_of_file(delivery, target, origin, path if is_folder else None)
    written = destination.write(partial(source.write, chosen))
    return ApplyResult(model=str(model), plan=plan_path, output=written.model, size=written.size)
