"""For each role: a sound INT8 model passes the default gate, and no spoiled one does."""

import json
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.comparison import scoring
from narrowgauge.comparison.verdict import ALPHA
from narrowgauge.measure.gate import judge
from narrowgauge.measure.inference import infer
from narrowgauge.options.metrics import PREVIEW
from tests.calibrate.support import COUNTED, normal
from tests.measure.test_guarding import SIDE, write_detector
from tests.support.opening import choose_runtime, open_gate, open_samples
from tests.support.tiny_models import onnx_model

COUNT, WIDTH, TOKENS = 60, 32, 12

BODIES = {
    "vector": ("float[1, 32] x", "h = Identity (x)  a = MatMul (h, w)"),
    "frames": ("float[1, 12, 32] x", "h = Identity (x)  a = MatMul (h, w)"),
    "text": ("int64[1, 12] x", "h = Gather (table, x)  a = MatMul (h, w)"),
    "pair": (
        "int64[1, 12] x",
        "g = Gather (table, x)  h = ReduceMax <axes = [1], keepdims = 0> (g)  a = MatMul (h, w)",
    ),
    "image": ("float[1, 3, 32, 32] x", "h = Identity (x)  a = Conv (h, kernel)"),
    "face": (
        "float[1, 3, 32, 32] x",
        "g = AveragePool <kernel_shape = [8, 8], strides = [8, 8]> (x)  h = Flatten (g)"
        "  a = MatMul (h, wide)",
    ),
}
FINISHES = {
    "": "Identity (b)",
    "softmax": "Softmax (b)",
    "sigmoid": "Sigmoid (b)",
    "argmax": "ArgMax <axis = 1, keepdims = 0> (b)",
    "positions": "Flatten (b)",
    "restored": "Add (b, x)",
}


@dataclass(frozen=True)
class Case:
    body: str
    output: str
    classes: int
    main: str
    """The default metric."""
    gain: float = 3.0
    offset: float = 0.0
    finish: str = ""
    config: dict = field(default_factory=dict)


def made_for(task):
    return {"architectures": [f"Tiny{task}"]}


CASES = {
    "classes": Case("vector", "logits", 6, "expected-drop", offset=-65),
    "unnamed classes": Case("vector", "y", 6, "expected-drop", offset=-65),
    "probabilities": Case("vector", "y", 6, "expected-drop", finish="softmax"),
    "next token": Case("text", "logits", 50, "kl", offset=-65, config=made_for("ForCausalLM")),
    "unnamed tokens": Case("text", "y", 50, "kl", offset=-65),
    "tags": Case(
        "text", "logits", 5, "expected-iou", offset=40, config=made_for("ForTokenClassification")
    ),
    "span": Case("text", "start_logits", 1, "expected-drop", offset=-65, finish="positions"),
    "ctc": Case("frames", "y", 20, "cer", finish="softmax"),
    "pixels": Case("image", "y", 4, "expected-iou", gain=6, offset=-65),
    "pixel classes": Case("image", "y", 3, "agreement", finish="argmax"),
    "mask": Case("image", "y", 1, "expected-iou", gain=40, finish="sigmoid"),
    "reranker": Case(
        "pair", "logits", 1, "rank-correlation", config=made_for("ForSequenceClassification")
    ),
    "unclear score": Case("vector", "logits", 1, "expected-drop"),
    "embedding": Case("vector", "embedding", 16, "cosine", gain=1, offset=10),
    "keypoints": Case("face", "landmarks", 20, "keypoint-error", gain=8, offset=16),
    "image": Case("image", "y", 3, "ssim", gain=0.05, finish="restored"),
    "signal": Case("frames", "y", 2, "relative-error", gain=0.2, offset=12),
    "boxes": Case("detector", "", 3, "box-agreement"),
}


def write_model(path, case):
    """Beside its answer, each has a far smaller output and a state."""
    port, body = BODIES[case.body]
    kind = "int64" if case.finish == "argmax" else "float"
    w = case.gain * normal(WIDTH, case.classes, seed=3) / np.float32(WIDTH**0.5)
    bias = np.full(case.classes, case.offset, np.float32)
    weights = {
        "table": normal(200, WIDTH),
        "w": w - w.mean(axis=0),
        "wide": case.gain * normal(48, case.classes) / 7,
        "kernel": case.gain * normal(case.classes, 3, 1, 1, seed=5) / 2,
        "bias": bias[:, None, None] if case.body == "image" else bias,
        "small": np.float32(1e-3),
    }
    text = f"""net ({port}) => ({kind}[] {case.output}, float[] extra, float[] state) {{
        {body}  b = Add (a, bias)  {case.output} = {FINISHES[case.finish]}
        f = Flatten <axis = 0> (h)  e = Abs (f)  extra = Mul (e, small)  state = Tanh (h) }}"""
    model = onnx_model(text, {name: each for name, each in weights.items() if name in text})
    for each in model.graph.output:
        each.type.tensor_type.ClearField("shape")
    onnx.save(model, path)
    path.with_name("config.json").write_text(json.dumps(case.config))


