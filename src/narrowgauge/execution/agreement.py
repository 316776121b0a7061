"""Checks whether two machines give the same results, so that one may work for the other."""

import numpy as np

from narrowgauge.execution.tasks import Control
from narrowgauge.measure.output_error import powers, sqnr

IDENTICAL_DB = 80
"""Float kernels on different CPUs agree to this SQNR, and an integer step's difference does not."""
ALIKE_DB = 40
"""At this SQNR a difference moves no range, and is lost in the noise of 8 bits."""

_BLANK = 1e-6
"""A sigmoid near 0 is this coarse, and a detector that finds nothing gives nothing else."""
_SAME_ERROR = 1.5
"""Integer kernels round in different places on each CPU, but their errors are of one size."""
_NO_ERROR = 1e-8


def agreement_db(actual: Control, expected: Control) -> float:
    """Return the SQNR of one run of a sample against another, or infinity for equal outputs."""
    pairs = ((actual.outputs[name], array) for name, array in expected.outputs.items())
    is_equal = all(
        ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=_BLANK)
        for ours, theirs in pairs
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf"
    )
    return np.inf if is_equal else sqnr(*powers(expected.sample, actual.outputs, expected.outputs))


def errors_agree(here: float, there: float) -> bool:
    """Say whether one candidate's errors on the same samples are of one size on both machines."""
    return max(here, there) <= _SAME_ERROR * min(here, there) + _NO_ERROR
