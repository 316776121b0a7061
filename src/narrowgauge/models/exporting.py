"""Runs a checkpoint's own exporter for the user, where it is installed, and keeps the export."""

import hashlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from narrowgauge import checkpoints, hub
from narrowgauge.errors import ModelError
from narrowgauge.files import PathLike, sha256_of
from narrowgauge.formats.companions import is_companion
from narrowgauge.formats.folder import names_in

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "ULTRALYTICS_SAFE_LOAD": "true",
}
"""An exporter is to reach no network, install nothing, and run no code from a checkpoint."""
_LINES_SHOWN = 3

log = logging.getLogger(__name__)


def exported_if_checkpoint(name: PathLike) -> PathLike:
    """Return the ONNX export of a checkpoint whose exporter is installed, and else the name."""
    if (address := os.fspath(name)).startswith(hub.PREFIX):
        folder = _downloaded(address.rstrip("/")) if _program("optimum-cli") else None
        title = address.rstrip("/").rpartition("/")[2].partition("@")[0]
        return (folder and _of_folder(folder, title)) or name
    path = Path(name).expanduser()
    if path.is_dir() and checkpoints.needs_export(names_in(path)):
        return _of_folder(path, path.resolve().name) or name
    if path.is_file() and checkpoints.is_ultralytics(path) and (yolo := _program("yolo")):
        return _of_ultralytics(path, yolo)
    return name


def _program(name: str) -> Path | None:
    """Find a program in this Python's environment, or else on the PATH."""
    found = shutil.which(name, path=Path(sys.executable).parent) or shutil.which(name)
    return Path(found) if found else None


def _downloaded(address: str) -> Path | None:
    """Download a repository's weights and configs, if it has nothing but a checkpoint."""

    def choose(names: list[str]) -> list[str]:
        if not checkpoints.needs_export(names):
            return []
        weights = [name for name in names if checkpoints.is_pretrained(name) and "/" not in name]
        safe = [name for name in weights if name.endswith(".safetensors")]
        indexes = [name for name in names if name.endswith(".index.json")]
        configs = [name for name in names if is_companion(name) and not name.endswith(".py")]
        return [*(safe or weights), *indexes, *configs]

    return None if checkpoints.names_a_file(address) else hub.fetch_chosen(address, choose)


def _of_folder(folder: Path, title: str) -> Path | None:
    """Export what `save_pretrained` wrote, or return None if the exporter is not installed."""
    optimum = _program("optimum-cli")
    command = checkpoints.export_command(folder, str(folder.absolute()), title)
    if optimum is None or command is None or checkpoints.UNKNOWN_TASK in command:
        return None
    # Python is that of Optimum's environment, which need not be ours.
    program = shutil.which(command[0], path=optimum.resolve().parent) or sys.executable
    names = [n for n in sorted(names_in(folder)) if checkpoints.is_checkpoint(n) or is_companion(n)]
    sources = [folder / name for name in names]
    return _kept(folder, sources, title, [program, *command[1:]], [])


def _of_ultralytics(checkpoint: Path, yolo: Path) -> Path:
    """Export a copy, since Ultralytics writes beside the checkpoint, over any file there."""
    command = [str(yolo), "export", f"model={checkpoint.name}", "format=onnx", "simplify=False"]
    return _kept(checkpoint, [checkpoint], f"{checkpoint.stem}.onnx", command, [checkpoint])


def _kept(
    checkpoint: Path,
    sources: Sequence[Path],
    name: str,
    command: Sequence[str],
    copied: Sequence[Path],
) -> Path:
    """Return the export of these files from the cache, after running the command if it is new.

    The command runs in an empty folder that gets the `copied` files, and writes `name` there.
    """
    from huggingface_hub import cached_assets_path

    key = hashlib.sha256(f"{name}{sha256_of(*sources)}".encode()).hexdigest()[:16]
    try:
        place = Path(cached_assets_path("narrowgauge", "exports", "onnx")) / key
        if not place.exists():
            log.warning("Exporting the checkpoint to %s.", place / name, extra={"note": True})
            with TemporaryDirectory(dir=place.parent) as scratch:
                (draft := Path(scratch, key)).mkdir()
                copies = [Path(shutil.copy(file, draft)) for file in copied]
                _run(command, draft, name, checkpoint)
                for copy in copies:
                    copy.unlink()
                if not place.exists():  # another run may have been quicker
                    draft.rename(place)
    except OSError as cause:
        raise ModelError(
            f"Cannot export {checkpoint}: {cause}. Free some space, or set HF_HOME to another "
            "folder."
        ) from cause
    return place / name


def _run(command: Sequence[str], folder: Path, name: str, checkpoint: Path) -> None:
    """Run an exporter, and raise with its last words unless it wrote `name` in the folder."""
    environment = {**os.environ, **_SETTINGS}
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode or not (folder / name).exists():
        said = [line.strip() for line in done.stdout.splitlines() if line.strip()]
        steps = (
            checkpoints.folder_export_steps(checkpoint)
            if checkpoint.is_dir()
            else checkpoints.export_steps(checkpoint)
        )
        last = "".join(f"\n  {line}" for line in said[-_LINES_SHOWN:])
        raise ModelError(f"The exporter failed on {checkpoint}:{last}\n{steps}")
