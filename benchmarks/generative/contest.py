"""One model on one runtime: every tool quantizes, then the bare runtime scores and times."""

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
    "whisper-small": ("openai/whisper-small", "automatic-speech-recognition", tasks.Speech),
    "smollm2-360m": ("HuggingFaceTB/SmolLM2-360M-Instruct", "text-generation", tasks.Text),
}
FLOAT, OURS, ALL_4_BIT = "float", "narrowgauge", "narrowgauge, all 4-bit"
ALLOWED, TIGHT = "narrowgauge --allow all", "narrowgauge at 1%"


def kept(file, work):
    if not file.exists():
        file.write_text(json.dumps(work()))
    return json.loads(file.read_text())


class Contest:
    def __init__(self, name, runtime):
        self.name, self.runtime = name, runtime
        self.folder = ROOT / ".cache" / "generative" / f"{name}-{runtime}"
        self.source = self.place(FLOAT) / "model"
        kept(self.place(FLOAT) / "made.json", self._export)
        self.task = MODELS[name][2](self.source, self.folder)

    def entries(self, without):
        is_text = isinstance(self.task, tasks.Text)
        tools = [FLOAT, *peers.RECIPES[self.runtime], OURS, ALL_4_BIT]
        tools = [e for e in tools if is_text or not re.search("all 4-bit|AWQ", e)]
        return {e: self.entry(e) for e in tools if not (without and re.search(without, e))}

    def place(self, tool):
        folder = self.folder / re.sub(r"\W+", "-", tool.lower())
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _export(self):
        repository, task, _ = MODELS[self.name]
        form = ["onnx"] if self.runtime == "onnxruntime" else ["openvino", "--weight-format=fp32"]
        command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", *form]
        command += ["--model", repository, "--task", f"{task}-with-past", self.source]
        watched(command, self.place(FLOAT), PYTHONPATH=str(ROOT / ".cache" / "optimum-packages"))
        return {}

    def _make(self, tool):
        place, given = self.place(tool), self.task.given
        command = ["benchmarks.generative.peers", self.runtime, tool, self.source, place / "model"]
        goals = {
            OURS: [self.task.threshold],
            ALLOWED: [self.task.threshold, "--allow", "all"],
            TIGHT: [1],
            ALL_4_BIT: [100, "--objective", "size"],
        }
        if goal := goals.get(tool):
            command = ["narrowgauge", "calibrate", self.source, "--output", place / "model"]
            command += ["--json", "--threshold", *goal, "--data"]
        # A second threshold goes on from the first one's run folder, as a user's does.
        runs = str(self.place(OURS) / "run") if tool in (OURS, TIGHT) else "none"
        return watched([sys.executable, "-m", *command, given], place, NARROWGAUGE_RUN_DIR=runs)

    def entry(self, tool):
        place = self.place(tool)
        entry = kept(place / "made.json", lambda: self._make(tool))
        keeps_float = tool.startswith(OURS) and not (place / "model").exists()
        model = self.source if keeps_float else place / "model"
        files = [each for each in model.iterdir() if each.suffix in (".onnx", ".bin")]
        size = sum(e.stat().st_size for e in files if not re.search("decoder.*model.onnx", e.name))
        return entry | {"model": model, "size": size} | self.scored(tool, lambda: bare.Model(model))

    def scored(self, tool, load):
        """Return how far the loss of this tool's model is above float's, with its error."""
        losses = kept(self.place(tool) / "losses.json", lambda: self.task.losses(load()))
        before = np.array(json.loads((self.place(FLOAT) / "losses.json").read_text()))
        count, after = len(before), np.array(losses)
        draws = [np.arange(count), *np.random.default_rng(0).integers(count, size=(2000, count))]
        rise, *others = (
            self.task.rise(*(np.divide(*each[rows].sum(axis=0)) for each in (before, after)))
            for rows in draws
        )
        return {"rise": rise, "error": np.std(others)}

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

        return {k: np.array(v) for k, v in kept(self.folder / "timings.json", rounds).items()}


def ratio(first, second):
    ratios = first / second
    return f"{median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
