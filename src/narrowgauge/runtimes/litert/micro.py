"""TFLite Micro's own interpreter, built for this machine."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import LoadOptions, Settings
from narrowgauge.runtimes.failures import first_misfit, native_logs_muted, run_failure
from narrowgauge.runtimes.litert.cpu import CpuSession

_ARENA = 2**27
"""The arena is larger than any microcontroller's. What is not used takes no memory."""


class MicroSession:
    """A model on TFLite Micro. Its sizes are the file's, since that cannot resize a model."""

    settings = Settings("cpu", 1)

    def __init__(self, model: Path, options: LoadOptions) -> None:
        self._model, self._options = model, options
        described = CpuSession(model, replace(options, methods={"": "direct"}))
        shapes = {name: tuple(map(int, shape)) for name, shape in described.file_shapes.items()}
        self.inputs = tuple(replace(port, shape=shapes[port.name]) for port in described.inputs)
        self.outputs, self._is_stateful = described.outputs, bool(described.state)
        self._start()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._is_stateful:  # its own reset does not run the initializers again
            self._start()
        return self.resume(inputs)

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if misfit := first_misfit(self.inputs, inputs):
            raise misfit
        try:
            for position, port in enumerate(self.inputs):
                self._native.set_input(np.asarray(inputs[port.name], order="C"), position)
            self._native.invoke()
            return {
                port.name: self._native.get_output(index) for index, port in enumerate(self.outputs)
            }
        except Exception as cause:
            raise run_failure("TFLite Micro", self.inputs, inputs, cause) from cause

    def fork(self) -> "MicroSession":
        return MicroSession(self._model, self._options)

    def _start(self) -> None:
        with native_logs_muted() as log:
            try:
                self._native = Interpreter.from_file(str(self._model), arena_size=_ARENA)
            except RuntimeError as cause:
                raise RuntimeError(f"on TFLite Micro, {log() or cause}") from cause
