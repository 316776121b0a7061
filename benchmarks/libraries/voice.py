"""A Piper voice in piper-tts, judged by how well Whisper understands it.

It also shows what `spectral-distance` means, on a voice whose weights have been damaged.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jiwer
import numpy as np
import onnx
import soxr
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize_dynamic
from piper import PiperVoice
from transformers import pipeline

from benchmarks.libraries.racing import calibrate, report, sentence_pairs

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_DAMAGE = (0.1,)
"""The noise that is added to every convolution's weights, as a share of their deviation."""


def _speak(voice: PiperVoice, texts: list[str]) -> list[np.ndarray]:
    chunks = (voice.synthesize(text) for text in texts)
    return [np.concatenate([chunk.audio_float_array for chunk in own]) for own in chunks]


def _write_damaged(original: Path, path: Path, share: float) -> None:
    model, rng = onnx.load(original), np.random.default_rng(0)
    names = {node.input[1] for node in model.graph.node if node.op_type == "Conv"}
    for tensor in model.graph.initializer:
        if tensor.name in names:
            weights = onnx.numpy_helper.to_array(tensor)
            noisy = weights + share * weights.std() * rng.standard_normal(weights.shape, "f")
            tensor.CopyFrom(onnx.numpy_helper.from_array(noisy, tensor.name))
    onnx.save(model, path)


def _distance(original: Path, other: Path, texts: Path) -> float:
    command = [sys.executable, "-m", "narrowgauge", "compare", original, other, "--data", texts]
    environment = {**os.environ, "PYTHONPATH": ""}
    done = subprocess.run([*command, "--json"], env=environment, capture_output=True, check=False)
    return float(json.loads(done.stdout)["metrics"][0]["drop"])


def race(folder: Path) -> None:
    """Calibrate on 200 sentences, and have 150 others spoken and transcribed."""
    plain = (pair[0] for pair in sentence_pairs() if pair[0].replace(" ", "").rstrip(".").isalpha())
    sentences = list(dict.fromkeys(plain))
    given, unseen = sentences[:200], sentences[200:350]
    (folder / "given.txt").write_text("\n".join(given))
    (folder / "unseen.txt").write_text("\n".join(unseen[:16]))
    names = ["float", "narrowgauge", "ONNX Runtime's dynamic INT8"]
    names += [f"weights with {share:.0%} noise" for share in _DAMAGE]
    files = {name: folder / f"{number}.onnx" for number, name in enumerate(names)}
    original, ours, dynamic, *damaged = files.values()
    shutil.copyfile(hf_hub_download("rhasspy/piper-voices", VOICE), original)
    for file in (original, dynamic, *damaged):
        shutil.copyfile(hf_hub_download("rhasspy/piper-voices", f"{VOICE}.json"), f"{file}.json")
    calibrate(original, folder / "given.txt", ours)
    quantize_dynamic(original, dynamic, weight_type=QuantType.QUInt8)
    for file, share in zip(damaged, _DAMAGE, strict=True):
        _write_damaged(original, file, share)

    whisper = pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    voices, scores = {name: PiperVoice.load(file) for name, file in files.items()}, {}
    for name, voice in voices.items():
        sounds = [soxr.resample(s, voice.config.sample_rate, 16000) for s in _speak(voice, unseen)]
        how = {"language": "en", "num_beams": 1, "max_new_tokens": 40}
        heard = [result["text"] for result in whisper(sounds, batch_size=8, generate_kwargs=how)]
        words = ([whisper.tokenizer.normalize(text) for text in side] for side in (unseen, heard))
        distance = _distance(original, files[name], folder / "unseen.txt")
        scores[name] = f"WER {100 * jiwer.wer(*words):.1f}%, {distance:.1f} dB from float"
        print(name, scores[name], flush=True)
    report({name: partial(_speak, voices[name], unseen[:8]) for name in names[:3]}, scores)
