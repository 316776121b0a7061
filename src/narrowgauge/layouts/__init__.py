"""Reads what a model's own library says about it. Each library has one small reader."""

from narrowgauge.data.companions import model_class_names
from narrowgauge.files import PathLike, locate
from narrowgauge.layouts import piper, sentence_transformers, ultralytics
from narrowgauge.layouts.conventions import Conventions

__all__ = ["Conventions", "class_names_of", "conventions_of"]

_READERS = (sentence_transformers.read, piper.read, ultralytics.read)


def conventions_of(model: PathLike | None) -> Conventions:
    """Return what the files of a model say about feeding it and reading its outputs."""
    if model is None:
        return Conventions()
    path = locate(model, "model")
    return next(filter(None, (read(path) for read in _READERS)), Conventions())


def class_names_of(model: PathLike | None) -> tuple[str, ...]:
    """Return a model's class names, from its metadata or from the config.json beside it."""
    return conventions_of(model).class_names or model_class_names(model)
