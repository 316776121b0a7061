"""From a model and the user's options to a runtime, and how to load the model on it."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path
from typing import Unpack

from narrowgauge import formats, runtimes
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import machine_in
from narrowgauge.files import PathLike, locate
from narrowgauge.options.declared import RuntimeOptions, positive
from narrowgauge.runtimes.contract import LoadOptions, Runtime
from narrowgauge.runtimes.devices import require_device
from narrowgauge.runtimes.failures import libraries_beside


def choose_runtime(model: Path, **options: Unpack[RuntimeOptions]) -> tuple[Runtime, LoadOptions]:
    """The runtime that was asked for, or else the format's own, and the options to load with."""
    found = formats.detect(model)
    runtime = machine_in(options).runtime(_runtime_name(model, found, options.get("runtime")))
    weights = options.get("weights")
    if weights is not None and found != "openvino":
        raise OptionError(f"Only OpenVINO IR takes --weights, and {model} is not. Leave it out.")
    threads = options.get("threads")
    gpu_extensions = _libraries(options.get("gpu_extension"))
    load = LoadOptions(
        device=require_device(runtime, options.get("device") or "cpu", gpu_extensions),
        threads=None if threads is None else positive(threads, "--threads"),
        weights=None if weights is None else locate(weights, "weights file"),
        extensions=_libraries(options.get("cpu_extension")),
        gpu_extensions=gpu_extensions,
    )
    return runtime, _with_readers(found, load)


def _with_readers(found: str, options: LoadOptions) -> LoadOptions:
    """Lend the runtime the formats' code, which it may not import."""
    if found not in ("tflite", "circle"):
        return replace(options, read_graph=formats.load)
    from narrowgauge.formats.tflite import circle, cut

    lent = replace(options, read_graph=formats.load, open_pieces=cut.open_pieces)
    return replace(lent, translate=circle.to_tflite) if found == "circle" else lent


def runtimes_for(found: str) -> list[str]:
    """The runtimes that read a format, its own first."""
    return [name for name, entry in runtimes.RUNTIMES.items() if found in entry.formats]


def _runtime_name(model: Path, found: str, wanted: str | None) -> str:
    able = runtimes_for(found)
    if wanted is None:
        return able[0]
    name = wanted.strip().lower()
    if found not in runtimes.entry(name).formats:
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
