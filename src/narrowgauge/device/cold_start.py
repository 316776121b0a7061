"""Load time, first inference and peak memory, measured in a fresh process.

In the caller's process, an earlier model would have warmed the runtime and grown the heap.
"""

import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, Protocol

from narrowgauge import runtimes
from narrowgauge.graph.tensor import Array

_MEGABYTE = 2**20


class Loadable(Protocol):
    @property
    def runtime(self) -> str: ...

    def load(self) -> Any:
        """Load the model, and return something to `run` on the inputs."""


class ColdStart(NamedTuple):
    """What a model costs before it is warm."""

    load_ms: float
    first_inference_ms: float
    peak_memory_mb: float


def measure_cold_start(deployment: Loadable, inputs: Mapping[str, Array]) -> ColdStart:
    """Load the model and run it. This must be the first model of its process."""
    runtimes.get(deployment.runtime)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, on Linux
    idle = _peak_bytes()
    start = perf_counter()
    session = deployment.load()
    loaded = perf_counter()
    session.run(inputs)
    ran = perf_counter()
    session.run(inputs)  # a runtime may plan its memory from the first run
    megabytes = max(0, _peak_bytes() - idle) / _MEGABYTE
    return ColdStart((loaded - start) * 1000, (ran - loaded) * 1000, megabytes)


def _peak_bytes() -> int:
    if sys.platform == "win32":
        import psutil

        return psutil.Process().memory_info().peak_wset
    with suppress(OSError, StopIteration):  # on Linux, getrusage keeps the parent's peak
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak
