"""Labels by picture, whatever file they came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Annotations:
    labels: dict[str, Any]
    """By the picture's name as written: with or without its folders and its suffix."""
    class_names: tuple[str, ...] | None = None
    files: list[Path] = field(default_factory=list)
    groups: dict[str, str] | None = None
    """By the same names as the labels."""
