"""The files that a command reads, which no output may replace, not even with --force."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from narrowgauge.delivery.output import files_at

_MOST_LINKS = 40
_MOST_PATHS_IN_A_LIST = 64
"""A longer list is samples, whose files the command names once it has read them."""


class Inputs:
    """The files and folders that a command reads."""

    def __init__(self) -> None:
        self._paths: dict[Path, None] = {}

    def add(self, values: Iterable[object]) -> None:
        """Add those of the values that name an existing path. The rest are passed over."""
        for value in values:
            if isinstance(value, list | tuple) and len(value) <= _MOST_PATHS_IN_A_LIST:
                self.add(value)
            elif isinstance(value, str | os.PathLike):
                text = os.path.expanduser(os.fspath(value))  # noqa: PTH111 (it never raises)
                plugin_file = text.rpartition(":")[0]  # as in FILE.py:FUNCTION
                weights = [f"{text}.data", f"{text}_data"]
                if text.lower().endswith(".xml"):
                    weights.append(f"{text[:-4]}.bin")
                names = (text, plugin_file, *weights)
                self._paths |= {Path(name): None for name in names if _exists(name)}

    def lying_at(self, place: Path) -> Path | None:
        """Return an input that replacing `place` would take away, if there is one."""
        if not os.path.lexists(place):
            return None
        if place.is_file():
            return next((path for path in self._files() if path.samefile(place)), None)
        folder = place.resolve()
        for path in (*self._paths, *self._files()):
            if any(step.is_relative_to(folder) for step in _steps_to(path)):
                return path
        return None

    def folder_around(self, place: Path) -> Path | None:
        """Return an input folder that holds `place`, if there is one."""
        inner = place.resolve()
        folders = (path for path in self._paths if path.is_dir())
        return next((path for path in folders if inner.is_relative_to(path.resolve())), None)

    def _files(self) -> Iterator[Path]:
        """Yield the input files, and the links within input folders, which may lead anywhere."""
        for path in self._paths:
            if path.is_dir():
                yield from (f for f in files_at(path.resolve()) if f.is_symlink() and f.exists())
            elif path.exists():
                yield path


def _exists(name: str) -> bool:
    return os.path.exists(name)  # noqa: PTH110 (unlike Path.exists, it takes any text)


def _steps_to(path: Path) -> Iterator[Path]:
    """Yield every link that is followed to reach a path, and then the real file."""
    for named in (*path.absolute().parents, path.absolute()):
        for _ in range(_MOST_LINKS):
            if not named.is_symlink():
                break
            yield named.parent.resolve() / named.name
            named = named.parent / named.readlink()
    yield path.resolve()
