"""Finds the table for a platform's name."""

from dataclasses import replace

from narrowgauge.errors import OptionError
from narrowgauge.platforms import litert, onnxruntime, openvino
from narrowgauge.platforms.cpu import Cpu
from narrowgauge.platforms.table import Platform

HOST = "host"
_X86_AVX2, _X86_VNNI = "x86-avx2", "x86-vnni"

_CPUS = {table.runtime: table for table in (onnxruntime.CPU, openvino.CPU, litert.CPU)}
"""Each runtime's table for x86 with VNNI."""
_ARM_CPUS = _CPUS | {"onnxruntime": onnxruntime.ARM, "openvino": openvino.ARM}
_OTHER_CPUS = _CPUS | {"litert": litert.UNTIMED_CPU}
_OTHER_ARM_CPUS = _OTHER_CPUS | {  # LiteRT's XNNPACK is alike on every CPU
    table.runtime: replace(table, has_own_kernels=True)
    for table in (onnxruntime.UNTIMED_ARM, openvino.ARM)
}

_NAMED = {
    _X86_AVX2: _OTHER_CPUS,
    _X86_VNNI: _OTHER_CPUS,
    "arm64": _OTHER_ARM_CPUS,
    "tensorrt": {"onnxruntime": onnxruntime.TENSORRT},
    "tflite-micro": {"litert": litert.MICRO},
    "ethos-u": {"litert": litert.ETHOS_U},
}
"""For each platform that is not at hand, the tables of the runtimes that can stand for it."""
WEB = onnxruntime.WEB.name
ON_OWN_DEVICE = ("webgpu", "qnn")
"""The platforms that run on the ONNX Runtime device of their own name, or on its emulator."""
NAMES = (HOST, *_NAMED, WEB, *ON_OWN_DEVICE)


def platform_name(given: str | None) -> str:
    """Return the name that --platform means."""
    wanted = (given or HOST).strip().lower().replace("_", "-")
    if wanted not in NAMES:
        raise OptionError(f"Unknown platform {given!r}. Use one of: {', '.join(NAMES)}.")
    return wanted


def choose_platform(
    name: str | None, runtime: str, cpu: Cpu, device: str = "cpu", address: str | None = None
) -> Platform:
    """Return the table for --platform on this runtime. `host` is fitted to the CPU and the device.

    With an `address` those are another machine's, which the platform must describe.

    A model is seldom run only where it was made, so its weights are bounded for x86 CPUs without
    VNNI, whatever CPU this is. Only `x86-vnni` lifts the bound, or a device that does not need it.
    """
    wanted = platform_name(name)
    if runtime == onnxruntime.WEB.runtime:
        if wanted not in (HOST, WEB):
            raise OptionError(f"{runtime} is for --platform web, not {wanted}. Leave one out.")
        return replace(onnxruntime.WEB, saturates=True)  # the search scores on this CPU too
    if runtime == "onnxruntime" and device in onnxruntime.ACCELERATORS:
        own_name, own_table = device, onnxruntime.ACCELERATORS[device]
    else:
        tables = _ARM_CPUS if cpu.architecture == "aarch64" else _CPUS
        own_name, own_table = name_of(cpu), tables[runtime]
    if address:
        is_older = (wanted, own_name) == (_X86_AVX2, _X86_VNNI)
        if wanted not in (HOST, own_name) and not is_older:
            raise OptionError(
                f"{address} is {own_name}, not {wanted}. Leave out --platform: the device tells it."
            )
        is_bounded = saturates(cpu, own_table) or (is_older and own_table.is_inexact_without_vnni)
        return replace(own_table, name=wanted if is_older else own_name, saturates=is_bounded)
    is_at_hand = wanted == HOST or (wanted == own_name and wanted in (_X86_VNNI, *ON_OWN_DEVICE))
    table = own_table if is_at_hand else _table_for_elsewhere(wanted, runtime)
    is_bounded = table.is_inexact_without_vnni and wanted != _X86_VNNI and not table.is_npu
    name = own_name if wanted == HOST and own_name in onnxruntime.ACCELERATORS else wanted
    return replace(table, name=name, saturates=is_bounded)


def _table_for_elsewhere(name: str, runtime: str) -> Platform:
    tables = _NAMED[name]
    if runtime not in tables:
        raise OptionError(
            f"A model for {name} is calibrated on {' or '.join(tables)}, not on {runtime}. "
            "Give a model in that runtime's format."
        )
    return replace(tables[runtime], is_this_machine=False)


def name_of(cpu: Cpu) -> str:
    """Return the name of the platform that this CPU belongs to."""
    x86 = _X86_VNNI if "vnni" in cpu.features else _X86_AVX2
    return {"x86_64": x86, "aarch64": "arm64"}.get(cpu.architecture, HOST)


def with_io_type(table: Platform, io_type: str | None) -> Platform:
    """Apply --io-type.

    With integer ports the first scheme is all integers, but the search may mix.
    """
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
    schemes = {key: tuple(dict.fromkeys([whole, *listed])) for key, listed in table.schemes.items()}
    return replace(
        table,
        schemes=table.schemes if table.integers_only else schemes,
        integer_ports=True,
        rewrites=(*table.rewrites, "integer-tables", f"{wanted}-io"),
    )


def saturates(cpu: Cpu, table: Platform) -> bool:
    """Say whether this CPU's kernels for the table's runtime add pairs of products in 16 bits."""
    lacks_vnni = cpu.architecture == "x86_64" and "vnni" not in cpu.features
    return lacks_vnni and table.is_inexact_without_vnni
