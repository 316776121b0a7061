"""The modules that are sent to a device with each connection."""

import json
from functools import cache
from pathlib import Path

PORTABLE = (
    *("device/*", "runtimes/*", "runtimes/litert/*", "runtimes/openvino/*"),
    *("runtimes/onnxruntime/adapter", "runtimes/onnxruntime/providers"),
    *("measure/timing", "measure/disturbance", "measure/inference", "measure/outputs"),
    *("measure/generation", "measure/divergence", "measure/padded_batch"),
    *("data/samples", "data/shapes", "data/decoding", "data/passages"),
    *("graph/model", "graph/operator", "graph/tensor", "graph/elements"),
    *("graph/cut", "graph/naming", "platforms/cpu", "tuning/hints", "errors", "scratch"),
)
"""They must run on Python 3.9 with NumPy 1, and import only each other. So must their packages."""


@cache
def sources() -> dict[str, str]:
    """Return the source of each module that is sent, by the module's name."""
    root = Path(__file__).parents[2]
    modules = {file for pattern in PORTABLE for file in root.glob(f"{pattern}.py")}
    files = modules | {file.with_name("__init__.py") for file in modules}
    return {_name(file.relative_to(root.parent)): file.read_text("utf-8") for file in sorted(files)}


def program() -> bytes:
    """Return the line that the device's Python reads first."""
    return json.dumps(sources()).encode() + b"\n"


def _name(file: Path) -> str:
    return ".".join(file.with_suffix("").parts).removesuffix(".__init__")
