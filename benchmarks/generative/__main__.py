"""Calibrates, runs the peers, scores and times all on the bare runtime, and prints the tables.

Whatever is finished is kept, so a run that is stopped goes on. docs/benchmarks.md has the method.
"""

import argparse
from statistics import median

from benchmarks.generative import peers
from benchmarks.generative.contest import FLOAT, OURS, Contest, ratio


def table(contest, entries, timings):
    lines = [
        f"\n### {contest.name}, {contest.runtime}\n",
        "| tool | rise | holds | decoding ÷ float's | time to first token ÷ float's | "
        "whole time ÷ float's | MB | made in, s | with, MB |",
        "| --- " * 9 + "|",
    ]
    for tool, entry in entries.items():
        cells = [tool, f"{entry['rise']:.2f} ± {entry['error']:.2f}"]
        cells += ["yes" if contest.holds(entry) else "no", "", "", ""]
        if (own := timings.get(tool)) is not None:
            base = timings[FLOAT]
            cells[3:] = ratio(base[:, 1], own[:, 1]), ratio(own[:, 0], base[:, 0])
            cells.append(ratio(own.sum(axis=1), base.sum(axis=1)))
        figures = entry["size"] / 1e6, entry.get("seconds"), entry.get("memory", 0) / 1e6
        cells += [f"{each:.0f}" if each else "" for each in figures]
        lines.append(f"| {' | '.join(cells)} |")
    others = {tool: each for tool, each in timings.items() if tool != OURS}
    for title, phases in (("Decoding speed", [1]), ("Whole speed", [0, 1])):
        times = {tool: each[:, phases].sum(axis=1) for tool, each in timings.items()}
        rival = min(others, key=lambda tool: median(times[tool]))
        lines.append(f"\n{title} ÷ that of {rival}: {ratio(times[rival], times[OURS])}.")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["smollm2", "distilgpt2", "whisper"])
    parser.add_argument("--runtimes", nargs="+", default=list(peers.RECIPES))
    parser.add_argument("--without", help="a pattern for the tools to leave out")
    settings = parser.parse_args()
    for contest in (Contest(e, runtime) for e in settings.models for runtime in settings.runtimes):
        entries = contest.entries(settings.without)
        if OURS in entries:
            print(table(contest, entries, contest.timed(entries)), flush=True)
