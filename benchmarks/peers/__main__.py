"""Run every tool on every workload, and write tables.md and plot.png into the folder."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.peers import tables
from benchmarks.peers.contest import Contest
from benchmarks.peers.workloads import ROOT, WORKLOADS


def settings():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    add("--folder", type=Path, default=ROOT / ".cache/peers", help="delete it to start afresh")
    add("--runtime", action="append", help="only these")
    add("--without", action="append", default=[], help="a tool to leave out")
    add("--given", type=int, help="at most this many rows for the tools")
    add("--scored", type=int, help="at most this many rows to score on")
    add("--short", action="store_true", help="the published run: fewer rows for the large models")
    add("--calibration", type=int, default=300, help="how many of them the peers calibrate on")
    add("--control", action="store_true", help="also race NNCF's accuracy control")
    add("--last-release", metavar="PYTHON", help="one that has it installed, to run beside")
    add("--ai-edge-python", default=ROOT / ".cache/ai-edge/bin/python", help="it pins LiteRT")
    return parser.parse_args()


def main():
    chosen = settings()
    folder = chosen.folder.resolve()
    for name in chosen.workloads:
        for runtime in WORKLOADS[name].runtimes:
            if runtime in (chosen.runtime or [runtime]):
                contest = Contest(name, runtime, folder, chosen)
                if not (result := contest.folder / "result.json").exists():
                    result.write_text(json.dumps(contest.run()))
    order = list(WORKLOADS)
    contests = [json.loads(each.read_text()) for each in folder.glob("*/result.json")]
    contests.sort(key=lambda each: (order.index(each["workload"]), each["runtime"]))
    (folder / "tables.md").write_text(tables.markdown(contests), encoding="utf-8")
    tables.plot(contests, folder / "plot.png")
    sys.stdout.write(tables.summary(contests) + "\n\n" + tables.standings(contests) + "\n")


main()
