"""Files that are saved with a model: its tokenizer, its preprocessing and its class names."""

import os
from pathlib import Path

from narrowgauge import hub
from narrowgauge.data.text_files import read_json
from narrowgauge.errors import DataError
from narrowgauge.files import HUB_PREFIX, PathLike, locate


def find_companion(model: PathLike | None, name: str) -> Path | None:
    """Beside the model (also as `MODEL.name`), or in the folder above."""
    if model is None:
        return None
    if os.fspath(model).startswith(HUB_PREFIX):
        return hub.fetch_companion(os.fspath(model), name)
    path = Path(model).expanduser().absolute()
    places = [path.with_name(f"{path.stem}.{name}"), path.parent / name, path.parent.parent / name]
    return next((place for place in places if place.is_file()), None)


def locate_settings(source: PathLike, name: str) -> Path:
    """The file, given itself, or its folder, which may be a repository as hf://owner/repo."""
    text = os.fspath(source).rstrip("/")
    hub_folder = text.startswith(HUB_PREFIX) and not text.lower().endswith(".json")
    if hub_folder or Path(text).expanduser().is_dir():
        text = f"{text}/{name}"
    return locate(text, name, DataError)


def model_class_names(model: PathLike | None) -> tuple[str, ...]:
    """From `id2label` in a Hugging Face config.json."""
    file = find_companion(model, "config.json")
    try:
        names = read_json(file)["id2label"] if file else {}
        return tuple(str(names[str(index)]) for index in range(len(names)))
    except (DataError, KeyError, TypeError):  # some other program's config.json
        return ()
