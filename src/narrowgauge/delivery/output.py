"""Where one piece of finished work goes, and which files lie there now."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple, Self


class Origin(NamedTuple):
    """The command that makes a model, and the float model that it is made from."""

    command: Literal["calibrate", "apply", "extract"]
    model_sha256: str


@dataclass(frozen=True)
class Output:
    """A file or a folder that a command writes, with any plan beside it."""

    path: Path
    origin: Origin | None = None
    """Only a model has one. A report or a table has none."""
    is_folder: bool = False
    has_plan: bool = False
    shares_its_stem: bool = False
    """A model of another format has the usual name for a plan, so this one's keeps the suffix."""

    @property
    def plan(self) -> Path:
        """Return the plan's path. A folder's lies beside it, so it holds what the original did."""
        name = self.path.name if self.shares_its_stem else self._stem
        return self.path.with_name(f"{name}.plan.json")

    @property
    def paths(self) -> list[Path]:
        """List the paths that it is known to take before it is written."""
        paths = [self.path]
        if self.path.suffix.lower() == ".xml" and not self.is_folder:
            paths.append(self.path.with_suffix(".bin"))
        if self.has_plan:
            paths.append(self.plan)
        return paths

    def marked(self, word: str, folder: Path | None = None) -> Self:
        """Return the output NAME.word.SUFFIX, beside this one or in another folder."""
        suffix = "" if self.is_folder else self.path.suffix
        return replace(self, path=(folder or self.path.parent) / f"{self._stem}.{word}{suffix}")

    def free_neighbour(self, word: str) -> Self:
        """Return the first of NAME.word, NAME.word2 and so on whose paths are all free."""
        neighbours = (self.marked(f"{word}{number if number > 1 else ''}") for number in count(1))
        return next(output for output in neighbours if not output.is_taken)

    @property
    def is_taken(self) -> bool:
        """Say whether anything but an empty folder lies at one of its paths."""
        return any(any(files_at(path)) for path in self.paths)

    @property
    def _stem(self) -> str:
        return self.path.name if self.is_folder else self.path.stem


def files_at(path: Path) -> Iterator[Path]:
    """Yield the file at this path, or every file under it. Links are yielded, not followed."""
    if path.is_dir() and not path.is_symlink():
        for child in sorted(path.iterdir()):
            yield from files_at(child)
    elif os.path.lexists(path):
        yield path
