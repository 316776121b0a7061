"""Races ONNX Runtime's quantizers on wav2vec2-base. Give it the folder that Optimum exported."""

import json
import shutil
import sys
from itertools import groupby
from pathlib import Path

import jiwer
import numpy as np
import soundfile
from scipy.signal import resample_poly

from benchmarks.generative import peers, tasks
from benchmarks.generative.contest import FLOAT, OURS, kept, ratio
from benchmarks.peers import bare, scores
from benchmarks.peers.contest import watched
from benchmarks.peers.workloads import ROOT

_PEERS = ("ORT dynamic", "ORT 8-bit blocks of 64", "ORT 4-bit blocks of 32")


def _sound(file):
    sound, rate = soundfile.read(file, dtype="float32")
    sound = resample_poly(sound, 16000, rate)
    return [((sound - sound.mean()) / sound.std())[None]]


def _error_rate(model, sounds, texts, letters):
    """Return the negated word error rate, as a function of the clips drawn."""
    counts = []
    for sound, text in zip(sounds, texts, strict=True):
        steps = (letters[step] for step, _ in groupby(model(sound)[0].argmax(axis=1)) if step)
        heard, truth = tasks.plain("".join(steps).replace("|", " ")), tasks.plain(text)
        counts.append([jiwer.wer(truth, heard) * len(truth.split()), len(truth.split())])
    return lambda drawn: -100 * np.divide(*np.array(counts)[drawn].sum(axis=0))


def _made(tool, source, folder, given):
    output = folder / tool.replace(" ", "-")
    output.mkdir(exist_ok=True)
    if tool == OURS:
        command = [
            sys.executable,
            "-m",
            "narrowgauge",
            "calibrate",
            source / "model.onnx",
            "--json",
        ]
        command += ["--data", given, "--output", output / "model.onnx"]
        kept(output / "made.json", lambda: watched(command, output))
        if not (output / "model.onnx").exists():
            shutil.copyfile(source / "model.onnx", output / "model.onnx")
    elif not (output / "model.onnx").exists():
        peers.RECIPES["onnxruntime"][tool](source, output, None)
    return output / "model.onnx"


if __name__ == "__main__":
    export, place = Path(sys.argv[1]), ROOT / ".cache" / "generative" / "wav2vec2"
    place.mkdir(parents=True, exist_ok=True)
    clips, transcripts = zip(*tasks.halve_clips(place / "given"), strict=True)
    waveforms = list(map(_sound, clips))
    alphabet = {n: letter for letter, n in json.loads((export / "vocab.json").read_text()).items()}
    files = {FLOAT: export / "model.onnx"}
    files |= {tool: _made(tool, export, place, place / "given") for tool in (*_PEERS, OURS)}
    loaders = {t: lambda file=file: bare.load("onnxruntime", file) for t, file in files.items()}
    rates = {
        t: _error_rate(load(), waveforms, transcripts, alphabet) for t, load in loaders.items()
    }
    rises = {t: scores.paired_drop(rates[FLOAT], own, len(clips)) for t, own in rates.items()}
    holding = [tool for tool, (rise, error) in rises.items() if rise - error <= 1 or tool == OURS]
    times = bare.time_means({tool: loaders[tool] for tool in holding}, waveforms)
    rival = min(times.keys() - {OURS}, key=lambda tool: sum(times[tool]))
    for name, (rise, error) in rises.items():
        speed = ratio(np.array(times[rival]), np.array(times[name])) if name in times else ""
        print(f"| {name} | {rise:.1f} ± {error:.1f} | {speed} |")
