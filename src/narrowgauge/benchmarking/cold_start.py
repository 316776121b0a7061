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
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import psutil

import narrowgauge
from narrowgauge import runtimes
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.options.runtime import with_readers
from narrowgauge.runtimes.deployment import Deployment

_MEGABYTE = 2**20


def cold_start(
    deployment: Deployment, inputs: Mapping[str, Array], scratch: Path
) -> tuple[float, float, float]:
    """Milliseconds to load and to run once, and the megabytes that doing so took at its peak."""
    arrays = scratch / "inputs.npz"
    np.savez(arrays, *(x.astype(str) if x.dtype.kind == "O" else x for x in inputs.values()))
    plain = (
        replace(part, options=replace(part.options, read_graph=None, translate=None))
        for part in deployment.parts
    )
    search = [str(Path(narrowgauge.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    done = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(arrays)],
        input=pickle.dumps((replace(deployment, parts=tuple(plain)), list(inputs))),
        capture_output=True,
        check=False,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search))},
    )
    if done.returncode:
        last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ModelError(
            f"{deployment.runtime} crashed on {deployment.parts[0].model.name} "
            f"({last or f'status {done.returncode}'}). Try another --runtime."
        )
    load, first, memory = json.loads(arrays.with_suffix(".json").read_text())
    return load, first, memory


def _measure(arrays: Path) -> None:
    deployment, names = pickle.load(sys.stdin.buffer)
    parts = (replace(p, options=with_readers(p.model, p.options)) for p in deployment.parts)
    deployment = replace(deployment, parts=tuple(parts))
    with np.load(arrays) as stored:
        values = [x.astype(object) if x.dtype.kind == "U" else x for x in stored.values()]
    inputs = dict(zip(names, values, strict=True))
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
    figures = [(loaded - start) * 1000, (ran - loaded) * 1000, memory]
    arrays.with_suffix(".json").write_text(json.dumps(figures))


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
