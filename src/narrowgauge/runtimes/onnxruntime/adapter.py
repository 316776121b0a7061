"""Loading, running and profiling on ONNX Runtime."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from narrowgauge.errors import ModelError
from narrowgauge.files import scratch_folder
from narrowgauge.graph import Port
from narrowgauge.graph.naming import unique_names
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.cpu import usable_cores
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Settings
from narrowgauge.runtimes.failures import loading, run_failure
from narrowgauge.runtimes.onnxruntime import providers

NAME = "onnxruntime"
_TYPES = {"float": "float32", "double": "float64", "string": "object"}


def read_named(model: Path) -> onnx.ModelProto:
    """The model with its nodes named as `inspect` shows them."""
    proto = onnx.load(model, format="protobuf", load_external_data=False)
    _rename(proto)
    return proto


def read_outline(model: Path) -> tuple[onnx.GraphProto, bool]:
    """Its graph without the weights, and whether the file's own names had to be changed."""
    proto = onnx.load(model, format="protobuf", load_external_data=False)
    renamed = _rename(proto)
    for tensor in proto.graph.initializer:
        tensor.ClearField("raw_data")
    # Only a new message lets go of the memory.
    return onnx.GraphProto.FromString(proto.graph.SerializeToString()), renamed


def _rename(proto: onnx.ModelProto) -> bool:
    nodes = proto.graph.node
    own = [node.name for node in nodes]
    names = list(unique_names(own, [node.op_type for node in nodes]))
    for node, name in zip(nodes, names, strict=True):
        node.name = name
    return names != own


class OnnxSession:
    def __init__(self, native: Any, model: Path, options: LoadOptions) -> None:
        self.native = native
        self._model, self._options = model, options
        self.inputs = tuple(map(_port, native.get_inputs()))
        self.outputs = tuple(map(_port, native.get_outputs()))
        self._names = [port.name for port in self.outputs]
        first = providers.device_name(native.get_providers()[0])
        self.settings = Settings(
            "+".join(dict.fromkeys([first, options.device, *options.targets.values()]))
            if options.targets
            else first,
            native.get_session_options().intra_op_num_threads,
            options.streams,
        )

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            return dict(zip(self._names, self.native.run(self._names, inputs), strict=True))
        except Exception as cause:
            raise run_failure(NAME, self.inputs, inputs, cause) from cause

    def fork(self) -> "OnnxSession":
        if self._options.streams and self.settings.threads != 1:  # each needs a pool of its own
            return OnnxRuntime().load(self._model, self._options)
        return self


class OnnxRuntime:
    name = NAME
    version: str = ort.__version__
    places_layers = True
    compiles_for_shapes = False
    methods = ("gemm", "direct")

    def __init__(self) -> None:
        ort.set_default_logger_severity(providers.FATAL_ONLY)
        ort.disable_telemetry_events()

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        for library in extensions:  # a provider, once registered, stays so
            providers.extend(ort.SessionOptions(), library)
        return providers.devices()

    def unavailable_devices(self) -> Mapping[Device, str]:
        return providers.unavailable()

    def default_precision(self, device: str) -> str:
        return "float32"

    def load(self, model: Path, options: LoadOptions) -> OnnxSession:
        with loading(NAME, model):
            source = _named(model) if options.targets or options.shapes else None
            try:
                return _open(model, source, options, _settings(options))
            except Exception as cause:
                if "same node name" not in str(cause):
                    raise
                return _open(model, _named(model), options, _settings(options))

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        from narrowgauge.runtimes.onnxruntime.profile import kernels

        with scratch_folder() as scratch, loading(NAME, model):
            graph, renamed = read_outline(model)
            source = _named(model) if renamed or options.targets or options.shapes else None
            optimized = scratch / "optimized.onnx"
            try:
                session = _open(model, source, options, _profiling(options, optimized, save=True))
            except Exception:  # a provider that compiles the graph refuses to save it
                session = _open(model, source, options, _profiling(options, optimized, save=False))
            try:
                for _ in range(runs + 1):
                    session.run(inputs)
            finally:
                trace = Path(session.native.end_profiling())
                del session  # it may hold the saved weights open
            events = json.loads(trace.read_text("utf-8", "replace"), strict=False)
            return kernels(events, graph, optimized)


def _named(model: Path) -> Any:

    return read_named(model)


def _settings(options: LoadOptions) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = providers.FATAL_ONLY
    settings.intra_op_num_threads = options.threads_per_stream(usable_cores())
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if options.lean:
        settings.enable_cpu_mem_arena = False
        settings.enable_mem_pattern = False
    for library in (*options.extensions, *options.gpu_extensions):
        providers.extend(settings, library)
    return settings


def _profiling(options: LoadOptions, optimized: Path, save: bool) -> Any:
    settings = _settings(options)
    settings.enable_profiling = True
    settings.profile_file_prefix = str(optimized.with_name("trace"))
    if save:
        settings.optimized_model_filepath = str(optimized)
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
    return settings


def _open(model: Path, source: Any, options: LoadOptions, settings: Any) -> OnnxSession:
    """Open the file, or `source` in its place if that is given."""
    accelerators = sorted({options.device, *options.targets.values()} - {"cpu"})
    if len(accelerators) > 1:
        raise ModelError(
            f"{NAME} uses one device beside the CPU, not {' and '.join(accelerators)}."
        )
    device = accelerators[0] if accelerators else "cpu"
    if options.targets and accelerators:
        _keep_on_cpu(source, options, settings)
    if source is not None:
        _fix_shapes(source, options.shapes)
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(model.absolute().parent)
        )
    content = str(model) if source is None else source.SerializeToString()
    native = providers.start(content, settings, device)
    return OnnxSession(native, model, options)


def _fix_shapes(source: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not shapes:
        return
    for value in source.graph.input:
        if value.name in shapes:
            del value.type.tensor_type.shape.dim[:]
            for size in shapes[value.name]:
                value.type.tensor_type.shape.dim.add(dim_value=size)
    del source.graph.value_info[:]
    for value in source.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")


def _keep_on_cpu(source: Any, options: LoadOptions, settings: Any) -> None:
    """The accelerator takes every node that it can, except those marked for the CPU."""
    for node in source.graph.node:
        del node.metadata_props[:]
        if options.targets.get(node.name, options.device) == "cpu":
            node.metadata_props.add(key="layer_ann", value="host")
    settings.add_session_config_entry("session.layer_assignment_settings", "cpu(host)")


def _port(argument: Any) -> Port:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = np.dtype(_TYPES.get(element, element))
    except TypeError:  # a sequence, a map, or a type that NumPy lacks
        dtype = np.dtype(object)
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in argument.shape)
    # The runtime reports a scalar and an unknown rank alike.
    return Port(argument.name, dtype, shape or None)
