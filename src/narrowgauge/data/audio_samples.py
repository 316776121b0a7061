"""Presents audio files as samples."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data.audio import clip_names, read_clip
from narrowgauge.data.audio_features import AudioFeatures, Extracted
from narrowgauge.data.audio_files import open_sound
from narrowgauge.data.dataset import Dataset, Skipped
from narrowgauge.data.fitting import fit_all
from narrowgauge.data.limits import MOST_SECONDS_AT_ONCE
from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError
from narrowgauge.graph.tensor import Array, Port, shape_text
from narrowgauge.terminal import some

log = logging.getLogger(__name__)


def takes_signal(port: Port) -> bool:
    """Say whether an input takes real numbers, as they are or quantized, and is not a mask."""
    return not _is_mask(port) and (port.dtype.kind == "f" or port.quantization is not None)


def _is_mask(port: Port) -> bool:
    return "mask" in port.name.lower()


def audio_port(ports: Sequence[Port]) -> Port:
    """Find the input that the clip feeds. Any other must be its mask."""
    others = [port for port in ports if not _is_mask(port)]
    if len(others) != 1 or not takes_signal(others[0]):
        takes = ", ".join(f"{p.name} {p.dtype} {shape_text(p.shape or ())}" for p in ports)
        raise DataError(
            "Audio feeds one input of real numbers and its attention mask, but the model takes "
            f"{takes or 'no input'}. Give its inputs as an .npz file, or with --reader."
        )
    return others[0]


@dataclass(frozen=True)
class _FeatureLayout:
    """How an input holds the features."""

    length: int | None
    transposed: bool = False
    ones: tuple[int, ...] = ()
    """The positions of its extra axes of size 1."""

    def arranged(self, values: Array) -> Array:
        return np.expand_dims(values.T if self.transposed else values, self.ones)


def _layout(port: Port, features: AudioFeatures) -> _FeatureLayout:
    """Work out how an input holds the features, or refuse an input that cannot."""
    own = features.shape()
    if port.shape is None:
        return _FeatureLayout(None)
    is_batch = len(port.shape) > len(own) or port.shape == (None, None)
    axes = port.shape[1:] if is_batch else port.shape
    sizes = [size for size in axes if size != 1]
    ones = tuple(axis for axis, size in enumerate(axes) if size == 1)
    for order in (own, own[::-1]) if len(sizes) == len(own) else ():
        if all(None in pair or pair[0] == pair[1] for pair in zip(order, sizes, strict=True)):
            return _FeatureLayout(sizes[order.index(None)], order != own, ones)
    given = "plain samples" if len(own) == 1 else f"{max(filter(None, own))} mel bands"
    raise DataError(
        f"The preprocessing gives {given}, but the model's input {port.name} takes "
        f"{shape_text(port.shape)}. Give --preprocess the model's own preprocessor_config.json, or "
        "compute its features with --reader."
    )


class AudioSamples(Dataset):
    """Audio files as samples. Each is decoded up front, so that a bad one cannot end a long run."""

    def __init__(
        self,
        files: Sequence[Path],
        labels: Sequence[Any] | None,
        features: AudioFeatures,
        ports: Sequence[Port],
        are_transcribed: bool,
    ) -> None:
        """Examine the files.

        With `are_transcribed`, a clip that would have to be cut is skipped.
        """
        super().__init__()
        self._are_transcribed = are_transcribed
        self._ports, self._port = ports, audio_port(ports)
        self._layout = _layout(self._port, features)
        self._features = replace(features, length=self._layout.length or features.length)
        if isinstance(self._features, Extracted) and len(ports) > 1:
            self._features = replace(self._features, masked=True)
        self.files = list(files)
        self._names: list[str] = []
        self._fingerprints: list[bytes] = []
        kept, lengths = [], []
        for index, (file, name) in enumerate(zip(files, clip_names(files), strict=True)):
            try:
                fingerprint, length = self._examine(file)
            except DataError as error:
                self.skipped.append(Skipped(name, str(error)))
                continue
            kept.append(index)
            lengths.append(length)
            self._names.append(name)
            self._fingerprints.append(fingerprint)
        self.sample_files = [files[index] for index in kept]
        self.labels = None if labels is None else [labels[index] for index in kept]
        self._warn_of_lengths(lengths, padding_is_usual=features.length is not None)

    def __len__(self) -> int:
        return len(self._names)

    def fingerprint(self, index: int) -> bytes:
        return self._fingerprints[index]

    def prepare(self, index: int) -> Sample:
        name, features = self._names[index], self._features
        most = features.length and features.samples(features.length)
        waveform = read_clip(self.sample_files[index], features.rate, most)
        values = features(waveform)
        steps = values.shape[features.shape().index(None)]
        mask = np.arange(steps) < features.steps(len(waveform))
        arrays = {port.name: mask for port in self._ports}
        arrays[self._port.name] = self._layout.arranged(values)
        # A mask over samples is none over tokens, whatever its name.
        return Sample(name, fit_all(arrays, self._ports, name), details={"token_mask": None})

    def _examine(self, file: Path) -> tuple[bytes, int]:
        """Return its fingerprint and its length in steps, or raise the reason for skipping it."""
        features = self._features
        with open_sound(file) as sound:
            digest, frames = hashlib.sha256(f"{sound.rate} Hz".encode()), 0
            for block in sound.blocks():
                digest.update(block.tobytes())
                frames += len(block)
                samples = max(1, round(frames * features.rate / sound.rate))
                self._check_not_too_long(samples)
        features.check_not_too_short(samples)
        return digest.digest(), features.steps(samples)

    def _check_not_too_long(self, samples: int) -> None:
        """Raise a DataError with a reason if a clip is too long to use."""
        features = self._features
        if features.length is None:
            if samples > MOST_SECONDS_AT_ONCE * features.rate:
                raise DataError(
                    f"over the limit of {MOST_SECONDS_AT_ONCE} s at once; cut it, or fix the "
                    "input's length with --shape"
                )
        elif self._are_transcribed and features.steps(samples) > features.length:
            raise DataError(
                f"over the model's {features.most_seconds:.4g} s; cut it and its transcript, or "
                "give --labels none"
            )

    def _warn_of_lengths(self, lengths: list[int], padding_is_usual: bool) -> None:
        """Warn of clips that the model's fixed length cuts or pads."""
        if (most := self._features.length) is None:
            return
        takes = f"The model takes {self._features.most_seconds:.4g} s of audio"
        if cut := [name for name, n in zip(self._names, lengths, strict=True) if n > most]:
            log.warning(
                "%s, so %d of %d clips are cut at the end: %s.",
                takes,
                len(cut),
                len(self),
                some(cut),
            )
        if (padded := sum(n < most for n in lengths)) and not padding_is_usual:
            log.warning("%s, so %d of %d clips are padded with silence.", takes, padded, len(self))
