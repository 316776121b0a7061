"""Is the written model faster in its own library, and as good by that library's own measure?

    make install-exports
    PYTHONPATH=.cache/optimum-packages .cache/exports-venv/bin/python -m benchmarks.libraries

Name `embedder`, `detector` or `voice` to run one alone. All three take about a quarter of an hour.
"""

import argparse
import os
from importlib import import_module

from benchmarks.libraries.racing import WORK

RACES = ("embedder", "detector", "voice")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", default=RACES)
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    for name in parser.parse_args().races:
        (folder := WORK / name).mkdir(parents=True, exist_ok=True)
        import_module(f"benchmarks.libraries.{name}").race(folder)
