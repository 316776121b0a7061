"""Adapters that load and run a model file."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from narrowgauge.errors import MissingExtraError, OptionError
from narrowgauge.runtimes.contract import Runtime


@dataclass(frozen=True)
class RuntimeEntry:
    """A runtime's package, the extra that installs it, and the formats that it reads."""

    package: str
    extra: str | None
    formats: tuple[str, ...]


WEB = "onnxruntime-web"
"""The browser's runtime. It comes from npm, runs under Node, and is used only when it is named."""

# The first runtime that lists a format is that format's own.
RUNTIMES = {
    "onnxruntime": RuntimeEntry("onnxruntime", None, ("onnx",)),
    "litert": RuntimeEntry("ai_edge_litert", "litert", ("tflite", "circle")),
    "openvino": RuntimeEntry("openvino", "openvino", ("openvino", "onnx", "tflite")),
    WEB: RuntimeEntry("onnxruntime-web", None, ("onnx",)),
}


def install_command(extra: str | None) -> str:
    """Return the pip line to show the user, which differs in a checkout."""
    in_checkout = (Path(__file__).parents[3] / "pyproject.toml").exists()
    project = "." if in_checkout else "narrowgauge"
    return f'pip install "{project}[{extra}]"' if extra else f"pip install {project}"


def entry(name: str) -> RuntimeEntry:
    """Return what is known of a runtime without importing it, or refuse an unknown name."""
    if name not in RUNTIMES:
        raise OptionError(f"Unknown runtime {name!r}. Use one of: {', '.join(RUNTIMES)}.")
    return RUNTIMES[name]


def installed(name: str) -> bool:
    """Say whether the runtime's package can be found, without importing it."""
    if name == WEB:
        try:
            return get(name) is not None
        except MissingExtraError:
            return False
    return find_spec(entry(name).package) is not None


@cache
def get(name: str) -> Runtime:
    """Return the adapter of this name. Its runtime is imported now, and no earlier."""
    extra = entry(name).extra
    try:
        runtime: Runtime = import_module(f"{__name__}.{name.replace('-', '_')}").RUNTIME
    except ImportError as cause:
        raise MissingExtraError(
            f"The {name} runtime cannot be imported ({cause}). "
            f"Install it with: {install_command(extra)}"
        ) from cause
    return runtime
