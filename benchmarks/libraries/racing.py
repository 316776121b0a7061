"""What the races share: their data, running `calibrate`, and timing models in turns."""

import csv
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
DATA, WORK = ROOT.parent / "shared" / "data", ROOT / ".cache" / "libraries"
_ROUNDS = 15


def sentence_pairs() -> list[list[str]]:
    """Read the STS benchmark's pairs and their scores, in a fixed random order."""
    with (DATA / "text" / "stsb-dev.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def calibrate(model: Path, data: Path, output: Path) -> None:
    """Run the command as a user would, outside Optimum's environment."""
    environment = {**os.environ, "PYTHONPATH": "", "NARROWGAUGE_RUN_DIR": "none"}
    command = [sys.executable, "-m", "narrowgauge", "calibrate", model, "--data", data]
    subprocess.run([*command, "--output", output, "--force"], env=environment, check=False)


def report(runs: Mapping[str, Callable[[], object]], scores: Mapping[str, str]) -> None:
    """Time the runs in turns, and print each one's score and its speed over the first's."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS + 1):
        for name, run in runs.items():
            time.sleep(0.5)  # the threads of the model before stop spinning
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    first = np.array(next(iter(seconds.values()))[1:])
    for name, own in seconds.items():
        low, middle, high = np.percentile(first / own[1:], [0, 50, 100])
        print(f"| {name} | {middle:.2f} ({low:.2f} to {high:.2f}) | {scores[name]} |", flush=True)
