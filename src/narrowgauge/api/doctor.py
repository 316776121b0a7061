"""`doctor`: what this machine can run, and what to install for more."""

from narrowgauge.inspection.doctor import diagnose
from narrowgauge.options.machine import open_machine
from narrowgauge.report.doctor import Diagnosis


def doctor(*, on: str | None = None) -> Diagnosis:
    """List the runtimes, their devices and the CPU's features, with what to install for more.

    `on` names another machine to examine, as `ssh://[user@]host[:port]`.
    """
    with open_machine(on) as machine:
        return diagnose(machine)
