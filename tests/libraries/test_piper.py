"""A voice that draws noise is compared fairly, and what is written speaks in Piper."""

import json
import string

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.measure.speech import aligned_levels
from tests.generative.support import SMALLEST, prose
from tests.support import needs
from tests.support.tiny_models import write_onnx

VOICE = """voice (int64[1, t] input, int64[1] input_lengths, float[3] scales)
    => (float[1, 1, 1, n] output) {
    letters = Gather(table, input)
    rows = Transpose<perm = [0, 2, 1]>(letters)
    noise = RandomNormalLike(rows)
    strength = Gather(scales, first)
    scaled = Mul(noise, strength)
    noisy = Add(rows, scaled)
    hidden = Conv<pads = [1, 1]>(noisy, mixing)
    frames = Conv(hidden, waves)
    in_time = Transpose<perm = [0, 2, 1]>(frames)
    flat = Reshape(in_time, line)
    output = Tanh(flat)
}"""
SENTENCES = [prose(3 + seed % 4, seed) + "." for seed in range(60)]


@pytest.fixture
def voice(tmp_path):
    rng, letters = np.random.default_rng(0), "_^$ ." + string.ascii_lowercase
    weights = {
        "table": rng.normal(size=(len(letters), 32)).astype("f"),
        "mixing": rng.normal(0, 0.1, (64, 32, 3)).astype("f"),
        "waves": rng.normal(0, 0.03, (256, 64, 1)).astype("f"),
        "first": np.array(0),
        "line": np.array([1, 1, 1, -1]),
    }
    config = {"phoneme_type": "text", "num_symbols": len(letters), "num_speakers": 1}
    config |= {"audio": {"sample_rate": 22050}, "espeak": {"voice": "en-us"}}
    config["phoneme_id_map"] = {letter: [number] for number, letter in enumerate(letters)}
    (tmp_path / "voice.onnx.json").write_text(json.dumps(config))
    return write_onnx(tmp_path / "voice.onnx", VOICE, weights, opset=15)


def spoken(file, noise):
    piper = needs.module("piper")
    settings = piper.SynthesisConfig(noise_scale=noise)
    return next(piper.PiperVoice.load(file).synthesize(SENTENCES[0], settings)).audio_float_array


def test_a_voice_is_calibrated_from_plain_text_and_speaks_in_piper(voice, tmp_path):
    (text := tmp_path / "sentences.txt").write_text("\n".join(SENTENCES))

    result = narrowgauge.calibrate(voice, text, output=tmp_path / "out" / "fast.onnx", **SMALLEST)

    assert result.verdict == "met"
    assert [metric.name for metric in result.metrics] == ["spectral-distance", "duration-error"]
    assert 0 < result.metrics[0].drop < 1  # other noise alone would give several decibels
    assert "RandomNormalLike" in {node.op_type for node in onnx.load(result.output).graph.node}
    before, after = spoken(voice, 0), spoken(result.output, 0)
    assert np.corrcoef(before, after)[0, 1] > 0.99
    narrowgauge.apply(voice, result.plan, output=tmp_path / "again.onnx")
    assert (tmp_path / "again.onnx.json").read_text() == voice.with_suffix(".onnx.json").read_text()


def test_compare_gives_both_the_same_noise_and_sees_damage(voice, tmp_path):
    damaged = onnx.load(voice)
    (table,) = (tensor for tensor in damaged.graph.initializer if tensor.name == "table")
    table.CopyFrom(
        onnx.numpy_helper.from_array(4 * onnx.numpy_helper.to_array(table)[::-1], "table")
    )
    onnx.save(damaged, tmp_path / "damaged.onnx")

    assert narrowgauge.compare(voice, voice, SENTENCES).metrics[0].drop == 0
    compared = narrowgauge.compare(voice, tmp_path / "damaged.onnx", SENTENCES, threshold=4)
    assert compared.verdict == "keep-float"


def test_compare_takes_a_voice_that_speaks_longer(voice, tmp_path):
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(voice).graph.initializer}
    slower = write_onnx(tmp_path / "slow.onnx", VOICE.replace("[1, 1]", "[1, 3]"), weights)
    assert narrowgauge.compare(voice, slower, SENTENCES).metrics[1].drop > 1


def test_a_shift_in_time_is_no_distance_but_another_sound_is():
    time = np.arange(22050) / 22050
    sweep, other = (np.sin(2 * np.pi * (300 + rise * time) * time) for rise in (1500, 200))

    def distance(waveform):
        own, expected = aligned_levels(waveform, sweep)
        return np.sqrt(((own - expected) ** 2).mean(axis=1)).mean()

    assert distance(np.r_[sweep[:700], sweep]) < 1
    assert distance(other) > 8


@pytest.mark.parametrize(("opset", "kind"), [(11, "float"), (17, "double")])
def test_any_model_that_draws_noise_gets_the_same(tmp_path, opset, kind):
    text = f"g ({kind}[1, 9] x) => ({kind}[1, 9] y) {{ n = RandomNormalLike(x)  y = Add(x, n) }}"
    model = write_onnx(tmp_path / "noisy.onnx", text, {}, opset)
    data = np.random.default_rng(0).normal(size=(12, 9))
    assert narrowgauge.compare(model, model, data, metric="relative-error").metrics[0].drop == 0
