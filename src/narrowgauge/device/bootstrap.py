"""The first code on a device. It imports narrowgauge's modules from memory, as they were sent."""

import __future__

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Importer:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> Any:
        if name.partition(".")[0] != "narrowgauge":
            return None
        if name not in self._sources:  # a copy that is installed there may be of another release
            raise ModuleNotFoundError(f"{name} is not sent to a device", name=name)
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # Annotations are not evaluated, so they may be written as in newer Pythons.
        flags = __future__.annotations.compiler_flag
        exec(compile(self._sources[module.__name__], module.__name__, "exec", flags), vars(module))


def start(sources: Mapping[str, str]) -> None:
    """Serve the client until it leaves."""
    sys.meta_path.insert(0, _Importer(sources))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # old ones heed no switch
    import_module("narrowgauge.device.supervisor").supervise()
