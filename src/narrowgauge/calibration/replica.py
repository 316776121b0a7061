"""A local replica of the float model, which stands in for a device where nothing is timed.

The holdout is never scored on it. So if it differs from the device unnoticed, the search may pick a
slower model, but the verdict stays right.
"""

from collections.abc import Callable
from contextlib import suppress

from narrowgauge import runtimes
from narrowgauge.data.samples import Samples
from narrowgauge.errors import ModelError, OptionError
from narrowgauge.execution.agreement import ALIKE_DB, agreement_db
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.execution.tasks import Control


def runs_alike(client: Client, controls: Callable[[], list[tuple[Control, Control]]]) -> bool:
    """Say whether this machine's `client` gives the device's outputs. If not, close it.

    `controls` runs a few samples there, and pairs each with the device's run of it.
    """
    with suppress(ModelError, OptionError):  # an extension for another architecture, say
        if runtimes.installed(client.runtime) and all(
            agreement_db(here, there) >= ALIKE_DB for here, there in controls()
        ):
            return True
    client.close()
    return False


def of_file(client: Client, deployed: WorkerSession, samples: Samples) -> WorkerSession | None:
    """Load the float model on this machine, unless its outputs differ from the device's."""
    ends = samples.read(sorted({0, len(samples) - 1}))
    expected = [Control.of(deployed, sample) for sample in ends]
    replica = client.session(deployed.model, deployed.options.on_the_cpu(), trusted=True)

    def controls() -> list[tuple[Control, Control]]:
        return [(Control.of(replica, there.sample), there) for there in expected]

    return replica if runs_alike(client, controls) else None
