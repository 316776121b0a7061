"""Does `calibrate` still decide rightly while other work takes the machine?

    python benchmarks/busy_machine.py

Under each of three loads it runs the demo, ten times in all, which must deliver its model every
time. It also calibrates a model that is slower in INT8, which must never be called faster. The exit
status is 1 if either happens. It takes about half an hour, and the install needs a package index.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

NARROWGAUGE = [sys.executable, "-m", "narrowgauge"]
BURSTS = """import random, time
while True:
    end = time.time() + random.random() / 20
    while time.time() < end: pass
    time.sleep(random.random() / 20)"""
REPEAT = "import subprocess, sys\nwhile True: subprocess.run(sys.argv[1:], check=True)"
INSTALL = [sys.executable, "-m", "pip", "install", "--upgrade", "--target", "packages", "scipy"]
LOADS = {
    "an install": [[sys.executable, "-c", REPEAT, *INSTALL]],
    "a second calibrate": [[sys.executable, "-c", REPEAT, *NARROWGAUGE, "demo"]],
    "bursts of arithmetic": [[sys.executable, "-c", BURSTS]] * 2,
}
ENVIRONMENT = {**os.environ, "NARROWGAUGE_RUN_DIR": "none"}


@contextmanager
def running(commands: list[list[str]]) -> Iterator[None]:
    """Keep these commands running, in a scratch folder, and check that they lasted."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, start_new_session=True, **quiet)
            for command in commands
        ]
        try:
            time.sleep(3)
            yield
            if any(process.poll() is not None for process in processes):
                sys.exit("The load ended early, so these runs show nothing.")
        finally:
            for process in processes:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def result_of(folder: Path, *arguments: str) -> dict:
    """Run a command in the folder, and return its JSON."""
    command = [*NARROWGAUGE, *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=False)
    return json.loads(done.stdout or sys.exit(done.stderr.decode()))


def write_slower_model(folder: Path) -> None:
    """Write a MatMul with so few weights that converting its tensors costs more than it saves."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 17]>
        g (float[1,16384,4] x) => (float[1,16384,16] y) { y = MatMul(x, w) }""")
    weights = random.standard_normal((4, 16), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, folder / "slower.onnx")
    np.save(folder / "slower.npy", random.standard_normal((60, 16384, 4), np.float32))


def shown(load: str, model: str, result: dict) -> dict:
    """Print a result as a row of the table, and return it."""
    confirmed = "confirmed" if result["speed_confirmed"] else "not confirmed"
    figures = f"{result['speedup'] or 0:.2f}×, {confirmed} | {result['seconds']:.0f} s"
    print(f"| {load} | {model} | {result['verdict']} | {figures} |", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--demos", type=int, default=10)
    demos, failures = parser.parse_args().demos, 0
    slower = "calibrate", "slower.onnx", "--data", "slower.npy"
    print("| load | model | verdict | speed-up | time |\n| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        write_slower_model(folder := Path(name))
        if shown("none", "slower", result_of(folder, *slower))["speedup"] > 0.95:
            sys.exit("INT8 is not slower for that model on this machine, so it shows nothing.")
        shown("none", "demo", result_of(folder, "demo"))
        for number, (load, commands) in enumerate(LOADS.items()):
            with running(commands):
                for _ in range(number, demos, len(LOADS)):
                    failures += not shown(load, "demo", result_of(folder, "demo"))["output"]
                    failures += bool(shown(load, "slower", result_of(folder, *slower))["output"])
    print(f"{failures} wrong decisions")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
