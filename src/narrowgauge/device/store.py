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
"""These bytes of the disk are left to others, or a fiftieth of a small disk."""


def sha256(file: Path) -> str:
    """Return a file's hash. The file is read again only when it has changed."""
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
    """Make room for a model. Return its folder, each missing file's offset, and any obstacle."""
    folder = _root() / key
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.touch()  # the least recently used go first
        offsets = {
            name: _sound_bytes(folder / name, *hash_and_size)
            for name, hash_and_size in manifest.items()
        }
        wanted = {name: position for name, position in offsets.items() if position is not None}
        size = sum(manifest[name][1] - position for name, position in wanted.items())
        if wanted and not make_room(size, limit, [key, *kept]):
            return str(folder), {}, f"{size:,} more bytes do not fit on its disk"
        for name in list(wanted):
            if _copy_if_cached(folder, name, manifest[name][0]):
                del wanted[name]
    except OSError as cause:
        return str(folder), {}, cause.strerror or str(cause)
    return str(folder), wanted, ""


def write(key: str, name: str, offset: int, data: bytes) -> str:
    """Write one piece of a file. Return what went wrong, or ""."""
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
    """Evict old models, and say whether `size` more bytes now fit. Those in `kept` always stay."""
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
    """Return how many bytes of a file can be kept, or None if it is whole."""
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        return 0
    if file.stat().st_size < size:
        return file.stat().st_size
    if sha256(file) == digest:
        return None
    file.unlink()
    return 0


def _copy_if_cached(folder: Path, name: str, digest: str) -> bool:
    """Copy the file from another model that has the same content, which a link by hash leads to."""
    with suppress(FileExistsError):
        (folder / f".{digest}").symlink_to(name)
    for cached in _root().glob(f"*/.{digest}"):
        if cached.parent != folder and cached.exists() and sha256(cached.resolve()) == digest:
            shutil.copyfile(cached, folder / name)
            return True
    return False
