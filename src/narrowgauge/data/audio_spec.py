"""Reads `--preprocess` for audio, which is a config, a preset or a sampling rate."""

import os
import re
from pathlib import Path

from narrowgauge.data import companions
from narrowgauge.data.audio_features import (
    RATES,
    AudioFeatures,
    Waveform,
    audio_features,
    from_settings,
)
from narrowgauge.data.preprocess_spec import split_config
from narrowgauge.data.pretrained import PROCESSOR_CONFIGS
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike

_PRESETS = {
    "wav2vec2": "Wav2Vec2FeatureExtractor",
    "whisper": "WhisperFeatureExtractor",
    "ast": "ASTFeatureExtractor",
}
_CHOICES = (
    f"Give --preprocess the model's {PROCESSOR_CONFIGS[0]}; or {', '.join(_PRESETS)} for that "
    "family's usual features; or rate=16000 for plain samples at that rate. For other features, "
    "use --reader."
)


def chosen_features(spec: object, model: PathLike | None) -> tuple[AudioFeatures, Path | None]:
    """Return the features that the model takes, and the config that they came from, if any."""
    if spec is None:
        if (file := companions.find_processor(model)) is None:
            raise OptionError(
                f"The data is audio, and no {PROCESSOR_CONFIGS[0]} lies beside the model to say "
                f"which sample rate and features it takes. {_CHOICES}"
            )
        return audio_features(file), file
    text = os.fspath(spec) if isinstance(spec, str | os.PathLike) else "a function"
    word = text.strip().lower()
    if word in _PRESETS:
        return from_settings({"feature_extractor_type": _PRESETS[word]}), None
    if rate := re.fullmatch(r"(?:sampl(?:e|ing)_)?rate *= *(\d{1,9})", word):
        if int(rate[1]) not in RATES:
            raise OptionError(f"A rate of {rate[1]} is not usable. Give it in Hz, as rate=16000.")
        return Waveform(rate=int(rate[1])), None
    source, settings = (text, "") if os.path.isdir(text) else split_config(text)  # noqa: PTH112
    if source is None or settings or ".py:" in text:
        raise OptionError(f"The data is audio, to which {text} does not apply. {_CHOICES}")
    file = companions.locate_processor(source)
    return audio_features(file), file
