"""Where a command runs and times its models: on this machine, unless `--on` names another."""

import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import ParamSpec, TypeVar

from narrowgauge import runtimes
from narrowgauge.device.cold_start import ColdStart, Loadable, measure_cold_start
from narrowgauge.errors import ModelError, RuntimeLostError
from narrowgauge.execution.client import Client
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.cpu import Cpu, this_cpu, usable_cores
from narrowgauge.runtimes.contract import Runtime, Session
from narrowgauge.runtimes.deployment import Deployment

P = ParamSpec("P")
T = TypeVar("T")


class Machine:
    """This machine. `remote.RemoteMachine` does the same over SSH."""

    address: str | None = None

    @property
    def warnings(self) -> Sequence[str]:
        """Return warnings of whatever disturbed its work."""
        return ()

    @property
    def cpu(self) -> Cpu:
        return this_cpu()

    @property
    def cores(self) -> int:
        return usable_cores()

    @property
    def system(self) -> Mapping[str, str]:
        """Return its `hostname`, `python` and `system`."""
        return {
            "hostname": platform.node(),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.release()}",
        }

    def identity(self, threads: int | None) -> tuple[object, ...]:
        """Return what its results and its times depend on, besides the runtime."""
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
        """Call a function on the machine.

        The arguments may hold its sessions, and what `make` gave.
        """
        return function(*arguments, **keywords)

    def make(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a function whose result stays on the machine, and is only passed on to `call`."""
        return function(*arguments, **keywords)

    def cold_start(self, deployment: Loadable, name: str, inputs: Mapping[str, Array]) -> ColdStart:
        """Measure the loading and the first run of the model of this name, in a fresh process."""
        try:
            return self.call_afresh(measure_cold_start, deployment, inputs)
        except RuntimeLostError as cause:
            raise ModelError(f"{cause} It was running {name}. Try another --runtime.") from None

    def call_afresh(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in a new process that has loaded no runtime."""
        with closing(Client("The runtime", isolated=True)) as client:
            return client.call(function, *arguments)


HERE = Machine()
