"""Loading, running and timing models, in this process or isolated from it."""

import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from narrowgauge.execution.process import RuntimeLostError, WorkerProcess
from narrowgauge.execution.worker import Description, Worker
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import Timings
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Session, Settings

T = TypeVar("T")

_LEAST_PATIENCE = 60.0
_TIMES_THE_FLOAT_MODEL = 30


class Client:
    """After a crash it starts afresh, and each session is loaded again when it is next used."""

    def __init__(self, runtime: str, isolated: bool, timeout: float | None = None) -> None:
        self.runtime = runtime
        self._worker = Worker(runtime) if not isolated else WorkerProcess(runtime)
        self.timeout = timeout
        self._slowest_trusted = 0.0
        self._numbers = itertools.count()
        self._loaded: dict[int, Description] = {}
        self._unwanted: list[int] = []

    @property
    def patience(self) -> float:
        """The seconds after which a candidate has hung."""
        return self.timeout or max(_LEAST_PATIENCE, _TIMES_THE_FLOAT_MODEL * self._slowest_trusted)

    def session(self, model: Path, options: LoadOptions, trusted: bool = False) -> "WorkerSession":
        """A trusted model takes as long as it likes, and shows how long others may take."""
        session = WorkerSession(self, next(self._numbers), model, options, trusted)
        weakref.finalize(session, self._unwanted.append, session.number)
        return session

    def load(self, session: "WorkerSession") -> Description:
        self.tidy()
        if session.number not in self._loaded:
            arguments = session.number, session.model, session.options
            self._loaded[session.number] = self._call("load", arguments, session.trusted)
        return self._loaded[session.number]

    def run(
        self, session: "WorkerSession", inputs: Mapping[str, Array], how: str = "run"
    ) -> dict[str, Array]:
        self.load(session)
        outputs: dict[str, Array] = self._call(how, (session.number, inputs), session.trusted)
        return outputs

    def apply(self, session: "WorkerSession", work: Callable[..., T], items: Iterable[Any]) -> T:
        """`work(session, items)` in the worker, for as long as it takes."""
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
        """`work(sessions, *arguments)` in the worker, which has `more` seconds than for a run."""
        for session in sessions:
            session.client.load(session)
        if isinstance(self._worker, Worker):  # then they may be on several runtimes
            return work([each.client._own(each) for each in sessions], *arguments)
        numbers, trusted = [e.number for e in sessions], all(e.trusted for e in sessions)
        return cast(T, self._call("together", (numbers, work, *arguments), trusted, more))

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        """`function(*arguments)` in the worker, for as long as it takes."""
        return cast(T, self._call("call", (function, *arguments), more=math.inf))

    def unload(self, session: "WorkerSession") -> None:
        self._unwanted.append(session.number)
        self.tidy()

    def profile(
        self, model: Path, options: LoadOptions, inputs: Mapping[str, Array], runs: int
    ) -> Sequence[Kernel]:
        self.tidy()
        kernels: Sequence[Kernel] = self._call("profile", (model, options, inputs, runs))
        return kernels

    def time(
        self,
        sessions: Mapping[str, "WorkerSession"],
        inputs: Mapping[str, Array],
        seconds: float,
        iterations: int | None,
    ) -> Timings:
        for session in sessions.values():
            self.load(session)
        numbers = {name: session.number for name, session in sessions.items()}
        timings: Timings = self._call("time", (numbers, inputs, seconds, iterations), more=seconds)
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
            self._worker.drop(self._loaded)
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
    """It is loaded when it is needed."""

    def __init__(
        self, client: Client, number: int, model: Path, options: LoadOptions, trusted: bool
    ) -> None:
        self.client, self.number, self.trusted = client, number, trusted
        self.model, self.options = model, options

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
