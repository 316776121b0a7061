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
    add("--spending", action="store_true", help="measure --allow instead, into spending.md")
    add("--draft", type=Path, help="a first stage for our cascades")
    add("--sparsity", type=float, action="append", help="only these, for onnxsim's pruning")
    add("--refit", choices=["ridge", "blocks"], help="how onnxsim recovers from its pruning")
    add("--last-release", metavar="PYTHON", help="one that has it installed, to run beside")
    add("--ai-edge-python", default=ROOT / ".cache/ai-edge/bin/python", help="it pins LiteRT")
    return parser.parse_args()


def main():
    chosen = settings()
    folder, record = chosen.folder.resolve(), "spending.json" if chosen.spending else "result.json"
    for name in chosen.workloads:
        for runtime in WORKLOADS[name].runtimes:
            if runtime in (chosen.runtime or [runtime]):
                contest = Contest(name, runtime, folder, chosen)
                if not (result := contest.folder / record).exists():
                    run = contest.run_spending if chosen.spending else contest.run
                    result.write_text(json.dumps(run()))
    order = list(WORKLOADS)
    contests = [json.loads(each.read_text()) for each in folder.glob(f"*/{record}")]
    contests.sort(key=lambda each: (order.index(each["workload"]), each["runtime"]))
    if chosen.spending:
        text = f"{tables.spending(contests)}\n\n{tables.details(contests)}\n"
        (folder / "spending.md").write_text(text, encoding="utf-8")
        sys.stdout.write(text)
        return
    (folder / "tables.md").write_text(tables.markdown(contests), encoding="utf-8")
    tables.plot(contests, folder / "plot.png")
    sys.stdout.write(tables.summary(contests) + "\n\n" + tables.standings(contests) + "\n")


main()
