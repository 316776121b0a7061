"""One workload on one runtime: every tool quantizes, then the bare runtime scores and times."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
import psutil

from benchmarks.peers import bare, quantizers, scores
from benchmarks.peers.workloads import ROOT, WORKLOADS
from narrowgauge.platforms.choice import HOST, choose_platform, saturates
from narrowgauge.platforms.cpu import this_cpu

FLOAT, DEFAULT = "float", "float, default precision"
OURS, UNSEARCHED, SMALLEST = "narrowgauge", "narrowgauge --no-search", "narrowgauge, size"
TIGHT, LAST = "narrowgauge, same threshold", "narrowgauge, last release"
ALLOWED, LOOSE = "narrowgauge --allow all", ", 3 points"
_FLAGS = {
    UNSEARCHED: ["--no-search"],
    SMALLEST: ["--objective", "size"],
    ALLOWED: ["--allow", "all"],
}
_SPARSITIES = (0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875)
_SHORT_ROWS = {
    "ResNet-18": 650,
    "ResNet-50": 500,
    "EfficientNet-Lite0": 650,
    "Microsoft ResNet-50": 500,
    "ViT-B/16": 500,
    "DistilBERT": 500,
    "MiniLM": 300,
    "E5-small": 300,
}


def watched(command, folder, **environment):
    """The wall time and the peak memory of a process and its children."""
    start, peak = time.perf_counter(), 0
    with (folder / "stdout").open("w") as out, (folder / "stderr").open("w") as errors:
        process = psutil.Popen(
            list(map(str, command)),
            stdout=out,
            stderr=errors,
            cwd=ROOT,
            env=os.environ | environment,
        )
        while True:
            with suppress(psutil.Error):
                family = (process, *process.children(recursive=True))
                peak = max(peak, sum(each.memory_info().rss for each in family))
            with suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
                process.wait(0.1)
                return {"seconds": time.perf_counter() - start, "memory": peak}


class Contest:
    """Whatever is finished is kept in its folder, so a run that is stopped can go on."""

    def __init__(self, name, runtime, folder, settings):
        self.name, self.runtime, self.settings = name, runtime, settings
        self.workload = WORKLOADS[name]
        self.folder = folder / f"{_plain(name)}-{runtime}"
        self.folder.mkdir(parents=True, exist_ok=True)
        given, scored = self.workload.halves()
        most = _SHORT_ROWS.get(name) if settings.short else None
        self._given, self._scored = (
            given[: settings.given or most],
            scored[: settings.scored or most],
        )
        self._without = set(settings.without)
        if settings.short:
            self._without |= {"ORT default", "NNCF for ONNX"}

    def run(self):
        tools = [*quantizers.peers_for(self.runtime, self.workload.transformer), UNSEARCHED, OURS]
        tools += [SMALLEST] * self.workload.transformer + [LAST] * bool(self.settings.last_release)
        entries = {each: self._entry(each) for each in tools if each not in self._without}
        if self.settings.control and "NNCF" in entries and (limit := self._tight_threshold()):
            entries |= {tool: self._entry(tool, limit) for tool in (quantizers.CONTROL, TIGHT)}
        return self._timed(entries)

    def run_spending(self):
        """Without --allow, and with it at one point and at three. onnxsim is among the peers."""
        peers = quantizers.peers_for(self.runtime, self.workload.transformer)
        peers = [each for each in peers if each not in self._without]
        entries = {each: self._entry(each) for each in (*peers, OURS, ALLOWED)}
        entries[ALLOWED + LOOSE] = self._entry(ALLOWED + LOOSE, 3.0)
        last = [each for each in peers if each != "NNCF for ONNX"][-1]  # the fastest, as a rule
        refit, sparsities = self.settings.refit, self.settings.sparsity or _SPARSITIES
        for sparsity in sparsities if self.runtime != "litert" else ():
            tool = f"onnxsim {sparsity:.0%}{f', {refit}' if refit else ''} + {last}"
            job = {"quantizer": last, "sparsity": sparsity, "refit": refit}
            entries[tool] = entry = self._entry(tool, **job)
            has_pruned = entry.get("size", 0) < 0.99 * entries[last].get("size", 0)
            if "failure" in entry or entry["drop"] - entry["error"] > 3 or not has_pruned:
                break
        return self._timed(entries)

    def _timed(self, entries):
        loaders = {FLOAT: partial(bare.load, self.runtime, self.workload.model)}
        if self.runtime == "openvino" and bare.has_bfloat16():
            loaders[DEFAULT] = partial(loaders[FLOAT], default_precision=True)
            entries[DEFAULT] = self._judged(loaders[DEFAULT]())
        for tool, entry in entries.items():
            if "size" in entry:
                loaders[tool] = partial(bare.load, self.runtime, self._output(tool))
        entries[FLOAT] = {"drop": 0, "error": 0}
        if ALLOWED in entries:  # it may be a cascade
            times = bare.time_means(loaders, self._runs[0])
        else:
            times = bare.time_rounds(loaders, self._runs[0][0])
        for tool, rounds in times.items():
            entries[tool]["milliseconds"] = rounds
        return {
            "workload": self.name,
            "runtime": self.runtime,
            "vnni": "vnni" in this_cpu().features,
            "given": len(self._given),
            "scored": len(self._scored),
            "calibration": min(self.settings.calibration, len(list(self._samples.iterdir()))),
            "float_score": self._float[1](np.arange(len(self._scored))),
            "entries": entries,
        }

    def _load(self, file):
        return bare.load(self.runtime, file)

    def _output(self, tool):
        return self.folder / _plain(tool) / f"model{bare.SUFFIXES[self.runtime]}"

    def _entry(self, tool, threshold=1.0, quantizer=None, **job):
        output = self._output(tool)
        record = output.with_name("entry.json")
        if not record.exists():
            output.parent.mkdir(exist_ok=True)
            entry = {
                "threshold": threshold,
                **self._quantize(quantizer or tool, output, threshold, job),
            }
            if output.exists():
                files = {output, output.with_suffix(".bin")}
                try:
                    entry |= self._judged(self._load(output))
                    entry["size"] = sum(each.stat().st_size for each in files if each.exists())
                except Exception as cause:  # the runtimes have no common error class
                    entry["failure"] = f"does not run: {cause}".splitlines()[0]
            elif "verdict" not in entry:
                lines = output.with_name("stderr").read_text().strip().splitlines()
                entry["failure"] = lines[-1] if lines else "it was killed"
            record.write_text(json.dumps(entry))
            print(self.name, self.runtime, tool, entry, file=sys.stderr, flush=True)
        return json.loads(record.read_text())

    def _quantize(self, tool, output, threshold, job):
        model = self.workload.model
        if tool in quantizers.QUANTIZERS:
            job |= {"model": str(model), "output": str(output), "samples": str(self._samples)}
            job |= {"calibration": self.settings.calibration, "threshold": threshold}
            job |= {"transformer": self.workload.transformer}
            table = choose_platform(HOST, self.runtime, this_cpu())
            job |= {"saturates": saturates(this_cpu(), table)}
            python = self.settings.ai_edge_python if "ai-edge" in tool else sys.executable
            command = [python, "-m", "benchmarks.peers.quantizers", tool, json.dumps(job)]
            return watched(command, output.parent)
        python = self.settings.last_release if tool == LAST else sys.executable
        command = [python, "-m", "narrowgauge", "calibrate", model, "--json"]
        command += self.workload.for_narrowgauge(self._given, self.folder)
        command += ["--threshold", threshold, "--threads", bare.THREADS[self.runtime]]
        command += ["--output", output, *_FLAGS.get(tool.removesuffix(LOOSE), ())]
        if tool.startswith(ALLOWED) and self.settings.draft:
            command += ["--draft", self.settings.draft]
        # A second threshold goes on from the first one's run folder, as a user's does.
        folder = self._output(tool.removesuffix(LOOSE)).with_name("run")
        cost = watched(command, output.parent, NARROWGAUGE_RUN_DIR=str(folder))
        said = json.loads(output.with_name("stdout").read_text() or "{}")
        return cost | {key: said[key] for key in ("verdict", "recipe") if key in said}

    @cached_property
    def _samples(self):
        folder = self.folder / "samples"
        folder.mkdir(exist_ok=True)
        for at, (runs, label) in enumerate(map(self.workload.read, self._given)):
            for part, arrays in enumerate(runs):
                np.savez(folder / f"{at:05}-{part}.npz", *arrays, label=label)
        return folder

    @cached_property
    def _runs(self):
        runs, labels = zip(*map(self.workload.read, self._scored), strict=True)
        return [arrays for each in runs for arrays in each], labels

    def _outputs(self, model):
        outputs = []
        for arrays in self._runs[0]:
            output = np.array(model(arrays))
            has_tokens = len(arrays) > 1 and output.ndim == 3
            outputs.append(output[arrays[1] > 0] if has_tokens else output)
        return outputs, self.workload.score(outputs, self._runs[1])

    @cached_property
    def _float(self):
        return self._outputs(bare.load(self.runtime, self.workload.model))

    def _judged(self, model):
        (expected, float_score), (found, score) = self._float, self._outputs(model)
        drop, error = scores.paired_drop(float_score, score, len(self._scored))
        signal = sum(np.sum(each.astype(float) ** 2) for each in expected)
        noise = sum(
            np.sum((a.astype(float) - b) ** 2) for a, b in zip(expected, found, strict=True)
        )
        return {
            "drop": drop,
            "error": error,
            "sqnr": float(10 * np.log10(signal / (noise or 1e-9))),
        }

    def _tight_threshold(self):
        """Half of what NNCF loses on the given rows, so that it must revert layers."""
        if self.workload.score is not scores.top1:
            return None
        rows = list(map(self.workload.read, self._given))
        right = []
        for path in (self.workload.model, self._output("NNCF")):
            model = bare.load(self.runtime, path)
            right.append(np.mean([model(runs[0]).argmax() == label for runs, label in rows]))
        return max(0.0, 50 * (right[0] - right[1]))


def _plain(name):
    return re.sub(r"\W+", "-", name).lower()
