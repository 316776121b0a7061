"""Loads, runs and profiles models on OpenVINO."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from openvino._offline_transformations import apply_moc_transformations

from narrowgauge.errors import ModelError
from narrowgauge.graph import Graph, Port
from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Session, Settings
from narrowgauge.runtimes.failures import extending, first_misfit, loading, run_failure
from narrowgauge.runtimes.integer_ports import as_stored, with_float_ports
from narrowgauge.runtimes.openvino import methods, profile
from narrowgauge.runtimes.openvino.lineage import Labels
from narrowgauge.scratch import writing_scratch

NAME = "openvino"


class OpenVinoSession:
    """A model that is compiled by OpenVINO, with one inference request."""

    def __init__(
        self,
        compiled: Any,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        share: bool,
        fleeting: frozenset[str],
        state_grows: bool,
    ) -> None:
        self._share, self._fleeting, self._state_grows = share, fleeting, state_grows
        self.compiled = compiled
        self.request = compiled.create_infer_request()
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.settings = _settings(compiled)
        self._is_stateful = bool(self.request.query_state())

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._is_stateful:
            self.request.reset_state()
        return self.resume(inputs)

    def step(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run once for timing. A state that grows, such as a KV cache, is reset first."""
        return self.run(inputs) if self._state_grows else self.resume(inputs)

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run once, starting from the state that the last run left."""
        if misfit := first_misfit(self.inputs, inputs):  # OpenVINO would cast or reshape silently
            raise misfit
        try:
            feed = {index: inputs[port.name] for index, port in enumerate(self.inputs)}
            lend = bool(self._fleeting)
            results = self.request.infer(feed, self._share, lend).values()
            return {
                port.name: array.copy() if lend and port.name not in self._fleeting else array
                for port, array in zip(self.outputs, results)
            }
        except Exception as cause:
            raise run_failure(NAME, self.inputs, inputs, cause) from cause

    def fork(self) -> "OpenVinoSession":
        return OpenVinoSession(
            self.compiled, self.inputs, self.outputs, self._share, self._fleeting, self._state_grows
        )


class OpenVino:
    """Implements the runtime contract for OpenVINO."""

    name = NAME
    version: str = ov.__version__.split("-")[0]
    places_layers = False
    compiles_for_shapes = True
    methods = ("gemm", "direct", "winograd")

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        core = core_with((), ())
        return [
            Device(
                name.lower(),
                name.lower().partition(".")[0],
                core.get_property(name, "FULL_DEVICE_NAME").strip(),
            )
            for name in core.available_devices
        ]

    def default_precision(self, device: str) -> str:
        element = core_with((), ()).get_property(device.upper(), "INFERENCE_PRECISION_HINT")
        return profile.PRECISIONS.get(element.get_type_name(), "float32")

    def load(self, model: Path, options: LoadOptions) -> Session:
        with loading(NAME, model):
            return with_float_ports(_open(model, options, profiling=False)[0])

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        with loading(NAME, model):
            session, labels = _open(model, options, profiling=True)
            stored = as_stored(session.inputs, inputs)
            return profile.kernels(session, labels, lambda: session.run(stored), runs)


@cache
def core_with(extensions: tuple[Path, ...], gpu_extensions: tuple[Path, ...]) -> Any:
    """Return the Core for a set of extensions. It is cached, since starting one is slow."""
    core = ov.Core()
    for library in (*extensions, *gpu_extensions):
        with extending(NAME, library, "a library of extensions, or a GPU kernel's .xml file"):
            if library.suffix.lower() == ".xml":
                core.set_property("GPU", {"CONFIG_FILE": str(library.resolve())})
            else:
                core.add_extension(str(library.resolve()))
    return core


def _open(path: Path, options: LoadOptions, profiling: bool) -> tuple[OpenVinoSession, Labels]:
    """Read and compile a model. Return its session, and the labels of its layers."""
    core = core_with(options.extensions, options.gpu_extensions)
    if options.weights is None:
        model = core.read_model(str(path))
    else:
        model = core.read_model(str(path), str(options.weights))
    is_tflite = _is_tflite(path)
    wants_names = profiling or bool(options.methods)
    graph = None
    if options.read_graph and (wants_names or is_tflite):
        graph = options.read_graph(path, options.weights)
    inputs, outputs = _ports(model, graph if is_tflite else None)
    changes = {
        index: ov.PartialShape(list(options.shapes[port.name]))
        for index, port in enumerate(inputs)
        if options.shapes.get(port.name, port.shape) != port.shape
    }
    if changes:
        model.reshape(changes)
        inputs, outputs = _ports(model, graph if is_tflite else None)
    labels = Labels(model.get_ordered_ops() if wants_names else [], graph)
    methods.prefer(core, model, labels, options.methods)
    compiled = core.compile_model(model, options.device.upper(), _properties(options, profiling))
    share = not any(map(_is_an_input, model.get_results()))
    if options.default_precision and model.get_variables():
        share = False  # in bf16, Whisper's decoder gives NaN from shared inputs
    grows = any(variable.get_info().data_shape.is_dynamic for variable in model.get_variables())
    return OpenVinoSession(compiled, inputs, outputs, share, options.fleeting, grows), labels


def _is_an_input(node: Any) -> bool:
    """Say whether an output is just an input, and so would alias an array that we shared."""
    while node.get_type_name() in ("Result", "Convert", "Identity", "Reshape"):
        node = node.input_value(0).get_node()
    return bool(node.get_type_name() == "Parameter")


def _properties(options: LoadOptions, profiling: bool) -> dict[str, Any]:
    """Translate our load options into the properties that OpenVINO compiles with."""
    properties: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "PERF_COUNT": profiling}
    if not options.default_precision and not options.device.startswith("npu"):
        properties["INFERENCE_PRECISION_HINT"] = "f32"
    if options.threads and options.device == "cpu":
        properties["INFERENCE_NUM_THREADS"] = options.threads
    if options.streams:
        properties["NUM_STREAMS"] = str(options.streams)
    return properties


def _settings(compiled: Any) -> Settings:
    """Read the device, threads and streams that OpenVINO really chose."""
    supported = compiled.get_property("SUPPORTED_PROPERTIES")
    devices = compiled.get_property("EXECUTION_DEVICES")

    def count(name: str) -> int | None:
        return int(str(compiled.get_property(name))) if name in supported else None

    device = devices if isinstance(devices, str) else "+".join(devices)
    return Settings(device.lower(), count("INFERENCE_NUM_THREADS"), count("NUM_STREAMS"))


def _is_tflite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


def _port(output: Any, unnamed: str) -> Port:
    """Describe one of a model's inputs or outputs as a Port."""
    shape = output.partial_shape
    element = output.element_type
    # Where a tensor has several names, the file's own is the one that its Result bears.
    own = output.node.friendly_name.split("/sink_port_")[0]
    return Port(
        own if own in output.names else output.any_name if output.names else unnamed,
        np.dtype(np.float32) if element.is_dynamic() else element.to_dtype(),
        None
        if shape.rank.is_dynamic
        else tuple(size.get_length() if size.is_static else None for size in shape),
    )


