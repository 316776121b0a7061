"""Turns a waveform into what a speech model takes, by the extractor that was saved with it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data import audio_spectra, pretrained
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array

RATES = range(1000, 768_001)
SHORTEST_SECONDS = 0.025
"""The length of one frame of a speech model, whose first convolutions fail on less."""

_OLDEST_KEYS = {
    *("do_normalize", "feature_size", "padding_side", "padding_value"),
    *("return_attention_mask", "sampling_rate", "processor_class"),
}


@dataclass(frozen=True, kw_only=True)
class AudioFeatures(ABC):
    """Turns a waveform into what a speech model takes."""

    rate: int
    length: int | None = None
    """The number of time steps to which each clip is padded or cut, if any."""

    @abstractmethod
    def __call__(self, waveform: Array) -> Array:
        """Return the float32 features of a mono waveform at `rate`, without a batch axis."""

    @abstractmethod
    def shape(self) -> tuple[int | None, ...]:
        """Return the features' shape, with None for the axis of time."""

    @abstractmethod
    def steps(self, samples: int) -> int:
        """Count the time steps that this many samples fill."""

    @abstractmethod
    def samples(self, steps: int) -> int:
        """Count the samples that this many time steps hold."""

    @property
    def most_seconds(self) -> float | None:
        """Return the length in seconds beyond which clips are cut, if there is one."""
        return None if self.length is None else self.samples(self.length) / self.rate

    def check_not_too_short(self, samples: int) -> None:
        """Raise a DataError with a reason if so few samples, unpadded, would fail in the model."""
        if self.length is None and samples < SHORTEST_SECONDS * self.rate:
            raise DataError(f"shorter than {1000 * SHORTEST_SECONDS:g} ms")


@dataclass(frozen=True, kw_only=True)
class Waveform(AudioFeatures):
    """The samples themselves, padded with silence."""

    def __call__(self, waveform: Array) -> Array:
        return _fitted(waveform, self.length or len(waveform)).astype(np.float32)

    def shape(self) -> tuple[int | None, ...]:
        return (None,)

    def steps(self, samples: int) -> int:
        return samples

    def samples(self, steps: int) -> int:
        return steps


@dataclass(frozen=True, kw_only=True)
class Extracted(AudioFeatures):
    """What one of transformers' feature extractors gives."""

    config: str
    """The extractor's settings as JSON, from which a worker process builds its own."""
    axes: tuple[int | None, ...]
    hop: int
    """The number of samples in each time step."""
    masked: bool = False
    """Whether the model is told of the padding. If not, the padding is normalized with the rest."""

    def __call__(self, waveform: Array) -> Array:
        if self.length is None:
            return _extracted(self.config, waveform)
        most = self.samples(self.length)
        if self.axes[0] is None and self.hop > 1:  # these count `max_length` in frames
            return _fitted(_extracted(self.config, waveform[:most]), self.length)
        mask = {"return_attention_mask": True} if self.masked else {}
        fixed = {"padding": "max_length", "max_length": most, "truncation": True}
        return _extracted(self.config, waveform, **fixed, **mask)

    def shape(self) -> tuple[int | None, ...]:
        return self.axes

    def steps(self, samples: int) -> int:
        return math.ceil(samples / self.hop)

    def samples(self, steps: int) -> int:
        return steps * self.hop


