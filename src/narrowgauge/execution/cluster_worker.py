"""What runs on a cluster's workers. They need no shared disk: models and samples are sent."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distributed import get_worker

from narrowgauge.data.samples import Sample
from narrowgauge.errors import NarrowgaugeError
from narrowgauge.execution.agreement import IDENTICAL_DB, agreement_db
from narrowgauge.execution.client import Client, WorkerSession
from narrowgauge.execution.run_folder import own_code
from narrowgauge.execution.tasks import Control, Observation
from narrowgauge.measure.inference import Runnable
from narrowgauge.runtimes.contract import LoadOptions

Work = Callable[[Runnable, Iterable[Sample]], Any]

_MODELS_KEPT = 8
"""A worker keeps this many models at most, since a client that was killed never frees its own."""


@dataclass(frozen=True)
class SentModel:
    """A model on a worker. Its paths are relative to the folder that its files were sent to."""

    runtime: str
    file: Path
    options: LoadOptions
    patience: float
    control: Control


@dataclass(frozen=True)
class ClusterTask:
    """Work on a few samples, with the key of the model that runs them."""

    model: str
    work: Work
    samples: Sequence[Sample]


@dataclass(frozen=True)
class Refusal:
    """A worker's answer that it cannot do a task."""

    worker: str
    reason: str | None
    """Why the worker is unfit, or None where it only lacks the model."""


@dataclass
class _Slot:
    """One thread's client."""

    client: Client
    sessions: dict[str, WorkerSession] = field(default_factory=dict)


_lock = threading.Lock()
_folders: dict[str, TemporaryDirectory[str]] = {}
_models: dict[str, SentModel] = {}
_idle: list[tuple[tuple[str, bool], _Slot]] = []


def receive(key: str, name: str, offset: int, data: bytes, dask_worker: Any) -> None:
    """Store one piece of a model's file on this worker."""
    if key not in _folders:
        forget(list(_folders)[: 1 - _MODELS_KEPT])
        _folders[key] = TemporaryDirectory(prefix="narrowgauge-", dir=dask_worker.local_directory)
    file = Path(_folders[key].name, name)
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("r+b" if offset else "wb") as handle:
        handle.seek(offset)
        handle.write(data)


def register(key: str, model: SentModel) -> str:
    """Note a model whose files have arrived, and return a digest of this worker's narrowgauge."""
    _models[key] = model
    return own_code()


def forget(keys: Iterable[str]) -> None:
    """Free these models' sessions and files."""
    with _lock:
        for key in keys:
            _models.pop(key, None)
            for _, slot in _idle:
                if session := slot.sessions.pop(key, None):
                    slot.client.unload(session)
            if folder := _folders.pop(key, None):
                with suppress(OSError):
                    folder.cleanup()
        while _idle and not _models:
            _idle.pop()[1].client.close()


def perform(task: ClusterTask) -> Any:
    """Do one task, with its model loaded on first use."""
    model = _models.get(task.model)
    if model is None:
        return Refusal(get_worker().address, None)
    kind = model.runtime, not isinstance(task.work, Observation)  # a probe's outputs are too many
    slot = None
    try:
        try:
            slot = _take(kind, model.patience)
            session = _session(slot, task.model, model)
        except NarrowgaugeError as error:
            return Refusal(get_worker().address, str(error))
        return task.work(session, task.samples)
    finally:
        with _lock:
            _idle.extend([(kind, slot)] if slot else [])


def _take(kind: tuple[str, bool], patience: float) -> _Slot:
    """Take an idle client of this kind, or start one."""
    with _lock:
        position = next(
            (index for index, (its_kind, _) in enumerate(_idle) if its_kind == kind), None
        )
        idle = None if position is None else _idle.pop(position)[1]
    slot = idle or _Slot(Client(*kind))
    slot.client.timeout = patience
    return slot


def _session(slot: _Slot, key: str, model: SentModel) -> WorkerSession:
    """Load a model on first use, and raise unless it gives the client's results."""
    slot.sessions = {name: kept for name, kept in slot.sessions.items() if name in _models}
    if key not in slot.sessions:
        folder, options = Path(_folders[key].name), model.options
        weights = options.weights and folder / options.weights
        options = replace(options, weights=weights, threads=options.threads or 1)
        session = slot.client.session(folder / model.file, options)
        expected = model.control
        control = Control.of(session, expected.sample, list(expected.outputs))
        if (decibels := agreement_db(control, expected)) < IDENTICAL_DB:
            raise NarrowgaugeError(
                f"It gives different results from this machine (they agree to {decibels:.0f} dB). "
                "Its CPU or its version of the runtime computes in another way."
            )
        slot.sessions[key] = session
    return slot.sessions[key]
