"""Where a command runs and times its models: on this machine, unless `--on` names another."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, ParamSpec, TypeVar

from narrowgauge import runtimes
from narrowgauge.execution.client import Client
from narrowgauge.platforms.cpu import Cpu, this_cpu, usable_cores
from narrowgauge.runtimes.contract import Runtime, Session
from narrowgauge.runtimes.deployment import Deployment

P = ParamSpec("P")
T = TypeVar("T")


class Machine:
    """This one. `remote.RemoteMachine` does the same over SSH."""

    address: str | None = None

    @property
    def warnings(self) -> Sequence[str]:
        """Of what disturbed its work."""
        return ()

    @property
    def cpu(self) -> Cpu:
        return this_cpu()

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def system(self) -> Mapping[str, str]:
        """Its `hostname`, `python` and `system`."""
        return {
            "hostname": platform.node(),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()}",
        }

    def identity(self, threads: int | None) -> tuple[object, ...]:
        """What its results and its times depend on, besides the runtime."""
        return self.cpu, threads or self.cores

    def has_runtime(self, name: str) -> bool:
        return runtimes.installed(name)

    def runtime(self, name: str) -> Runtime:
        return runtimes.get(name)

    def client(self, runtime: str, isolated: bool, timeout: float | None = None) -> Client:
        return Client(runtime, isolated, timeout)

    def load(self, deployment: Deployment) -> Session:
        return deployment.load()

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """The arguments may hold this machine's sessions, and what `make` gave."""
        return function(*arguments, **keywords)

    def make(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """As `call`, for a result that stays on the machine, and is only passed on to `call`."""
        return function(*arguments, **keywords)

    def call_afresh(self, function: Callable[..., T], *arguments: object) -> T:
        """In a process that has loaded no runtime, and ends afterwards."""
        with closing(Client("The runtime", isolated=True)) as client:
            return client.call(function, *arguments)


HERE = Machine()


def machine_in(options: Mapping[str, Any]) -> Machine:
    """Of a command whose `on` has been opened."""
    found: Machine = options.get("on") or HERE
    return found
