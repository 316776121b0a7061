"""Whether this machine may stand in for a device, for the work that needs no clock.

It never does for the holdout. So a difference that a probe misses costs speed, and no verdict.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from narrowgauge import runtimes
from narrowgauge.data.samples import Samples
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.execution.tasks import Control
from narrowgauge.measure.output_error import powers, sqnr

_SAME_DB = 40
"""A difference this small moves no range, and is lost in the noise of 8 bits."""
_BLANK = 1e-6
"""A sigmoid near 0 is this coarse, and a detector that finds nothing gives nothing else."""
_SAME_ERROR = 1.5
"""Integer kernels round in different places on each CPU, but their errors are of one size."""
_NO_ERROR = 1e-8


def agree(found: Control, expected: Control, decibels: float) -> bool:
    """Whether two runs of one sample gave the same outputs."""
    if sqnr(*powers(expected.sample, found.outputs, expected.outputs)) >= decibels:
        return True
    pairs = ((found.outputs[name], array) for name, array in expected.outputs.items())
    return all(
        ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=0, atol=_BLANK)
        for ours, theirs in pairs
        if isinstance(theirs, np.ndarray) and theirs.dtype.kind in "biuf"
    )


def errors_agree(here: float, there: float) -> bool:
    """Of one candidate, against the float model on the same samples."""
    return max(here, there) <= _SAME_ERROR * min(here, there) + _NO_ERROR


def holds_here(client: Client, check: Callable[[], bool]) -> bool:
    """`check` runs the float model on this machine's `client`, which is closed if it fails."""
    with suppress(ModelError, OptionError):  # an extension for another architecture, say
        if runtimes.installed(client.runtime) and check():
            return True
    client.close()
    return False


def local_twin(client: Client, deployed: WorkerSession, samples: Samples) -> WorkerSession | None:
    """The float model on this machine, unless its outputs differ from those on the device."""
    expected = [Control.of(deployed, each) for each in samples.read(sorted({0, len(samples) - 1}))]
    twin = client.session(deployed.model, deployed.options.on_the_cpu(), trusted=True)

    def check() -> bool:
        return all(agree(Control.of(twin, each.sample), each, _SAME_DB) for each in expected)

    return twin if holds_here(client, check) else None
