"""Opens the Machine that a command's models run on."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager

from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import HERE, Machine
from narrowgauge.options.parsing import bytes_in
from narrowgauge.report.host import Host

CACHE_LIMIT = "NARROWGAUGE_DEVICE_CACHE_LIMIT"
_USUAL_LIMIT = 2 * 2**30


@contextmanager
def open_machine(address: str | None, has_cluster: bool = False) -> Iterator[Machine]:
    """Yield the device at this address, or else this machine."""
    if address is None:
        yield HERE
        return
    from narrowgauge.execution.remote.address import Address
    from narrowgauge.execution.remote.machine import RemoteMachine

    parsed = Address.parse(address)
    if has_cluster:
        raise OptionError("--on and --scheduler both say where the samples run. Give one.")
    limit = bytes_in(os.environ.get(CACHE_LIMIT) or None, CACHE_LIMIT) or _USUAL_LIMIT
    with closing(RemoteMachine(parsed, limit)) as machine:
        yield machine


def host_of(machine: Machine) -> Host | None:
    """Describe a device for a result, or return None for this machine."""
    if machine.address is None:
        return None
    return Host(
        address=machine.address,
        hostname=machine.system["hostname"],
        cpu=machine.cpu.name,
        architecture=machine.cpu.architecture,
        cores=machine.cores,
        system=machine.system["system"],
        warnings=tuple(machine.warnings),
    )
