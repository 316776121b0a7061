"""Imports transformers, which does a saved model's own preprocessing.

It takes over a second to import, so only a folder that needs it pays for that. Code that comes
with a model is never run.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from narrowgauge.data.text_files import read_json
from narrowgauge.errors import DataError, NarrowgaugeError

PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")


def library() -> Any:
    """Return the transformers module."""
    # Otherwise it says on every import that PyTorch is missing, which we do not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


@contextmanager
def following(source: Path | str, advice: str) -> Iterator[None]:
    """Turn transformers' failure to follow a saved config into a DataError."""
    try:
        yield
    except NarrowgaugeError:
        raise
    except Exception as cause:  # the library has no error class of its own
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise DataError(f"Cannot follow {source}: {reason.rstrip('.')[:300]}. {advice}") from cause


def processor_settings(file: Path, *parts: str) -> dict[str, Any]:
    """Read a preprocessor_config.json, or the first of these parts of a processor_config.json."""
    settings = read_json(file)
    if isinstance(settings, dict):
        settings = next((settings[part] for part in parts if part in settings), settings)
    return settings if isinstance(settings, dict) else {}
