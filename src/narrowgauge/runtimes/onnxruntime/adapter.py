"""Loads, runs and profiles models on ONNX Runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from narrowgauge.errors import ModelError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.cpu import usable_cores
from narrowgauge.runtimes.contract import Device, Kernel, LoadOptions, Settings
from narrowgauge.runtimes.failures import loading, run_failure
from narrowgauge.runtimes.onnxruntime import providers
from narrowgauge.scratch import scratch_folder

NAME = "onnxruntime"
_TYPES = {"float": "float32", "double": "float64", "string": "object"}


class OnnxSession:
    """A model that is loaded in ONNX Runtime."""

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
            return dict(zip(self._names, self.native.run(self._names, inputs)))
        except Exception as cause:
            raise run_failure(NAME, self.inputs, inputs, cause) from cause

    def fork(self) -> "OnnxSession":
        # Each stream needs its own thread pool.
        if self._options.streams and self.settings.threads != 1:
            return OnnxRuntime().load(self._model, self._options)
        return self


class OnnxRuntime:
    """Implements the runtime contract for ONNX Runtime."""

    name = NAME
    version: str = ort.__version__
    places_layers = True
    compiles_for_shapes = False
    methods = ("gemm", "direct")

    def __init__(self) -> None:
        ort.set_default_logger_severity(providers.FATAL_ONLY)
        ort.disable_telemetry_events()

    def devices(self, extensions: Sequence[Path] = ()) -> Sequence[Device]:
        for library in extensions:  # a provider stays registered for the life of the process
            providers.extend(ort.SessionOptions(), library)
        return providers.devices()

    def unavailable_devices(self) -> Mapping[Device, str]:
        return providers.unavailable()

    def default_precision(self, device: str) -> str:
        return "float32"

    def load(self, model: Path, options: LoadOptions) -> OnnxSession:
        """Load a model. If the runtime refuses its repeated node names, rename them and retry."""
        with loading(NAME, model):
            try:
                return _open(model, options, _settings(options), renames=False)
            except Exception as cause:
                if "same node name" not in str(cause):
                    raise
                return _open(model, options, _settings(options), renames=True)

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int = 5
    ) -> Sequence[Kernel]:
        """Run the model under the runtime's profiler, and return the kernels that ran."""
        assert options.lacks_names is not None
        assert options.read_profile is not None
        with scratch_folder() as scratch, loading(NAME, model):
            renames, optimized = options.lacks_names(model), scratch / "optimized.onnx"
            try:
                session = _open(model, options, _profiling(options, optimized, save=True), renames)
            except Exception:  # a provider that compiles the graph refuses to save it
                session = _open(model, options, _profiling(options, optimized, save=False), renames)
            try:
                for _ in range(runs + 1):
                    session.run(inputs)
            finally:
                trace = Path(session.native.end_profiling())
                del session  # it may hold the saved weights open
            saved = optimized.read_bytes() if optimized.exists() else b""
            return options.read_profile(model, trace.read_bytes(), saved)


def _settings(options: LoadOptions) -> Any:
    """Translate our load options into the runtime's SessionOptions."""
    settings = ort.SessionOptions()
    settings.log_severity_level = providers.FATAL_ONLY
    settings.intra_op_num_threads = options.threads_per_stream(usable_cores())
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if options.without_cpu:
        settings.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if options.lean:
        settings.enable_cpu_mem_arena = False
        settings.enable_mem_pattern = False
    for library in (*options.extensions, *options.gpu_extensions):
        providers.extend(settings, library)
    return settings


def _profiling(options: LoadOptions, optimized: Path, save: bool) -> Any:
    """Return SessionOptions that write a trace, and the optimized model too if `save` is set."""
    settings = _settings(options)
    settings.enable_profiling = True
    settings.profile_file_prefix = str(optimized.with_name("trace"))
    if save:
        settings.optimized_model_filepath = str(optimized)
        settings.add_session_config_entry(
            "session.optimized_model_external_initializers_file_name", "weights"
        )
    return settings


def _open(model: Path, options: LoadOptions, settings: Any, renames: bool) -> OnnxSession:
    """Open the file, or an edited copy where the options or its names call for one."""
    accelerators = sorted({options.device, *options.targets.values()} - {"cpu"})
    if len(accelerators) > 1:
        raise ModelError(
            f"{NAME} uses one device beside the CPU, not {' and '.join(accelerators)}."
        )
    content: str | bytes = str(model)
    devices = None
    if options.targets and accelerators:
        # The accelerator takes every node that it can, except those marked for the CPU.
        devices = {"": options.device, **options.targets}
        settings.add_session_config_entry("session.layer_assignment_settings", "cpu(host)")
    if renames or options.targets or options.shapes or options.same_noise:
        assert options.edit is not None
        content = options.edit(model, options.shapes, devices, options.same_noise)
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(model.absolute().parent)
        )
    native = providers.start(content, settings, accelerators[0] if accelerators else "cpu")
    return OnnxSession(native, model, options)


def _port(argument: Any) -> Port:
    """Describe one of a session's inputs or outputs as a Port."""
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    try:
        dtype = np.dtype(_TYPES.get(element, element))
    except TypeError:  # a sequence, a map, or a type that NumPy lacks
        dtype = np.dtype(object)
    shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in argument.shape)
    # The runtime reports a scalar and an unknown rank alike.
    return Port(argument.name, dtype, shape or None)
