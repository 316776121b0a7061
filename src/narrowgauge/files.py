"""Finds input files, and takes their sizes and hashes."""

import errno
import hashlib
import os
import re
from pathlib import Path
from typing import TypeAlias

from narrowgauge import checkpoints, hub
from narrowgauge.errors import DataError, ModelError, NarrowgaugeError

PathLike: TypeAlias = str | os.PathLike[str]

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The errors of a disk or a quota that is full."""


def locate(
    source: PathLike,
    what: str,
    error: type[NarrowgaugeError] = ModelError,
    runtime: str | None = None,
) -> Path:
    """Return the local file for a path or an `hf://` address.

    From the Hub, a `what` that ends in "model" comes with all that it needs, and data (whose
    `error` is DataError) may be a folder. An export's folder stands for its one model, or
    for the one in the runtime's own format.
    """
    is_model = what.endswith("model")
    if os.fspath(source).startswith(hub.PREFIX):
        other = hub.fetch_data if error is DataError else hub.fetch_file
        try:
            return (hub.fetch_model if is_model else other)(os.fspath(source))
        except hub.HubError as cause:
            raise error(str(cause)) from cause
    path = Path(source).expanduser()
    if path.is_dir():
        if is_model and (name := checkpoints.only_model(path, runtime)):
            return path / name
        steps = checkpoints.folder_export_steps(path) if is_model else None
        raise error(f"The {what} {path} is a folder. {steps or 'Name the file inside it.'}")
    if not path.exists():
        # It is not looked up unasked, since a mistyped path would then be sent to the Hub.
        may_be_on_hub = is_model and re.fullmatch(r"\w[\w.-]*/[\w.-]+", os.fspath(source))
        if may_be_on_hub and not checkpoints.names_a_file(path.name) and not path.parent.exists():
            raise error(
                f"The {what} {path} does not exist. Check the path, or write {hub.PREFIX}{path} "
                "for a model on the Hugging Face Hub."
            )
        raise error(f"The {what} {path} does not exist. Check the path.")
    return path


def sha256_of(*files: Path) -> str:
    """Return the SHA-256 of the files' bytes in turn. For one file, sha256sum prints the same."""
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as handle:
            while chunk := handle.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def bytes_in_folder(folder: Path) -> int:
    """Return the total size of the files in a folder, at any depth."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
