"""Finds what is saved with a model: its tokenizer, preprocessing, config and class names."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from narrowgauge import hub
from narrowgauge.data.pretrained import PROCESSOR_CONFIGS
from narrowgauge.data.text_files import read_json, read_text
from narrowgauge.errors import DataError
from narrowgauge.files import PathLike, locate

_VOCABULARY = "vocab.json"


def find_companion(model: PathLike | None, name: str) -> Path | None:
    """Find the file of this name beside the model (also as `MODEL.name`), or one folder up."""
    if model is None:
        return None
    if os.fspath(model).startswith(hub.PREFIX):
        return hub.fetch_companion(os.fspath(model), name)
    path = locate(model, "model") if Path(model).expanduser().is_dir() else Path(model)
    path = path.expanduser().absolute()
    places = [path.with_name(f"{path.stem}.{name}"), path.parent / name, path.parent.parent / name]
    return next((place for place in places if place.is_file()), None)


def locate_settings(source: PathLike, name: str) -> Path:
    """Locate a file from its path or its folder, which may be a repository as hf://owner/repo."""
    text = os.fspath(source).rstrip("/")
    hub_folder = text.startswith(hub.PREFIX) and not text.lower().endswith(".json")
    if hub_folder or Path(text).expanduser().is_dir():
        text = f"{text}/{name}"
    return locate(text, name, DataError)


def find_processor(model: PathLike | None) -> Path | None:
    """Find the processor's config nearest to the model. Another model's may lie one folder up."""
    configs = filter(None, (find_companion(model, name) for name in PROCESSOR_CONFIGS))
    # An older processor_config.json only names its parts, whose settings are in the other file.
    return max(configs, key=lambda file: len(file.parts), default=None)


def locate_processor(source: str) -> Path:
    """Locate a processor's config from its path, or from its folder or repository."""
    present = (name for name in PROCESSOR_CONFIGS if Path(source, name).expanduser().is_file())
    return locate_settings(source, next(present, PROCESSOR_CONFIGS[0]))


def locate_tokenizer(model: PathLike | None, given: PathLike | None) -> Path | None:
    """Return the tokenizer.json that is given or lies beside the model, or else its folder."""
    if given is not None:
        text = os.fspath(given).rstrip("/")
        if text.startswith(hub.PREFIX) and not text.lower().endswith(".json"):
            return hub.fetch_chosen(text, lambda names: [n for n in names if hub.is_tokenizer(n)])
        return (
            Path(text).expanduser()
            if Path(text).expanduser().is_dir()
            else locate(text, "tokenizer", DataError)
        )
    file, config = (
        find_companion(model, name) for name in ("tokenizer.json", "tokenizer_config.json")
    )
    is_nearer = config is not None and (file is None or len(config.parts) > len(file.parts))
    return config.parent if config and is_nearer and any(_has_vocabulary(config.parent)) else file


def _has_vocabulary(folder: Path) -> Iterator[bool]:
    return (hub.is_tokenizer(file.name) and "token" not in file.name for file in folder.iterdir())


def model_class_names(model: PathLike | None) -> tuple[str, ...]:
    """Read the class names from `id2label` in a Hugging Face config.json."""
    config = model_config(model)
    try:
        names = config["id2label"]
        return tuple(str(names[str(index)]) for index in range(len(names)))
    except (KeyError, TypeError):  # some other program's config.json, or none
        return ()


def model_config(model: PathLike | None) -> Mapping[str, Any]:
    """Read a model's Hugging Face config.json, or return an empty mapping."""
    file = find_companion(model, "config.json")
    try:
        config = read_json(file) if file else {}
    except DataError:  # some other program's config.json
        return {}
    return config if isinstance(config, dict) else {}


def _listed_tokens(file: Path) -> tuple[str, ...]:
    """Read one token from each line. A line of just a space is the space token."""
    lines = read_text(file).rstrip("\n").split("\n")
    for number, line in enumerate(lines, 1):
        if len(line) > 1 and not line.strip(" \t"):
            raise DataError(
                f"{file}, line {number}, holds only spaces. Delete it, or leave one space if the "
                "space is a letter of the model."
            )
    pairs = [re.fullmatch(r"(.*?)[ \t](\d+)[ \t]*", line) for line in lines]
    numbered = {int(pair[2]): pair[1].strip(" \t") or " " for pair in pairs if pair}
    if len(lines) > 1 and sorted(numbered) == list(range(len(lines))):  # as sherpa-onnx lists them
        return tuple(numbered[number] for number in range(len(lines)))
    return tuple(line.strip(" \t") or line for line in lines)


def model_vocabulary(model: PathLike | None, given: PathLike | None) -> tuple[str, ...]:
    """Read each class's token from the file given, or else from a list beside the model."""
    file = locate_settings(given, _VOCABULARY) if given else find_companion(model, _VOCABULARY)
    if (file := file or find_companion(model, "tokens.txt")) is None:
        return ()
    if file.suffix.lower() != ".json":
        return _listed_tokens(file)
    tokens = read_json(file)
    if isinstance(tokens, dict) and set(map(str, tokens.values())) == set(
        map(str, range(len(tokens)))
    ):
        tokens = sorted(tokens, key=lambda token: int(tokens[token]))
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise DataError(
            f"{file} is neither a list of tokens nor tokens with their numbers, counted from 0. "
            "Give the model's own with --vocabulary."
        )
    return tuple(tokens)
