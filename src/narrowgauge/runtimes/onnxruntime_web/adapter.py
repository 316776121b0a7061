"""Loads, runs and profiles models on onnxruntime-web's WebAssembly build, under Node."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.errors import ModelError, OptionError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Settings
from narrowgauge.runtimes.failures import loading, run_failure
from narrowgauge.runtimes.onnxruntime.editing import weight_files
from narrowgauge.runtimes.onnxruntime_web.node import PACKAGE, find_package, process_for


class WebSession:
    """A model that is loaded in a Node process of its own."""

    def __init__(
        self, package: Path, model: Path, options: LoadOptions, profiles: bool = False
    ) -> None:
        self._arguments = package, model, options
        assert options.edit is not None
        if profiles or options.shapes or options.same_noise:
            content = options.edit(model, options.shapes, None, options.same_noise)
        else:
            content = model.read_bytes()
        external = weight_files(model)
        blobs = [content, *((model.parent / name).read_bytes() for name in external)]
        self.process = process_for(self, package)
        ports, _ = self.process.call("load", blobs, external=external, profiles=profiles)
        self.inputs, self.outputs = (tuple(map(_port, ports[k])) for k in ("inputs", "outputs"))
        self.settings = Settings("cpu", 1, options.streams)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            tensors = [
                {"name": name, "type": array.dtype.name, "dims": array.shape}
                for name, array in inputs.items()
            ]
            blobs = [array.tobytes() for array in inputs.values()]
            answer, results = self.process.call("run", blobs, tensors=tensors)
        except Exception as cause:
            raise run_failure(PACKAGE, self.inputs, inputs, cause) from cause
        return {
            tensor["name"]: np.frombuffer(data, tensor["type"]).reshape(tensor["dims"])
            for tensor, data in zip(answer["tensors"], results)
        }

    def fork(self) -> "WebSession":
        return WebSession(*self._arguments)


class WebRuntime:
    """Implements the runtime contract for onnxruntime-web."""

    name = PACKAGE
    places_layers = compiles_for_shapes = False
    methods = ("gemm",)

    def __init__(self) -> None:
        self._package, self.version = find_package()

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        return [Device("cpu", "cpu", "WebAssembly under Node, on one thread")]

    def default_precision(self, device: str) -> str:
        return "float32"

    def load(self, model: Path, options: LoadOptions, profiles: bool = False) -> WebSession:
        if (options.threads or 1) > 1 or options.extensions:
            raise OptionError(
                f"Under Node, {PACKAGE} has one thread and no extensions. Leave out --threads "
                "and --cpu-extension."
            )
        with loading(PACKAGE, model):
            return WebSession(self._package, model, options, profiles)

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        assert options.read_profile is not None
        session = self.load(model, options, profiles=True)
        for _ in range(runs + 1):
            session.run(inputs)
        with loading(PACKAGE, model):
            _, (trace,) = session.process.call("trace")
            return options.read_profile(model, bytes(trace), b"")


def _port(metadata: Mapping[str, Any]) -> Port:
    if not metadata["isTensor"] or metadata["type"] == "string":
        raise ModelError(
            f"{PACKAGE} is only run on tensors of numbers, and {metadata['name']!r} is none. "
            "Cut that port off with `narrowgauge extract`."
        )
    shape = tuple(
        size if isinstance(size, int) and size >= 0 else None for size in metadata["shape"]
    )
    return Port(metadata["name"], np.dtype(metadata["type"]), shape or None)
