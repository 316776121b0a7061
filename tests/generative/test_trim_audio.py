"""--allow trim-audio, on a hand-made model with Whisper's window whose faults are known."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import soundfile
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import WhisperFeatureExtractor

import narrowgauge
from narrowgauge import OptionError
from narrowgauge.calibration.generative import finalist
from narrowgauge.data.passages import Passage
from narrowgauge.generation.made_up_clips import HeardClip, first_ruined
from narrowgauge.quantize.folder_plan import AudioTrim, FolderPlan
from tests.generative.handmade import WORDS, matrix, open_folder
from tests.generative.support import contents, smallest
from tests.support.bare_runtimes import run_bare
from tests.support.tiny_models import onnx_model, write_ir

ENCODER = """g (float[b, 80, 3000] input_features) => (float[b, 1500, 64] last_hidden_state) {
    a = Conv <pads = [1, 1]> (input_features, first)  r = Relu(a)
    c = Conv <pads = [1, 1], strides = [2]> (r, second)  t = Transpose <perm = [0, 2, 1]> (c)
    p = Add(t, positions)  s = Reshape(p, whole)  last_hidden_state = MatMul(s, mixing) }"""
# It counts up from its first token. With fewer positions than `needed`, it misses the end token.
DECODER = """g (int64[b, t] input_ids, float[b, n, 64] encoder_hidden_states)
    => (float[b, t, 64] logits) {
    e = Gather(following, input_ids)  l = MatMul(e, identity)
    n = Shape <start = 1, end = 2> (encoder_hidden_states)  few = Less(n, needed)
    f = Cast <to = 1> (few)  p = Mul(f, penalty)  logits = Add(l, p) }"""
TRIM = AudioTrim(positions=1500, stride=2, margin=50, tail=50, floor=200, longest=1200)


def write_listener(folder, format="onnx", needed=0):
    following = 12 * np.eye(64, dtype="f")[[1, *range(2, 9), 0, *range(55)]]
    following[8, 1] = 6  # what comes if the end token does not
    encoder = {"first": matrix(16, 80, 3), "second": matrix(64, 16, 3), "mixing": matrix(64, 64)}
    encoder |= {"positions": matrix(1500, 64), "whole": np.array([-1, 1500, 64])}
    decoder = {"following": following, "identity": np.eye(64, dtype="f")}
    decoder |= {"needed": np.array([needed]), "penalty": np.float32([-9] + [0] * 63)}
    folder.mkdir()
    for role, model in (
        ("encoder", onnx_model(ENCODER, encoder, 18)),
        ("decoder", onnx_model(DECODER, decoder, 18)),
    ):
        onnx.save(model, file := folder / f"{role}_model.onnx")
        if format == "openvino":
            write_ir(folder / f"openvino_{role}_model.xml", file)
            file.unlink()
    config = {"vocab_size": 64, "eos_token_id": 0, "decoder_start_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config | {"max_target_positions": 60}))
    WhisperFeatureExtractor().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder


def features_of(*seconds):
    noise = [np.random.default_rng(0).normal(size=round(16000 * each)) for each in seconds]
    return WhisperFeatureExtractor()(noise, sampling_rate=16000, return_tensors="np").input_features


@pytest.mark.parametrize("format", ["onnx", "openvino"])
@pytest.mark.parametrize(
    ("seconds", "kept"),
    [([0], 200), ([1], 200), ([10], 551), ([2, 10], 551), ([25], 1450), ([30], 1450)],
)
def test_the_kept_positions_are_the_whole_windows_own(tmp_path, format, seconds, kept):
    source = open_folder(write_listener(tmp_path / "model", format))
    name, x = source.layout.parts["encoder"], {"input_features": features_of(*seconds)}
    plan = FolderPlan(folder_sha256=source.sha256, rewrites=(), layers={}, trim=TRIM)
    source.write(plan, tmp_path / "out")
    whole, trimmed = (
        run_bare(tmp_path / f / name, x)["last_hidden_state"] for f in ("model", "out")
    )
    expected = np.concatenate([whole[:, :kept], whole[:, -50:]], axis=1)
    np.testing.assert_allclose(trimmed, expected, atol=1e-3)


def positions_for(result, seconds):
    x = {"input_features": features_of(seconds)}
    return run_bare(result.output / "encoder_model.onnx", x)["last_hidden_state"].shape[1]


def kl_limit(result):
    return next(metric.threshold for metric in result.metrics if metric.name == "kl")


def test_the_tightest_setting_is_delivered_and_replayed(clips, tmp_path):
    model = write_listener(tmp_path / "model")
    result = smallest(model, clips, tmp_path / "out", allow="trim-audio")
    assert "trim-audio" in result.moves
    assert kl_limit(result) == 4
    assert [positions_for(result, seconds) for seconds in (1, 20, 27)] == [450, 1101, 1500]
    assert json.loads(result.plan.read_text())["format_version"] == 2
    again = narrowgauge.apply(model, result.plan, tmp_path / "again")
    assert contents(again.output) == contents(result.output)


def test_a_setting_that_loops_gives_way_to_one_that_keeps_enough(clips, tmp_path):
    model = write_listener(tmp_path / "model", needed=700)
    result = smallest(model, clips, tmp_path / "out", allow="trim-audio")
    assert 700 <= positions_for(result, 1) < 1000


def test_one_looping_clip_of_a_length_that_the_samples_lack_turns_it_down(tmp_path):
    """These samples are long enough for the model, and so only a made-up short clip fails."""
    (clips := tmp_path / "clips").mkdir()
    for number in range(12):
        noise = np.random.default_rng(number).uniform(-0.5, 0.5, 22 * 16000)
        soundfile.write(clips / f"{number}.wav", noise, 16000)
    model = write_listener(tmp_path / "model", needed=1100)
    result = smallest(model, clips, tmp_path / "out", allow="trim-audio")
    assert "trim-audio" not in result.moves
    assert positions_for(result, 1) == 1500
    assert any("ruined a transcript" in note for note in result.notes)


def test_a_model_that_ends_up_untrimmed_has_the_usual_limit(clips, tmp_path, monkeypatch):
    monkeypatch.setattr(finalist, "first_ruined", lambda *given: next(iter(given[-1]), None))
    model = write_listener(tmp_path / "model")
    result = smallest(model, clips, tmp_path / "out", allow="trim-audio")
    assert positions_for(result, 1) == 1500
    assert kl_limit(result) == 2


def test_a_given_limit_is_not_widened(clips, tmp_path):
    model = write_listener(tmp_path / "model")
    result = smallest(model, clips, tmp_path / "out", allow="trim-audio", metric="kl:1")
    assert "trim-audio" in result.moves
    assert kl_limit(result) == 1


def test_all_leaves_it_out_for_size(clips, tmp_path):
    result = smallest(write_listener(tmp_path / "model"), clips, tmp_path / "out", allow="all")
    assert positions_for(result, 1) == 1500


@pytest.mark.parametrize(
    ("name", "heard", "is_ruined"),
    [
        ("a clip of 2 s", "", True),
        ("a clip of 2 s", "in being", True),
        ("a clip of 2 s", "in being comparatively mod", False),
        ("noise alone", "", False),
    ],
)
def test_a_short_clip_must_keep_its_words(name, heard, is_ruined):
    clip = HeardClip(Passage(name, (1,), tuple(b"in being comparatively modern")), 2)
    runner = SimpleNamespace(
        once=lambda *_: [((1,), heard.encode())],
        model=SimpleNamespace(tokenizer=SimpleNamespace(decode=lambda ids: bytes(ids).decode())),
    )
    assert (first_ruined(runner, None, None, [clip]) is clip) == is_ruined


def test_other_moves_are_refused(clips, tmp_path):
    with pytest.raises(OptionError, match="only trim-audio"):
        smallest(write_listener(tmp_path / "model"), clips, tmp_path / "out", allow="prune")
