"""Generating from a folder on the runtime by itself, with none of narrowgauge's code."""

import json
import time
from itertools import islice, takewhile

import numpy as np

from benchmarks.peers.bare import THREADS, session

ENGLISH = [50258, 50259, 50359, 50363]
"""Whisper's prompt for a transcript in English with no timestamps."""
END_OF_TRANSCRIPT, LONGEST_TRANSCRIPT = 50257, 200


class _OnnxRuntime:
    def __init__(self, file):
        self._session = session(file)
        self._inputs = {each.name: each.shape for each in self._session.get_inputs()}
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, known, goes_on=False):
        if not goes_on:
            pasts = {k: shape for k, shape in self._inputs.items() if k.startswith("past")}
            self._cache = {k: np.zeros((1, s[1], 0, s[3]), np.float32) for k, s in pasts.items()}
        known = {**known, **self._cache, "use_cache_branch": np.array([goes_on])}
        found = self._session.run(None, {name: known[name] for name in self._inputs})
        for name, value in zip(self._outputs[1:], found[1:], strict=True):
            if not (goes_on and "encoder" in name):
                self._cache[name.replace("present", "past_key_values")] = value
        return found[0]


class _OpenVino:
    def __init__(self, file):
        import openvino

        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": THREADS["openvino"]}
        settings |= {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = openvino.Core().compile_model(file, "CPU", settings)
        self._request, self._inputs = compiled.create_infer_request(), compiled.inputs

    def __call__(self, known, goes_on=False):
        if not goes_on:
            self._request.reset_state()
        known = {**known, "beam_idx": np.zeros(1, np.int32)}
        fed = {port: known[name] for port in self._inputs for name in port.names & known.keys()}
        return self._request.infer(fed, share_inputs=True, share_outputs=True)[0]


class Model:
    def __init__(self, folder):
        def load(*names):
            for file in (folder / each for each in names if (folder / each).exists()):
                return _OpenVino(file) if file.suffix == ".xml" else _OnnxRuntime(file)
            return None

        self._encoder = load("encoder_model.onnx", "openvino_encoder_model.xml")
        self._decoder = load(
            *("model.onnx", "decoder_model_merged.onnx"),
            *("openvino_model.xml", "openvino_decoder_model.xml"),
        )
        self._settings = json.loads((folder / "generation_config.json").read_text())

    def logits(self, tokens, seen=0, **more):
        positions = np.arange(seen, seen + len(tokens))
        known = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, positions[-1] + 1), np.int64),
            "position_ids": positions[None],
            "cache_position": positions,
        }
        return self._decoder(known | more, seen > 0)[0]

    def greedy(self, given):
        """After tokens, or for a clip's features."""
        tokens, more, seen = given, {}, 0
        if self._encoder:
            tokens = ENGLISH
            more = {"encoder_hidden_states": self._encoder({"input_features": given})}
        never = np.array(self._settings.get("suppress_tokens", []), int)
        banned = np.append(never, self._settings.get("begin_suppress_tokens", [])).astype(int)
        while True:
            scores = self.logits(tokens, seen, **more)[-1].copy()
            scores[banned] = -np.inf
            seen, tokens, banned = seen + len(tokens), [int(scores.argmax())], never
            yield tokens[0]

    def heard(self, clip):
        tokens = islice(self.greedy(clip.features), LONGEST_TRANSCRIPT)
        return list(takewhile(END_OF_TRANSCRIPT.__ne__, tokens))

    def timed(self, given, count):
        """The seconds to the first token, and for the others."""
        start, tokens = time.perf_counter(), self.greedy(given)
        next(tokens)
        first = time.perf_counter()
        list(islice(tokens, count - 1))
        return first - start, time.perf_counter() - first
