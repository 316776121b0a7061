"""Where a model runs: the machine, the runtime, and how it is loaded there."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Self

from narrowgauge import formats, runtimes
from narrowgauge.errors import OptionError
from narrowgauge.execution.client import Client
from narrowgauge.execution.lending import with_lent_code
from narrowgauge.execution.machine import Machine
from narrowgauge.files import PathLike, locate
from narrowgauge.options.groups import RuntimeOptions
from narrowgauge.options.parsing import positive
from narrowgauge.runtimes.contract import NOISE_OPERATORS, LoadOptions, Runtime
from narrowgauge.runtimes.devices import require_device
from narrowgauge.runtimes.failures import libraries_beside


@dataclass(frozen=True)
class Target:
    """A runtime on a machine, with the options that it loads a model with."""

    machine: Machine
    runtime: Runtime
    load_options: LoadOptions

    @property
    def has_narrower_default(self) -> bool:
        """Say whether the runtime computes floats in a type such as bf16 by default."""
        return self.runtime.default_precision(self.load_options.device) != "float32"

    @property
    def is_web(self) -> bool:
        return self.runtime.name == runtimes.WEB

    @property
    def web_setting(self) -> str | None:
        """Say what stands in for a browser, if this is the browser's runtime."""
        setting = f"onnxruntime-web {self.runtime.version} under Node, on one thread"
        return setting if self.is_web else None

    @property
    def is_on_cpu_clock(self) -> bool:
        """Say whether its work shows on the CPU clock of the process that times it."""
        return self.load_options.device == "cpu" and not self.is_web

    @property
    def replica_runtime(self) -> str | None:
        """Name the local runtime that is quicker for whatever is not timed, if there is one."""
        if self.is_web:
            return runtimes_for("onnx")[0]
        return self.runtime.name if self.machine.address else None

    def at_default_precision(self) -> Self:
        """Return the Target as users get it, who do not ask for f32."""
        return replace(self, load_options=replace(self.load_options, default_precision=True))

    def with_same_noise(self, operator_types: Iterable[str]) -> Self:
        """Return the Target for comparing models with these operators, which may draw noise."""
        same_noise = not set(operator_types).isdisjoint(NOISE_OPERATORS)
        return replace(self, load_options=replace(self.load_options, same_noise=same_noise))

    def client(self, isolated: bool, timeout: float | None = None) -> Client:
        """Start a Client there. An isolated one runs its models in a process of their own."""
        return self.machine.client(self.runtime.name, isolated, timeout)


def choose_target(model: Path, options: RuntimeOptions, machine: Machine) -> Target:
    """Choose the runtime that was asked for, or else the format's own."""
    format = formats.detect(model)
    runtime = machine.runtime(_runtime_name(model, format, options.runtime))
    if options.weights is not None and format != "openvino":
        raise OptionError(f"Only OpenVINO IR takes --weights, and {model} is not. Leave it out.")
    gpu_extensions = _libraries(options.gpu_extension)
    load_options = LoadOptions(
        device=require_device(runtime, options.device or "cpu", gpu_extensions),
        threads=None if options.threads is None else positive(options.threads, "--threads"),
        weights=None if options.weights is None else locate(options.weights, "weights file"),
        extensions=_libraries(options.cpu_extension),
        gpu_extensions=gpu_extensions,
    )
    return Target(machine, runtime, with_lent_code(format, load_options))


def runtimes_for(format: str) -> list[str]:
    """Name the runtimes that read a format, its own first, but for the browser's."""
    return [name for name in runtimes.RUNTIMES if reads(name, format) and name != runtimes.WEB]


def reads(runtime: str | None, format: str) -> bool:
    """Say whether this is a runtime that reads the format."""
    return runtime in runtimes.RUNTIMES and format in runtimes.RUNTIMES[runtime].formats


def _runtime_name(model: Path, format: str, wanted: str | None) -> str:
    able = runtimes_for(format)
    if wanted is None:
        return able[0]
    name = wanted.strip().lower()
    if format not in runtimes.entry(name).formats:
        raise OptionError(f"{name} cannot run {model.name}. Use --runtime {' or '.join(able)}.")
    return name


def _libraries(given: PathLike | Sequence[PathLike] | None) -> tuple[Path, ...]:
    names = [given] if isinstance(given, str | OsPathLike) else given or []
    libraries = tuple(Path(name).expanduser() for name in names)
    for library in libraries:
        if not library.is_file():
            raise OptionError(
                f"The extension {library} does not exist. {libraries_beside(library)}"
            )
    return libraries
