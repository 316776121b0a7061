"""Loads, runs and times models: in this process, in a child, or on a device."""

import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from narrowgauge.data.samples import Sample
from narrowgauge.device.worker import Description, Worker
from narrowgauge.errors import RuntimeLostError
from narrowgauge.execution.process import WorkerProcess
from narrowgauge.execution.tasks import bare
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Spread, batches_of, fixed_batch
from narrowgauge.measure.timing import TimingMethod, Timings
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Session, Settings
from narrowgauge.runtimes.deployment import Deployment

T = TypeVar("T")

_LEAST_PATIENCE = 60.0
_TIMES_THE_FLOAT_MODEL = 30
_GROUP_SAMPLES, _GROUP_BYTES, _GROUP_SECONDS = 32, 2**22, 1.0
"""The most that one message to a device holds, and the time that it may take there."""

_numbers = itertools.count()


class SessionNumber(int):
    """A session's number, as its own type so that a device's worker can spot it in a request."""


class DeviceWorker(Protocol):
    """A worker on a device. Many clients share it, and it restores lost sessions by itself."""

    def call(self, method: str, arguments: tuple[Any, ...], patience: float) -> Any: ...


class Client:
    """Runs sessions in a worker.

    After a crash it starts afresh, and reloads them when next used.
    """

    def __init__(
        self,
        runtime: str,
        isolated: bool,
        timeout: float | None = None,
        device: DeviceWorker | None = None,
    ) -> None:
        self.runtime, self.is_remote = runtime, device is not None
        self._worker = device or (WorkerProcess(runtime) if isolated else Worker())
        self.timeout = timeout
        self._slowest_trusted = 0.0
        self._loaded: dict[int, Description] = {}
        self._unwanted: list[int] = []

    @property
    def patience(self) -> float:
        """Return the seconds after which a candidate counts as hung."""
        return self.timeout or max(_LEAST_PATIENCE, _TIMES_THE_FLOAT_MODEL * self._slowest_trusted)

    def session(self, model: Path, options: LoadOptions, trusted: bool = False) -> "WorkerSession":
        """Return a lazy session.

        A trusted model has no time limit, and sets the limit for others.
        """
        return self.deployed(Deployment.of(self.runtime, model, options), trusted)

    def deployed(self, deployment: Deployment, trusted: bool = False) -> "WorkerSession":
        """Return a lazy session on a model that may be in several parts."""
        kind = DeviceSession if self.is_remote else WorkerSession
        session = kind(self, SessionNumber(next(_numbers)), deployment, trusted)
        weakref.finalize(session, self._unwanted.append, session.number)
        return session

    def load(self, session: "WorkerSession") -> Description:
        self.tidy()
        if session.number not in self._loaded:
            arguments = session.number, session.deployment
            self._loaded[session.number] = self._call("load", arguments, session.trusted)
        return self._loaded[session.number]

    def run(
        self, session: "WorkerSession", inputs: Mapping[str, Array], how: str = "run"
    ) -> dict[str, Array]:
        self.load(session)
        outputs: dict[str, Array] = self._call(how, (session.number, inputs), session.trusted)
        return outputs

    def infer(
        self, session: "WorkerSession", samples: Sequence[Sample], batch_size: int
    ) -> list[Outputs]:
        self.load(session)
        arguments = session.number, list(map(bare, samples)), batch_size
        return cast(list[Outputs], self._call("infer", arguments, session.trusted))

    def apply(self, session: "WorkerSession", work: Callable[..., T], items: Iterable[Any]) -> T:
        """Call `work(session, items)` in the worker, for as long as it takes."""
        if self.is_remote:  # a device lacks the code
            return work(session, items)
        self.load(session)
        sent = items if isinstance(self._worker, Worker) else list(items)
        return cast(T, self._call("apply", (session.number, work, sent), more=math.inf))

    def together(
        self,
        sessions: Sequence["WorkerSession"],
        work: Callable[..., T],
        *arguments: object,
        more: float = 0,
    ) -> T:
        """Call `work(sessions, *arguments)` in the worker, with `more` seconds than a run gets."""
        for session in sessions:
            session.client.load(session)
        if isinstance(self._worker, Worker):  # then they may be on several runtimes
            return work(
                [own.client._own(own) for own in sessions],
                *arguments,
            )
        numbers, trusted = (
            [own.number for own in sessions],
            all(own.trusted for own in sessions),
        )
        return cast(T, self._call("together", (numbers, work, *arguments), trusted, more))

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call `function(*arguments)` in the worker, for as long as it takes."""
        return cast(T, self._call("call", (function, *arguments), more=math.inf))

    def unload(self, session: "WorkerSession") -> None:
        self._unwanted.append(session.number)
        self.tidy()

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int
    ) -> Sequence[Kernel]:
        self.tidy()
        deployment = Deployment.of(self.runtime, model, options)
        kernels: Sequence[Kernel] = self._call("profile", (deployment, inputs, runs))
        return kernels

    def time(
        self,
        sessions: Mapping[str, "WorkerSession"],
        feeds: Sequence[Mapping[str, Array]],
        method: TimingMethod,
    ) -> Timings:
        for session in sessions.values():
            self.load(session)
        numbers = {name: session.number for name, session in sessions.items()}
        timings: Timings = self._call("time", (numbers, feeds, method), more=method.seconds)
        return timings

    def tidy(self) -> None:
        """Replace a process that was lost, and free the sessions that nobody holds."""
        if isinstance(self._worker, WorkerProcess) and self._worker.is_closed:
            self._loaded.clear()
            self._worker = WorkerProcess(self.runtime)
        gone = [self._unwanted.pop() for _ in range(len(self._unwanted))]
        if gone := [number for number in gone if self._loaded.pop(number, None)]:
            self._call("drop", (gone,))

    def close(self) -> None:
        if isinstance(self._worker, WorkerProcess):
            self._worker.close()
        else:
            self._call("drop", (list(self._loaded),))
        self._loaded.clear()

    def _own(self, session: "WorkerSession") -> Session:
        assert isinstance(self._worker, Worker)
        return self._worker.sessions[session.number]

    def _call(
        self, method: str, arguments: tuple[Any, ...], trusted: bool = False, more: float = 0
    ) -> Any:
        if isinstance(self._worker, Worker):
            return getattr(self._worker, method)(*arguments)
        if not trusted:
            return self._worker.call(method, arguments, self.patience + more)
        start = time.monotonic()
        try:
            answer = self._worker.call(method, arguments, math.inf)
        except RuntimeLostError as cause:
            raise RuntimeLostError(
                f"{cause} It was running the float model. Check the file and its extensions, "
                "or try another --runtime."
            ) from None
        self._slowest_trusted = max(self._slowest_trusted, time.monotonic() - start)
        return answer


class WorkerSession:
    """A model in a client's worker, which is loaded when it is first needed."""

    def __init__(
        self, client: Client, number: SessionNumber, deployment: Deployment, trusted: bool
    ) -> None:
        self.client, self.number, self.trusted = client, number, trusted
        self.deployment = deployment
        self.model, self.options = deployment.parts[0].model, deployment.parts[0].options

    @cached_property
    def _description(self) -> Description:
        return self.client.load(self)

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._description[0]

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._description[1]

    @property
    def settings(self) -> Settings:
        return self._description[2]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.client.run(self, inputs)

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.client.run(self, inputs, "resume")

    def on_one_thread(self) -> "WorkerSession":
        """Return a session on the same model with a single thread."""
        return self.client.session(self.model, replace(self.options, threads=1), self.trusted)

    def fork(self) -> "WorkerSession":
        return self.client.deployed(self.deployment, self.trusted)


class DeviceSession(WorkerSession, Spread):
    """A session on a device. Samples go several at a time, as a message may outlast a run."""

    def infer(self, samples: Iterable[Sample], batch_size: int) -> Iterator[tuple[Sample, Outputs]]:
        batches, count = batches_of(samples, fixed_batch(self.inputs) or batch_size), 1
        while group := list(itertools.chain.from_iterable(itertools.islice(batches, count))):
            start = time.monotonic()
            results = self.client.infer(self, group, batch_size)
            arrays = (
                array
                for by_name in (*results, *(sample.inputs for sample in group))
                for array in by_name.values()
            )
            fullness = max(
                len(group) / _GROUP_SAMPLES,
                sum(getattr(array, "nbytes", 0) for array in arrays) / _GROUP_BYTES,
                (time.monotonic() - start) / _GROUP_SECONDS,
            )
            count = max(1, int(count / fullness))
            yield from zip(group, results, strict=True)
