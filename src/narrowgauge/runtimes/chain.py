"""A model that was cut into parts, run as one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import Session, Settings, to_time
from narrowgauge.runtimes.failures import first_misfit


@dataclass(frozen=True)
class Wiring:
    """For each input and output, the index of the whole model's tensor that it carries."""

    inputs: Mapping[str, int]
    outputs: Mapping[str, int]

    def take(self, tensors: Mapping[int, Array]) -> dict[str, Array]:
        return {port: tensors[tensor] for port, tensor in self.inputs.items()}


class Chain:
    def __init__(self, whole: Wiring, parts: Sequence[tuple[Session, Wiring]]) -> None:
        self._whole, self._parts = whole, parts
        takes = {w.inputs[port.name]: port for part, w in parts for port in part.inputs}
        gives = {w.outputs[port.name]: port for part, w in parts for port in part.outputs}
        self.inputs = _renamed(whole.inputs, takes)
        self.outputs = _renamed(whole.outputs, takes | gives)
        settings = [part.settings for part, _ in parts]
        devices = dict.fromkeys(name for each in settings for name in each.device.split("+"))
        threads = max((each.threads for each in settings if each.threads), default=None)
        self.settings = Settings("+".join(devices), threads, settings[0].streams)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._outputs(self.trace(inputs))

    def step(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._outputs(self.trace(inputs, reset=False))

    def _outputs(self, tensors: Mapping[int, Array]) -> dict[str, Array]:
        return {port.name: tensors[self._whole.outputs[port.name]] for port in self.outputs}

    def trace(self, inputs: Mapping[str, Array], reset: bool = True) -> dict[int, Array]:
        """Every tensor that goes into or comes out of a part."""
        if misfit := first_misfit(self.inputs, inputs):
            raise misfit
        tensors = {self._whole.inputs[port.name]: inputs[port.name] for port in self.inputs}
        for part, wiring in self._parts:
            run = part.run if reset else to_time(part)
            for port, array in run(wiring.take(tensors)).items():
                tensors[wiring.outputs[port]] = array
        return tensors

    def fork(self) -> "Chain":
        return Chain(self._whole, [(part.fork(), wiring) for part, wiring in self._parts])


def _renamed(wires: Mapping[str, int], ports: Mapping[int, Port]) -> tuple[Port, ...]:
    return tuple(replace(ports[wire], name=name) for name, wire in wires.items() if wire in ports)
