"""Spreads a model's samples over a Dask cluster.

Answers come back in the order of the samples, so the result does not depend on the workers.
Whatever the cluster cannot do is done on this machine, with a warning.
"""

import logging
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from distributed import Client

from narrowgauge.data.samples import Sample
from narrowgauge.errors import NarrowgaugeError, OptionError
from narrowgauge.execution import cluster_worker
from narrowgauge.execution.client import WorkerSession
from narrowgauge.execution.run_folder import own_code
from narrowgauge.execution.tasks import Control, Inference, bare, in_groups
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Spread, fixed_batch

_SECONDS_TO_CONNECT = 10
_SECONDS_FOR_A_WORKER = 30
_SECONDS_BETWEEN_ROLL_CALLS = 2
_TASKS_FOR_EACH_THREAD = 3
_SAMPLES_IN_A_TASK = 6
_PIECE = 2**25
_log = logging.getLogger(__name__)


class Cluster:
    """A connection to a Dask scheduler, with the workers that have been found unfit."""

    def __init__(self, address: str) -> None:
        try:
            self.client: Any = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
        except Exception as cause:  # OSError, or one of several for an address or a certificate
            raise OptionError(
                f"Cannot reach the Dask scheduler {address} ({cause}). Start it with "
                "`dask scheduler`, and give the address that it prints."
            ) from cause
        try:
            self.client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except TimeoutError as cause:
            self.client.close()
            raise OptionError(
                f"The scheduler {address} has no workers. Start some: dask worker {address}"
            ) from cause
        self.notes: list[str] = []
        self._unfit: set[str] = set()
        self._keys: set[str] = set()
        self._unwanted: list[str] = []

    def spread(
        self, session: WorkerSession, files: Mapping[str, Path], compared: Sequence[str] = ()
    ) -> "SpreadSession":
        """Return the session on the cluster. `files` are the model's, by their names beside it."""
        self._forget([self._unwanted.pop() for _ in range(len(self._unwanted))])
        spread = SpreadSession(self, session, files, compared)
        self._keys.add(spread.key)
        weakref.finalize(spread, self._unwanted.append, spread.key)
        return spread

    def workers(self) -> dict[str, int]:
        """Return the thread count of each worker that is alive and fit."""
        with suppress(Exception):  # the scheduler is gone
            if self.client.status == "running":
                threads = self.client.nthreads()
                return {name: count for name, count in threads.items() if name not in self._unfit}
        return {}

    def dismiss(self, address: str, reason: str) -> None:
        if address not in self._unfit:
            self._unfit.add(address)
            self.warn(f"The worker {address} is left out. {reason}")

    def warn(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            _log.warning("%s", note)

    def close(self) -> None:
        self._forget(list(self._keys))
        with suppress(Exception):
            self.client.close()

    def _forget(self, keys: list[str]) -> None:
        self._keys -= set(keys)
        if keys and self.client.status == "running":
            with suppress(Exception):
                self.client.run(cluster_worker.forget, keys, on_error="ignore")


@dataclass
class _Sent:
    task: cluster_worker.ClusterTask
    samples: list[Sample]
    future: Any = None
    allowed: frozenset[str] = frozenset()


class SpreadSession(Spread):
    def __init__(
        self,
        cluster: Cluster,
        local: WorkerSession,
        files: Mapping[str, Path],
        compared: Sequence[str],
    ) -> None:
        self.key = uuid.uuid4().hex
        self.inputs, self.outputs = local.inputs, local.outputs
        self._cluster, self._local, self._files, self._compared = cluster, local, files, compared
        self._control: Control | None = None
        self._ready: dict[str, int] = {}

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._local.run(inputs)

    def infer(self, samples: Iterable[Sample], batch_size: int) -> Iterator[tuple[Sample, Outputs]]:
        batch = fixed_batch(self.inputs) or batch_size
        groups = in_groups(samples, batch * -(-_SAMPLES_IN_A_TASK // batch))
        for group, outputs in self.map(Inference(batch_size), groups):
            yield from zip(group, outputs, strict=True)

    def map(
        self, work: cluster_worker.Work, groups: Iterable[list[Sample]]
    ) -> Iterator[tuple[list[Sample], Any]]:
        """Yield each group with what `work` made of it, in order. Few are under way at a time."""
        waiting: deque[_Sent] = deque()
        for number, group in enumerate(groups):
            sent = list(map(bare, group))
            self._control = self._control or Control.of(self._local, sent[0], self._compared)
            if number % 50 == 0:  # workers come and go
                self._enlist()
            waiting.append(
                self._submit(_Sent(cluster_worker.ClusterTask(self.key, work, sent), group))
            )
            while len(waiting) > _TASKS_FOR_EACH_THREAD * sum(self._ready.values()):
                yield waiting[0].samples, self._answer(waiting.popleft())
        while waiting:
            yield waiting[0].samples, self._answer(waiting.popleft())

    def _submit(self, sent: _Sent) -> _Sent:
        sent.allowed, sent.future = frozenset(self._ready), None
        if sent.allowed:
            with suppress(Exception), warnings.catch_warnings():
                # Samples travel in the task, so that the scheduler can give it to another worker.
                warnings.filterwarnings("ignore", "Sending large graph")
                sent.future = self._cluster.client.submit(
                    cluster_worker.perform, sent.task, pure=False, workers=sorted(sent.allowed)
                )
        return sent

    def _answer(self, sent: _Sent) -> Any:
        """Wait for a task's result.

        Send it again if its worker is lost, or in the end do it here.
        """
        why = "no fit worker is left"
        while sent.future is not None:
            try:
                answer = sent.future.result(_SECONDS_BETWEEN_ROLL_CALLS)
            except TimeoutError:
                if sent.allowed & self._cluster.workers().keys():
                    continue
            except NarrowgaugeError:
                raise
            except Exception as cause:  # it killed several workers, or the scheduler is gone
                why = type(cause).__name__
                break
            else:
                if not isinstance(answer, cluster_worker.Refusal):
                    return answer
                self._ready.pop(answer.worker, None)
                if answer.reason:
                    self._cluster.dismiss(answer.worker, answer.reason)
            self._enlist()
            self._submit(sent)
        self._cluster.warn(f"The cluster could not take some work ({why}), so it was done here.")
        return sent.task.work(self._local, sent.task.samples)

    def _enlist(self) -> None:
        """Send the model to the workers that lack it."""
        alive = self._cluster.workers()
        if new := [address for address in alive if address not in self._ready]:
            try:
                self._send_model(new)
            except Exception:  # the scheduler is gone
                alive = {}
        fit = self._cluster.workers() if new else alive
        self._ready = {address: count for address, count in alive.items() if address in fit}

    def _send_model(self, addresses: list[str]) -> None:
        local, names = self._local, {path: Path(name) for name, path in self._files.items()}

        def on_each(*call: Any) -> dict[str, Any]:
            answers = self._cluster.client.run(*call, workers=addresses, on_error="return")
            for address, answer in answers.items():
                if isinstance(answer, BaseException):
                    self._cluster.dismiss(address, f"It could not take the model: {answer!r}.")
            return dict(answers)

        for name, path in self._files.items():
            with path.open("rb") as file:
                for offset in range(0, path.stat().st_size or 1, _PIECE):
                    on_each(cluster_worker.receive, self.key, name, offset, file.read(_PIECE))
        assert self._control is not None
        weights = local.options.weights
        model = cluster_worker.SentModel(
            local.client.runtime,
            Path(local.model.name),
            replace(local.options, weights=weights and names.get(weights)),
            local.client.patience,
            self._control,
        )
        for address, code in on_each(cluster_worker.register, self.key, model).items():
            if code != own_code():
                self._cluster.dismiss(address, "It has another version of narrowgauge.")
