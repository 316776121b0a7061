"""`clear-runs`: empty the run folder."""

from narrowgauge.errors import OptionError
from narrowgauge.execution.run_folder import RunFolder, chosen_path
from narrowgauge.files import PathLike
from narrowgauge.report.calibration import ClearedRuns


def clear_runs(run_dir: PathLike | None = None) -> ClearedRuns:
    """Remove what calibrations have kept for resuming. Other files in the folder stay."""
    path = chosen_path(run_dir)
    if path is None:
        raise OptionError("The run folder is switched off. Name the one to clear with --run-dir.")
    try:
        files, size = RunFolder(path).clear()
    except OSError as cause:
        raise OptionError(
            f"Cannot clear {path}: {cause.strerror or cause}. Check its permissions."
        ) from cause
    return ClearedRuns(run_dir=path, files=files, size=size)