@dataclass(frozen=True, kw_only=True)
class FilterBanks(AudioFeatures):
    """Kaldi's filter banks as frames by bands, which transformers computes only with PyTorch."""

    length: int
    bands: int
    mean: float
    scale: float

    def __call__(self, waveform: Array) -> Array:
        level = np.zeros((self.length, self.bands))
        if steps := min(self.steps(len(waveform)), self.length):
            power = audio_spectra.kaldi_power(waveform[: self.samples(steps)], *self._framing)
            mel = power @ audio_spectra.kaldi_filters(self.bands, power.shape[1], self.rate).T
            level[:steps] = np.log(np.maximum(mel, np.finfo(np.float32).eps))
        return ((level - self.mean) / self.scale).astype(np.float32)

    @property
    def _framing(self) -> tuple[int, int]:
        """Return the window and the hop in samples, which are 25 ms and 10 ms."""
        return self.rate // 40, self.rate // 100

    def shape(self) -> tuple[int | None, ...]:
        return None, self.bands

    def steps(self, samples: int) -> int:
        window, hop = self._framing
        return max(0, 1 + (samples - window) // hop)

    def samples(self, steps: int) -> int:
        window, hop = self._framing
        return window + (steps - 1) * hop


def _fitted(values: Array, length: int) -> Array:
    """Cut the first axis to a length, or pad it with zeros."""
    missing = max(0, length - len(values))
    return np.pad(values[:length], [(0, missing), *((0, 0) for _ in values.shape[1:])])


@cache
def _extractor(config: str) -> Any:
    settings = json.loads(config)
    name = settings["feature_extractor_type"]
    kind = getattr(pretrained.library(), name, None) if name.endswith("FeatureExtractor") else None
    if kind is None:
        raise ValueError(f"{name} is not one of transformers, and other code is never run")
    return kind.from_dict(settings)


def _extracted(config: str, waveform: Array, **padding: Any) -> Array:
    extractor = _extractor(config)
    result = extractor(waveform, sampling_rate=extractor.sampling_rate, **padding)
    return np.asarray(result[extractor.model_input_names[0]][0], np.float32)


def audio_features(config_file: Path) -> AudioFeatures:
    """Read a preprocessor_config.json, or a processor_config.json that nests one."""
    config = pretrained.processor_settings(config_file, "feature_extractor", "audio_processor")
    if config.get("sampling_rate") is None:
        raise DataError(
            f"{config_file} has no sampling_rate, so it describes no audio features. Give the "
            "model's own preprocessor_config.json with --preprocess."
        )
    advice = "Correct it, or compute the features yourself with --reader file.py:function."
    with pretrained.following(config_file, advice):
        return from_settings({name: value for name, value in config.items() if value is not None})


def from_settings(config: Mapping[str, Any]) -> AudioFeatures:
    """Build the features that a config describes, or raise an error with the reason."""
    kind, rate = config.get("feature_extractor_type"), config.get("sampling_rate", 16000)
    if not kind and "do_normalize" in config and config.get("feature_size") == 1:
        # Files from before classes were recorded, when no other extractor took plain samples.
        kind = None if set(config) - _OLDEST_KEYS else "Wav2Vec2FeatureExtractor"
    if not kind:
        raise ValueError("it has no feature_extractor_type")
    if rate not in RATES:
        raise ValueError(f"its sampling_rate is {rate!r}, not from {RATES[0]:,} to {RATES[-1]:,}")
    if config.get("padding_side", "right") != "right":
        raise ValueError(f"its padding_side is {config['padding_side']!r}, and not 'right'")
    if kind == "ASTFeatureExtractor":
        return _filter_banks(config, int(rate))
    # Dither is random noise, which would differ between the two models that are compared.
    steady = {
        **config,
        "feature_extractor_type": kind,
        **({"dither": 0.0} if "dither" in config else {}),
    }
    return _probed(json.dumps(steady, sort_keys=True), int(rate))


def _filter_banks(config: Mapping[str, Any], rate: int) -> FilterBanks:
    """Read the Audio Spectrogram Transformer's settings, with transformers' defaults."""
    mean, std = float(config.get("mean", -4.2677393)), float(config.get("std", 4.5689974))
    if not config.get("do_normalize", True):
        mean, std = 0.0, 0.5
    length, bands = int(config.get("max_length", 1024)), int(config.get("num_mel_bins", 128))
    if min(std, length, bands) <= 0:
        raise ValueError("its std, max_length and num_mel_bins must be above 0")
    return FilterBanks(rate=rate, length=length, bands=bands, mean=mean, scale=2 * std)


def _probed(config: str, rate: int) -> Extracted:
    """Find an extractor's axis of time and its hop, from one second of sound and from two."""
    tone = np.sin(np.arange(2 * rate, dtype=np.float32))
    short, long = (_extracted(config, tone[:count]).shape for count in (rate, 2 * rate))
    if short != long:
        axes = tuple(one if one == two else None for one, two in zip(short, long, strict=True))
        return Extracted(rate=rate, config=config, axes=axes, hop=rate // (sum(long) - sum(short)))
    window = getattr(_extractor(config), "n_samples", None)
    if window is None or len(short) != 2:
        raise ValueError(f"its features, of shape {list(short)}, do not show how long a clip is")
    bands, frames = short  # Whisper pads every clip to its window
    return Extracted(
        rate=rate, length=frames, config=config, axes=(bands, None), hop=window // frames
    )
