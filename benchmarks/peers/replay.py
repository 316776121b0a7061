"""Apply the last release's plans, left by a run with --last-release, and compare the outputs."""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import narrowgauge
from benchmarks.peers import bare
from benchmarks.peers.workloads import ROOT, WORKLOADS


def gives_the_same(contest, plan):
    workload, runtime = WORKLOADS[contest["workload"]], contest["runtime"]
    old = plan.with_name(f"model{bare.SUFFIXES[runtime]}")
    with tempfile.TemporaryDirectory() as scratch:
        new = narrowgauge.apply(workload.model, plan, Path(scratch) / old.name).output
        before, after = bare.load(runtime, old), bare.load(runtime, new)
        runs = [each for row in workload.halves()[1][:4] for each in workload.read(row)[0]]
        return all(np.array_equal(before(each), after(each)) for each in runs)


def main(folder=ROOT / ".cache/peers"):
    same = {
        plan.parts[-3]: gives_the_same(
            json.loads((plan.parents[1] / "result.json").read_text()), plan
        )
        for plan in sorted(Path(folder).glob("*/narrowgauge-last-release/model.plan.json"))
    }
    sys.stdout.writelines(f"{name}: {'same' if same[name] else 'DIFFERENT'}\n" for name in same)
    sys.exit(not (same and all(same.values())))


main(*sys.argv[1:])
