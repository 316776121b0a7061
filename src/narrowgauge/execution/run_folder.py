"""Finished work, kept on disk by content so that a later run need not redo it.

Nothing here may stop a run: what cannot be read is done again, and what cannot be written is lost.
Entries appear whole, by renaming, so runs can share a folder without locks.
They hold raw samples and the model's outputs, so only their owner may read them.
"""

import hashlib
import logging
import os
import re
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path, PurePath
from typing import Any, TypeVar

import numpy as np
import platformdirs

from narrowgauge.execution.entries import (
    DamagedEntryError,
    NotStorableError,
    read_entry,
    write_entry,
)
from narrowgauge.files import PathLike

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range)

T = TypeVar("T")

VARIABLE = "NARROWGAUGE_RUN_DIR"
DEFAULT_LIMIT = 4 * 2**30

_OFF = ("none", "off")
_OURS = re.compile(r"[a-z]+-[0-9a-f]{32}(-[0-9a-f]{32})?\.(entry|part|mark)")
_OTHERS = 0o077
"""The permissions of all but the owner."""
_ABANDONED_SECONDS = 3600
_log = logging.getLogger(__name__)


class _OpaqueError(Exception):
    """A value's content cannot be hashed, so it may differ from an earlier run's."""


def key_of(*parts: Any) -> str | None:
    """Hash these values, or return None if one, such as a function, has no content to compare."""
    digest = hashlib.sha256()
    try:
        for piece in _pieces(parts):
            data = piece.encode(errors="backslashreplace") if isinstance(piece, str) else piece
            digest.update(len(data).to_bytes(8, "big") + data)
    except (_OpaqueError, RecursionError):
        return None
    return digest.hexdigest()[:32]


