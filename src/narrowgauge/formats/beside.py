"""Finds and maps the files of weights that lie beside a model."""

import mmap
import weakref
from pathlib import Path, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from narrowgauge.errors import ModelError
from narrowgauge.formats.detection import checked_head

_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def find_beside(model: Path, location: str) -> Path:
    """Resolve a weights file in the model's folder, or behind the Hugging Face cache's links."""
    named = model.parent / location
    written = PureWindowsPath(location)  # splits at either kind of slash
    real = named.resolve()
    inside = real.is_relative_to(model.parent.resolve()) or real.parent == model.resolve().parent
    if written.anchor or ".." in written.parts or not inside:
        raise ModelError(
            f"{model} keeps weights in {location!r}, outside its own folder. "
            "Save the model with its external data beside it."
        )
    if not real.is_file():
        raise ModelError(
            f"{model} keeps its weights in {named}, which is missing. Put that file beside it."
        )
    checked_head(named)
    return real


def mapped(path: Path) -> NDArray[np.uint8]:
    """Map a file's bytes read-only. They take memory only once they are touched."""
    with path.open("rb") as file:
        if path.stat().st_size == 0:
            return np.empty(0, np.uint8)
        _mappings.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return np.frombuffer(mapping, np.uint8)


def release_all() -> None:
    """Give back the memory of every mapped file. Touching one byte may have paged in megabytes.

    What is touched again comes back from the system's cache.
    """
    for mapping in list(_mappings) if hasattr(mmap, "MADV_DONTNEED") else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def part_of(data: NDArray[np.uint8], start: int, size: int) -> NDArray[np.uint8]:
    """Return a view of the bytes. Unlike a slice, it refuses to reach past either end."""
    if start < 0 or size < 0 or start + size > data.size:
        raise ValueError("some of its data lies past the end of the file")
    return data[start : start + size]
