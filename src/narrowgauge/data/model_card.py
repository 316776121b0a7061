"""What the files beside a model say of its outputs."""

from collections.abc import Mapping
from typing import Any

from narrowgauge.data.companions import find_companion, locate_settings
from narrowgauge.data.text_files import read_json, read_text
from narrowgauge.errors import DataError
from narrowgauge.files import PathLike

_VOCABULARY = "vocab.json"


def model_config(model: PathLike | None) -> Mapping[str, Any]:
    """Its Hugging Face config.json, or nothing."""
    file = find_companion(model, "config.json")
    try:
        config = read_json(file) if file else {}
    except DataError:  # some other program's config.json
        return {}
    return config if isinstance(config, dict) else {}


def model_vocabulary(model: PathLike | None, given: PathLike | None) -> tuple[str, ...]:
    """The token of each class: from the file given, or else from a vocab.json beside the model."""
    file = locate_settings(given, _VOCABULARY) if given else find_companion(model, _VOCABULARY)
    if file is None:
        return ()
    if file.suffix.lower() != ".json":  # a line may be one space, which is a letter too
        return tuple(read_text(file).rstrip("\n").split("\n"))
    tokens = read_json(file)
    if isinstance(tokens, dict) and set(map(str, tokens.values())) == set(
        map(str, range(len(tokens)))
    ):
        tokens = sorted(tokens, key=lambda token: int(tokens[token]))
    if not isinstance(tokens, list) or not all(isinstance(each, str) for each in tokens):
        raise DataError(
            f"{file} is neither a list of tokens nor tokens with their numbers, counted from 0. "
            "Give the model's own with --vocabulary."
        )
    return tuple(tokens)