@cache
def own_code() -> str:
    """Hash narrowgauge's own source, since the version number would not tell two commits apart."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[str | bytes]:
    yield type(value).__qualname__
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype}{value.shape}", value.tobytes())
    elif isinstance(value, (*_PLAIN, np.generic, np.dtype, Enum, PurePath)):
        yield repr(value)
    else:
        parts = _parts(value)
        yield str(len(parts))
        for part in parts:
            yield from _pieces(part)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value).__module__.startswith("narrowgauge.") and hasattr(value, "__dict__"):
        return [vars(value)]
    raise _OpaqueError


def chosen_path(given: PathLike | bool | None) -> Path | None:
    """Return the given folder, or the environment's, or the user's cache.

    None means that it is off.
    """
    if given is None or given is True:
        given = os.environ.get(VARIABLE) or platformdirs.user_cache_path("narrowgauge") / "runs"
    if given is False or (isinstance(given, str) and given.strip().lower() in _OFF):
        return None
    return Path(given).expanduser()


class RunFolder:
    """The folder of saved work, which stays within a size limit."""

    def __init__(self, path: Path | None, limit: int = DEFAULT_LIMIT) -> None:
        self.path = path
        self.recalled: Counter[str] = Counter()
        """How many entries of each kind were read that an earlier run had left."""
        self._own: set[tuple[str, str]] = set()
        self._limit = limit
        self._used: int | None = None
        self._warned: set[str] = set()
        with suppress(OSError):
            self._make_private()

    def cache(self, *parts: Any) -> "Cache":
        return Cache(self, key_of(*parts) if self.path else None)

    def read(self, kind: str, key: str) -> Any:
        file = self._file(f"{kind}-{key}.entry")
        try:
            value = read_entry(file)
        except OSError:
            return None
        except DamagedEntryError:
            self.warn("An entry in the run folder %s is damaged, so its work is done again.")
            return None
        with suppress(OSError):
            os.utime(file)  # the least recently used go first
        self.recalled[kind] += (kind, key) not in self._own
        return value

    def write(self, kind: str, key: str, value: Any) -> None:
        self._own.add((kind, key))
        part = self._file(f"{kind}-{uuid.uuid4().hex}.part")
        try:
            part.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            part.touch(mode=0o600)
            with part.open("wb") as file:
                write_entry(file, value)
                size = file.tell()
            if size <= self._limit:
                self._make_room(size)
                part.replace(self._file(f"{kind}-{key}.entry"))
        except NotStorableError:
            pass
        except OSError as cause:
            self.warn(
                "Cannot write to the run folder %s (%s), so this run may not be resumable. "
                "--run-dir names another folder, or none.",
                cause.strerror or cause,
            )
        finally:
            with suppress(OSError):
                part.unlink()

    def marks(self, kind: str, key: str) -> dict[str, bytes]:
        """Return what `mark` left under this key. Unlike entries, only `clear` removes marks."""
        contents = {}
        with suppress(OSError):
            for file in self._file(".").glob(f"{kind}-{key}-*.mark"):
                contents[file.stem.rpartition("-")[2]] = file.read_bytes()
        return contents

    def mark(self, kind: str, key: str, name: str, content: bytes) -> None:
        """Keep a small record under this key, beside any others with other names."""
        with suppress(OSError):
            file = self._file(f"{kind}-{key}-{name}.mark")
            file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            file.touch(mode=0o600)
            file.write_bytes(content)

    def clear(self) -> tuple[int, int]:
        """Remove what runs wrote and nothing else. Gives the numbers of files and of bytes."""
        files = self._files()
        for file, _ in files:
            file.unlink(missing_ok=True)
        return len(files), sum(status.st_size for _, status in files)

    def warn(self, message: str, *more: object) -> None:
        """Log a warning once. The message's first field is the folder."""
        if message not in self._warned:
            self._warned.add(message)
            _log.warning(message, self.path, *more)

    def _make_private(self) -> None:
        """Close an existing folder to others, or only our files if it serves other ends too."""
        if self.path is None or not self.path.stat().st_mode & _OTHERS:
            return
        files = self._files()
        for file, status in files:
            if status.st_mode & _OTHERS:
                with suppress(OSError):  # it may be another user's
                    file.chmod(0o600)
        if all(_OURS.fullmatch(file.name) for file in self.path.iterdir()):
            self.path.chmod(self.path.stat().st_mode & ~_OTHERS)

    def _file(self, name: str) -> Path:
        assert self.path is not None
        return self.path / name

    def _files(self) -> list[tuple[Path, os.stat_result]]:
        """List the files that runs wrote, oldest first."""
        files = []
        for file in self.path.iterdir() if self.path and self.path.is_dir() else ():
            if _OURS.fullmatch(file.name):
                with suppress(FileNotFoundError):  # another run removed it meanwhile
                    files.append((file, file.stat()))
        return sorted(files, key=lambda pair: pair[1].st_mtime)

    def _make_room(self, size: int) -> None:
        if self._used is None or self._used + size > self._limit:
            files = self._files()
            for file, status in files:
                if file.suffix == ".part" and time.time() - status.st_mtime > _ABANDONED_SECONDS:
                    file.unlink(missing_ok=True)
            entries = [(file, status.st_size) for file, status in files if file.suffix == ".entry"]
            self._used = sum(taken for _, taken in entries)
            for file, taken in entries if self._used + size > self._limit else ():
                if self._used + size <= 0.9 * self._limit:  # so that the next writes need no scan
                    break
                file.unlink(missing_ok=True)
                self._used -= taken
        self._used += size


@dataclass(frozen=True)
class Cache:
    """The entries that depend on the same things. Without a key it keeps nothing."""

    folder: RunFolder
    key: str | None

    def within(self, *parts: Any) -> "Cache":
        return Cache(self.folder, self.key and key_of(self.key, *parts))

    def get(self, kind: str) -> Any:
        return self.folder.read(kind, self.key) if self.key else None

    def put(self, kind: str, value: Any) -> None:
        if self.key:
            self.folder.write(kind, self.key, value)

    def once(self, kind: str, work: Callable[[], T]) -> T:
        """Return the stored value, or do the work and store its result."""
        value: T | None = self.get(kind)
        if value is None:
            self.put(kind, value := work())
        return value


NO_CACHE = Cache(RunFolder(None), None)
