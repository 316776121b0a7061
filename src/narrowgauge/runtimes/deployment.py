"""The files and options that make a model run as its hints ask, cut into parts if need be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowgauge import runtimes
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import resumed
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Session, Settings, to_time
from narrowgauge.runtimes.failures import first_misfit

_Run = Callable[[Mapping[str, Array]], dict[str, Array]]


@dataclass(frozen=True)
class Wiring:
    """For each input and output, the index of the whole model's tensor that it carries."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def take(self, tensors: Mapping[int, Array]) -> dict[str, Array]:
        return {port: tensors[tensor] for port, tensor in self.inputs.items()}


class ChainedSession:
    """A session that runs the parts of a cut model one after another."""

    def __init__(self, whole: Wiring, parts: Sequence[tuple[Session, Wiring]]) -> None:
        self._whole, self._parts = whole, parts
        takes = {w.inputs[port.name]: port for part, w in parts for port in part.inputs}
        gives = {w.outputs[port.name]: port for part, w in parts for port in part.outputs}
        self.inputs = _renamed(whole.inputs, takes)
        self.outputs = _renamed(whole.outputs, takes | gives)
        settings = [part.settings for part, _ in parts]
        devices = dict.fromkeys(name for setting in settings for name in setting.device.split("+"))
        threads = max((setting.threads for setting in settings if setting.threads), default=None)
        self.settings = Settings("+".join(devices), threads, settings[0].streams)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._outputs(self.trace(inputs))

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._outputs(self.trace(inputs, resumed))

    def step(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._outputs(self.trace(inputs, to_time))

    def _outputs(self, tensors: Mapping[int, Array]) -> dict[str, Array]:
        return {port.name: tensors[self._whole.outputs[port.name]] for port in self.outputs}

    def trace(
        self,
        inputs: Mapping[str, Array],
        way_to_run: Callable[[Session], _Run] = lambda part: part.run,
    ) -> dict[int, Array]:
        """Run the parts, and return every tensor that goes into or comes out of one."""
        if misfit := first_misfit(self.inputs, inputs):
            raise misfit
        tensors = {self._whole.inputs[port.name]: inputs[port.name] for port in self.inputs}
        for part, wiring in self._parts:
            for port, array in way_to_run(part)(wiring.take(tensors)).items():
                tensors[wiring.outputs[port]] = array
        return tensors

    def fork(self) -> "ChainedSession":
        return ChainedSession(self._whole, [(part.fork(), wiring) for part, wiring in self._parts])


def _renamed(wires: Mapping[str, int], ports: Mapping[int, Port]) -> tuple[Port, ...]:
    return tuple(replace(ports[wire], name=name) for name, wire in wires.items() if wire in ports)


@dataclass(frozen=True)
class PlacedPart:
    """One file of a Deployment, with the options that it is loaded with."""

    model: Path
    options: LoadOptions
    wiring: Wiring | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    """The user's names for this file's operators, where they differ."""


@dataclass(frozen=True)
class Deployment:
    """All that it takes to load a model: its runtime, and its one or several parts."""

    runtime: str
    parts: tuple[PlacedPart, ...]
    wiring: Wiring | None = None
    """The whole model's ports, where it was cut."""

    @staticmethod
    def of(runtime: str, model: Path, options: LoadOptions) -> "Deployment":
        """Return the Deployment of a model in one part."""
        return Deployment(runtime, (PlacedPart(model, options),))

    def load(self) -> Session:
        if self.wiring:
            return self._chain(self.wiring)
        return runtimes.get(self.runtime).load(self.parts[0].model, self.parts[0].options)

    def profile(self, inputs: Mapping[str, Array], runs: int = 5) -> list[Kernel]:
        tensors = self._chain(self.wiring).trace(inputs) if self.wiring else {}
        kernels = []
        for part in self.parts:
            feed = part.wiring.take(tensors) if part.wiring else inputs
            for kernel in runtimes.get(self.runtime).profile(part.model, part.options, feed, runs):
                layers = dict.fromkeys(part.origins.get(name, name) for name in kernel.layers)
                kernels.append(replace(kernel, layers=tuple(layers)))
        return kernels

    def at_default_precision(self) -> "Deployment":
        parts = (replace(p, options=replace(p.options, default_precision=True)) for p in self.parts)
        return replace(self, parts=tuple(parts))

    def _chain(self, whole: Wiring) -> ChainedSession:
        load = runtimes.get(self.runtime).load
        return ChainedSession(
            whole, [(load(p.model, p.options), p.wiring) for p in self.parts if p.wiring]
        )
