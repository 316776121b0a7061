"""`apply`: a saved Plan, written again without data."""

from narrowgauge.api.command import takes
from narrowgauge.errors import OptionError
from narrowgauge.files import locate
from narrowgauge.models.opening import model_to_apply_to
from narrowgauge.options.commands import ApplyOptions
from narrowgauge.options.context import delivery_for
from narrowgauge.report.calibration import ApplyResult


@takes(ApplyOptions)
def apply(options: ApplyOptions) -> ApplyResult:
    """Write the model that `calibrate` wrote, byte for byte, from the float model and its Plan."""
    model, plan = model_to_apply_to(options), locate(options.plan, "plan", OptionError)
    written = model.apply(plan, options, delivery_for(options))
    return ApplyResult(model=model.name, plan=plan, output=written.model, size=written.size)
