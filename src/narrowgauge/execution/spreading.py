"""Turns `--scheduler` into sessions whose samples run on a cluster."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from narrowgauge import formats, runtimes
from narrowgauge.errors import MissingExtraError, ModelError
from narrowgauge.execution.client import WorkerSession

if TYPE_CHECKING:
    from narrowgauge.execution.cluster import Cluster, SpreadSession


def join_cluster(stack: ExitStack, address: str | None) -> "Cluster | None":
    """Connect to a Dask scheduler, if one is named, until the stack closes."""
    if address is None:
        return None
    try:
        from narrowgauge.execution.cluster import Cluster
    except ImportError as cause:
        raise MissingExtraError(
            f"--scheduler needs Dask, which cannot be imported ({cause}). "
            f"Install it with: {runtimes.install_command('dask')}"
        ) from cause
    cluster = Cluster(address)
    stack.callback(cluster.close)
    return cluster


def spread(
    cluster: "Cluster", session: WorkerSession, compared: Sequence[str] = ()
) -> "SpreadSession":
    """Return the session on the cluster, with the files that its workers need."""
    return cluster.spread(session, files_of(session.model, session.options.weights), compared)


def files_of(model: Path, weights: Path | None = None) -> dict[str, Path]:
    """Return a model's files by their names within its folder. Any other file stands alone."""
    files = {model.name: model}
    with suppress(ModelError):
        format = formats.detect(model)
        if format == "openvino":
            weights = weights or model.with_suffix(".bin")
            files[weights.name] = weights
        elif format == "onnx":
            files |= _external_files(model, model.stat().st_mtime_ns)
    return {name: file for name, file in files.items() if file.exists()}


@lru_cache
def _external_files(model: Path, modified: int) -> dict[str, Path]:
    from narrowgauge.formats.onnx.read import load_model
    from narrowgauge.formats.onnx.weights import external_files

    folder, files = model.parent.resolve(), {}
    links = {path.resolve(): path.name for path in folder.iterdir() if path.is_symlink()}
    for file in (Path(name).resolve() for name in external_files(load_model(model))):
        inside = file.relative_to(folder).as_posix() if file.is_relative_to(folder) else None
        files[links.get(file) or inside or file.name] = file
    return files
