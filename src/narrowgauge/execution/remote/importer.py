"""The first code on a device: it imports narrowgauge's modules from memory, as they were sent.

A module that was not sent needs packages that the device lacks. It gets a stand-in, whose functions
ask the client to call the real ones. Whatever is sent must run on Python 3.9, as mended here.
"""

import __future__

import enum
import itertools
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

_ALIAS = re.compile(r"^(\w+): TypeAlias = .*", re.MULTILINE)


class _Importer:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self._sources = sources

    def find_spec(self, name: str, *_: object) -> Any:
        is_ours = name.partition(".")[0] == "narrowgauge"
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        name, names = module.__name__, vars(module)
        if name not in self._sources:
            names["__getattr__"] = partial(self._stand_in, name)
            return
        if sys.version_info < (3, 10):  # noqa: UP036
            names["zip"] = lambda *rows, strict=False: zip(*rows)  # noqa: B905
        # Types are never evaluated, so they may be written in newer ways.
        source = _ALIAS.sub(r"\1 = object", self._sources[name])
        exec(compile(source, name, "exec", __future__.annotations.compiler_flag), names)

    def _stand_in(self, module: str, name: str) -> Callable[..., Any]:
        if name.startswith("__") or f"{module}.{name}" in self._sources:
            raise AttributeError(name)
        return lambda *arguments: import_module("narrowgauge.execution.remote.agent").ask(
            f"{module}:{name}", arguments
        )


def _pairwise(items: Any) -> Any:
    earlier, later = itertools.tee(items)
    return zip(earlier, itertools.islice(later, 1, None))  # noqa: B905


class _StrEnum(str, enum.Enum):  # noqa: UP042
    pass


def start(sources: Mapping[str, str]) -> None:
    """Serve the client until it leaves."""
    for module, name, newer in (
        (enum, "StrEnum", _StrEnum),
        (itertools, "pairwise", _pairwise),
        (types, "NoneType", type(None)),
        (typing, "TypeAlias", Any),
    ):
        vars(module).setdefault(name, newer)
    sys.meta_path.insert(0, _Importer(sources))
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # old ones heed no switch
    import_module("narrowgauge.execution.remote.supervisor").supervise()
