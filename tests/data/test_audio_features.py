"""Features equal those of transformers' own extractors."""

import json
from dataclasses import replace

import numpy as np
import pytest

from narrowgauge.data.audio_features import audio_features
from narrowgauge.errors import DataError
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


@pytest.fixture
def transformers():
    return needs.module("transformers")


def needing_torch(*values):
    return pytest.param(*values, marks=pytest.mark.exports)


def sound(samples):
    """A rising tone in noise, off centre, with digital silence at its start."""
    time = np.arange(samples) / 16000
    noise = np.random.default_rng(0).normal(0.02, 0.01, samples)
    waveform = 0.3 * np.sin(2 * np.pi * (200 + 900 * time) * time) + noise
    waveform[: samples // 4] = 0
    return waveform.astype(np.float32)


def written(tmp_path, config, name="preprocessor_config.json"):
    (tmp_path / name).write_text(json.dumps(config))
    return tmp_path / name


@pytest.mark.parametrize("samples", [400, 7919, 40_000])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", {"do_normalize": False, "sampling_rate": 8000}),
        ("Whisper", {}),
        ("Whisper", {"feature_size": 128, "chunk_length": 2}),
        ("Whisper", {"sampling_rate": 24000, "n_fft": 600, "hop_length": 240, "chunk_length": 1}),
        needing_torch("AST", {}),
        needing_torch("AST", {"max_length": 128, "num_mel_bins": 64, "mean": -6.8, "std": 5.6}),
        needing_torch("AST", {"do_normalize": False}),
    ],
)
def test_features_equal_transformers(transformers, tmp_path, kind, settings, samples):
    if kind == "AST":
        needs.module("torch")
    extractor = getattr(transformers, f"{kind}FeatureExtractor")(**settings)
    features = audio_features(written(tmp_path, extractor.to_dict()))
    expected = extractor(sound(samples), sampling_rate=features.rate, return_tensors="np")
    found = features(sound(samples))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected[extractor.model_input_names[0]][0], atol=2e-4)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("samples", [500, 1500])
def test_a_waveform_of_fixed_length_equals_transformers(transformers, tmp_path, masked, samples):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked)
    features = replace(audio_features(written(tmp_path, extractor.to_dict())), length=1000)
    fixed = {"padding": "max_length", "max_length": 1000, "truncation": True}
    expected = extractor(sound(samples), sampling_rate=16000, **fixed)["input_values"][0]
    np.testing.assert_allclose(features(sound(samples)), expected, atol=1e-5)


def test_a_processor_config_nests_the_extractor(transformers, tmp_path):
    config = {"feature_extractor": transformers.WhisperFeatureExtractor().to_dict()}
    features = audio_features(written(tmp_path, config, "processor_config.json"))
    assert (features.rate, features.most_seconds) == (16000, 30)


def test_the_oldest_wav2vec2_configs_name_no_class(tmp_path):
    config = {"do_normalize": True, "feature_size": 1, "sampling_rate": 16000}
    features = audio_features(written(tmp_path, config))
    assert features.most_seconds is None
    assert features(sound(900)).std() == pytest.approx(1, abs=1e-3)


WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor", "sampling_rate": 16000}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            WHISPER | {"feature_extractor_type": "ClapFeatureExtractor"},
            "ClapFeatureExtractor requires PyTorch",
        ),
        ({"sampling_rate": 16000, "feature_size": 80}, "no feature_extractor_type"),
        ({"feature_extractor_type": "ViTFeatureExtractor", "size": 224}, "no sampling_rate"),
        ([], "no sampling_rate"),
        (WHISPER | {"sampling_rate": 16}, "sampling_rate is 16, not from"),
        (WHISPER | {"hop_length": "ten"}, "Cannot follow .*preprocessor_config.json"),
        (WHISPER | {"padding_side": "left"}, "padding_side is 'left'"),
    ],
)
def test_what_cannot_be_followed_is_refused(tmp_path, config, message):
    with pytest.raises(DataError, match=message):
        audio_features(written(tmp_path, config))
