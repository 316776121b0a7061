"""Sessions by number: what a worker does for its client, and the program of a worker process."""

import ctypes
import os
import pickle
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from narrowgauge.data.samples import Sample
from narrowgauge.device.timed_work import runner_of_all
from narrowgauge.errors import InternalError, ModelError, NarrowgaugeError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, infer, resumed
from narrowgauge.measure.timing import TimingMethod, Timings, time_interleaved
from narrowgauge.runtimes.contract import Kernel, Session, Settings
from narrowgauge.runtimes.deployment import Deployment

Description = tuple[tuple[Port, ...], tuple[Port, ...], Settings]

DONE, FAILED, ALIVE = "done", "failed", "alive"

_SECONDS_BETWEEN_SIGNS = 0.5


class Worker:
    """Holds loaded sessions by number, and runs, profiles and times them."""

    def __init__(self, sign_of_life: Callable[[], None] = lambda: None) -> None:
        self._send_sign, self._last_sign = sign_of_life, 0.0
        self.sessions: dict[int, Session] = {}

    def load(self, number: int, deployment: Deployment) -> Description:
        session = self.sessions[number] = deployment.load()
        return_freed_memory()
        return session.inputs, session.outputs, session.settings

    def drop(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self.sessions.pop(number, None)
        return_freed_memory()

    def run(self, number: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.sessions[number].run(inputs)

    def resume(self, number: int, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return resumed(self.sessions[number])(inputs)

    def infer(self, number: int, samples: Sequence[Sample], batch_size: int) -> list[Outputs]:
        results = []
        for _, outputs in infer(self.sessions[number], samples, batch_size):
            results.append(outputs)
            self._sign_of_life()
        return results

    def apply(self, number: int, work: Callable[[Session, Any], Any], argument: Any) -> Any:
        """Call `work` on a session here, since its outputs would be too many to send."""
        return work(self.sessions[number], argument)

    def together(self, numbers: Sequence[int], work: Callable[..., Any], *arguments: Any) -> Any:
        """Call `work` on several sessions."""
        return work([self.sessions[number] for number in numbers], *arguments)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function here, to spare the client its imports and its memory."""
        return function(*arguments)

    def profile(
        self, deployment: Deployment, inputs: Mapping[str, Array], runs: int
    ) -> Sequence[Kernel]:
        kernels = deployment.profile(inputs, runs)
        return_freed_memory()
        return kernels

    def time(
        self, numbers: Mapping[str, int], feeds: Sequence[Mapping[str, Array]], method: TimingMethod
    ) -> Timings:
        """Time the mean run over the feeds. The clock is here too, so no time holds a message."""
        runners = {
            name: runner_of_all(self.sessions[position], feeds)
            for name, position in numbers.items()
        }
        timings = time_interleaved(runners, method, self._sign_of_life)
        return Timings({name: timing.per_run(len(feeds)) for name, timing in timings.items()})

    def _sign_of_life(self) -> None:
        if time.monotonic() - self._last_sign > _SECONDS_BETWEEN_SIGNS:
            self._last_sign = time.monotonic()
            self._send_sign()


def outcome(runtime: str, work: Callable[[], Any]) -> tuple[str, Any]:
    """Do the work. Return DONE with its result, or FAILED with an error of our own."""
    try:
        return DONE, work()
    except NarrowgaugeError as error:
        return FAILED, error
    except Exception as cause:
        kind = ModelError if isinstance(cause, (MemoryError, OSError)) else InternalError
        failure = kind(f"{runtime} failed: {type(cause).__name__}: {cause}.")
        failure.__notes__ = [traceback.format_exc()]
        return FAILED, failure


def return_freed_memory() -> None:
    """Give freed memory back to the system. glibc would keep it from the other process."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl lacks it
            ctypes.CDLL(None).malloc_trim(0)


def send(pipe: Any, message: object) -> None:
    """Send one message, in either direction."""
    pickle.dump(message, pipe, pickle.HIGHEST_PROTOCOL)
    pipe.flush()


def serve(runtime: str) -> None:
    """Answer the parent's requests, which arrive on stdin, for as long as it lives."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a runtime prints must not mix with the answers
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(sys.stdin.buffer, requests), daemon=True).start()
    worker = Worker(partial(send, answers, (ALIVE, None)))
    while True:
        method, arguments = requests.get()
        answer = outcome(runtime, partial(getattr(worker, method), *arguments))
        try:
            send(answers, answer)
        except (OSError, MemoryError):  # the parent is gone, or will say that this process is
            os._exit(1)


def _listen(pipe: BinaryIO, requests: queue.SimpleQueue[Any]) -> None:
    """Read requests on a thread of their own, so that even a hung runtime ends with its parent."""
    try:
        while True:
            requests.put(pickle.load(pipe))
    finally:
        os._exit(0)
