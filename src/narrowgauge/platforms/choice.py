"""Finding the table for a platform's name."""

from dataclasses import dataclass, field, replace
from typing import Any

from narrowgauge.errors import OptionError
from narrowgauge.platforms import litert, onnxruntime, openvino
from narrowgauge.platforms.cpu import Cpu
from narrowgauge.platforms.table import Platform

HOST = "host"

_CPUS = {table.runtime: table for table in (onnxruntime.CPU, openvino.CPU, litert.CPU)}
"""Each runtime's table for x86 with VNNI."""
_OTHER_CPUS = _CPUS | {"litert": litert.UNTIMED_CPU}


@dataclass(frozen=True)
class _Named:
    """A platform that is not this machine: the tables of the runtimes that can stand for it."""

    tables: dict[str, Platform]
    changes: dict[str, Any] = field(default_factory=dict)


_NAMED = {
    "x86-avx2": _Named(_OTHER_CPUS, {"saturates": True}),
    "x86-vnni": _Named(_OTHER_CPUS),
    "arm64": _Named(_OTHER_CPUS),
    "tensorrt": _Named({"onnxruntime": onnxruntime.TENSORRT}),
    "tflite-micro": _Named({"litert": litert.MICRO}),
    "ethos-u": _Named({"litert": litert.ETHOS_U}),
}
NAMES = (HOST, *_NAMED)


def choose_platform(name: str | None, runtime: str, cpu: Cpu, device: str = "cpu") -> Platform:
    """The table for --platform on this runtime; `host` is fitted to this CPU and device."""
    wanted = (name or HOST).strip().lower().replace("_", "-")
    if wanted == HOST and device == onnxruntime.TENSORRT.name:
        return replace(onnxruntime.TENSORRT, name=HOST)  # its importer takes no uint8
    if wanted == HOST:
        table = _CPUS[runtime]
        return replace(table, saturates=saturates(cpu, table))
    if wanted not in _NAMED:
        raise OptionError(f"Unknown platform {name!r}. Use one of: {', '.join(NAMES)}.")
    named = _NAMED[wanted]
    if runtime not in named.tables:
        raise OptionError(
            f"A model for {wanted} is calibrated on {' or '.join(named.tables)}, not on {runtime}. "
            "Give a model in that runtime's format."
        )
    table = named.tables[runtime]
    changes = named.changes if table.activation_type == "uint8" else {}
    return replace(table, name=wanted, is_this_machine=False, **changes)


def with_io_type(table: Platform, io_type: str | None) -> Platform:
    """With integer ports the first scheme is integers throughout, but the search may mix."""
    default = "int8" if table.integers_only else "float"
    wanted = (io_type or default).strip().lower().replace("float32", "float")
    if wanted not in ("float", "int8", "uint8"):
        raise OptionError(f"Unknown --io-type {io_type!r}. Use float, int8 or uint8.")
    if wanted == "float":
        if table.name == litert.ETHOS_U.name:
            raise OptionError("An Ethos-U cannot convert floats. Use --io-type int8 or uint8.")
        return table
    if table.runtime != "litert":
        raise OptionError(
            f"Only TFLite and circle models take --io-type {wanted}. Leave it out: the model "
            "converts its float inputs itself."
        )
    whole = litert.FULL_INTEGER
    schemes = {key: tuple(dict.fromkeys([whole, *each])) for key, each in table.schemes.items()}
    return replace(
        table,
        schemes=table.schemes if table.integers_only else schemes,
        integer_ports=True,
        rewrites=(*table.rewrites, "integer-tables", f"{wanted}-io"),
    )


def saturates(cpu: Cpu, table: Platform) -> bool:
    """Whether this CPU's kernels for the table's runtime add pairs of products in 16 bits."""
    lacks_vnni = cpu.architecture == "x86_64" and "vnni" not in cpu.features
    return lacks_vnni and table.activation_type == "uint8"
