"""Calibrate, inspect, cut, evaluate and benchmark neural networks.

The names in `__all__` are the public surface. Every submodule is internal.
"""

import os as _os
from importlib import import_module as _import_module

from narrowgauge.errors import (
    DataError,
    InternalError,
    MissingExtraError,
    ModelError,
    NarrowgaugeError,
    OptionError,
)

# The dependencies read these when they are imported, so they are set before any of them is.
for _switch in (
    "ORT_DISABLE_TELEMETRY",
    "OPENVINO_TELEMETRY_OPTOUT",
    "NNCF_CI",
    "HF_HUB_DISABLE_TELEMETRY",
):
    _os.environ.setdefault(_switch, "1")

TYPE_CHECKING = False  # `typing` is slow to import, and Ctrl-C cannot be caught yet
if TYPE_CHECKING:
    from typing import Any

    from narrowgauge.api.apply import apply
    from narrowgauge.api.benchmark import benchmark
    from narrowgauge.api.calibrate import calibrate
    from narrowgauge.api.clear_runs import clear_runs
    from narrowgauge.api.compare import compare
    from narrowgauge.api.demo import demo
    from narrowgauge.api.doctor import doctor
    from narrowgauge.api.evaluate import evaluate
    from narrowgauge.api.extract import extract
    from narrowgauge.api.inspect import inspect
    from narrowgauge.api.load import load
    from narrowgauge.api.run import run
    from narrowgauge.api.tune import tune
    from narrowgauge.configuration import BenchmarkConfiguration, CalibratorConfiguration
    from narrowgauge.graph import Graph, Operator, Tensor
    from narrowgauge.tuning.context import GraphContext
    from narrowgauge.tuning.hints import GraphHints

__version__ = "0.1.0"

__all__ = [
    "BenchmarkConfiguration",
    "CalibratorConfiguration",
    "DataError",
    "Graph",
    "GraphContext",
    "GraphHints",
    "InternalError",
    "MissingExtraError",
    "ModelError",
    "NarrowgaugeError",
    "Operator",
    "OptionError",
    "Tensor",
    "apply",
    "benchmark",
    "calibrate",
    "clear_runs",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "extract",
    "inspect",
    "load",
    "run",
    "tune",
]

# Imported on first use, so that `--help` loads neither NumPy nor a runtime.
_HOMES = {
    "BenchmarkConfiguration": "configuration",
    "CalibratorConfiguration": "configuration",
    "Graph": "graph",
    "GraphContext": "tuning.context",
    "GraphHints": "tuning.hints",
    "Operator": "graph",
    "Tensor": "graph",
    "apply": "api.apply",
    "benchmark": "api.benchmark",
    "calibrate": "api.calibrate",
    "clear_runs": "api.clear_runs",
    "compare": "api.compare",
    "demo": "api.demo",
    "doctor": "api.doctor",
    "evaluate": "api.evaluate",
    "extract": "api.extract",
    "inspect": "api.inspect",
    "load": "api.load",
    "run": "api.run",
    "tune": "api.tune",
}


def __getattr__(name: str) -> "Any":
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
