"""From `on` to the Machine that a command's models run on."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import wraps
from typing import ParamSpec, TypeVar

from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import Machine
from narrowgauge.options.request import bytes_in
from narrowgauge.report.host import Host

P = ParamSpec("P")
T = TypeVar("T")

CACHE_LIMIT = "NARROWGAUGE_DEVICE_CACHE_LIMIT"
_USUAL_LIMIT = 2 * 2**30


def opens_machine(command: Callable[P, T]) -> Callable[P, T]:
    """While the command runs, its `on` is a Machine in place of an address."""

    @wraps(command)
    def on_machine(*arguments: P.args, **keywords: P.kwargs) -> T:
        if keywords.get("on") is None:
            return command(*arguments, **keywords)
        from narrowgauge.execution.remote.address import Address
        from narrowgauge.execution.remote.machine import RemoteMachine

        address = Address.parse(keywords["on"])
        if keywords.get("scheduler") is not None:
            raise OptionError("--on and --scheduler both say where the samples run. Give one.")
        limit = bytes_in(os.environ.get(CACHE_LIMIT) or None, CACHE_LIMIT) or _USUAL_LIMIT
        with closing(RemoteMachine(address, limit)) as machine:
            keywords["on"] = machine
            return command(*arguments, **keywords)

    return on_machine


def host_of(machine: Machine) -> Host | None:
    """For a result. None stands for this machine."""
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
