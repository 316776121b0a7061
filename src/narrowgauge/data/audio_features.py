"""Computes what transformers' feature extractors make of a waveform, from their config."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data import audio_spectra
from narrowgauge.data.text_files import read_json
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
    """The samples themselves, as wav2vec 2.0, HuBERT and WavLM take them."""

    normalize: bool = False
    masked: bool = False
    """Whether the model is told of the padding. If not, the padding is normalized with the rest."""
    padding: float = 0.0

    def __call__(self, waveform: Array) -> Array:
        length = self.length or len(waveform)
        values = waveform[:length] if self.masked else _fitted(waveform, length, self.padding)
        if self.normalize:
            values = (values - values.mean(dtype=float)) / np.sqrt(values.var(dtype=float) + 1e-7)
        return _fitted(values, length, self.padding).astype(np.float32)

    def shape(self) -> tuple[int | None, ...]:
        return (None,)

    def steps(self, samples: int) -> int:
        return samples

    def samples(self, steps: int) -> int:
        return steps


@dataclass(frozen=True, kw_only=True)
class LogMel(AudioFeatures):
    """Whisper's log-mel spectrogram, as bands by frames."""

    length: int
    bands: int
    window: int
    hop: int
    padding: float

    def __call__(self, waveform: Array) -> Array:
        whole = _fitted(waveform, self.samples(self.length), self.padding)
        power = audio_spectra.centred_power(whole, self.window, self.hop)[: self.length]
        mel = audio_spectra.slaney_filters(self.bands, self.window, self.rate) @ power.T
        level = np.log10(np.maximum(mel, 1e-10))
        return np.asarray(np.maximum(level, level.max() - 8) / 4 + 1, np.float32)

    def shape(self) -> tuple[int | None, ...]:
        return self.bands, None

    def steps(self, samples: int) -> int:
        return math.ceil(samples / self.hop)

    def samples(self, steps: int) -> int:
        return steps * self.hop


@dataclass(frozen=True, kw_only=True)
class FilterBanks(AudioFeatures):
    """Kaldi's filter banks, as frames by bands, for the Audio Spectrogram Transformer."""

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


def _fitted(values: Array, length: int, padding: float) -> Array:
    return np.pad(values[:length], (0, max(0, length - len(values))), constant_values=padding)


@dataclass(frozen=True)
class _FeatureConfig:
    """Reads a config's values, with transformers' defaults.

    Errors are ValueErrors with a reason.
    """

    values: Mapping[str, Any]

    def count(self, name: str, default: int, within: range = range(1, 100_001)) -> int:
        value = self.number(name, default)
        if value % 1 or int(value) not in within:
            raise ValueError(
                f"its {name} is {value:g}, not a whole number from {within[0]:,} to {within[-1]:,}"
            )
        return int(value)

    def number(self, name: str, default: float) -> float:
        value = self.values.get(name, default)
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise ValueError(f"its {name} is {value!r}, not a number")
        return value

    def flag(self, name: str, default: bool) -> bool:
        return bool(self.number(name, default))

    def require(self, name: str, only: object) -> None:
        if self.values.get(name, only) != only:
            raise ValueError(f"its {name} is {self.values[name]!r}, and only {only!r} is supported")


def _wav2vec2(settings: _FeatureConfig, rate: int) -> AudioFeatures:
    settings.require("feature_size", 1)
    return Waveform(
        rate=rate,
        normalize=settings.flag("do_normalize", True),
        masked=settings.flag("return_attention_mask", False),
        padding=settings.number("padding_value", 0.0),
    )


def _whisper(settings: _FeatureConfig, rate: int) -> AudioFeatures:
    settings.require("dither", 0)
    hop = settings.count("hop_length", 160, range(1, rate))
    return LogMel(
        rate=rate,
        length=settings.count("chunk_length", 30, range(1, 3601)) * rate // hop,
        bands=settings.count("feature_size", 80),
        window=settings.count("n_fft", 400, range(2, rate)),
        hop=hop,
        padding=settings.number("padding_value", 0.0),
    )


def _ast(settings: _FeatureConfig, rate: int) -> AudioFeatures:
    mean, std = settings.number("mean", -4.2677393), settings.number("std", 4.5689974)
    if not settings.flag("do_normalize", True):
        mean, std = 0.0, 0.5
    if std <= 0:
        raise ValueError(f"its std is {std:g}, not above 0")
    length, bands = settings.count("max_length", 1024), settings.count("num_mel_bins", 128)
    return FilterBanks(rate=rate, length=length, bands=bands, mean=mean, scale=2 * std)


_EXTRACTORS: dict[str, Callable[[_FeatureConfig, int], AudioFeatures]] = {
    "Wav2Vec2FeatureExtractor": _wav2vec2,
    "WhisperFeatureExtractor": _whisper,
    "ASTFeatureExtractor": _ast,
}


def audio_features(config_file: Path) -> AudioFeatures:
    """Read a preprocessor_config.json, or a processor_config.json that nests one."""
    config = read_json(config_file)
    if isinstance(config, dict):
        config = config.get("feature_extractor", config.get("audio_processor", config))
    if not isinstance(config, dict) or config.get("sampling_rate") is None:
        raise DataError(
            f"{config_file} has no sampling_rate, so it describes no audio features. Give the "
            "model's own preprocessor_config.json with --preprocess."
        )
    try:
        return from_settings({name: value for name, value in config.items() if value is not None})
    except ValueError as cause:
        raise DataError(
            f"Cannot follow {config_file}: {cause}. Correct it, or compute the features yourself "
            "with --reader file.py:function."
        ) from cause


def from_settings(config: Mapping[str, Any]) -> AudioFeatures:
    """Build the features that a config describes, or raise ValueError with a reason."""
    kind = str(config.get("feature_extractor_type", ""))
    if not kind and "do_normalize" in config and config.get("feature_size") == 1:
        # Files from before classes were recorded, when no other extractor took plain samples.
        kind = "" if set(config) - _OLDEST_KEYS else "Wav2Vec2FeatureExtractor"
    if kind not in _EXTRACTORS:
        reason = (
            f"the class {kind} is not supported" if kind else "it has no feature_extractor_type"
        )
        raise ValueError(f"{reason} (known: {', '.join(_EXTRACTORS)})")
    settings = _FeatureConfig(config)
    settings.require("padding_side", "right")
    return _EXTRACTORS[kind](settings, settings.count("sampling_rate", 16000, RATES))
