"""Models whose work lies in branches, fused operators and tables, beside `quantize_dynamic`.

Usage: python -m benchmarks.unusual_layers [silero] [reranker] [whisper] [distilbert]

They are read from .cache/models, where `export_models.py` puts DistilBERT. For the others:

    pip download --no-deps silero-vad    # its data/silero_vad.onnx
    optimum-cli export onnx -m cross-encoder/ms-marco-MiniLM-L6-v2 --task text-classification \\
        --library-name transformers reranker
    optimum-cli export onnx -m openai/whisper-tiny \\
        --task automatic-speech-recognition-with-past whisper    # with accelerate installed
"""

import logging
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import soundfile
from onnxruntime.quantization import QuantType, quantize_dynamic
from scipy.signal import resample_poly
from tokenizers import Tokenizer

import narrowgauge
from benchmarks.peers import bare
from benchmarks.peers.bare import session
from benchmarks.peers.workloads import DATA, EXPORTS, WORKLOADS

RATE, FRAME, CONTEXT = 16000, 512, 64
PEERS = {
    "defaults": {},
    "by channel, 7 bits": {"per_channel": True, "reduce_range": True},
    "by channel, uint8": {"per_channel": True, "weight_type": QuantType.QUInt8},
}


@dataclass
class Task:
    model: Path
    given: list
    answer: Callable
    """What a session makes of the scored data."""
    error: Callable
    """In words, from the float model's answer and another's."""
    timed: dict
    options: dict = field(default_factory=dict)


def clips(pattern):
    for file in sorted((DATA / "speech").glob(pattern)):
        if file.suffix in (".wav", ".flac"):
            sound, rate = soundfile.read(file, dtype="float32")
            yield resample_poly(sound, RATE, rate).astype(np.float32)


def decibels(expected, found):
    signal, noise = (np.sum(np.square(each, dtype=float)) for each in (expected, found - expected))
    return f"{10 * np.log10(signal / (noise or 1e-20)):.1f} dB"


def silero():
    def frames(sound):
        padded = np.pad(sound, (CONTEXT, -len(sound) % FRAME))
        return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + FRAME)[::FRAME].copy()

    streams = [{"input": frames(each), "sr": np.array(RATE)} for each in clips("*/*")]
    rest = {"state": np.zeros((2, 1, 128), np.float32), "sr": np.array(RATE)}

    def answer(model):
        found = []
        for each in streams[1::2]:
            state = rest["state"]
            for frame in each["input"]:
                speech, state = model.run(None, rest | {"input": frame[None], "state": state})
                found.append(speech.item())
        return np.array(found)

    def error(expected, found):
        return f"{np.mean((expected > 0.5) != (found > 0.5)):.2%} of {len(found):,} frames changed"

    timed, options = rest | {"input": streams[0]["input"][9:10]}, {"objective": "size"}
    model = EXPORTS / "silero_vad.onnx"
    return Task(model, streams[::2], answer, error, timed, options | {"stream": True})