def _ports(model: Any, graph: Graph | None) -> tuple[list[Port], list[Port]]:
    """Return the model's input and output ports.

    `graph` restores what OpenVINO drops from a TFLite file: its signature and its ports' scales.
    """
    inputs = [_port(port, f"input_{index}") for index, port in enumerate(model.inputs)]
    outputs = [_port(output, f"output_{index}") for index, output in enumerate(model.outputs)]
    if graph is None:
        return inputs, outputs
    if (len(inputs), len(outputs)) != (len(graph.inputs), len(graph.outputs)):
        raise ModelError(f"{NAME} does not see this model's inputs and outputs. Use litert.")

    def restored(ports: list[Port], declared: Sequence[Port]) -> list[Port]:
        pairs = zip(ports, declared)
        return [replace(port, name=own.name, quantization=own.quantization) for port, own in pairs]

    return restored(inputs, graph.inputs), restored(outputs, graph.outputs)


def write_ir(model: Path, extensions: tuple[Path, ...], output: Path) -> None:
    """Convert a model to IR as `ovc` does, but with float32 weights and no telemetry."""
    with loading(NAME, model):
        converted = core_with(extensions, ()).read_model(str(model))
        apply_moc_transformations(converted, cf=False, smart_reshape=False)
        for operation in converted.get_ops():
            is_port = operation.get_type_name() in ("Parameter", "Result")
            if operation.friendly_name == operation.name and not is_port:
                operation.friendly_name = "unnamed"  # Add_7 might pass for one of the file's names
    with writing_scratch(output.parent, RuntimeError):
        ov.save_model(converted, str(output), compress_to_fp16=False)
