"""The Machine that `--on` names, and its runtimes."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from narrowgauge import runtimes
from narrowgauge.device import agent
from narrowgauge.errors import MissingExtraError
from narrowgauge.execution.client import Client
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.remote.address import Address
from narrowgauge.execution.remote.worker import FLEETING, Made, RemoteWorker
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.cpu import Cpu, this_cpu, usable_cores
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Runtime, Session
from narrowgauge.runtimes.deployment import Deployment

P = ParamSpec("P")
T = TypeVar("T")


class RemoteMachine(Machine):
    """A device behind SSH. It connects when it is first needed."""

    def __init__(self, address: Address, cache_limit: int) -> None:
        self.address = str(address)
        self._worker = RemoteWorker(address, cache_limit)
        self._client = Client("", True, math.inf, self._worker)
        self._runtimes: dict[str, RemoteRuntime | str] = {}

    def __str__(self) -> str:
        return str(self.address)

    def close(self) -> None:
        self._worker.close()

    @property
    def warnings(self) -> Sequence[str]:
        return list(self._worker.warnings.values())

    @cached_property
    def cpu(self) -> Cpu:
        if self._lacks_numpy:  # `doctor` still says what it can
            return Cpu(self.system["architecture"], self.system["architecture"], frozenset())
        return self.call(this_cpu)

    @cached_property
    def cores(self) -> int:
        return int(self.system["cores"]) if self._lacks_numpy else self.call(usable_cores)

    @cached_property
    def system(self) -> Mapping[str, str]:
        return self._worker.system

    def identity(self, threads: int | None) -> tuple[object, ...]:
        return *super().identity(threads), self.system["hostname"], self.address

    @property
    def _lacks_numpy(self) -> bool:
        return bool(self.system["lacks"])

    def has_runtime(self, name: str) -> bool:
        runtimes.entry(name)
        if self._lacks_numpy:
            return False
        if name not in self._runtimes:
            self._runtimes[name] = self.call(agent.why_missing, name) or RemoteRuntime(self, name)
        return not isinstance(self._runtimes[name], str)

    def runtime(self, name: str) -> Runtime:
        if not self.has_runtime(name):
            package, what = "numpy", f"NumPy is not installed on {self}"
            if not self._lacks_numpy:
                package = runtimes.entry(name).package.replace("_", "-")
                what = f"The {name} runtime cannot be imported on {self} ({self._runtimes[name]})"
            raise MissingExtraError(
                f"{what}. "
                f"Install it there with `{self._worker.address.python} -m pip install {package}`, "
                "or name a Python that has it, as in ssh://host/~/venv/bin/python."
            )
        return cast(Runtime, self._runtimes[name])

    def client(self, runtime: str, isolated: bool, timeout: float | None = None) -> Client:
        self._worker.seconds_to_return = timeout or self._worker.seconds_to_return
        return Client(runtime, True, timeout, self._worker)

    def load(self, deployment: Deployment) -> Session:
        session = self._client.deployed(deployment)
        self._client.load(session)
        return session

    def call(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return cast(T, self._client.call(agent.called, function, arguments, keywords))

    def make(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        return cast(T, Made(function, arguments, keywords))

    def call_afresh(self, function: Callable[..., T], *arguments: object) -> T:
        return cast(T, self._worker.call("call", (function, *arguments), math.inf, FLEETING))


class RemoteRuntime:
    """A runtime's adapter on the device."""

    def __init__(self, machine: RemoteMachine, name: str) -> None:
        self._machine, self.name = machine, name
        self.version: str = self._asked("version")
        self.places_layers: bool = self._asked("places_layers")
        self.compiles_for_shapes: bool = self._asked("compiles_for_shapes")
        self.methods: tuple[str, ...] = self._asked("methods")

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        return list(self._asked("devices", extensions))

    def unavailable_devices(self) -> Mapping[Device, str]:
        return self._asked("unavailable_devices") or {}

    def default_precision(self, device: str) -> str:
        return str(self._asked("default_precision", device))

    def load(self, model: Path, options: LoadOptions) -> Session:
        return self._machine.load(Deployment.of(self.name, model, options))

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        return list(self._asked("profile", model, options, inputs, runs))

    def _asked(self, member: str, *arguments: object) -> Any:
        return self._machine.call(agent.of_runtime, self.name, member, *arguments)
