"""Calibrates, runs the peers, scores and times all on the bare runtime, and prints the tables.

Whatever is finished is kept, so a run that is stopped goes on. docs/benchmarks.md has the method.
"""

import argparse
import json
import re
import sys
from statistics import median

import numpy as np

import narrowgauge  # noqa: F401  (switches telemetry off before any runtime is imported)
from benchmarks.generative import bare, peers, tasks
from benchmarks.peers.bare import ROUNDS
from benchmarks.peers.contest import watched
from benchmarks.peers.workloads import ROOT

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation", tasks.Text),
    "distilgpt2": ("distilbert/distilgpt2", "text-generation", tasks.Text),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition", tasks.Speech),
}
FLOAT, OURS, ALL_4_BIT = "float", "narrowgauge", "narrowgauge, all 4-bit"


def _kept(file, work):
    if not file.exists():
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


class Contest:
    def __init__(self, name, runtime):
        self.name, self.runtime = name, runtime
        self.folder = ROOT / ".cache" / "generative" / f"{name}-{runtime}"
        self.source = self._place(FLOAT) / "model"
        _kept(self._place(FLOAT) / "made.json", self._export)
        self.task = MODELS[name][2](self.source, self.folder)

    def entries(self, without):
        is_text = isinstance(self.task, tasks.Text)
        tools = [FLOAT, *peers.RECIPES[self.runtime], OURS, ALL_4_BIT]
        tools = [e for e in tools if is_text or not re.search("all 4-bit|AWQ", e)]
        return {e: self._entry(e) for e in tools if not (without and re.search(without, e))}

    def _place(self, tool):
        folder = self.folder / re.sub(r"\W+", "-", tool.lower())
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _export(self):
        repository, task, _ = MODELS[self.name]
        form = ["onnx"] if self.runtime == "onnxruntime" else ["openvino", "--weight-format=fp32"]
        command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", *form]
        command += ["--model", repository, "--task", f"{task}-with-past", self.source]
        watched(command, self._place(FLOAT), PYTHONPATH=str(ROOT / ".cache" / "optimum-packages"))
        return {}

    def _make(self, tool):
        place, given = self._place(tool), self.task.given
        command = ["benchmarks.generative.peers", self.runtime, tool, self.source, place / "model"]
        if tool in (OURS, ALL_4_BIT):
            goal = [self.task.threshold] if tool == OURS else [100, "--objective", "size"]
            command = ["narrowgauge", "calibrate", self.source, "--output", place / "model"]
            command += ["--json", "--threshold", *goal, "--data"]
        return watched([sys.executable, "-m", *command, given], place, NARROWGAUGE_RUN_DIR="none")

    def _entry(self, tool):
        place = self._place(tool)
        entry = _kept(place / "made.json", lambda: self._make(tool))
        model = self.source if tool == OURS and not (place / "model").exists() else place / "model"
        files = [each for each in model.iterdir() if each.suffix in (".onnx", ".bin")]
        size = sum(e.stat().st_size for e in files if not re.search("decoder.*model.onnx", e.name))
        losses = _kept(place / "losses.json", lambda: self.task.losses(bare.Model(model)))
        before = np.array(json.loads((self._place(FLOAT) / "losses.json").read_text()))
        count, after = len(before), np.array(losses)
        draws = [np.arange(count), *np.random.default_rng(0).integers(count, size=(2000, count))]
        rise, *others = (
            self.task.rise(*(np.divide(*each[rows].sum(axis=0)) for each in (before, after)))
            for rows in draws
        )
        return entry | {"model": model, "size": size, "rise": rise, "error": np.std(others)}

    def holds(self, entry):
        return entry["rise"] <= self.task.threshold + entry["error"]

    def timed(self, entries):
        """(rounds, phases) of those that hold. A round loads all afresh, and they take turns."""
        tools = [e for e in entries if e == OURS or (self.holds(entries[e]) and e != ALL_4_BIT)]

        def rounds():
            found, random = {each: [] for each in tools}, np.random.default_rng(0)
            for _ in range(ROUNDS):
                models = {each: bare.Model(entries[each]["model"]) for each in tools}
                runs = {each: [] for each in tools}
                for model in models.values():
                    model.timed(self.task.request[0], 4)
                for each in np.concatenate([random.permutation(tools) for _ in range(2)]):
                    runs[each].append(models[each].timed(*self.task.request))
                for each in tools:
                    found[each].append(np.mean(runs[each], axis=0).tolist())
                del models
            return found

        return {k: np.array(v) for k, v in _kept(self.folder / "timings.json", rounds).items()}


def _ratio(first, second):
    ratios = first / second
    return f"{median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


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
            cells[3:] = _ratio(base[:, 1], own[:, 1]), _ratio(own[:, 0], base[:, 0])
            cells.append(_ratio(own.sum(axis=1), base.sum(axis=1)))
        figures = entry["size"] / 1e6, entry.get("seconds"), entry.get("memory", 0) / 1e6
        cells += [f"{each:.0f}" if each else "" for each in figures]
        lines.append(f"| {' | '.join(cells)} |")
    others = {tool: each for tool, each in timings.items() if tool != OURS}
    for title, phases in (("Decoding speed", [1]), ("Whole speed", [0, 1])):
        times = {tool: each[:, phases].sum(axis=1) for tool, each in timings.items()}
        rival = min(others, key=lambda tool: median(times[tool]))
        lines.append(f"\n{title} ÷ that of {rival}: {_ratio(times[rival], times[OURS])}.")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--runtimes", nargs="+", default=list(peers.RECIPES))
    parser.add_argument("--without", help="a pattern for the tools to leave out")
    settings = parser.parse_args()
    for contest in (Contest(e, runtime) for e in settings.models for runtime in settings.runtimes):
        entries = contest.entries(settings.without)
        if OURS in entries:
            print(table(contest, entries, contest.timed(entries)), flush=True)