def _of_texts(model, given, scored):
    def answer(loaded):
        return np.concatenate([loaded.run(None, each)[0] for each in scored])

    middling = sorted(scored, key=lambda each: each["input_ids"].size)[len(scored) // 2]
    return Task(model, given, answer, decibels, middling)


def reranker():
    from onnxruntime.transformers.optimizer import optimize_model

    folder = EXPORTS / "reranker"
    if not (model := folder / "fused.onnx").exists():
        optimize_model(str(folder / "model.onnx"), "bert").save_model_to_file(str(model))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def feed(row):
        pair = tokenizer.encode(*row[:2])
        names = ("input_ids", "attention_mask", "token_type_ids")
        parts = (pair.ids, pair.attention_mask, pair.type_ids)
        return {name: np.array([each]) for name, each in zip(names, parts, strict=True)}

    return _of_texts(model, *([*map(feed, rows)] for rows in WORKLOADS["MiniLM"].halves()))


def distilbert():
    workload = WORKLOADS["DistilBERT"]

    def feed(row):
        ((arrays,), label) = workload.read(row)
        return dict(zip(("input_ids", "attention_mask"), arrays, strict=True)), label

    given, scored = ([*map(feed, rows[:500])] for rows in workload.halves())
    return _of_texts(workload.model, given, [inputs for inputs, _ in scored])


def whisper():
    from transformers import WhisperFeatureExtractor

    folder = EXPORTS / "whisper"
    encoder, features = session(folder / "encoder_model.onnx"), WhisperFeatureExtractor()
    model, prompt, end = folder / "decoder_model_merged.onnx", [50258, 50259, 50359, 50363], 50257
    spectra = (features(each, sampling_rate=RATE).input_features for each in clips("ljspeech/*"))
    heard = [encoder.run(None, {"input_features": np.array(each)})[0] for each in spectra]

    def steps(decoder, states):
        """Each step's inputs, and the token that it picks."""
        past = [each.name for each in decoder.get_inputs() if "past" in each.name]
        feed = dict.fromkeys(past, np.zeros((1, 6, 0, 64), np.float32))
        feed |= {"input_ids": np.array([prompt]), "encoder_hidden_states": states}
        for at in range(100):
            feed |= {"use_cache_branch": np.array([at > 0])}
            logits, *present = decoder.run(None, feed)
            yield feed, (token := int(logits[0, -1].argmax()))
            if token == end:
                return
            cache = zip(past, present, strict=True)
            feed = feed | {name: each for name, each in cache if not at or "decoder" in name}
            feed |= {"input_ids": np.array([[token]])}

    def samples(decoder, states):
        """A whole transcript without the cache, and one step with it."""
        feeds, tokens = zip(*steps(decoder, states), strict=True)
        return feeds[0] | {"input_ids": np.array([[*prompt, *tokens[:-1]]])}, feeds[len(feeds) // 2]

    def answer(decoder):
        return [[token for _, token in steps(decoder, each)] for each in heard[1::2]]

    def error(expected, found):
        from jiwer import wer

        texts = ([" ".join(map(str, each)) for each in side] for side in (expected, found))
        return f"{wer(*texts):.1%} of {sum(map(len, expected))} generated tokens changed"

    decoder = session(model)
    given = [sample for each in heard[::2] for sample in samples(decoder, each)]
    return Task(model, given, answer, error, given[1], {"objective": "size"})


def race(task, folder):
    ours = narrowgauge.calibrate(
        task.model,
        task.given,
        threads=bare.THREADS["onnxruntime"],
        output=folder / "narrowgauge.onnx",
        run_dir=False,
        **task.options,
    )
    print(
        f"{ours.verdict} in {ours.seconds:.0f} s: {ours.summary}",
        ours.recipe,
        *ours.notes,
        sep="\n  ",
    )
    paths = {"float": task.model, "narrowgauge": ours.output or task.model}
    for name, settings in PEERS.items():
        extra = {"EnableSubgraph": True, "DefaultTensorType": 1}
        paths[name] = path = folder / f"{name}.onnx"
        quantize_dynamic(task.model, path, extra_options=extra, **settings)

    def loaded(path):
        return partial(session(path).run, None)

    loaders = {name: partial(loaded, path) for name, path in paths.items()}
    times, expected = bare.time_rounds(loaders, task.timed), task.answer(session(task.model))
    for name, path in paths.items():
        speed = median(np.divide(times["float"], times[name]))
        error = task.error(expected, task.answer(session(path)))
        print(f"| {name} | {path.stat().st_size / 1e6:.2f} MB | {speed:.2f} | {error} |")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    tasks = {each.__name__: each for each in (silero, reranker, whisper, distilbert)}
    for chosen in sys.argv[1:] or tasks:
        with tempfile.TemporaryDirectory() as scratch:
            race(tasks[chosen](), Path(scratch))
