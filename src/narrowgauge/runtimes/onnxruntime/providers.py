"""Presents ONNX Runtime's execution providers, built in or plugged in, as devices."""

import ctypes
import io
import re
from contextlib import nullcontext, redirect_stdout
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from narrowgauge.platforms.cpu import this_cpu
from narrowgauge.runtimes.contract import Device
from narrowgauge.runtimes.failures import extending, native_logs_muted, reason

FATAL_ONLY = 4

_WARNINGS = 2
_CPU = "CPUExecutionProvider"
_QNN = "QNNExecutionProvider"
_EMULATED_SOC = "57"
"""QNN's number for the Snapdragon 8 Gen 3."""
_REMOTE = "AzureExecutionProvider"
_KINDS = {
    **dict.fromkeys(("cuda", "tensorrt", "migraphx", "rocm", "dml", "webgpu", "coreml"), "gpu"),
    **dict.fromkeys(("qnn", "vitisai", "cann", "nnapi"), "npu"),
}
_EXTENSION = "a shared library that exports RegisterCustomOps or CreateEpFactories"
# This model is y = Relu(x) on four floats. A remote device has no `onnx` package to build it.
_PROBE = bytes.fromhex(
    "08083a350a0e0a0178120179220452656c753a001201675a0f0a0178120a0a08080112040a020804"
    "620f0a0179120a0a08080112040a02080442040a00100d"
)
_LOG_MARKS = re.compile(r"\x00|\x1b\[[\d;]*m|\d{4}-\d\d-\d\d [\d:.]+ \[.*?\] ")


def device_name(provider: str) -> str:
    """Return the `--device` name of a provider, such as cuda for CUDAExecutionProvider."""
    return provider.removesuffix("ExecutionProvider").lower()


def devices() -> list[Device]:
    """List the devices on which a session really starts."""
    # Built-in providers come fastest first, but TensorRT needs more libraries than CUDA.
    others = sorted(_providers(), key=lambda provider: device_name(provider) != "cuda")
    return [Device("cpu", "cpu", this_cpu().name)] + [
        _device(other) for other in others if _failure(other) is None
    ]


def unavailable() -> dict[Device, str]:
    """Map each provider that is installed but does not start to the runtime's reason."""
    return {_device(provider): why for provider in _providers() if (why := _failure(provider))}


def start(model: str | bytes, settings: Any, device: str) -> Any:
    """Start a session on this device. Fail if it cannot, where the runtime would use the CPU."""
    if device == "cpu":
        return ort.InferenceSession(model, settings, providers=[_CPU], enable_fallback=False)
    provider = {device_name(name): name for name in _providers()}[device]
    names: list[Any] | None = [(provider, _options_of(provider)), _CPU]
    if plugged := [ep_device for ep_device in _plugged() if ep_device.ep_name == provider]:
        settings.add_provider_for_devices(plugged[:1], _options_of(provider))
        names = None
    with native_logs_muted(1), native_logs_muted() if plugged else nullcontext():
        session = ort.InferenceSession(model, settings, providers=names, enable_fallback=False)
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} did not start")
    return session


def _device(provider: str) -> Device:
    name = device_name(provider)
    kind = _KINDS.get(name, "cpu")
    return Device(name, kind, provider, is_emulated=kind != "cpu" and _is_on_the_cpu(provider))


def _is_on_the_cpu(provider: str) -> bool:
    """Say whether a plug-in provider found no hardware of its own."""
    hardware = {own.device.type.name for own in _plugged() if own.ep_name == provider}
    return hardware == {"CPU"}


def _options_of(provider: str) -> dict[str, str]:
    if provider != _QNN:
        return {}
    # By default the CPU would convert the model's inputs and outputs.
    options = {"backend_type": "htp", "offload_graph_io_quantization": "0"}
    if find_spec("onnxruntime_qnn"):
        del options["backend_type"]
        options["backend_path"] = import_module("onnxruntime_qnn").get_qnn_htp_path()
    return {**options, "soc_model": _EMULATED_SOC} if _is_on_the_cpu(provider) else options


@cache
def _failure(provider: str) -> str | None:
    """Run a tiny model on the provider, and return why that failed, or None if it worked."""
    settings = ort.SessionOptions()
    settings.log_severity_level = FATAL_ONLY
    with native_logs_muted() as log, native_logs_muted(1):  # QNN greets on stdout
        ort.set_default_logger_severity(_WARNINGS)  # a missing library is only logged
        try:
            start(_PROBE, settings, device_name(provider)).run(None, {"x": np.zeros(4, np.float32)})
        except Exception as cause:  # the runtime has no common base for its errors
            lines = [*_LOG_MARKS.sub("", log()).splitlines(), str(cause)]
            return ". ".join(reason(RuntimeError(line)) for line in lines if line.strip())
        finally:
            ort.set_default_logger_severity(FATAL_ONLY)
    return None


@cache
def _preload_cuda() -> None:
    """Load the CUDA libraries that pip installed, which lie outside the system's search path."""
    if "CUDAExecutionProvider" in ort.get_available_providers() and hasattr(ort, "preload_dlls"):
        with redirect_stdout(io.StringIO()):
            ort.preload_dlls()


def extend(settings: Any, library: Path) -> None:
    """Register a library as a provider, for good, or as custom operators of these settings."""
    with extending("onnxruntime", library, _EXTENSION):
        path = str(library.resolve())
        if hasattr(ctypes.CDLL(path), "CreateEpFactories"):
            _register(path)
        else:
            settings.register_custom_ops_library(path)


def _providers() -> list[str]:
    """List the installed providers other than the CPU's, plug-ins included."""
    _preload_cuda()
    if find_spec("onnxruntime_ep_webgpu"):
        _register(import_module("onnxruntime_ep_webgpu").get_library_path())
    if find_spec("onnxruntime_qnn"):  # its provider takes the name that it is registered under
        _register(import_module("onnxruntime_qnn").get_library_path(), _QNN)
    names = [*ort.get_available_providers(), *(ep_device.ep_name for ep_device in _plugged())]
    return [name for name in dict.fromkeys(names) if name not in (_CPU, _REMOTE)]


def _plugged() -> list[Any]:
    """List the plug-in providers' devices. An old release on a remote device has none."""
    return list(getattr(ort, "get_ep_devices", list)())


@cache
def _register(library: str, name: str = "") -> None:
    with native_logs_muted(), native_logs_muted(1):
        ort.register_execution_provider_library(name or library, library)
