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
_ARM_CPUS = _CPUS | {"onnxruntime": onnxruntime.ARM, "openvino": openvino.ARM}
_OTHER_CPUS = _CPUS | {"litert": litert.UNTIMED_CPU}


@dataclass(frozen=True)
class _Named:
    """A platform that is not this machine: the tables of the runtimes that can stand for it."""

    tables: dict[str, Platform]
    changes: dict[str, Any] = field(default_factory=dict)


_NAMED = {
    "x86-avx2": _Named(_OTHER_CPUS, {"saturates": True}),
    "x86-vnni": _Named(_OTHER_CPUS),
    "arm64": _Named(
        _OTHER_CPUS | {"onnxruntime": onnxruntime.UNTIMED_ARM, "openvino": openvino.ARM},
        {"has_own_kernels": True},
    ),
    "tensorrt": _Named({"onnxruntime": onnxruntime.TENSORRT}),
    "tflite-micro": _Named({"litert": litert.MICRO}),
    "ethos-u": _Named({"litert": litert.ETHOS_U}),
}
NAMES = (HOST, *_NAMED)


def choose_platform(
    name: str | None, runtime: str, cpu: Cpu, device: str = "cpu", address: str | None = None
) -> Platform:
    """The table for --platform on this runtime. `host` is fitted to the CPU and the device.

    With an `address` those are another machine's, which the platform must describe.
    """
    wanted = (name or HOST).strip().lower().replace("_", "-")
    if wanted not in NAMES:
        raise OptionError(f"Unknown platform {name!r}. Use one of: {', '.join(NAMES)}.")
    if wanted == HOST or address:
        is_tensorrt = device == onnxruntime.TENSORRT.name  # whose importer takes no uint8
        tables = _ARM_CPUS if cpu.architecture == "aarch64" else _CPUS
        table = onnxruntime.TENSORRT if is_tensorrt else tables[runtime]
        own = table.name if is_tensorrt else name_of(cpu)
        is_older = (wanted, own) == ("x86-avx2", "x86-vnni")
        if wanted not in (HOST, own) and not is_older:
            raise OptionError(
                f"{address} is {own}, not {wanted}. Leave out --platform: the device tells it."
            )
        called = wanted if is_older or not address else own
        bounds = saturates(cpu, table) or (is_older and table.activation_type == "uint8")
        return replace(table, name=called, saturates=bounds)
    named = _NAMED[wanted]
    if runtime not in named.tables:
        raise OptionError(
            f"A model for {wanted} is calibrated on {' or '.join(named.tables)}, not on {runtime}. "
            "Give a model in that runtime's format."
        )
    table = named.tables[runtime]
    changes = {} if runtime == "litert" else named.changes  # XNNPACK is alike on them all
    return replace(table, name=wanted, is_this_machine=False, **changes)


def name_of(cpu: Cpu) -> str:
    """The platform that it belongs to."""
    x86 = "x86-vnni" if "vnni" in cpu.features else "x86-avx2"
    return {"x86_64": x86, "aarch64": "arm64"}.get(cpu.architecture, HOST)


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
    is_exact = table.runtime == "litert" or "float-bias" in table.rewrites  # which nothing fuses
    return lacks_vnni and not is_exact
