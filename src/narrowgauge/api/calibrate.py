"""`calibrate`: the fastest model within a threshold, or word that float is best."""

from rich.console import Console

from narrowgauge.api.command import takes
from narrowgauge.calibration import run
from narrowgauge.calibration.contract import Job
from narrowgauge.invocation import SHOW_RESULT
from narrowgauge.models.opening import model_to_calibrate
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.calibration import CalibrationResult
from narrowgauge.report.calibration_text import show_calibration


@takes(CalibrateOptions)
def calibrate(options: CalibrateOptions) -> CalibrationResult:
    """Quantize a float model to the fastest, or smallest, one whose drop is within `threshold`.

    `data` is a path, an array, a dict of arrays or any iterable of samples. The model and its Plan
    are written to `output` (by default `<stem>_i8` in the current folder), unless the result's
    `verdict` is `keep-float`. The arguments are the command's flags: see docs/calibrate.md.
    A generative model's folder gives a folder: see docs/generative.md.
    A `torch.nn.Module` is first exported beside the output, as `<stem>.float.onnx`.
    """
    options = options.unpacked()
    with open_context("calibrate", options) as context:
        result = run.calibrate(*model_to_calibrate(Job.begin(options, context)))
    if options.verbose and SHOW_RESULT.get() is None:  # the command line shows it by itself
        Console(stderr=True).print(show_calibration(result, verbose=True))
    return result
