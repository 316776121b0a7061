"""A device's cache of models: a folder for each, named by the hashes of its files.

A file counts only once its hash has been checked, so one that a dropped link or a power cut left
unfinished needs no marking, and is taken up where it ends.
"""

import hashlib
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

Manifest = Mapping[str, tuple[str, int]]
"""Each file's SHA-256 and size, by its name within the folder."""

_SPARE = 2**25
"""Bytes of the disk that are left to others; of a small one, a fiftieth."""


def sha256(file: Path) -> str:
    """It is read again only when it has changed."""
    status = file.stat()
    return _sha256(file, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _sha256(file: Path, *_: int) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as handle:
        for piece in iter(partial(handle.read, 2**20), b""):
            digest.update(piece)
    return digest.hexdigest()


def prepare(
    key: str, manifest: Manifest, limit: int, kept: Collection[str]
) -> tuple[str, dict[str, int], str]:
    """The folder, the offset from which each file is still wanted, and any obstacle."""
    folder = _root() / key
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.touch()  # the least recently used go first
        offsets = {name: _sound_bytes(folder / name, *each) for name, each in manifest.items()}
        wanted = {name: position for name, position in offsets.items() if position is not None}
        size = sum(manifest[name][1] - position for name, position in wanted.items())
        if wanted and not make_room(size, limit, [key, *kept]):
            return str(folder), {}, f"{size:,} more bytes do not fit on its disk"
        for name in list(wanted):
            if _copy_twin(folder, name, manifest[name][0]):
                del wanted[name]
    except OSError as cause:
        return str(folder), {}, cause.strerror or str(cause)
    return str(folder), wanted, ""


def write(key: str, name: str, offset: int, data: bytes) -> str:
    """Gives any obstacle."""
    try:
        (file := _root() / key / name).touch()
        with file.open("r+b") as handle:
            handle.seek(offset)
            handle.write(data)
    except OSError as cause:
        return cause.strerror or str(cause)
    return ""


def content(file: Path) -> bytes:
    return file.read_bytes()


def make_room(size: int, limit: int, kept: Collection[str] = ()) -> bool:
    """Whether the disk now takes `size` more bytes. What is `kept` may go over the limit."""
    folders = {}
    for folder in _root().glob("[0-9a-f]" * 32):
        with suppress(OSError):  # another run removed it meanwhile
            files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
            folders[folder] = folder.stat().st_mtime, sum(file.stat().st_size for file in files)
    used = sum(taken for _, taken in folders.values())

    def fits() -> bool:
        disk = shutil.disk_usage(_root())
        return not size or disk.free >= size + min(_SPARE, disk.total // 50)

    for folder in sorted(folders, key=folders.__getitem__):
        if folder.name not in kept and (used + size > limit or not fits()):
            shutil.rmtree(folder, ignore_errors=True)
            used -= folders[folder][1]
    return fits()


def _root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "narrowgauge", "models")


def _sound_bytes(file: Path, digest: str, size: int) -> int | None:
    """None where it is whole."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        return 0
    if file.stat().st_size < size:
        return file.stat().st_size
    if sha256(file) == digest:
        return None
    file.unlink()
    return 0


def _copy_twin(folder: Path, name: str, digest: str) -> bool:
    """From another model that has a file of this content. A link by the hash leads to each."""
    with suppress(FileExistsError):
        (folder / f".{digest}").symlink_to(name)
    for twin in _root().glob(f"*/.{digest}"):
        if twin.parent != folder and twin.exists() and sha256(twin.resolve()) == digest:
            shutil.copyfile(twin, folder / name)
            return True
    return False