def samples_for(case):
    rng = np.random.default_rng(7)
    if case.body in ("text", "pair"):
        return rng.integers(200, size=(COUNT, TOKENS))
    if case.body == "detector":
        return normal(40, 3, SIDE // 8, SIDE // 8).repeat(8, axis=2).repeat(8, axis=3)
    if case.body in ("image", "face"):
        blocks = normal(COUNT, 3, 8, 8).repeat(4, axis=2).repeat(4, axis=3)
        return (0.5 + blocks / 5).clip(0, 1) if case.finish == "restored" else blocks
    if case.main == "cer":  # each frame shows one letter, or more often the blank
        letters = rng.integers(-20, 20, (COUNT, TOKENS)).clip(0)
        return normal(WIDTH, case.classes, seed=3).T[letters] + normal(COUNT, TOKENS, WIDTH) / 2
    return normal(COUNT, *((TOKENS,) if case.body == "frames" else ()), WIDTH)


def class_axis(value):
    return 1 if value.ndim == 4 or is_detector(value) else -1


def is_detector(value):
    return value.shape[-1] > 1000


def noisy(value, everything, rng):
    """As large as what tells the samples apart, and small beside any offset."""
    if value.dtype.kind != "f":
        return np.where(rng.random(value.shape) < 0.2, 0, value)
    size = 0.2 if is_detector(value) else 0.7 * everything.std(axis=0)
    return value + np.float32(size * rng.normal(size=value.shape))


def reversed_order(value, everything, rng):
    if value.size == 1:  # the signs stay
        return np.sign(value) * (np.abs(everything).max() * 1.01 - np.abs(value))
    return value.max() + value.min() - value


def lost_class(value, everything, rng):
    value = value.copy()
    if value.dtype.kind != "f":
        return np.where(value == 1, 0, value)
    channels = np.moveaxis(value, class_axis(value), 0)
    channels[-1] = everything.min()
    return value


def shuffled(value, everything, rng):
    if value.size == 1:
        return rng.choice(everything.ravel(), value.shape)
    return rng.permutation(value, axis=2 if value.ndim == 4 else 1)


def once_nan(value, everything, rng):
    return np.where((value == everything[-1]).all(), np.float32("nan"), value)


def lost(value, everything, rng):
    return np.zeros_like(value)


DAMAGES = {
    "an offset hiding noise": (None, noisy),
    "a reversed order": (None, reversed_order),
    "a lost class": (None, lost_class),
    "shuffled positions": (None, shuffled),
    "NaN": (None, once_nan),
    "a lost small output": ("extra", lost),
    "a lost state": ("state", lost),
}


@dataclass
class Spoiled:
    session: object
    output: str
    damage: object
    everything: np.ndarray
    rng: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def __getattr__(self, name):
        return getattr(self.session, name)

    def run(self, inputs):
        outputs = self.session.run(inputs)
        return outputs | {self.output: self.damage(outputs[self.output], self.everything, self.rng)}


def loaded(path):
    runtime, options = choose_runtime(path, threads=1)
    return runtime.load(path, options)


@pytest.mark.parametrize("role", CASES)
def test_the_default_gate(role, tmp_path):
    case, path = CASES[role], tmp_path / "model.onnx"
    write_detector(path) if case.body == "detector" else write_model(path, case)
    data, reference = samples_for(case), loaded(path)
    with ExitStack() as stack:
        opened = stack.enter_context(open_samples(data, reference.inputs, path))
        samples = list(opened.read(range(len(opened))))
        seen = list(infer(reference, samples))
        gate = open_gate(opened, seen[:PREVIEW], path)
    assert gate.metrics[0].name == case.main

    def passes(model):
        results = scoring.paired(reference, model, samples)
        scores = scoring.scored(gate, range(len(samples)), results, None, lambda: None)
        return judge(scores.drops(ALPHA), gate.limits(None), strict=False) is not None

    int8 = narrowgauge.calibrate(path, data, search=False, output=tmp_path / "i8.onnx", **COUNTED)
    assert any(each.precision.startswith("int8") for each in int8.layers)
    assert passes(loaded(int8.output))
    missed = []
    for name, (output, damage) in DAMAGES.items():
        output = output or reference.outputs[0].name
        if output in seen[0][1]:
            everything = np.stack([outputs[output] for _, outputs in seen])
            missed += [name] * passes(Spoiled(reference, output, damage, everything))
    assert missed == []
