"""Floats in and out of a model whose inputs and outputs are quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import resumed
from narrowgauge.runtimes.contract import Session, to_time


class FloatPorts:
    """Quantizes float inputs with the port's scale, and takes stored integers as they are.

    Outputs are always floats, so that they compare with the float model's.
    """

    def __init__(self, stored: Session) -> None:
        self._stored = stored
        self._scaled_outputs = _scaled(stored.outputs)
        self.inputs = stored.inputs
        self.outputs = tuple(
            replace(port, dtype=np.dtype(np.float32), quantization=None)
            if port.name in self._scaled_outputs
            else port
            for port in stored.outputs
        )
        self.settings = stored.settings

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._as_floats(self._stored.run(as_stored(self.inputs, inputs)))

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._as_floats(resumed(self._stored)(as_stored(self.inputs, inputs)))

    def step(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._as_floats(to_time(self._stored)(as_stored(self.inputs, inputs)))

    def _as_floats(self, outputs: dict[str, Array]) -> dict[str, Array]:
        for name, (scale, zero) in self._scaled_outputs.items():
            outputs[name] = (outputs[name].astype(np.float32) - zero) * scale
        return outputs

    def fork(self) -> "FloatPorts":
        return FloatPorts(self._stored.fork())


def with_float_ports(stored: Session) -> Session:
    """Wrap the session in FloatPorts if some port is quantized."""
    return FloatPorts(stored) if _scaled((*stored.inputs, *stored.outputs)) else stored


def as_stored(ports: Sequence[Port], inputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return the inputs, with floats quantized where a port takes integers."""
    stored = dict(inputs)
    for port in ports:
        array = stored.get(port.name)
        if array is None or array.dtype == port.dtype or not (scaled := _scaled([port])):
            continue
        scale, zero = scaled[port.name]
        limits = np.iinfo(port.dtype)
        steps = np.rint(array / np.float32(scale)) + zero
        stored[port.name] = np.clip(steps, limits.min, limits.max).astype(port.dtype)
    return stored


def _scaled(ports: Sequence[Port]) -> dict[str, tuple[float, int]]:
    return {
        port.name: (port.quantization.scales[0], port.quantization.zero_points[0])
        for port in ports
        if port.quantization and port.dtype.kind in "iu" and port.quantization.scales[0]
    }
