"""This machine's CPU."""

import ctypes
import mmap
import os
import platform
import struct
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np

_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}
_NUMPY_FEATURES = {
    "AVX2": "avx2",
    "AVX512F": "avx512",
    "AVX512VNNI": "avx512_vnni",
    "AVX512BF16": "bf16",
    "ASIMD": "neon",
    "NEON": "neon",
    "ASIMDDP": "dotprod",
    "SVE": "sve",
}
# push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid; store eax, ebx, ecx, edx at r8;
# pop rbx; ret
_CPUID_SYSTEM_V = bytes.fromhex("534989d089f889f10fa241890041895804418948084189500c5bc3")
# The same, with the arguments in ecx, edx and r8.
_CPUID_WINDOWS = bytes.fromhex("5389c889d10fa241890041895804418948084189500c5bc3")
_AT_HWCAP2 = 26

Cpuid = Callable[[int, int], tuple[int, ...]]


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    """x86_64, aarch64, or what the system calls another."""
    features: frozenset[str]
    """Any of avx2, avx512, vnni (either form), avx512_vnni, avx_vnni, amx, bf16, neon, dotprod,
    i8mm and sve.
    """


@cache
def this_cpu() -> Cpu:
    """Describe the CPU by asking it directly, since under an emulator /proc describes the host."""
    machine = platform.machine().lower()
    architecture = _ARCHITECTURES.get(machine, machine)
    core = "core" if np.__version__.startswith("1.") else "_core"  # a device's may be old
    table = import_module(f"numpy.{core}._multiarray_umath").__cpu_features__
    features = {name for key, name in _NUMPY_FEATURES.items() if table.get(key)}
    name = ""
    if architecture == "x86_64":
        with suppress(OSError):  # a hardened system refuses executable memory
            name, more = _ask_x86(_cpuid(), features)
            features |= more
    elif architecture == "aarch64":
        features |= _arm_features()
    if features & {"avx512_vnni", "avx_vnni"}:
        features.add("vnni")
    return Cpu(name or _system_name() or architecture, architecture, frozenset(features))


def usable_cores() -> int:
    """Count the physical cores, less those that affinity or a container's quota rules out."""
    limits = [_physical_cores() or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def _physical_cores() -> int | None:
    if find_spec("psutil"):  # a device lacks it
        count: int | None = import_module("psutil").cpu_count(logical=False)
        return count
    siblings = Path("/sys/devices/system/cpu").glob("cpu[0-9]*/topology/thread_siblings_list")
    return len({sibling.read_text() for sibling in siblings})


def _ask_x86(cpuid: Cpuid, known: set[str]) -> tuple[str, set[str]]:
    words = [word for leaf in range(0x80000002, 0x80000005) for word in cpuid(leaf, 0)]
    name = " ".join(struct.pack("<12I", *words).split(b"\0")[0].decode("latin-1").split())
    features = set()
    if "avx2" in known:  # and so leaf 7 exists, and the system saves the wide registers
        subleaves, _, _, edx = cpuid(7, 0)
        if subleaves and cpuid(7, 1)[0] >> 4 & 1:
            features.add("avx_vnni")
        if edx >> 25 & 1:
            features.add("amx")
    return name, features


def _cpuid() -> Cpuid:
    """Return the cpuid instruction as a function, for AVX-VNNI and AMX, which NumPy lacks."""
    if sys.platform == "win32":
        page = None
        allocate = ctypes.windll.kernel32.VirtualAlloc
        allocate.restype = ctypes.c_void_p
        address = allocate(None, ctypes.c_size_t(mmap.PAGESIZE), 0x3000, 0x40)
        if not address:
            raise OSError("no executable memory")
        ctypes.memmove(address, _CPUID_WINDOWS, len(_CPUID_WINDOWS))
    else:
        access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        page = mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE, prot=access)
        page.write(_CPUID_SYSTEM_V)
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    function = ctypes.CFUNCTYPE(None, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p)(address)

    def cpuid(leaf: int, subleaf: int, _keep_mapped: object = page) -> tuple[int, ...]:
        registers = (ctypes.c_uint32 * 4)()
        function(leaf, subleaf, registers)
        return tuple(registers)

    return cpuid


def _arm_features() -> set[str]:
    if sys.platform == "darwin":
        keys = {"DotProd": "dotprod", "I8MM": "i8mm", "BF16": "bf16"}
        return {name for key, name in keys.items() if _sysctl(f"hw.optional.arm.FEAT_{key}") == "1"}
    if sys.platform == "win32":
        present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        return {"neon", "dotprod"} if present(43) else {"neon"}
    if sys.platform == "linux":
        capabilities = ctypes.CDLL(None).getauxval(_AT_HWCAP2)
        return {name for bit, name in ((13, "i8mm"), (14, "bf16")) if capabilities >> bit & 1}
    return set()


def _system_name() -> str:
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string")
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            key, _, value = line.partition(":")
            if key.strip() in ("model name", "Model", "Hardware"):
                return value.strip()
    return platform.processor()


def _sysctl(key: str) -> str:
    command = ["/usr/sbin/sysctl", "-n", key]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
