"""Padding is skipped where there is enough of it, no output changes, and the clock agrees."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.file import timed_rewrites
from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.execution.timing_inputs import inputs_to_time
from narrowgauge.graph import Port
from narrowgauge.measure.timing import Ratio, Timings
from tests.restructuring.support import transformer_for
from tests.support import transformer
from tests.support.bare_runtimes import run_bare

PADDED_ALONE = {"shape": {"x": (1, transformer.TOKENS, transformer.CHANNELS)}}


def texts(count, shortest=2):
    lengths = np.random.default_rng(0).integers(shortest, transformer.TOKENS + 1, (count, 1))
    mask = (np.arange(transformer.TOKENS) < lengths).astype(np.int64)
    return {"x": transformer.samples(count), "attention_mask": mask}


@pytest.mark.parametrize(
    ("ending", "shortest", "options", "gain", "rewrite"),
    [
        ("first", 2, {"batch_size": 8}, 1.5, "skip-padding"),
        ("first", 2, {"batch_size": 8}, 0.9, None),
        ("first", 2, {}, 1.5, None),  # a single text is timed at its own length
        ("first", 2, PADDED_ALONE, 1.5, "trim-padding"),
        ("first", 2, PADDED_ALONE, 0.9, None),
        ("first", transformer.TOKENS, {"batch_size": 8}, 1.5, None),
        ("mean", 2, {"batch_size": 8}, 1.5, None),
        ("mean", 2, PADDED_ALONE, 1.5, None),
    ],
)
def test_when_it_is_skipped(tmp_path, monkeypatch, ending, shortest, options, gain, rewrite):
    def ratio(_, name, other):
        value = 1 if name == other else gains[-1]
        return Ratio(value, value, value)

    def speedup(workbench, source, most_seconds):
        gains.append(gain if source.rewrites[-1].endswith("-padding") else 1)
        measured = timed(workbench, source, most_seconds)
        gains.pop()
        return measured

    gains, timed = [2], timed_rewrites._speedup
    monkeypatch.setattr(timed_rewrites, "_speedup", speedup)
    monkeypatch.setattr(Timings, "ratio", ratio)
    model = transformer_for(tmp_path, ".onnx", is_masked=True, ending=ending)
    result = narrowgauge.calibrate(
        model,
        texts(96, shortest),
        output=tmp_path / "out.onnx",
        metric="relative-error",
        timing_iterations=2,
        isolate=False,
        **options,
    )
    rewrites = json.loads(result.plan.read_text())["rewrites"]
    assert next((name for name in rewrites if name.endswith("-padding")), None) == rewrite
    assert any("skip the padding" in each for each in result.notes) == bool(rewrite)
    expected, found = (run_bare(each, texts(5))["logits"] for each in (model, result.output))
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)
    again = narrowgauge.apply(model, result.plan, tmp_path / "again.onnx")
    assert again.output.read_bytes() == result.output.read_bytes()


@pytest.mark.parametrize(("length", "shortest", "timed"), [(None, 1, 5), (8, 1, 8), (None, 8, 8)])
def test_a_batch_is_timed_as_padded_to_its_longest_text(length, shortest, timed):
    def run(inputs):
        if inputs["input_ids"].shape[1] < shortest:
            raise ModelError("The axis is open in name only.")

    ports = [Port(name, "int64", (None, length)) for name in ("input_ids", "attention_mask")]
    masks = [(np.arange(8) < each).astype(np.int64)[None] for each in (2, 5, 3)]

    class Texts(list):
        def read(self, places):
            return (self[each] for each in places)

    texts = Texts(Sample("text", {port.name: mask for port in ports}) for mask in masks)
    batch = inputs_to_time(SimpleNamespace(inputs=ports, run=run), texts, {}, 3)
    assert np.array_equal(batch["attention_mask"], np.concatenate(masks)[:, :timed])
