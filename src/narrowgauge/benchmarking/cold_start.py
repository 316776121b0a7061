"""Load time, first inference and peak memory, measured in a fresh process.

In the caller's process, an earlier model would have warmed the runtime and grown the heap.
"""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Protocol

import psutil

import narrowgauge
from narrowgauge import runtimes
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array

_MEGABYTE = 2**20


class Loadable(Protocol):
    @property
    def runtime(self) -> str: ...

    def load(self) -> Any:
        """Gives something to `run` on the inputs."""


def cold_start(
    deployment: Loadable, name: str, inputs: Mapping[str, Array], scratch: Path
) -> tuple[float, float, float]:
    """Milliseconds to load and to run once, and the megabytes that doing so took at its peak."""
    figures = scratch / "cold_start.json"
    search = [str(Path(narrowgauge.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(figures)],
        input=pickle.dumps((deployment, inputs), protocol=5),  # which reads arrays with no copy
        capture_output=True,
        check=False,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))},
    )
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(
            f"{deployment.runtime} crashed on {name} "
            f"({last or f'status {done.returncode}'}). Try another --runtime."
        )
    load, first, memory = json.loads(figures.read_text())
    return load, first, memory


def _measure(figures: Path) -> None:
    deployment, inputs = pickle.load(sys.stdin.buffer)
    runtimes.get(deployment.runtime)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak, on Linux
    idle = psutil.Process().memory_info().rss
    start = perf_counter()
    session = deployment.load()
    loaded = perf_counter()
    session.run(inputs)
    ran = perf_counter()
    session.run(inputs)  # a runtime may plan its memory from the first run
    memory = max(0, _peak_bytes() - idle) / _MEGABYTE
    figures.write_text(json.dumps([(loaded - start) * 1000, (ran - loaded) * 1000, memory]))


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    with suppress(OSError, StopIteration):  # on Linux, getrusage keeps the parent's peak
        lines = Path("/proc/self/status").read_text().splitlines()
        return 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


if __name__ == "__main__":
    _measure(Path(sys.argv[1]))
