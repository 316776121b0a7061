"""Reads a Piper voice, whose settings lie beside it as NAME.onnx.json."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.data import pretrained
from narrowgauge.data.limits import most_tokens
from narrowgauge.data.samples import Sample
from narrowgauge.data.text_files import read_json
from narrowgauge.errors import DataError, MissingExtraError
from narrowgauge.graph.tensor import Array, Port
from narrowgauge.layouts.conventions import Conventions
from narrowgauge.measure.roles import OutputRole

_SUFFIX = ".json"


def read(model: Path) -> Conventions | None:
    """Read the settings beside a model, if they are a Piper voice's."""
    file = model.with_name(model.name + _SUFFIX)
    config = read_json(file) if file.is_file() else None
    if not isinstance(config, dict) or "phoneme_id_map" not in config:
        return None
    return Conventions(
        text_encoder=partial(Phonemizer, file, config),
        first_role=OutputRole.AUDIO,
        files=[file],
        sidecars={_SUFFIX: file},
    )


class Phonemizer:
    """Turns a text into a voice's inputs, with Piper's own phonemizer."""

    def __init__(self, file: Path, config: Mapping[str, Any], ports: Sequence[Port]) -> None:
        try:
            from piper import PiperVoice
            from piper.config import PiperConfig
        except ImportError as cause:
            raise MissingExtraError(
                "A Piper voice needs Piper's phonemizer to read text. Install it with "
                "`pip install piper-tts`, which is the extra `piper`."
            ) from cause
        self._file, self._names = file, [port.name for port in ports]
        with pretrained.following(file, "Use the file that came with the voice."):
            self._voice = PiperVoice(session=None, config=PiperConfig.from_dict(dict(config)))

    def sample(
        self, name: str, texts: Sequence[str], words: Sequence[str] = (), side: int | None = None
    ) -> Sample:
        """Phonemize a text. Piper speaks one sentence at a time, so the longest one is taken."""
        voice, config, text = self._voice, self._voice.config, texts[0]
        with pretrained.following(self._file, "Install what this voice's phonemizer needs."):
            phonemes: list[str] = max(voice.phonemize(text), key=len, default=[])
            ids = voice.phonemes_to_ids(phonemes)
        if len(ids) > (most := most_tokens(1)):
            raise DataError(f"{name} has a sentence of over {most:,} phonemes. Split it.")
        inputs: dict[str, Array] = {
            "input": np.array([ids], np.int64),
            "input_lengths": np.array([len(ids)], np.int64),
            "scales": np.array(
                [config.noise_scale, config.length_scale, config.noise_w_scale], np.float32
            ),
            # The samples are shared out among the speakers, so that the verdict is for them all.
            "sid": np.array([sum(ids) % max(config.num_speakers, 1)], np.int64),
        }
        if unknown := set(self._names) - set(inputs):
            raise DataError(
                f"A Piper voice has no input {unknown.pop()}. Give the model's inputs as an .npz "
                "file, or with --reader."
            )
        details = {"text": text, "texts": (text,)}
        return Sample(name, {port: inputs[port] for port in self._names}, details=details)
