"""Races the web, webgpu and qnn platforms against ONNX Runtime's own recipes.

Whatever is finished is kept in .cache/platforms. docs/benchmarks.md has the method.
"""

import argparse
import json
import sys
from functools import partial
from statistics import median
from types import SimpleNamespace

import numpy as np

import narrowgauge
from benchmarks.peers import bare, quantizers
from benchmarks.peers.contest import ALLOWED, FLOAT, OURS, Contest, watched
from benchmarks.peers.workloads import ROOT, WORKLOADS
from narrowgauge import runtimes
from narrowgauge.execution.lending import with_lent_code
from narrowgauge.formats.onnx.exact_float16 import write_rounded
from narrowgauge.runtimes.contract import LoadOptions

MODELS = {
    "web": ("MiniLM", "DistilBERT", "MobileNetV2", "YOLOX-Nano"),
    "webgpu": ("MiniLM", "DistilBERT", "MobileNetV2", "YOLOX-Nano"),
    "qnn": ("MobileNetV3", "YOLOX-Nano", "MiniLM"),
}
_TIMED_SAMPLES = 15
_TIMED_FOR_A_CASCADE = 100


def _float16(model, output, samples):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    converted = OnnxModel(convert_float_to_float16(onnx.load(model), keep_io_types=True))
    converted.save_model_to_file(str(output))  # which sorts the casts that it added


def _qnn_in_16_bits(model, output, samples):
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    names = [port.name for port in narrowgauge.load(model).inputs]
    files = sorted(samples.iterdir())[:64]
    feeds = (dict(zip(names, list(np.load(file).values())[1:], strict=True)) for file in files)
    reader = SimpleNamespace(get_next=partial(next, feeds, None))
    prepared = output.with_name("prepared.onnx")
    source = prepared if qnn.qnn_preprocess_model(model, prepared) else model
    types = quantization.QuantType
    config = qnn.get_qnn_qdq_config(
        source, reader, activation_type=types.QUInt16, weight_type=types.QInt8, per_channel=True
    )
    quantization.quantize(source, output, config)


_PEERS = {
    "webgpu": {"convert_float_to_float16": _float16},
    "qnn": {"QNN recipe, 16 bits": _qnn_in_16_bits},
}


class PlatformContest(Contest):
    """Accuracy is scored on the CPU's ONNX Runtime, with float16 rounded as a GPU would."""

    def __init__(self, name, platform, settings):
        super().__init__(name, "onnxruntime", ROOT / ".cache" / "platforms" / platform, settings)
        self.platform = platform

    def race(self):
        peers = _PEERS.get(self.platform) or [
            tool
            for tool in quantizers.peers_for(self.runtime, self.workload.transformer)
            if tool not in self._without
        ]
        ours = [OURS, *[ALLOWED] * (self.platform == "web" and self.settings.allow)]
        entries = {tool: self._entry(tool) for tool in (*peers, *ours)}
        for tool in ours:
            entries[tool] |= json.loads(
                self._output(tool).with_name("stdout").read_text() or "{}"
            ) | {key: entries[tool].get(key) for key in ("drop", "error")}
        return {FLOAT: {"drop": 0, "error": 0}, **entries}

    def times(self, entries):
        """Time under Node those that hold, and ours."""
        files = {FLOAT: self.workload.model} | {
            tool: self._output(tool)
            for tool, entry in entries.items()
            if self._output(tool).exists() and (tool.startswith(OURS) or _holds(entry))
        }
        count = _TIMED_FOR_A_CASCADE if ALLOWED in files else _TIMED_SAMPLES
        loaders = {tool: partial(_on_the_web, file) for tool, file in files.items()}
        return bare.time_means(loaders, self._runs[0][:count])

    def _quantize(self, tool, output, threshold, job):
        if tool in quantizers.QUANTIZERS:
            return super()._quantize(tool, output, threshold, job)
        if peer := _PEERS.get(self.platform, {}).get(tool):
            peer(self.workload.model, output, self._samples)
            return {}
        command = [sys.executable, "-m", "narrowgauge", "calibrate", self.workload.model, "--json"]
        command += self.workload.for_narrowgauge(self._given, self.folder)
        command += ["--platform", self.platform, "--threshold", threshold, "--output", output]
        command += ["--allow", "all"] * (tool == ALLOWED)
        cost = watched(command, output.parent, NARROWGAUGE_RUN_DIR=str(self.folder / "run"))
        said = json.loads(output.with_name("stdout").read_text() or "{}")
        return cost | {key: said[key] for key in ("verdict", "recipe") if key in said}

    def _load(self, file):
        if self.platform == "webgpu":
            write_rounded(file, file := file.with_name("rounded.onnx"))
        return super()._load(file)


def _on_the_web(file):
    session = runtimes.get(runtimes.WEB).load(file, with_lent_code("onnx", LoadOptions()))
    names = [port.name for port in session.inputs]
    return lambda arrays: session.run(dict(zip(names, arrays, strict=True)))


def _holds(entry):
    return entry.get("drop") is not None and entry["drop"] - entry["error"] <= 1


def _row(name, tool, entry, times):
    drop = entry.get("failure", "keeps float")
    if entry.get("drop") is not None:
        drop = f"{entry['drop']:.1f} ± {entry['error']:.1f}"
    cells = [name, tool, drop, "yes" if _holds(entry) else "no"]
    if tool in times:
        rival = min(
            (own for own in times if not own.startswith(OURS)), key=lambda t: median(times[t])
        )
        ratios = np.divide(times[rival], times[tool])
        cells.append(f"{median(times[tool]):.1f} ms")
        cells.append(f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) ÷ {rival}")
    for precision in ("float16", "int8", "int16-activations"):
        layers = (layer for layer in entry.get("layers", ()) if layer["precision"] == precision)
        if share := sum(layer["work_share"] for layer in layers):
            cells.append(f"{share:.1%} {precision}")
    return f"| {' | '.join([*cells, *filter(None, [entry.get('ran_on')])])} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", choices=list(MODELS))
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--given", type=int, default=300, help="rows for the tools")
    parser.add_argument("--scored", type=int, default=500, help="rows to score on")
    parser.add_argument("--without", action="append", default=[], help="a tool to leave out")
    parser.add_argument("--allow", action="store_true", help="for web, also run --allow all")
    chosen = parser.parse_args(namespace=argparse.Namespace(short=True, calibration=100))
    for workload in chosen.workloads or MODELS[chosen.platform]:
        contest = PlatformContest(workload, chosen.platform, chosen)
        results = contest.race()
        timed = contest.times(results) if chosen.platform == "web" else {}
        for own_tool, result in results.items():
            print(_row(workload, own_tool, result, timed), flush=True)
